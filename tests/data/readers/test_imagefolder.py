"""Hugging Face imagefolder."""

import json

import pytest
from label_files import THREE_IMAGES, format_csv, get_boxes, get_tags

from foveate.data.read import read_dataset
from foveate.errors import FoveateError


def format_json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


METADATA_FORMATS = [("metadata.jsonl", format_json_lines), ("metadata.csv", format_csv)]


@pytest.mark.parametrize(("name", "serialize"), METADATA_FORMATS)
def test_metadata_is_read_at_any_depth(write_files, name, serialize):
    files = {
        f"train/0/{name}": serialize([{"file_name": "a.jpg", "labels": ["cat", "red fox"]}]),
        f"train/1/{name}": serialize(
            [{"file_name": "b.jpg", "labels": []}, {"file_name": "c.jpg", "labels": None}]
        ),
        f"validation/{name}": serialize([{"file_name": "x/d.jpg", "labels": ["cat"]}]),
        f"test/{name}": serialize([{"file_name": "e.jpg", "text": "a cat"}]),
    }
    images = "train/0/a.jpg train/1/b.jpg train/1/c.jpg validation/x/d.jpg test/e.jpg"
    dataset = read_dataset(write_files(images, files))
    assert get_tags(dataset) == {"a": {"cat", "red fox"}, "b": set(), "d": {"cat"}}
    assert [sample.splits for sample in dataset.samples] == [{"train"}, {"train"}, {"validation"}]


@pytest.mark.parametrize(("name", "serialize"), METADATA_FORMATS)
@pytest.mark.parametrize(
    ("objects", "no_objects"),
    [
        ({"bbox": [[2, 3, 20, 10]], "categories": ["cat"]}, {"bbox": [], "categories": []}),
        ({"id": [7], "area": [200], "bbox": [[2, 3, 20, 10]], "category": ["cat"]}, {}),
        ([{"bbox": [2, 3, 20, 10], "label": "cat", "segmentation": [[1, 2]]}], []),
        ([{"box": {"xmin": 2, "ymin": 3, "xmax": 22, "ymax": 13}, "name": "cat"}], []),
    ],
)
def test_objects_are_coco_boxes(write_files, name, serialize, objects, no_objects):
    records = [
        {"file_name": f"{stem}.jpg", "label": "indoor", "objects": image_objects}
        for stem, image_objects in zip("abc", (no_objects, objects, None), strict=True)
    ]
    dataset = read_dataset(write_files(THREE_IMAGES, {name: serialize(records)}))
    assert get_boxes(dataset) == {"a": [], "b": [("cat", 2, 3, 22, 13)]}


def test_boxes_that_fit_only_as_corners_are_corners(write_files):
    record = {"file_name": "a.jpg", "objects": {"bbox": [[25, 5, 38, 18]], "category": [4]}}
    dataset = read_dataset(
        write_files(THREE_IMAGES, {"metadata.jsonl": format_json_lines([record])})
    )
    assert get_boxes(dataset) == {"a": [("4", 25, 5, 38, 18)]}


def test_class_names_come_from_the_card(write_files):
    card = (
        "---\ndataset_info:\n  features:\n  - name: label\n    dtype:\n      class_label:\n"
        "        names:\n          '0': tench, Tinca\n          '1': NA\n---\n# Fish\n"
    )
    records = [{"file_name": f"{s}.jpg", "label": i} for i, s in enumerate("abc", -1)]
    files = {"README.md": card, "metadata.jsonl": format_json_lines(records)}
    assert get_tags(read_dataset(write_files(THREE_IMAGES, files))) == {
        "b": {"tench, Tinca"},
        "c": {"NA"},
    }


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": '{"file_name": "x/a.jpg", "text": "A cat, asleep"}'},
        {"metadata.jsonl": '{"file_name": "x/a.jpg", "label": "cat"}\n{"file_name": "y/b'},
        {"metadata.csv": "file_name,label\nx/a.jpg,cat", "new.csv": "image,label\na.jpg,dog"},
    ],
)
def test_metadata_without_usable_labels_is_rejected(write_files, files):
    with pytest.raises(FoveateError):
        read_dataset(write_files("x/a.jpg y/b.jpg", files))
