"""Reading candidates, and joining them to the images and classes of a data set."""

import numpy as np
import pytest
from dedupe_data import (
    CATEGORY_NAMES,
    IMAGE_SIZE,
    create_coco_documents,
    write_json,
    write_voc,
    write_yolo,
)

from foveate import FoveateError
from foveate.data.inputs import _attach_candidates
from foveate.data.read import open_dataset


@pytest.fixture
def documents():
    """COCO ground truth for 30 images, and COCO results for them."""
    return create_coco_documents(30)


def join_files(labels_path, candidates_path):
    """Return the class names and the boxes of all joined candidates."""
    labels = open_dataset(labels_path, labels_only=True)
    [dataset] = _attach_candidates(candidates_path, [labels], labels)
    candidates = [sample.candidates for sample in dataset.samples]
    names = [dataset.class_id_map.names[i] for image in candidates for i in image.class_ids]
    return names, np.vstack([image.boxes for image in candidates])


def join_documents(directory, targets, results):
    labels_path = write_json(directory / "targets.json", targets)
    return join_files(labels_path, write_json(directory / "results.json", results))


def permute_ids(targets, results):
    """Return a COCO document with scores, whose image and category ids differ from `targets`."""
    new_ids = dict(zip(CATEGORY_NAMES, [1, 7, 90], strict=True))
    return {
        "images": [image | {"id": 31 - image["id"]} for image in targets["images"]],
        "categories": [
            {"id": new_ids[old_id], "name": name} for old_id, name in CATEGORY_NAMES.items()
        ],
        "annotations": [
            row | {"image_id": 31 - row["image_id"], "category_id": new_ids[row["category_id"]]}
            for row in results
        ],
    }


@pytest.mark.parametrize(
    "layout", ["full coco", "yolo candidates", "voc labels", "yolo labels", "both yolo", "stem ids"]
)
def test_all_layouts_give_same_candidates(layout, documents, tmp_path):
    targets, results = documents
    labels_path = write_json(tmp_path / "targets.json", targets)
    candidates_path = write_json(tmp_path / "results.json", results)
    expected_names, expected_boxes = join_files(labels_path, candidates_path)
    if layout in ("full coco", "voc labels", "yolo labels"):
        write_json(candidates_path, permute_ids(targets, results))
    if layout == "stem ids":
        images = [image | {"file_name": f"p{image['id']:04}.jpg"} for image in targets["images"]]
        write_json(labels_path, targets | {"images": images})
        write_json(candidates_path, [r | {"image_id": f"p{r['image_id']:04}"} for r in results])
    if layout in ("yolo candidates", "both yolo"):
        candidates_path = write_yolo(tmp_path / "results", targets, results)
    if layout == "voc labels":
        labels_path = write_voc(tmp_path / "voc", targets)
    if layout in ("yolo labels", "both yolo"):
        labels_path = write_yolo(tmp_path / "yolo", targets, targets["annotations"])
        (labels_path / "classes.txt").write_text("person\ntie\nkite\n")
        expected_boxes = expected_boxes / np.tile(IMAGE_SIZE, 2)
    names, boxes = join_files(labels_path, candidates_path)
    assert names == expected_names
    np.testing.assert_allclose(boxes, expected_boxes, rtol=1e-5)


@pytest.mark.parametrize("first_id", [0, 1])
def test_class_ids_index_sorted_voc_classes(first_id, documents, tmp_path):
    targets, results = documents
    classes = sorted(CATEGORY_NAMES.values())
    rows = [
        r | {"category_id": first_id + classes.index(CATEGORY_NAMES[r["category_id"]])}
        for r in results
    ]
    labels_path = write_voc(tmp_path / "voc", targets)
    names, _ = join_files(labels_path, write_json(tmp_path / "results.json", rows))
    assert names == [CATEGORY_NAMES[row["category_id"]] for row in results]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"image_id": 999}, "image id 999"),
        ({"category_id": 5}, "class id 5"),
        ({"score": float("nan")}, "NaN"),
        ({"bbox": [1, 2, float("inf"), 4]}, "infinity"),
        ({"bbox": [1, 2, -3, 4]}, "negative"),
        ({"score": 87}, "0..1"),
        ({"score": None}, "score"),
        ({"bbox": [1, 2, 3]}, "bbox"),
    ],
)
def test_error_locates_invalid_row(fields, expected, documents, tmp_path):
    targets, results = documents
    results[6] |= fields
    with pytest.raises(FoveateError) as error:
        join_documents(tmp_path, targets, results)
    assert error.value.subject.endswith("results.json, row 7")
    assert expected in error.value.cause


def test_error_locates_yolo_row_without_confidence(documents, tmp_path):
    targets, _ = documents
    directory = write_yolo(tmp_path / "results", targets, targets["annotations"])
    with pytest.raises(FoveateError, match="confidence") as error:
        join_files(write_json(tmp_path / "targets.json", targets), directory)
    assert error.value.subject.endswith("0001.txt:1")


def test_integer_ids_are_joined_as_stems_if_all_match(documents, tmp_path):
    targets, results = documents
    _, expected = join_documents(tmp_path, targets, results)
    images = [image | {"file_name": f"{image['id'] + 10}.jpg"} for image in targets["images"]]
    rows = [row | {"image_id": row["image_id"] + 10} for row in results]
    _, boxes = join_documents(tmp_path, targets | {"images": images}, rows)
    assert np.array_equal(boxes, expected)


def test_image_id_with_two_file_names_is_rejected(documents, tmp_path):
    targets, results = documents
    rows = [row | {"file_name": f"{row['image_id']:04}.jpg"} for row in results]
    rows[1]["file_name"] = "other.jpg"
    with pytest.raises(FoveateError, match="file_name") as error:
        join_documents(tmp_path, targets, rows)
    assert error.value.subject.endswith("results.json, row 2")


def test_image_may_be_named_like_class_list(documents, tmp_path):
    targets, results = documents
    targets["images"][0]["file_name"] = "shelf_labels.jpg"
    labels_path = write_json(tmp_path / "targets.json", targets)
    names, _ = join_files(labels_path, write_yolo(tmp_path / "results", targets, results))
    assert sorted(names) == sorted(CATEGORY_NAMES[row["category_id"]] for row in results)
