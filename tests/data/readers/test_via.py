"""The JSON, project and CSV exports of VGG Image Annotator."""

import json
import math

import pytest
from label_files import THREE_IMAGES, format_csv, get_boxes, get_tags

from foveate.data.read import ReadOptions, read_dataset
from foveate.errors import FoveateError


def make_via_image(name, *regions, **file_attributes):
    regions = [{"shape_attributes": s, "region_attributes": a} for s, a in regions]
    return {"filename": name, "size": 9, "regions": regions, "file_attributes": file_attributes}


def export_via_json(images):
    return {"via.json": json.dumps({f"{image['filename']}9": image for image in images})}


def export_via_1_json(images):
    return export_via_json([i | {"regions": dict(enumerate(i["regions"]))} for i in images])


def export_via_project(images, **attributes):
    metadata = {image["filename"]: image for image in images}
    project = {"_via_settings": {}, "_via_img_metadata": metadata, "_via_attributes": attributes}
    return {"via.json": json.dumps(project)}


def export_via_csv(images):
    records = [
        {
            "#filename": image["filename"],
            "file_attributes": image["file_attributes"],
            "region_shape_attributes": region.get("shape_attributes", {}),
            "region_attributes": region.get("region_attributes", {}),
        }
        for image in images
        for region in image["regions"] or [{}]
    ]
    return {"via.csv": format_csv(records)}


VIA_EXPORTS = [export_via_json, export_via_1_json, export_via_project, export_via_csv]
RECTANGLE = {"name": "rect", "x": 1, "y": 2, "width": 3, "height": 4}


@pytest.mark.parametrize("export", VIA_EXPORTS)
def test_shapes_give_enclosing_boxes(write_files, export):
    ellipse = {"name": "ellipse", "cx": 10, "cy": 10, "rx": 4, "ry": 2, "theta": math.pi / 2}
    polygon = {
        "name": "polygon",
        "all_points_x": [1, 9, 4] * 20000,
        "all_points_y": [5, 2, 7] * 20000,
    }
    images = [
        make_via_image(
            "a.jpg",
            (RECTANGLE, {"class": "p", "pose": "left"}),
            ({"name": "circle", "cx": 9, "cy": 9, "r": 2}, {"class": {"q": True, "x": False}}),
            (ellipse, {"class": "r, s"}),
            (polygon, {"class": "t"}),
            split="test",
            caption="Four shapes",
        ),
        make_via_image("b.jpg"),
        make_via_image("c.jpg", (RECTANGLE, {}), ({"name": "point"}, {"class": "p"})),
    ]
    dataset = read_dataset(write_files(THREE_IMAGES, export(images)))
    expected = [("p", 1, 2, 4, 6), ("q", 7, 7, 11, 11), ("r, s", 8, 6, 12, 14), ("t", 1, 2, 9, 7)]
    assert get_boxes(dataset) == {"a": expected, "b": []}
    assert (dataset.classes, dataset.samples[0].splits) == (("p", "q", "r, s", "t"), {"test"})


@pytest.mark.parametrize("export", VIA_EXPORTS)
def test_file_attributes_give_tags(write_files, export):
    images = [make_via_image("a.jpg", animal="cat"), *map(make_via_image, ("b.jpg", "c.jpg"))]
    assert get_tags(read_dataset(write_files(THREE_IMAGES, export(images)))) == {"a": {"cat"}}


def test_regions_without_attributes_have_one_class(write_files):
    files = export_via_json([make_via_image("a.jpg", (RECTANGLE, {"name": ""}))])
    assert read_dataset(write_files(THREE_IMAGES, files)).classes == ("object",)


def test_project_names_numeric_options(write_files):
    images = [make_via_image("a.jpg", (RECTANGLE, {"kind": "1"}))]
    files = export_via_project(images, region={"kind": {"options": {"1": "cat"}}})
    assert read_dataset(write_files(THREE_IMAGES, files)).classes == ("cat",)


def test_ambiguous_attributes_need_label_columns(write_files):
    image = make_via_image("a.jpg", (RECTANGLE, {"animal": "cat", "pose": "left"}))
    root = write_files(THREE_IMAGES, export_via_json([image]))
    with pytest.raises(FoveateError):
        read_dataset(root)
    assert read_dataset(root, ReadOptions(label_columns=("Animal",))).classes == ("cat",)
