"""YOLO: data.yaml, name lists, label rows and their pairing with images."""

import pytest
from label_files import assert_rejected, has_diagnostic
from PIL import Image

from foveate.data.dataset import Box
from foveate.data.read import ReadOptions, read_dataset, read_labels
from foveate.errors import FoveateError

NUT_ROW, BOLT_ROW = "0 0.5 0.5 0.5 0.5\n", "1 0.5 0.5 0.5 0.5\n"
NAMES = "names: [nut, bolt]\n"
SPLITS = "train: images/train\nval: images/val\n"
IMAGES = "images/train/a.jpg images/val/b.jpg"
LABELS = {"labels/train/a.txt": NUT_ROW, "labels/val/b.txt": BOLT_ROW}
EXPECTED = {"a.jpg": "nut train", "b.jpg": "bolt val"}


@pytest.mark.parametrize("source", [".", "data.yaml"])
@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": NAMES + SPLITS + "test:\npath: null\nnc: 2"},
        {"data.yaml": NAMES + SPLITS + "path: /content/drive/parts"},
        {"data.yaml": NAMES + "train: C:\\parts\\images\\train\nvalidation: /mnt/x/images/val/"},
        {"data.yaml": NAMES + "train: [images/train/a.jpg]\nval: [images/val]"},
        {
            "data.yaml": NAMES + "train: lists/one.txt\nval: two.txt",
            "lists/one.txt": "images/train/a.jpg\n",
            "two.txt": "data/images/val/b.jpg\r\n",
        },
        {"data.yaml": SPLITS + "nc: 2", "classes.txt": "nut\nbolt"},
        {"data.yaml": NAMES + SPLITS, "labels/val/classes.txt": "bolt\nnut"},
        {
            "data.yaml": NAMES + SPLITS,
            "labels_v1/train/a.txt": BOLT_ROW,
            "labels_v1/val/c.txt": NUT_ROW,
        },
        {
            "data.yaml": NAMES + SPLITS,
            "images/train/a.txt": BOLT_ROW,
            "old/data.yaml": "names: [x]",
        },
        {"data.yaml": NAMES, "backup/labels/train/a.txt": BOLT_ROW},
        {"data.yaml": NAMES, "runs/segment/val2/labels/b.txt": NUT_ROW},
        {"data.yaml": NAMES, "runs/exp2/labels/c.txt": NUT_ROW},
    ],
)
def test_data_yaml_selects_names_splits_and_labels(write_files, summarize, files, source):
    root = write_files(IMAGES, LABELS | files)
    assert summarize(read_labels(root / source)) == EXPECTED


@pytest.mark.parametrize("path", ["../sets/v2", "sets/v2", "{root}/sets/v2"])
def test_path_key_overrides_the_yaml_directory(write_files, summarize, path):
    write_files(
        [f"sets/v2/{name}" for name in IMAGES.split()],
        {f"sets/v2/{k}": v for k, v in LABELS.items()},
    )
    root = write_files("cfg/images/train/stale.jpg", {"cfg/labels/train/stale.txt": NUT_ROW})
    write_files(files={"cfg/v2.yaml": f"{NAMES}{SPLITS}path: {path.format(root=root)}"})
    assert summarize(read_dataset(root / "cfg/v2.yaml")) == EXPECTED


def test_background_images_need_a_split_that_has_labels(write_files, summarize):
    yaml = NAMES + "train: [images/train, images/empty]\nval: images/val\ntest: images/test"
    images = f"{IMAGES} images/val/c.jpg images/empty/d.jpg images/test/e.jpg"
    dataset = read_dataset(write_files(images, LABELS | {"data.yaml": yaml}))
    assert summarize(dataset) == EXPECTED | {"c.jpg": "val", "d.jpg": "train"}
    assert all(sample.boxes is not None for sample in dataset.samples)


def test_image_list_excludes_unlisted_images(write_files, summarize):
    files = {"data.yaml": NAMES + "train: t.txt", "t.txt": "./images/a.jpg"}
    root = write_files(
        "images/a.jpg images/b.jpg", files | {"labels/a.txt": NUT_ROW, "labels/b.txt": NUT_ROW}
    )
    assert summarize(read_dataset(root)) == {"a.jpg": "nut train"}


def test_label_file_without_an_image_is_reported_as_missing(write_files):
    root = write_files(
        IMAGES, LABELS | {"data.yaml": NAMES + SPLITS, "labels/val/missing.txt": NUT_ROW}
    )
    assert [path.stem for path in read_labels(root).paths if not path.exists()] == ["missing"]


def test_manifest_reads_labels_in_unconventional_directories(write_files, summarize):
    files = {"txt/train/a.txt": NUT_ROW, "txt/val/b.txt": BOLT_ROW, "data.yaml": NAMES + SPLITS}
    assert summarize(read_dataset(write_files(IMAGES, files))) == EXPECTED


def test_any_label_directory_is_paired_by_relative_path(write_files):
    root = write_files(
        "images/x/1.jpg images/y/1.jpg", {"txt/x/1.txt": NUT_ROW, "txt/y/1.txt": BOLT_ROW}
    )
    samples = read_dataset(root).samples
    assert [(s.path.parent.name, *s.tags) for s in samples] == [("x", "0"), ("y", "1")]


def test_each_directory_has_a_separate_class_order(write_files, summarize):
    files = {"x/a.txt": NUT_ROW, "x/classes.txt": "nut\nbolt", "y/b.txt": NUT_ROW}
    files |= {"y/classes.txt": "bolt\nnut", "z/c.txt": NUT_ROW, "z/data.yaml": "names: [washer]"}
    dataset = read_dataset(write_files("x/a.jpg y/b.jpg z/c.jpg", files))
    assert summarize(dataset) == {"a.jpg": "nut", "b.jpg": "bolt", "c.jpg": "washer"}
    assert len(set(dataset.class_ids.values())) == 3


@pytest.mark.parametrize("names", ["a\n\nc\n", "a\r\r\nb\r\r\nc\r\r\n", "0 a\n1 b\n2 c", "a\rb\rc"])
def test_class_index_is_the_line_number(write_files, names):
    root = write_files("a.jpg", {"a.txt": "2 .5 .5 .5 .5", "classes.txt": names})
    assert read_dataset(root).samples[0].tags == {"c"}


@pytest.mark.parametrize(
    "rows",
    [
        "0,0.5,0.5,0.5,0.5",
        "0, 0.5, 0.5, 0.5, 0.5",
        "0;0,5;0,5;0,5;0,5",
        "0 0,5 0,5 0,5 0,5",
        "# exported\n\nhex nut 0.5 0.5 0.5 0.5",
        NUT_ROW + NUT_ROW,
        "0 0.5 0.5 0.5 0.5 0.93",
        "0 0.5 0.5 0.5 0.5 7",
        "0 0.5 0.5 0.5 0.5 0.93 2",
        "0 0.5 0.5 0.5 0.5 0.3 0.3 2",
        "0 0.5 0.5 0.5 0.5 0.3 0.3 2 0 0 0",
        "0 0.5 0.5 0.5 0.5 0.3 0.3 0.98",
        "0 0.5 0.25 0.75 0.5 0.5 0.75 0.25 0.5",
        "0 0.25 0.25 0.75 0.25 0.5 0.75",
    ],
)
def test_row_variants_give_the_same_box(write_files, rows):
    (sample,) = read_dataset(
        write_files("a.jpg", {"a.txt": rows, "classes.txt": "hex nut"})
    ).samples
    assert [(box.class_name, *box.xyxy) for box in sample.boxes] == [("hex nut", 10, 5, 30, 15)]


@pytest.mark.parametrize(
    ("row", "kpt_shape", "expected"),
    [
        ("0 .7 .7 .2 .2 .65 .75 .75 .65 0 0", "", (24, 12, 32, 16)),
        ("0 .7 .7 .2 .2 .65 .75 .9 .75 .65 .4", "", (24, 12, 32, 16)),
        ("0 .5 .5 .5 .5 .3 .3 .7 .4 .4 .7 .6 .6", "[4, 2]", (10, 5, 30, 15)),
        ("0 .5 .5 .5 .5 .3 .3 .7 .4 .4 .7 .6 .6", "[]", (12, 6, 28, 14)),
        ("0 .4 .4 .6 .4 .6 .6 .4 .6", "", (16, 8, 24, 12)),
        ("0 .8 .8 .9 .8 .85 .85 .9 .9 .8 .9", "", (32, 16, 36, 18)),
    ],
)
def test_keypoints_are_distinguished_from_polygons(write_files, row, kpt_shape, expected):
    root = write_files("a.jpg", {"a.txt": row, "data.yaml": f"{NAMES}kpt_shape: {kpt_shape}"})
    assert read_dataset(root).samples[0].boxes[0].xyxy == pytest.approx(expected)


def test_label_stem_takes_precedence_over_a_file_name(write_files, summarize):
    files = {"a.jpg.txt": NUT_ROW, "a.txt": BOLT_ROW, "b.jpg.txt": BOLT_ROW}
    dataset = read_dataset(write_files("a.jpg a.jpg.png b.jpg", files))
    assert summarize(dataset) == {"a.jpg": "1", "a.jpg.png": "0", "b.jpg": "1"}


def test_darknet_lists_give_splits(write_files, summarize):
    files = {"obj/a.txt": NUT_ROW, "obj/b.txt": BOLT_ROW, "obj.names": "nut\nbolt"}
    files |= {"train.txt": "data/obj/a.jpg", "2007_val.txt": "/home/x/obj/b.jpg"}
    assert summarize(read_dataset(write_files("obj/a.jpg obj/b.jpg", files))) == EXPECTED


def test_renamed_upload_is_matched_and_scaled(write_files):
    root = write_files(
        ["photos/hex nut (1).jpg"], {"export/labels/0fe1d2c3-hex_nut_1.txt": NUT_ROW}
    )
    (sample,) = read_dataset(root / "export", ReadOptions(images=root / "photos")).samples
    assert (sample.path.name, sample.boxes[0].xyxy) == ("hex nut (1).jpg", (10, 5, 30, 15))


@pytest.mark.parametrize(
    ("files", "value"),
    [
        ({"v1/a.txt": NUT_ROW, "v2/a.txt": BOLT_ROW}, "v2/a.txt"),
        ({"a.txt": BOLT_ROW, "classes.txt": "nut\n\nbolt"}, "classes.txt"),
        ({"a.txt": NUT_ROW, "x/classes.txt": "nut", "y/classes.txt": "bolt"}, "y/classes.txt"),
        ({"a.txt": NUT_ROW, "data.yaml": "nc: 2\nnames: [nut bolt]"}, "nc=2"),
        ({"a.txt": BOLT_ROW, "data.yaml": "nc: 1"}, "data.yaml"),
        ({"a.txt": NUT_ROW, "v1.yaml": NAMES, "v2.yaml": "names: [x]"}, "v2.yaml"),
        ({"a.txt": "0 0.5 0.5 0.5 0.5 0.9 1"}, "a.txt:1"),
        ({"a.txt": "0 0.5 0.5 0.5 0.5 -37.5"}, "a.txt:1"),
        ({"a.txt": "0 0.5 0.5 0.5 0.5 90"}, "a.txt:1"),
        ({"a.txt": "0 0.93 0.5 0.5 0.5 0.5"}, "a.txt:1"),
        ({"a.txt": "0 0.5 0.5 0.5 0.5 0.3 0.3 0.7 0.4 0.4 0.7 0.6 0.6"}, "kpt_shape"),
        ({"a.txt": "washer 0.5 0.5 0.5 0.5", "classes.txt": "nut"}, "a.txt:1"),
    ],
)
def test_ambiguous_input_is_rejected(write_files, files, value):
    with pytest.raises(FoveateError, match=value):
        read_dataset(write_files("a.jpg", files))


def test_reserved_names_are_not_classes(write_files, summarize):
    ignored, background, nut = (f"{index} .5 .5 .5 .5\n" for index in range(3))
    files = {"a.txt": ignored + nut, "b.txt": ignored, "c.txt": background}
    files["classes.txt"] = "__ignore__\n_background_\nnut"
    dataset = read_dataset(write_files("a.jpg b.jpg c.jpg", files))
    assert summarize(dataset) == {"a.jpg": "nut", "c.jpg": ""}
    assert (dataset.classes, dataset.class_ids) == (("nut",), {"nut": 2})
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 0]


@pytest.mark.parametrize(
    "files",
    [
        {"TrainImages.txt": "a.jpg", "vallist.txt": "b.jpg"},
        {"train.csv": "img,label\na.jpg,a.txt", "val.csv": "b.jpg,b.txt"},
        {"splits.csv": "image,split\na.jpg,train\nb.jpg,val"},
        {"train_val_split.txt": "a train\nb val"},
    ],
)
def test_split_list_variants(write_files, summarize, files):
    labels = {"labels/a.txt": NUT_ROW, "labels/b.txt": BOLT_ROW, "classes.txt": "nut\nbolt"}
    assert (
        summarize(read_dataset(write_files("images/a.jpg images/b.jpg", labels | files)))
        == EXPECTED
    )


def test_each_row_is_a_box_or_a_polygon(write_files):
    files = {"labels/a.txt": NUT_ROW + "1 0 0 0.5 0 0.25 1\n", "data.yaml": "names: [no, 007]"}
    (sample,) = read_dataset(write_files("images/a.jpg", files)).samples
    assert sample.boxes == (Box("no", (10, 5, 30, 15)), Box("007", (0, 0, 20, 20)))


def test_boxes_are_scaled_by_the_size_after_exif_orientation(write_files):
    root = write_files(files={"a.txt": NUT_ROW})
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(root / "a.jpg", exif=exif)
    assert read_dataset(root).samples[0].boxes == (Box("0", (5, 10, 15, 30)),)


def test_empty_label_file_is_a_negative_and_missing_one_is_unlabelled(write_files):
    files = {
        "a.txt": NUT_ROW,
        "b.txt": "",
        "d.txt": NUT_ROW,
        "d.jpg": "broken",
        "classes.txt": "cat\n",
    }
    dataset = read_dataset(write_files("a.jpg b.jpg c.jpg", files))
    assert {s.path.stem: s.tags for s in dataset.samples} == {
        "a": {"cat"},
        "b": set(),
        "d": {"cat"},
    }
    assert has_diagnostic(dataset, "negatives", "1")
    assert has_diagnostic(dataset, "label file", "(1): c.jpg")


def test_data_yaml_gives_splits_to_directories_with_any_name(write_files):
    files = {f"set/labels/{name}/1.txt": NUT_ROW for name in ("day", "night")}
    files["config/data.yaml"] = "path: ../set\ntrain: images/day\nval: images/night\nnames: {0: a}"
    root = write_files("set/images/day/1.jpg set/images/night/1.jpg", files)
    dataset = read_dataset(root / "config/data.yaml")
    assert [sample.splits for sample in dataset.samples] == [{"train"}, {"val"}]


def test_split_with_a_missing_path_is_reported(write_files):
    dataset = read_dataset(
        write_files("a.jpg", {"a.txt": NUT_ROW, "data.yaml": "val: missing\nnames: [a]"})
    )
    assert has_diagnostic(dataset, "data.yaml", "(1): val")


def test_label_file_is_not_paired_with_an_image_of_another_split(write_files):
    files = {"labels/train/1.txt": NUT_ROW, "labels/train/2.txt": NUT_ROW, "labels/val/1.txt": ""}
    dataset = read_dataset(write_files("images/train/2.jpg images/val/1.jpg", files))
    assert [sample.tags for sample in dataset.samples] == [{"0"}, set()]


@pytest.mark.parametrize(
    ("files", "subject", "value"),
    [
        ({"a.txt": NUT_ROW + "0 0.5 0.5\n"}, "a.txt:2", "2 numbers"),
        ({"a.txt": NUT_ROW + "cat 0.5 0.5 0.1 0.1\n"}, "a.txt:2", "'cat 0.5 0.5 0.1 0.1'"),
        ({"a.txt": "0 20 10 8 8\n"}, "a.txt:1", "0 and 1"),
        ({"a.txt": BOLT_ROW, "classes.txt": "cat"}, "a.txt:1", "class 1"),
        ({"a.txt": NUT_ROW, "data.yaml": "names: ["}, "data.yaml", "YAML"),
    ],
)
def test_invalid_file_error_names_the_location_and_value(write_files, files, subject, value):
    assert_rejected(write_files("a.jpg b.jpg", files), subject, value)
