import csv
import json

import pytest
import torch
from detect_data import CATEGORY_IDS, assert_detects_exactly, draw_objects, write_detect_dataset
from PIL import Image
from torch.testing import assert_close

import foveate
from foveate import FoveateError

THREE_OBJECTS = [
    ("square", [10, 12, 40, 40]),
    ("disc", [100, 8, 36, 36]),
    ("disc", [96, 70, 44, 44]),
]
OBJECT_GRID = [
    (list(CATEGORY_IDS)[(x + y) % 2], [20 + 83 * x, 15 + 71 * y, 34, 34])
    for x in range(8)
    for y in range(6)
]


def test_detector_generalizes_to_new_images(detector, detect_test_labels):
    metrics = detector.evaluate(detect_test_labels).to_json()
    assert metrics["AP50"] > 0.9
    assert metrics["VOC_AP"] == pytest.approx(metrics["AP50"], abs=0.02)
    assert metrics["duplicates"] < 0.1
    assert {"AP_small", "AP_medium"} <= metrics.keys()
    assert metrics["classes"].keys() == CATEGORY_IDS.keys()


def test_boxes_are_in_pixels_of_the_upright_original(detector, tmp_path):
    image, exif = draw_objects(THREE_OBJECTS).resize((800, 600)), Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif)
    result = detector.predict(tmp_path / "rotated.jpg")
    assert (result.width, result.height, result.counts) == (800, 600, {"disc": 2, "square": 1})
    assert_detects_exactly(result, [(name, [5 * x for x in box]) for name, box in THREE_OBJECTS])


@pytest.mark.parametrize("size", [(160, 120), (1, 1), (3000, 7)])
def test_empty_image_of_any_shape_has_no_objects(detector, size):
    assert detector.predict(draw_objects([], size)).objects == []


def test_each_object_lists_the_others_that_it_attended_to(detector):
    image = draw_objects(THREE_OBJECTS)
    result = detector.predict(image)
    assert any(detection.attended for detection in result.objects)
    for index, detection in enumerate(result.objects):
        weights = [attention.weight for attention in detection.attended]
        assert weights == sorted(weights, reverse=True)
        assert sum(weights) <= 1.001
        assert {attention.index for attention in detection.attended} <= {0, 1, 2} - {index}
    assert result.draw(focus=0).tobytes() != result.draw().tobytes() != image.tobytes()


def test_tiles_detect_each_object_of_a_large_image_once(detector):
    result = detector.tiled(140).predict(draw_objects(OBJECT_GRID, (700, 450)))
    assert_detects_exactly(result, OBJECT_GRID)
    assert all(a.index < 48 for detection in result.objects for a in detection.attended)


def test_far_larger_scene_is_tiled_without_a_flag(detector):
    image = draw_objects(OBJECT_GRID, (700, 450))
    assert_detects_exactly(result := detector.predict(image), OBJECT_GRID)
    glance_result = detector.with_max_glimpses(0).predict(image)
    assert result.windows and not glance_result.windows
    assert len(glance_result.objects) < len(OBJECT_GRID) / 2


def test_usual_scene_in_more_pixels_is_not_tiled(detector):
    assert detector.predict(draw_objects(THREE_OBJECTS).resize((800, 600))).windows == []


def test_eval_command_tiles_like_the_model(run_cli, detector, detector_directory, tmp_path):
    labels = write_detect_dataset(tmp_path, 3, seed=2)
    metrics = json.loads(run_cli("eval", detector_directory, labels, "--tile=100", "--json")[1])
    assert metrics["AP"] == detector.tiled(100).evaluate(labels).to_json()["AP"]
    assert metrics["mean_glimpse_count"] == 4


def test_too_small_a_tile_is_rejected(detector):
    with pytest.raises(FoveateError) as raised:
        detector.tiled(63)
    assert raised.value.subject == "--tile 63"


@pytest.mark.parametrize("tile_size", [None, 100])
def test_evaluation_scores_the_boxes_that_prediction_returns(detector, tmp_path, tile_size):
    model = detector.tiled(tile_size) if tile_size else detector
    _, error_analysis, _ = model.evaluate_split(write_detect_dataset(tmp_path, 5, seed=2))
    for result, detections in zip(
        model.predict(error_analysis.paths), error_analysis.detections, strict=True
    ):
        kept = detections.above(model.thresholds["disc"])
        assert [x.name for x in result.objects] == [model.classes[i] for i in kept.labels]
        boxes = torch.tensor([x.box for x in result.objects]).view(-1, 4)
        assert_close(boxes, kept.boxes, atol=0.02, rtol=0)
        assert_close(
            torch.tensor([x.score for x in result.objects]), kept.scores, atol=1e-3, rtol=0
        )


def test_command_writes_coco_results_with_the_users_ids(
    run_cli, detector_directory, detect_test_labels, tmp_path
):
    output_path, directory = tmp_path / "results.json", detect_test_labels.parent
    options = "--images", detect_test_labels, "--out", output_path
    assert run_cli("predict", detector_directory, directory / "p1.png", *options)[0] == 0
    row = json.loads(output_path.read_text())[0]
    target = json.loads(detect_test_labels.read_text())["annotations"][0]
    assert (row["image_id"], row["category_id"]) == (target["image_id"], target["category_id"])
    assert row["bbox"] == pytest.approx(target["bbox"], abs=8)
    assert run_cli("predict", detector_directory, directory, "--out", detect_test_labels)[0] == 2


def test_coco_results_use_the_given_category_ids_and_keep_other_json_files(
    run_cli, detector_directory, detect_test_labels, tmp_path
):
    document, output_path = json.loads(detect_test_labels.read_text()), tmp_path / "results.json"
    document["categories"] = [{"id": 41, "name": "Square"}, {"id": 42, "name": "disc"}]
    (tmp_path / "coco.json").write_text(json.dumps(document))
    arguments = "predict", detector_directory, detect_test_labels.parent, "--out", output_path
    assert run_cli(*arguments, "--images", tmp_path / "coco.json")[0] == 0
    assert {row["category_id"] for row in json.loads(output_path.read_text())} == {41, 42}
    output_path.write_text('[{"image": "a.png", "annotations": [{"label": "disc", "score": 1}]}]')
    assert run_cli(*arguments)[0] == 2


def test_command_counts_draws_and_evaluates(
    run_cli, detector_directory, detect_test_labels, tmp_path
):
    draw_objects(THREE_OBJECTS).save(tmp_path / "three.png")
    options = "--json", "--out", tmp_path / "counts.csv", "--draw", tmp_path
    _, stdout, _ = run_cli("predict", detector_directory, tmp_path / "three.png", *options)
    assert json.loads(stdout).keys() >= {"image", "width", "height", "objects"}
    [row] = csv.DictReader((tmp_path / "counts.csv").read_text("utf-8-sig").splitlines())
    assert (row["disc"], row["square"]) == ("2", "1")
    assert (tmp_path / "three.foveate.jpg").exists()
    _, stdout, _ = run_cli("eval", detector_directory, detect_test_labels)
    assert all(text in stdout for text in ("AP small", "VOC07 AP", "disc", "(selected)"))


@pytest.mark.parametrize("preset", ["paper", "paper-fpn", "paper-deformable"])
def test_paper_presets_train_and_save_their_resnet(preset, tmp_path):
    settings = {
        "backbone": {"name": "resnet18.a1_in1k", "sizes": [64]},
        "proposals.count": 12,
        "head": {"width": 32, "heads": 2},
        "removal.method": "network",
        "training.epochs": 1,
    }
    labels, image = write_detect_dataset(tmp_path, 4), draw_objects(THREE_OBJECTS)
    model = foveate.train("detect", labels, out=tmp_path / "m", preset=preset, settings=settings)
    expected = model.predict(image, threshold=0)
    assert expected.objects
    assert foveate.load(tmp_path / "m").predict(image, threshold=0) == expected
