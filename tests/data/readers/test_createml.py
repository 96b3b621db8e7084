"""CreateML JSON."""

import json

import pytest
from label_files import make_createml

from foveate.data.read import read_dataset


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": make_createml(["a.jpg", "b.jpg"])},
        {"x.json": make_createml(["a.jpg", "b.jpg"], "imagefilename", "annotation")},
        {"a.json": make_createml(["renamed.jpg"]), "b.json": make_createml(["b.jpg"])},
    ],
)
def test_coordinates_are_center_and_size(write_files, files):
    dataset = read_dataset(write_files("a.jpg b.jpg", files))
    assert [sample.boxes[0].xyxy for sample in dataset.samples] == [(10, 5, 30, 15)] * 2


def test_class_can_be_named_data(write_files):
    box = {"label": "data", "coordinates": {"x": 20, "y": 10, "width": 4, "height": 4}}
    text = json.dumps([{"image": "a.jpg", "annotations": [box]}])
    assert read_dataset(write_files("a.jpg", {"labels.json": text})).classes == ("data",)
