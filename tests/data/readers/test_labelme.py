"""LabelMe JSON."""

import json

import pytest
from label_files import THREE_IMAGES, assert_rejected, get_boxes

from foveate.data.read import read_dataset


def test_shapes_and_flags_are_read(write_files):
    shapes = [
        {"label": "a", "shape_type": "rectangle", "points": [[9, 8], [1, 2]]},
        {"label": "b", "shape_type": "circle", "points": [[10, 10], [13, 14]]},
        {"label": "c", "group_id": 1, "points": [[1, 1], [3, 1], [2, 2]]},
        {"label": "c", "group_id": 1, "points": [[6, 6], [8, 6], [7, 9]]},
        {"label": "d", "shape_type": "point", "points": [[1, 1]]},
    ]
    document = {"flags": {"wet": True, "dry": False}, "shapes": shapes, "imagePath": "..\\p\\x.jpg"}
    dataset = read_dataset(write_files("p/x.jpg", {"json/a.json": json.dumps(document)}))
    assert get_boxes(dataset)["x"] == [("a", 1, 2, 9, 8), ("b", 5, 5, 15, 15), ("c", 1, 1, 8, 9)]
    assert dataset.classes == ("a", "b", "c", "dry", "wet")


@pytest.mark.parametrize("sites", ["AB", "A"])
def test_image_path_selects_among_equal_file_names(write_files, sites):
    def format_document(site):
        shape = {"label": site, "shape_type": "rectangle", "points": [[1, 2], [9, 8]]}
        return json.dumps({"shapes": [shape], "imagePath": f"../../pics/{site}/001.jpg"})

    files = {f"json/{site}/001.json": format_document(site) for site in "AB"}
    dataset = read_dataset(write_files([f"pics/{site}/001.jpg" for site in sites], files))
    assert {s.path.parent.name: s.tags for s in dataset.samples} == {s: {s} for s in sites}


def test_reserved_labels_are_not_classes(write_files):
    def format_document(*labels):
        return json.dumps({"shapes": [{"label": n, "points": [[1, 2], [3, 4]]} for n in labels]})

    files = {
        "a.json": format_document("cat", "__ignore__"),
        "b.json": format_document("_background_"),
        "c.json": format_document("__ignore__"),
    }
    dataset = read_dataset(write_files(THREE_IMAGES, files))
    assert get_boxes(dataset) == {"a": [("cat", 1, 2, 3, 4)], "b": []}
    assert dataset.classes == ("cat",)


def test_corrupt_file_is_rejected(write_files):
    root = write_files("a.jpg b.jpg", {"a.json": '{"shapes": []}', "b.json": ""})
    assert_rejected(root, "b.json", "LabelMe")
