"""Tables of tags: syntax, encodings, image paths, splits and groups."""

import pytest
from label_files import assert_rejected, has_diagnostic

from foveate.data.labels.options import ReadOptions
from foveate.data.read import read_dataset
from foveate.errors import FoveateError


def get_tags(dataset):
    return {sample.path.stem: sample.tags for sample in dataset.samples}


@pytest.mark.parametrize(
    "text",
    [
        "image,tags\na.jpg,traffic light|car\nb.jpg,car\nc.jpg,\n",
        "\ufeffimage;tags\r\na.jpg;traffic light,car\r\nb.jpg;car\r\nc.jpg;\r\n",
        "image\ttags\na\ttraffic light; car\nb\tcar\nc\n",
        'image , tags\n\n a.jpg , "traffic light, car" \n,\npics\\b.jpg,car\nC.JPG,\n',
        "Survey,2024,\n\nimage,site,tags\na,n,traffic light|car\nb,s,car\nc,n,\n",
        "image,tags\na,\"['traffic light', 'car']\"\nb,['car']\nc,[]\n",
        "image,tags\na,['traffic light' 'car']\nb,['car']\nc,[]\n",
        "image,label\na,traffic light\nb,car\na,car\nc,\n",
        "image,tags\na,traffic\u00a0light|car\nb,car\nc,\n",
        "sex,image,tags\nF,a,traffic light|car\nM,b,car\nF,c,\n",
        "image,tag1,tag2\na,traffic light,car\nb,car,\nc,,\n",
        ",shot,site,traffic light,car\n0,a,n,1,1\n1,b,s,0,1.0\n2,c,n,0.00E+00,0\n",
        "image,traffic light,car\na,1E+0,\uff11\nb,0e0,1.00\nc,0,0\n",
        "sep=;\nimage;tags\na;traffic light|car\u200b\nb;\uff43ar\nc;\n",
        "image,traffic light,car\na,yes,TRUE\nb,No,y\nc,false,0\n",
        "image,tags,traffic light,car\na,traffic_light car,1,1\nb,car,0,1\nc,,0,0\n",
        "path,tags\nC:\\me\\pics\\a.jpg,traffic light|car\n/old/pics/b.jpg,car\n./pics/c.jpg,\n",
    ],
)
def test_equivalent_syntaxes_give_same_tags(read_table, text):
    dataset = read_table(text)
    assert get_tags(dataset) == {"a": {"traffic light", "car"}, "b": {"car"}, "c": set()}
    assert dataset.classes == ("car", "traffic light")


@pytest.mark.parametrize(
    ("text", "line", "values"),
    [
        ("", None, ["columns"]),
        ("image,tags\n", None, ["rows"]),
        ("a.jpg,cat\nb.jpg,dog\n", None, ["header", "a.jpg"]),
        ("image,tags\na,cat\nb,cat,dog\n", 3, ["3 cells"]),
        ("image,cat,dog\na,1,0\nb,1\n", 3, ["2 cells"]),
        ('image,tags\na,"cat\nb,dog\n', 2, ["quotation"]),
        ("image,cat,cat\na,1,0\n", 1, ["2 columns", "'cat'"]),
        ("image,cat,dog\na,1,0\nb,0,1\nc,1,0\na,2,0\n", 5, ["'cat'", "'2'"]),
        ("image,cat,dog\na,1,-1\nb,-1,1\n", 2, ["'dog'", "'-1'"]),
        ("image,tags,cat\na,cat,0\nb,cat,1\n", 2, ["'cat'"]),
        ("before,after,tags\na,b,cat\nb,a,dog\n", None, ["'before'", "'after'", "--image-column"]),
        ("image,animal,weather\na,cat,rain\n", None, ["animal, weather", "--label-columns"]),
        ("image,animal,checked\na,cat,1\nb,dog,0\n", None, ["--label-columns"]),
        ("image,animals,night,flash\na,deer|fox,1,0\nb,fox,0,1\n", None, ["--label-columns"]),
        ("image,category,cat,dog\na,indoor,1,0\nb,outdoor,0,1\n", None, ["--label-columns"]),
        ("image,label,confidence\na,cat,1\na,dog,0\n", None, ["'confidence'", "negatives"]),
        ('image,labels\na,"[1, 0, 0]"\nb,"[0, 1, 1]"\n', None, ["'labels'", "vectors"]),
        ("image,true_label,predicted_label\na,cat,dog\n", None, ["--label-columns"]),
        ("image,tags\na,cat|dog\nb,cat;dog\n", None, ["'|'", "';'", "--separator"]),
        ("image,tags\na,haze primary\nb,clear primary\n", None, ["--separator"]),
        ("image,label\na,hot dog\nb,dog\n", None, ["'hot dog'", "--separator"]),
        (bytes(range(256)), None, ["text"]),
    ],
)
def test_malformed_or_ambiguous_table_is_rejected(assert_table_rejected, text, line, values):
    assert_table_rejected(text, line, values)


def test_table_without_existing_images_is_rejected(read_table):
    with pytest.raises(FoveateError, match="--images"):
        read_table("image,tags\nx.jpg,cat\n")


def test_options_resolve_ambiguous_columns(read_table):
    options = {"image_column": "After", "label_columns": ("sky",), "separator": " "}
    dataset = read_table("before,after,sky,ground\na,b,haze rain,mud\n", **options)
    assert get_tags(dataset) == {"b": {"haze", "rain"}}


def test_diagnostics_report_separator_and_classes(read_table):
    dataset = read_table("image,tags\na,traffic light|car\n")
    assert has_diagnostic(dataset, "'tags'", "'|'")
    assert has_diagnostic(dataset, "(2): 'car', 'traffic light'")


def test_space_is_separator_if_words_recombine(read_table):
    assert get_tags(read_table("image,tags\na,cat dog\nb,cat\nc,dog\n"))["a"] == {"cat", "dog"}


def test_class_names_with_common_word_are_not_split(read_table):
    assert read_table("image,label\na,grey heron\nb,red heron\n").classes == (
        "grey heron",
        "red heron",
    )


def test_empty_cells_and_missing_rows_are_not_negatives(read_table):
    dataset = read_table("image,cat,dog\na,1,\nb,,0\nb,0,\nlost,1,1\n")
    assert dataset.to_tag_matrix(["cat", "dog"]).tolist() == [[1, -1], [0, 0]]
    assert has_diagnostic(dataset, "(1): lost")
    assert has_diagnostic(dataset, "(1): pics/c.jpg")


def test_class_may_be_unused_or_named_like_placeholder(read_table):
    assert read_table("image,N/A,yeti\na,1,0\nb,0,0\n").classes == ("N/A", "yeti")
    assert read_table('image,tags\na,["N/A"]\nb,["None"]\n').classes == ("N/A", "None")


def test_boolean_column_beside_list_is_ignored_unless_selected(read_table):
    text = "image,site,tags,night\na,n,cat,1\nb,s,dog,0\n"
    assert read_table(text).classes == ("cat", "dog")
    assert has_diagnostic(read_table(text), "(1): night", "--label-columns")
    assert has_diagnostic(read_table(text), "(2): site, night")
    assert read_table(text, label_columns=("tags", "night")).classes == ("cat", "dog", "night")


def test_split_column_assigns_splits(read_table):
    dataset = read_table("image,tags,split\na,cat,Train\nb,cat,val\nc,dog,test\n")
    assert [sample.splits for sample in dataset.samples] == [{"train"}, {"val"}, {"test"}]


@pytest.mark.parametrize(
    "text", ["image,tags\ntrain/a,cat\ntest/b,cat\n", "image,tags,part\na,cat,train\nb,cat,test\n"]
)
def test_splits_come_from_directories_or_column_of_any_name(read_table, text):
    dataset = read_table(text, images="train/a.jpg test/b.jpg" if "/" in text else "a.jpg b.jpg")
    assert {s.path.stem: s.splits for s in dataset.samples} == {"a": {"train"}, "b": {"test"}}


def test_single_directory_named_train_is_not_split(read_table):
    dataset = read_table("image,tags\na,train\nb,bus\n", images="train/a.jpg bus/b.jpg")
    assert not any(sample.splits for sample in dataset.samples)


def test_equal_duplicate_columns_are_merged(read_table):
    assert read_table("image,N/A,cat,N/A\na,0,1,0\nb,0,0,0\n").classes == ("N/A", "cat")


def test_tags_that_differ_in_punctuation_are_distinct(read_table):
    assert get_tags(read_table("image,tags,C++\na,C,0\nb,C++,1\n")) == {"a": {"C"}, "b": {"C++"}}


def test_review_table_beside_class_directories_is_rejected(write_files):
    review = {"review.csv": "image,labels,uncertain,error\ncat/a.jpg,dog,,\n"}
    assert_rejected(write_files("cat/a.jpg dog/b.jpg", review), "review.csv", "predictions")


def test_ambiguous_image_name_is_rejected(read_table):
    with pytest.raises(FoveateError, match=r"x/1.jpg.*y/1.jpg.*--images"):
        read_table("image,tags\n1.jpg,cat\n", images="x/1.jpg y/1.jpg")


def test_missing_image_does_not_match_same_name_elsewhere(read_table):
    dataset = read_table("image,tags\nx/1.jpg,cat\ny/1.jpg,dog\n", images="x/1.jpg")
    assert get_tags(dataset) == {"1": {"cat"}}
    assert get_tags(read_table("image,tags\ny/2.jpg,cat\n2.jpg,dog\n", images="2.jpg")) == {
        "2": {"dog"}
    }


def test_image_names_match_across_unicode_normal_forms(read_table):
    dataset = read_table("image,tags\ndonnées/고양이.jpg,café\n", images="donne\u0301es/고양이.jpg")
    assert get_tags(dataset) == {"고양이": {"café"}}


@pytest.mark.parametrize(
    ("encoding", "tag"),
    [
        *((encoding, "café") for encoding in ("cp1252", "utf-16", "utf-16-le", "utf-16-be")),
        ("cp1251", "собака"),
        ("cp1250", "żółw"),
        ("cp932", "自動車"),
    ],
)
def test_windows_encodings_are_detected(read_table, encoding, tag):
    dataset = read_table(f"image;tags\r\npics\\a.jpg;{tag}\r\nb;car\r\n".encode(encoding))
    assert get_tags(dataset) == {"a": {tag}, "b": {"car"}}


@pytest.mark.parametrize(("encoding", "tag"), [("cp1252", "naïve"), ("cp932", "猫")])
def test_diagnostic_shows_word_decoded_with_inferred_code_page(read_table, encoding, tag):
    dataset = read_table(f"image,tags\na,{tag}\n".encode(encoding))
    assert has_diagnostic(dataset, "UTF-8", repr(dataset.classes[0]))
    assert not has_diagnostic(read_table(f"image,tags\na,{tag}\n"), "UTF-8")


def test_non_ascii_character_at_end_of_long_table_is_decoded(read_table):
    text = "image,tags,notes\n" + f"a,cat,{'x' * 5000}\n" * 50 + "b,café,\n"
    assert read_table(text).classes == ("café", "cat")


def test_backslash_path_may_refer_to_parent_directory(write_files):
    directory = write_files("pics/a.jpg", {"lists/t.csv": "image,tags\n..\\pics\\a.jpg,cat\n"})
    assert get_tags(read_dataset(directory / "lists/t.csv")) == {"a": {"cat"}}


@pytest.mark.parametrize(
    "text",
    [
        "image,Label,tags\na,,cat\na,train,dog\nb,test,cat\nc,,cat\n",
        "image,label,class,x,y,w,h\na,,cat,1,2,3,4\na,train,dog,1,2,3,4\nb,test,,,,,\nc,,,,,,\n",
        "image,label,labels,uncertain,error\na,train,cat|dog,,\nb,test,,,\nc,,,,\n",
    ],
)
def test_group_column_is_not_read_as_tags_or_splits(read_table, text):
    dataset = read_table(text, group_column="label")
    assert [sample.group for sample in dataset.samples] == ["train", "test", None]
    assert dataset.classes == ("cat", "dog")
    assert not any(sample.splits for sample in dataset.samples)


@pytest.mark.parametrize(
    ("options", "line", "values"),
    [
        ({"group_column": "camera"}, None, ["'camera'", "--group-by", "image, site"]),
        ({"group_column": "site"}, 3, ["'n'", "'s'"]),
        ({"group_column": "site", "label_columns": ("Site",)}, None, ["'site'", "--label-columns"]),
    ],
)
def test_invalid_group_column_is_rejected(assert_table_rejected, options, line, values):
    assert_table_rejected("image,site,tags\na,n,cat\na,s,dog\n", line, values, **options)


def test_group_column_requires_table(write_files):
    with pytest.raises(FoveateError, match="'site'"):
        read_dataset(write_files("cat/a.jpg dog/b.jpg"), ReadOptions(group_column="site"))


def test_each_split_may_have_its_own_table(write_files):
    tables = {"train.csv": "id,label\n1,cat\n", "val.csv": "id,label\n1,dog\n"}
    dataset = read_dataset(write_files("train/1.jpg val/1.jpg", tables))
    actual = [(sample.path.parent.name, *sample.splits, *sample.tags) for sample in dataset.samples]
    assert actual == [("train", "train", "cat"), ("val", "val", "dog")]


def test_conflicting_tables_in_directory_are_rejected(write_files):
    directory = write_files(
        "a.jpg", {"old.csv": "image,tags\na,cat\n", "new.csv": "image,tags\na,dog\n"}
    )
    with pytest.raises(FoveateError, match=r"new.csv, old.csv"):
        read_dataset(directory)


def test_malformed_table_does_not_fall_back_to_class_directories(write_files):
    directory = write_files("x/a.jpg y/b.jpg", {"t.csv": "image,tags\na,cat\nb,cat,dog\n"})
    assert_rejected(directory, "t.csv:3", "3 cells")
