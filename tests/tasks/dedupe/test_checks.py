"""The dedupe task's checks that candidates are consistent with the ground truth and the model."""

import pytest
from dedupe_data import CATEGORY_NAMES, create_coco_documents, write_json, write_yolo

import foveate
from foveate import FoveateError


@pytest.fixture
def documents():
    """COCO ground truth for 30 images, and COCO results for them."""
    return create_coco_documents(30)


@pytest.fixture
def train_deduper(tmp_path):
    def train(targets, results, **options):
        return foveate.train(
            "dedupe",
            write_json(tmp_path / "targets.json", targets),
            candidates=write_json(tmp_path / "results.json", results),
            out=tmp_path / "model",
            settings={"removal.method": "nms"},
            **options,
        )

    return train


@pytest.mark.parametrize(
    ("corrupt_row", "expected"),
    [
        (lambda r, x, y, w, h: {"bbox": [x, y, x + w, y + h]}, "x1, y1, x2, y2"),
        (lambda r, x, y, w, h: {"bbox": [x + w / 2, y + h / 2, w, h]}, "cent(re|er) x"),
        (lambda r, x, y, w, h: {"bbox": [x / 1000, y / 800, w / 1000, h / 800]}, r"0\.\.1"),
        (lambda r, *_: {"image_id": r["image_id"] % 30 + 1}, "image ids"),
        (lambda r, *_: {"category_id": {1: 7, 7: 1, 90: 90}[r["category_id"]]}, "'tie'"),
    ],
    ids=["xyxy", "cxcywh", "normalized", "shifted image ids", "swapped class ids"],
)
def test_inconsistent_candidates_are_rejected(corrupt_row, expected, documents, train_deduper):
    targets, results = documents
    with pytest.raises(FoveateError, match=expected):
        train_deduper(targets, [row | corrupt_row(row, *row["bbox"]) for row in results])


def test_warning_only_for_candidates_after_nms(documents, train_deduper, capsys):
    targets, results = documents
    train_deduper(targets, results)
    assert "box_nms_thresh" not in capsys.readouterr().err
    suppressed = [r | {"score": 0.9} for r in targets["annotations"] if r["category_id"] == 7]
    train_deduper(targets, suppressed, overwrite=True)
    assert "box_nms_thresh" in capsys.readouterr().err


def test_images_may_lack_candidates_or_targets(documents, train_deduper):
    targets, results = documents
    targets["annotations"] = [row for row in targets["annotations"] if row["image_id"] > 3]
    model = train_deduper(targets, [row for row in results if row["image_id"] not in (1, 5, 6)])
    assert model.evaluate_validation().to_json()["pictures"] == 30


def test_prediction_rejects_xyxy_boxes_outside_image(deduper, documents, tmp_path):
    targets, results = documents
    rows = [r | {"bbox": [x, y, x + w, y + h]} for r in results for x, y, w, h in [r["bbox"]]]
    candidates_path = write_json(tmp_path / "results.json", rows)
    with pytest.raises(FoveateError, match=r"outside.*\[x, y, width, height\]") as error:
        deduper.predict_candidates(candidates_path, write_json(tmp_path / "images.json", targets))
    assert error.value.subject == candidates_path


def test_validation_candidates_are_checked(documents, train_deduper, tmp_path):
    targets, results = documents
    validation = targets | {"images": targets["images"][15:]}
    validation["annotations"] = [row for row in targets["annotations"] if row["image_id"] > 15]
    targets["images"] = targets["images"][:15]
    targets["annotations"] = [row for row in targets["annotations"] if row["image_id"] <= 15]
    shifted_ids = {image_id: 16 + image_id % 15 for image_id in range(16, 31)}
    rows = [r | {"image_id": shifted_ids.get(r["image_id"], r["image_id"])} for r in results]
    with pytest.raises(FoveateError, match=r"val\.json.*image ids"):
        train_deduper(targets, rows, val=write_json(tmp_path / "val.json", validation))


def test_warning_counts_images_without_candidates(documents, train_deduper, capsys):
    targets, results = documents
    train_deduper(targets, [row for row in results if row["image_id"] <= 15])
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert any("15 of 30" in warning for warning in warnings)


def test_prediction_rejects_class_ids_that_may_be_off_by_one(
    documents, train_deduper, tmp_path, capsys
):
    targets, results = documents
    new_ids = {1: 1, 7: 2, 90: 3}
    yolo_rows = [row for row in results if row["category_id"] != 1]
    yolo_directory = write_yolo(tmp_path / "yolo", targets, yolo_rows)
    targets["categories"] = [
        {"id": new_ids[old_id], "name": n} for old_id, n in CATEGORY_NAMES.items()
    ]
    for row in (*targets["annotations"], *results):
        row["category_id"] = new_ids[row["category_id"]]
    model, image_list = train_deduper(targets, results), tmp_path / "targets.json"
    zero_based_rows = [row | {"category_id": row["category_id"] - 1} for row in results]
    for candidates in (write_json(tmp_path / "zero_based.json", zero_based_rows), yolo_directory):
        with pytest.raises(FoveateError, match=r"1 to 3.*classes\.txt"):
            model.predict_candidates(candidates, image_list)

    (yolo_directory / "classes.txt").write_text("person\ntie\nkite\n")
    detections = model.predict_candidates(yolo_directory, image_list, threshold=0)
    assert {row["category_id"] for row in detections} == {2, 3}
    assert "1 = tie, 2 = kite" in capsys.readouterr().err


def test_evaluation_keeps_training_class_ids(deduper, documents, tmp_path):
    targets, results = documents
    candidates = write_json(tmp_path / "results.json", results)
    expected = deduper.evaluate(
        write_json(tmp_path / "labels.json", targets), candidates=candidates
    )
    for row in targets["annotations"]:
        row["category_id"] += 100
    for category in targets["categories"]:
        category["id"] += 100
    actual = deduper.evaluate(write_json(tmp_path / "shifted.json", targets), candidates=candidates)
    assert actual.to_json() == expected.to_json()
