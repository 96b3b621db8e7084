"""Pascal VOC: coordinates, difficult objects and split lists."""

import math

import pytest
from label_files import BNDBOX, assert_rejected, make_voc

from foveate.data.read import read_dataset


def make_voc_objects(*objects):
    template = (
        "<object><name>{}</name>{}<bndbox>"
        "<xmin>{}</xmin><ymin>1</ymin><xmax>40</xmax><ymax>20</ymax></bndbox></object>"
    )
    body = "".join(template.format(name, extra, xmin) for name, xmin, extra in objects)
    return f"<annotation><filename>stale.jpg</filename>{body}</annotation>"


def test_coordinates_are_one_based_and_may_be_decimals(write_files):
    xml = make_voc_objects(("cat", 1, ""), ("cat", 0, ""), ("cat", 8.5, ""))
    (sample,) = read_dataset(write_files("a.jpg", {"a.xml": xml})).samples
    assert [box.xyxy for box in sample.boxes] == [(0, 0, 40, 20)] * 2 + [(7.5, 0, 40, 20)]


def test_class_with_only_difficult_boxes_is_unknown(write_files):
    difficult = "<difficult>1</difficult>"
    xml = make_voc_objects(("cat", 1, ""), ("cat", 1, difficult), ("dog", 1, difficult))
    (sample,) = read_dataset(write_files("a.jpg", {"a.xml": xml})).samples
    assert (sample.tags, sample.unknown_tags) == ({"cat"}, {"dog"})


def test_splits_come_from_image_sets_but_not_from_class_lists(write_files):
    lists = {"train": "a\n", "trainval": "a\n", "train_train": "a 1\n"}
    files = {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    files["Annotations/a.xml"] = make_voc_objects(("train", 1, ""))
    root = write_files("JPEGImages/a.JPG SegmentationClass/a.png", files)
    for source in (root, root / "Annotations"):
        (sample,) = read_dataset(source).samples
        assert (sample.path.name, sample.splits) == ("a.JPG", {"train", "trainval"})


@pytest.mark.parametrize(
    ("list_name", "line"),
    [
        ("ImageSets/Main/{}.txt", "{}.xml"),
        ("ImageSets/Main/{}.txt", "D:\\voc\\JPEGImages\\{}.JPG"),
        ("ImageSets/Main/nut_{}.txt", "{}  1"),
        ("ImageSets/{}.txt", "{}"),
        ("ImageSets/Segmentation/{}.txt", "{}"),
        ("{}_list.txt", "./JPEGImages/{0}.jpg ./Annotations/{0}.xml"),
    ],
)
@pytest.mark.parametrize("stems", [("a", "b"), ("v1.2", "v1.3"), ("img 1", "img 0")])
def test_split_list_variants(write_files, summarize, list_name, line, stems):
    files = {f"Annotations/{stem}.xml": make_voc() for stem in stems}
    for split, stem in zip(("train", "test"), stems, strict=True):
        files[list_name.format(split)] = line.format(stem) + "\r\n"
    dataset = read_dataset(write_files([f"JPEGImages/{stem}.jpg" for stem in stems], files))
    assert summarize(dataset) == {f"{stems[0]}.jpg": "nut train", f"{stems[1]}.jpg": "nut test"}


def test_split_lists_distinguish_equal_stems(write_files):
    files = {f"Annotations/{site}/1.xml": make_voc() for site in "xy"}
    files |= {"ImageSets/Main/train.txt": "x/1", "ImageSets/Main/test.txt": "y/1"}
    dataset = read_dataset(write_files("JPEGImages/x/1.jpg JPEGImages/y/1.jpg", files))
    assert [sample.splits for sample in dataset.samples] == [{"train"}, {"test"}]


def test_one_version_of_the_annotations_is_read(write_files, summarize):
    files = {"Annotations/a.xml": make_voc(), "Annotations_old/a.xml": make_voc("bolt")}
    dataset = read_dataset(write_files("JPEGImages/a.jpg", files))
    assert (dataset.classes, summarize(dataset)) == (("nut",), {"a.jpg": "nut"})


@pytest.mark.parametrize(
    "geometry",
    [
        "<robndbox><cx>20</cx><cy>10</cy><w>20</w><h>10</h>"
        f"<angle>{math.pi / 2}</angle></robndbox>",
        BNDBOX + "<attributes><attribute><name>rotation</name><value>90.0</value>"
        "</attribute></attributes>",
        "<polygon><x1>15</x1><y1>0</y1><x2>25</x2><y2>9</y2><x3>16</x3><y3>20</y3></polygon>",
    ],
)
def test_geometry_gives_the_enclosing_box(write_files, geometry):
    (sample,) = read_dataset(write_files("a.jpg", {"a.xml": make_voc(geometry=geometry)})).samples
    assert sample.boxes[0].xyxy == pytest.approx((15, 0, 25, 20))


@pytest.mark.parametrize(
    ("files", "subject", "value"),
    [
        ({"a.xml": make_voc_objects(("cat", "wide", ""))}, "a.xml", "<bndbox/xmin> is 'wide'"),
        ({"a.xml": make_voc_objects(("", 1, ""))}, "a.xml", "<name>"),
        ({"a.xml": make_voc_objects(), "b.xml": ""}, "b.xml", "XML"),
    ],
)
def test_invalid_file_error_names_the_location_and_value(write_files, files, subject, value):
    assert_rejected(write_files("a.jpg b.jpg", files), subject, value)


def test_annotations_without_objects_are_rejected(write_files):
    root = write_files("a.jpg b.jpg", {"a.xml": make_voc_objects()})
    assert_rejected(root, root, "no labels")
