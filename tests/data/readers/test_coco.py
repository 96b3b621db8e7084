"""COCO JSON: ids, geometry, categories and splits."""

import gzip
import json

import pytest
from label_files import assert_rejected

from foveate.data.checks.boxes import align_boxes_to_images, find_box_problems
from foveate.data.dataset import Box
from foveate.data.read import ReadOptions, read_dataset, read_labels
from foveate.errors import FoveateError


def make_pets_coco(*annotations):
    categories = [{"id": 90, "name": "dog"}, {"id": 1, "name": "cat"}, {"id": 7, "name": "owl"}]
    images = [{"id": 5, "file_name": "a.jpg", "width": 40, "height": 20}]
    boxes = [{"image_id": 5, "category_id": 1, "bbox": [1, 2, 3, 4]} | a for a in annotations]
    return json.dumps({"images": images, "annotations": boxes, "categories": categories})


def make_coco(annotations, file_names=("a.jpg",), categories=({"id": 1, "name": "nut"},)):
    images = [{"id": index, "file_name": name} for index, name in enumerate(file_names)]
    rows = [{"image_id": 0, "category_id": 1} | annotation for annotation in annotations]
    return json.dumps({"images": images, "annotations": rows, "categories": categories})


def test_category_ids_are_kept_and_crowd_is_a_positive(write_files):
    text = make_pets_coco({}, {"category_id": 90, "iscrowd": 1})
    dataset = read_dataset(write_files("a.jpg", {"labels.json": text}))
    assert dataset.classes == ("cat", "owl", "dog")
    assert dataset.class_ids == {"cat": 1, "owl": 7, "dog": 90}
    (sample,) = dataset.samples
    assert (sample.id, sample.size, sample.tags) == (5, (40, 20), {"cat", "dog"})
    assert sample.boxes == (Box("cat", (1, 2, 4, 6)), Box("dog", (1, 2, 4, 6), crowd=True))


def test_string_ids_nan_and_numeric_names_are_accepted(write_files):
    text = make_pets_coco(
        {"image_id": "5", "category_id": "1", "area": float("nan"), "iscrowd": 0.0}
    )
    (sample,) = read_dataset(write_files("a.jpg", {"a.json": text.replace('"cat"', "17")})).samples
    assert sample.boxes == (Box("17", (1, 2, 4, 6)),)


def test_official_layout_resolves_images_per_split(write_files):
    files = {
        f"annotations/instances_{split}2017.json": make_pets_coco({}) for split in ("train", "val")
    }
    files["annotations/person_keypoints_val2017.json"] = make_pets_coco({})
    dataset = read_dataset(write_files("train2017/a.jpg val2017/a.jpg", files))
    splits = [(sample.path.parent.name, *sample.splits) for sample in dataset.samples]
    assert splits == [("train2017", "train"), ("val2017", "val")]


def test_labels_are_read_without_images(write_files):
    root = write_files(
        "far/a.jpg", {"near/labels.json.gz": gzip.compress(make_pets_coco({}).encode())}
    )
    file = root / "near/labels.json.gz"
    assert len(read_labels(file).samples[0].boxes) == 1
    with pytest.raises(FoveateError, match="--images"):
        read_dataset(file)
    assert len(read_dataset(file, ReadOptions(images=root / "far"))) == 1


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"segmentation": [[2, 3, 9, 3, 9, 5], [20, 8, 22, 8, 21, 12]]}, (2, 3, 22, 12)),
        ({"bbox": [0, 0, 0, 0], "segmentation": [2, 3, 9, 3, 9, 5]}, (2, 3, 9, 5)),
        ({"bbox": None, "segmentation": [[[2, 3], [9, 3], [9, 5]]]}, (2, 3, 9, 5)),
        ({"segmentation": {"size": [20, 40], "counts": [43, 2, 18, 2, 735]}}, (2, 3, 4, 5)),
        ({"segmentation": {"size": [4, 4], "counts": "52203"}}, (1, 1, 3, 3)),
        ({"bbox": [10, 8, 12, 4], "attributes": {"rotation": 270}}, (14, 4, 18, 16)),
        ({"bbox": [10, 8, 12, 4], "attributes": {"rotation": 0}}, (10, 8, 22, 12)),
        (
            {
                "bbox": [1, 1, 2, 8],
                "attributes": {"rotation": 90},
                "segmentation": {"size": [4, 4], "counts": "52203"},
            },
            (1, 1, 3, 9),
        ),
    ],
)
def test_geometry_gives_the_enclosing_box(write_files, annotation, expected):
    (sample,) = read_dataset(write_files("a.jpg", {"c.json": make_coco([annotation])})).samples
    assert sample.boxes[0].xyxy == pytest.approx(expected)


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [0.5, 0.5, 0.75, 1]},
        {"segmentation": [[0.1, 0.1, 0.5, 0.1, 0.5, 0.9]]},
        {"segmentation": [[1, 2, 3]]},
        {"segmentation": {"size": [2, 2], "counts": [9, 9]}},
        {"bbox": [1, 2, 3, 4], "attributes": {"rotation": "left"}},
    ],
)
def test_invalid_geometry_is_rejected(write_files, annotation):
    with pytest.raises(FoveateError):
        read_dataset(write_files("a.jpg", {"c.json": make_coco([annotation])}))


def test_normalized_boxes_of_one_image_are_reported_and_excluded(write_files):
    annotations = [{"bbox": [1, 2, 9, 9]}, {"image_id": 1, "bbox": [0.1, 0.2, 0.3, 0.4]}]
    root = write_files("a.jpg b.jpg", {"c.json": make_coco(annotations, ["a.jpg", "b.jpg"])})
    dataset = read_dataset(root)
    assert [problem.kind for problem in find_box_problems(dataset)] == ["box-normalized"]
    assert align_boxes_to_images(dataset).paths == [root / "a.jpg"]


@pytest.mark.parametrize(
    ("category", "expected"),
    [
        ({"name": "parts", "supercategory": "none"}, {"nut": 1}),
        ({"name": "_background_"}, {"nut": 1}),
        ({"name": "bolt", "supercategory": "none"}, {"bolt": 0, "nut": 1}),
        ({"name": "parts", "supercategory": "parts"}, {"parts": 0, "nut": 1}),
    ],
)
def test_only_unannotated_root_and_reserved_categories_are_dropped(write_files, category, expected):
    categories = [{"id": 0} | category, {"id": 1, "name": "nut", "supercategory": "parts"}]
    text = make_coco([{"bbox": [1, 2, 3, 4]}], categories=categories)
    assert read_dataset(write_files("a.jpg", {"c.json": text})).class_ids == expected


def test_image_listed_twice_keeps_each_object_once(write_files):
    annotations = [{"bbox": [0, 0, 10, 10]}, {"image_id": 1, "bbox": [0, 1, 10, 10]}]
    annotations.append({"image_id": 1, "bbox": [20, 0, 10, 10]})
    dataset = read_dataset(write_files("a.jpg", {"c.json": make_coco(annotations, ["a.jpg"] * 2)}))
    assert [box.xyxy for box in dataset.samples[0].boxes] == [(0, 0, 10, 10), (20, 0, 30, 10)]


def test_two_uploads_with_one_original_name_stay_missing(write_files):
    text = make_coco(
        [{"bbox": [1, 2, 3, 4]}], ["00000aaa-a.jpg", "00000bbb-a.jpg", "00000ccc-b.jpg"]
    )
    paths = read_labels(write_files("a.jpg b.jpg", {"c.json": text})).paths
    assert [path.name for path in paths if path.exists()] == ["b.jpg"]


def test_image_directories_give_splits_to_one_coco_file(write_files, summarize):
    text = make_coco([{"bbox": [1, 2, 3, 4]}], ["a.jpg", "b.jpg"])
    dataset = read_dataset(write_files("train/a.jpg test/b.jpg", {"c.json": text}))
    assert summarize(dataset) == {"a.jpg": "nut train", "b.jpg": "test"}


def test_name_under_two_supercategories_is_two_classes(write_files):
    leaves = [("other", "animal"), ("other", "vehicle"), ("bus", "vehicle")]
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": i, "name": n, "supercategory": s} for i, (n, s) in enumerate(leaves)],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}],
    }
    dataset = read_dataset(write_files("a.jpg", {"labels.json": json.dumps(document)}))
    assert dataset.classes == ("animal/other", "vehicle/other", "bus")
    assert dataset.samples[0].tags == {"vehicle/other"}


@pytest.mark.parametrize(
    ("files", "subject", "value"),
    [
        ({"a.json": make_pets_coco({"category_id": 2})}, "a.json, annotations[0]", "category_id 2"),
        ({"a.json": make_pets_coco({"bbox": [1, 2]})}, "a.json, annotations[0]", "bbox of 2"),
        ({"a.json": make_pets_coco({}).replace("owl", "")}, "a.json, categories[2]", "name"),
        (
            {"a.json": make_pets_coco({"bbox": [1, 2, 3, float("nan")]})},
            "a.json, annotations[0]",
            "nan",
        ),
        ({"a.json": make_pets_coco({}).replace("90", "7")}, "a.json, categories[2]", "'dog' (7)"),
        ({"a.json": make_pets_coco({})[:-9]}, "a.json", "truncated"),
    ],
)
def test_invalid_file_error_names_the_location_and_value(write_files, files, subject, value):
    assert_rejected(write_files("a.jpg b.jpg", files), subject, value)
