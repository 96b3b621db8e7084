"""Placeholders, split columns and duplicate columns in tables. Every image is 40 x 20."""

import pytest

from foveate.data.read import read_dataset
from foveate.errors import FoveateError


@pytest.fixture
def read_table(read_table):
    """Here, " / " separates the rows of a table."""

    def read(text, **options):
        return read_table(text.replace(" / ", "\n"), "a.jpg b.jpg c.jpg", **options)

    return read


def get_tags(dataset):
    return {sample.path.stem: sample.tags for sample in dataset.samples}


def get_boxes(sample):
    return [(box.class_name, *box.xyxy) for box in sample.boxes]


@pytest.mark.parametrize("cell", ["nan", "NA", "<NA>", "None", "none", "NULL", "n/a", "-", r"\N"])
def test_missing_value_in_tag_list_is_negative(read_table, cell):
    dataset = read_table(f"image,tags / a,cat|dog|{cell} / b,{cell} / c,dog")
    assert get_tags(dataset) == {"a": {"cat", "dog"}, "b": set(), "c": {"dog"}}


@pytest.mark.parametrize(
    "text",
    [
        "image,label / a,cat / b,nan / c,dog",
        "image,label / a,cat / b,None / c,dog",
        "image,tags / a,cat / b,Unlabeled / c,dog",
        "image,tags / a,cat / b,#N/A / c,dog",
        "image,tags / a,cat / b,? / c,dog",
        "image,tags / a,['cat'] / b,nan / c,['dog']",
        "image,tag1,tag2 / a,cat,NA / b,NA,NA / c,dog,NA",
        "image,label,x1,y1,x2,y2 / a,cat,1,2,3,4 / b,nan,1,2,3,4 / c,dog,1,2,3,4",
    ],
)
def test_unknown_label_leaves_image_unlabeled(read_table, text):
    dataset = read_table(text)
    assert (get_tags(dataset), dataset.classes) == ({"a": {"cat"}, "c": {"dog"}}, ("cat", "dog"))


@pytest.mark.parametrize(
    "names", ["Mild None Severe", "mild none severe", "EU NA SA", "+ - x", "Ca K Na", "1.0 1.5 2.0"]
)
def test_class_that_resembles_placeholder_is_kept(read_table, names):
    dataset = read_table("image,label / a,{} / b,{} / c,{}".format(*names.split()))
    assert dataset.classes == tuple(names.split())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1 1.0 2.00", ("1", "2")),
        ("1.0 nan 2.0", ("1", "2")),
        ("1 1.0 1.5", ("1", "1.5")),
        ("1|2.0 [1.0] 2", ("1", "2")),
        ("1.0e+00 1.2E+01 1", ("1", "12")),
        ("007 7 7.0", ("007", "7")),
    ],
)
def test_float_class_ids_merge_with_integers(read_table, cells, expected):
    assert read_table("image,label / a,{} / b,{} / c,{}".format(*cells.split())).classes == expected


@pytest.mark.parametrize(
    "text",
    [
        "image,Unlabeled,cat,dog / a,0,1,1 / b,0,0,1 / c,1,0,0",
        'image;tags / a;{"cat": true, "dog": true} / b;{"cat": false, "dog": true} / c;{}',
        "image;tags / a;[{'name': 'cat'}, {'name': 'dog'}] / b;{'labels': ['dog']} / c;[]",
        "image,animals,cat,dog / a,cat|dog,1,1 / b,dog,0,1 / c,,0,0",
        "image,animals,cat,dog / a,\"['Dog', 'Cat']\",1,1 / b,['Dog'],0,1 / c,[],0,0",
        "image,tags,cat,dog / a,cat|dog,1,1 / b,dog;,0,1 / c,none,0,0",
        "image,animals,cat / a,cat|dog,1 / b,dog,0 / c,,0",
        "image,tags,labels / a,cat|dog,dog cat / b,dog,dog / c,,",
        "image,labels,label_names / a,0 1,cat|dog / b,1,dog / c,,",
        "image,category,category_cat,category_dog / a,cat|dog,1,1 / b,dog,0,1 / c,,0,0",
        "image,animals,has_cat,has_dog / a,cat|dog,1,1 / b,dog,0,1 / c,,0,0",
        "image,num_labels,cat,dog / a,2,1,1 / b,1,0,1 / c,0,0,0",
        "image,width,height,animals / a,40,20,cat|dog / b,40,20,dog / c,40,20,",
        "index,image,camera_id,site,cat,dog / 0,a,0,n,1,1 / 1,b,1,n,0,1 / 2,c,1,n,0,0",
        "image,labels,uncertain,error / a,cat|dog,nan,nan / b,dog,nan,nan / c,nan,nan,nan",
    ],
)
def test_equivalent_tables_give_same_tags(read_table, text):
    dataset = read_table(text)
    assert get_tags(dataset) == {"a": {"cat", "dog"}, "b": {"dog"}, "c": set()}
    assert dataset.classes == ("cat", "dog")


@pytest.mark.parametrize(
    "text",
    [
        "image,label,class / a,0,cat / b,1,dog / c,1,dog",
        "image,label,cat,dog / a,0,1,0 / b,1,0,1 / c,1,0,1",
        "image,animal,code / a,cat,7 / b,dog,9 / c,dog,9",
        "image,label,label_name,x1,y1,x2,y2 / a,3,cat,1,2,3,4 / b,5,dog,1,2,3,4 / c,5,dog,1,2,3,4",
    ],
)
def test_class_names_take_precedence_over_their_indices(read_table, text):
    assert get_tags(read_table(text)) == {"a": {"cat"}, "b": {"dog"}, "c": {"dog"}}


@pytest.mark.parametrize(
    "name", ["camera", "date", "ID", "text", "fold", "train", "split", "label", "construction site"]
)
def test_tag_column_may_be_named_like_metadata(read_table, name):
    dataset = read_table(f"image,{name},bus / a,1,0 / b,0,1 / c,1,1")
    assert get_tags(dataset) == {"a": {name}, "b": {"bus"}, "c": {name, "bus"}}
    assert not any(sample.splits for sample in dataset.samples)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image,cat,is_valid / a,1,False / b,0,False / c,1,True", "train train val"),
        ("image,cat,valid / a,1,0 / b,0,0 / c,1,1", "train train val"),
        ("image,cat,isTest / a,1, / b,0, / c,1,x", "train train test"),
        ("image,cat,is_training_image / a,1,1 / b,0,1 / c,1,0", "train train test"),
        ("image,label,train / a,cat,1 / b,cat,1 / c,cat,0", "train train test"),
        ("image,cat,train,val,test / a,1,1,0,0 / b,0,0,1,0 / c,1,0,0,1", "train val test"),
        ("image,cat,split,is_valid / a,1,train,0 / b,0,train,1 / c,1,test,0", "train val test"),
        ("image,cat,mode / a,1,train / b,0,nan / c,1,test", "train - test"),
        (
            "image,cat,partition / a,1,0 / a,1,0 / b,0,1 / c,1,2",
            "train val test",
        ),
        (
            "image,label,x1,y1,x2,y2,is_val / a,cat,1,2,3,4,no / b,,,,,,no / c,,,,,,yes",
            "train train val",
        ),
    ],
)
def test_split_columns_give_splits_and_no_tags(read_table, text, expected):
    dataset = read_table(text)
    assert ["+".join(sample.splits) or "-" for sample in dataset.samples] == expected.split()
    assert dataset.classes == ("cat",)


def test_listed_tag_is_not_split_column(read_table):
    dataset = read_table("image,labels,is_valid / a,is_valid,1 / b,,0")
    assert get_tags(dataset) == {"a": {"is_valid"}, "b": set()}
    assert not any(sample.splits for sample in dataset.samples)


def test_label_columns_override_split_column_name(read_table):
    dataset = read_table("image,is_valid / a,1 / b,0", label_columns=("is_valid",))
    assert get_tags(dataset) == {"a": {"is_valid"}, "b": set()}


@pytest.mark.parametrize(
    "text",
    [
        "image,tags,cat,dog / a,cat|dog,1,1 / b,dog,1,1",
        'image;tags / a;{"cat": 0.9, "dog": 0.2}',
        'image;tags / a;[["animal", "cat"]]',
        "image,label,label_name / a,0,cat / b,0,dog",
        "image,label,x,y,w,h,angle / a,cat,10,5,8,4,30",
        "image,label,cx,cy,w,h,angle / a,cat,10,5,8,4,30 / b,cat,10,5,8,4,about 30",
        'image;tags / a;["cat"] / b;["dog',
        "image,label,cx,cy,w,h,angle / a,cat,10,5,8,4,0.5",
        'image;objects / a;{"bbox": [[1, 2, 30, 4]], "category": []}',
        'image;objects / a;{"bbox": [[25, 2, 3, 4]], "category": [1]} / b;{"bbox": [',
    ],
)
def test_contradictory_or_ambiguous_table_is_rejected(read_table, text):
    with pytest.raises(FoveateError):
        read_table(text)


@pytest.mark.parametrize(
    "text",
    [
        "image,label,cx,cy,w,h,angle / a,cat,20,10,8,4,-90",
        "image,label,cx,cy,w,h,angle_rad / a,cat,20,10,8,4,1.5707963267949",
        "image,label,xtl,ytl,xbr,ybr,rotation / a,cat,16,8,24,12,270",
        "image,label,x,y,w,h,angle / a,cat,18,6,4,8,front",
        "image,label,x,y,w,h,IsGroupOf / a,cat,18,6,4,8,-1",
        "image;boxes / a;[{'label': 'cat', 'x': 18, 'y': 6, 'width': 4, 'height': 8}]",
        'image;bboxes;labels / a;[[18, 6, 4, 8]];["cat"]',
    ],
)
def test_rotated_and_nested_boxes_give_enclosing_box(read_table, text):
    (sample,) = read_table(text).samples
    assert get_boxes(sample) == [("cat", 18, 6, 22, 14)]
    assert not sample.boxes[0].crowd


def test_box_formats_that_agree_are_not_ambiguous(read_table):
    (sample,) = read_table("image,label,bbox / a,cat,0 0 30 10").samples
    assert get_boxes(sample) == [("cat", 0, 0, 30, 10)]


def test_table_without_label_column_gives_no_negatives(write_files):
    files = {"train.csv": "image,site,tags\na,n,cat\n", "test.csv": "image,site\nb,s\n"}
    assert get_tags(read_dataset(write_files("a.jpg b.jpg", files))) == {"a": {"cat"}}


def test_equal_copies_of_table_do_not_conflict(write_files):
    files = {"labels.csv": "image,tags\na,cat\n", "labels.tsv": "image\ttags\na\tcat\n"}
    assert get_tags(read_dataset(write_files("a.jpg", files))) == {"a": {"cat"}}


def test_missing_group_value_is_no_group(read_table):
    dataset = read_table("image,site,tags / a,north,cat / b,nan,cat", group_column="site")
    assert [sample.group for sample in dataset.samples] == ["north", None]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("Image Index,Finding Labels,Sex\na.jpg,Mass,M\nb.jpg,Nodule,F", ["Mass", "Nodule"]),
        ("scan,label,sex\na.jpg,Mass,M\nb.jpg,Nodule,F", ["Mass", "Nodule"]),
        ("image,label,is_eval\na.jpg,nut,0\nb.jpg,bolt,1", ["nut train", "bolt val"]),
        ("image,nut,bolt,training\na.jpg,1,0,1\nb.jpg,0,1,0", ["nut train", "bolt test"]),
        ("image,Genre,War,Noir,N/A\na.jpg,['War'],1,0,0\nb.jpg,['N/A'],0,0,1", ["War", "N/A"]),
        (
            "image,kind,about\na.jpg,nut,A nut on a bench\nb.jpg,bolt,It is one big bolt",
            ["nut", "bolt"],
        ),
    ],
)
def test_columns_beside_labels_are_not_classes(write_files, summarize, table, expected):
    dataset = read_dataset(write_files("a.jpg b.jpg", {"labels.csv": table}))
    assert list(summarize(dataset).values()) == expected


@pytest.mark.parametrize(
    "table",
    [
        "image,label_0,label_1\na.jpg,nut,nut\nb.jpg,bolt,bolt\nc.jpg,nut,bolt",
        "file_name,about\na.jpg,A nut on a bench\nb.jpg,It is one big bolt",
    ],
)
def test_label_versions_and_captions_are_rejected(write_files, table):
    with pytest.raises(FoveateError, match="--label-columns"):
        read_dataset(write_files("a.jpg b.jpg c.jpg", {"metadata.csv": table}))
