"""A detector learns to visit the windows of objects that its glance cannot resolve."""

import json

import pytest
import torch
from detect_data import (
    CATEGORY_IDS,
    LARGE_SCENE_SIZE,
    SMALL_OBJECT_SETTINGS,
    assert_detects_exactly,
    assert_same_objects,
    draw_objects,
    write_small_object_dataset,
    write_triangle_dataset,
)
from torch.testing import assert_close

import foveate
from foveate.engine.trainer import Trainer
from foveate.nn import Candidates, Truth
from foveate.tasks.detect.glimpse_training import compute_detection_quality, select_min_score

WINDOW_COUNT = 20
# The first object crosses the right edge of the first window, and the second that of the image.
OBJECTS = [("disc", [118, 40, 20, 20]), ("square", [490, 300, 22, 22])]


@pytest.fixture(scope="module")
def glimpse_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("small-objects")
    labels = write_small_object_dataset(root / "training", 64)
    foveate.train("detect", labels, out=root / "model", settings=SMALL_OBJECT_SETTINGS)
    return root / "model"


@pytest.fixture(scope="module")
def glimpse_detector(glimpse_directory):
    return foveate.load(glimpse_directory)


@pytest.fixture(scope="module")
def held_out_labels(tmp_path_factory):
    return write_small_object_dataset(tmp_path_factory.mktemp("held-out"), 12, seed=1)


def test_few_windows_find_what_the_glance_misses(run_cli, glimpse_directory, held_out_labels):
    metrics, glance_metrics = (
        json.loads(run_cli("eval", glimpse_directory, held_out_labels, "--json", *flags)[1])
        for flags in ([], ["--max-glimpses=0"])
    )
    assert metrics["AP50"] > 0.9
    assert metrics["AP"] > glance_metrics["AP"] + 0.2
    assert glance_metrics["mean_glimpse_count"] == 0
    assert 0 < metrics["mean_glimpse_count"] < WINDOW_COUNT / 3


def test_object_that_a_window_cuts_is_detected_once(glimpse_detector):
    assert_detects_exactly(
        glimpse_detector.predict(draw_objects(OBJECTS, LARGE_SCENE_SIZE)), OBJECTS
    )


def test_windows_contain_the_objects_and_obey_the_budget(glimpse_detector):
    image = draw_objects(OBJECTS, LARGE_SCENE_SIZE)
    windows = glimpse_detector.predict(image).to_json()["windows"]
    for _, (x, y, width, height) in OBJECTS:
        assert any(
            a <= x and b <= y and x + width <= c and y + height <= d for a, b, c, d in windows
        )
    assert glimpse_detector.with_max_glimpses(1).predict(image).windows == windows[:1]


@pytest.mark.parametrize("size", [LARGE_SCENE_SIZE, (1, 1), (3000, 7)])
def test_empty_image_of_any_shape_has_no_objects(glimpse_detector, size):
    assert glimpse_detector.predict(draw_objects([], size)).objects == []


def test_evaluation_scores_the_boxes_that_prediction_returns(glimpse_detector, held_out_labels):
    _, error_analysis, _ = glimpse_detector.evaluate_split(held_out_labels)
    for path, detections in zip(error_analysis.paths, error_analysis.detections, strict=True):
        boxes = torch.tensor([x.box for x in glimpse_detector.predict(path).objects]).view(-1, 4)
        assert_close(boxes, detections.above(glimpse_detector.threshold).boxes, atol=0.02, rtol=0)


def test_resume_after_the_glimpse_stages_gives_the_same_model(tmp_path, monkeypatch):
    labels = write_small_object_dataset(tmp_path / "data", 14)
    settings = SMALL_OBJECT_SETTINGS | {"training.epochs": 1, "glimpses.steps": 3}
    foveate.train("detect", labels, out=tmp_path / "expected", settings=settings)
    options, run_stage = {"out": tmp_path / "resumed", "settings": settings}, Trainer.run_stage

    def run_and_interrupt(trainer, stage):
        checkpoint = run_stage(trainer, stage)
        if stage.name == "merging":
            raise KeyboardInterrupt
        return checkpoint

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_stage", run_and_interrupt)
        foveate.train("detect", labels, **options)
    foveate.train("detect", labels, resume=True, **options)
    expected = (tmp_path / "expected/model.json").read_text()
    assert (tmp_path / "resumed/model.json").read_text() == expected


def test_expired_time_limit_leaves_an_undertrained_model_that_predicts(tmp_path):
    labels = write_small_object_dataset(tmp_path / "data", 14)
    options = {"out": tmp_path / "model", "settings": SMALL_OBJECT_SETTINGS, "time_limit": 0.01}
    glimpse_detector = foveate.train("detect", labels, **options)
    assert glimpse_detector.describe_undertraining()
    assert glimpse_detector.predict(draw_objects(OBJECTS, LARGE_SCENE_SIZE)).windows


def test_quality_needs_a_confident_tight_box_of_the_class():
    boxes = torch.tensor([[0.0, 0, 10, 10]]) + 20 * torch.arange(4)[:, None]
    targets = Truth.plain(boxes, torch.zeros(4, dtype=torch.long))
    candidate_boxes = boxes - torch.tensor([0.0, 0, 0, 3]) * (torch.arange(4) == 1)[:, None]
    scores, labels = torch.tensor([0.9, 0.9, 0.25, 0.9]), torch.tensor([0, 0, 0, 1])
    quality = compute_detection_quality(Candidates(candidate_boxes, scores, labels), targets)
    assert quality.tolist() == pytest.approx([1, 0.5, 0.5, 0])


@pytest.mark.parametrize(
    ("scores", "rewards", "expected"),
    [
        ([-9.0, -8, -7, 0], [0.0, 0, 0, 1], 0),
        ([-9.0, -8, -7, 0], [0.0, 1, 0, 1], -8),
        ([0.0, 0.1, 0.2, 0.3], [0.0, 0, 0, 1], 0),
        ([-9.0, -8, -7, 0], [0.0, 0, 0, 0], torch.finfo().min),
    ],
    ids=["informed policy", "reward at a low score", "blind policy", "no reward"],
)
def test_min_score_forgoes_little_reward(scores, rewards, expected):
    assert select_min_score(torch.tensor(scores), torch.tensor(rewards), 0.1) == expected


def test_enrolled_class_is_found_in_windows_that_the_policy_skips(glimpse_detector, tmp_path):
    labels = write_triangle_dataset(tmp_path, image_size=LARGE_SCENE_SIZE, sizes=(24, 32))
    objects = [("square", [40, 40, 20, 20]), ("triangle", [420, 300, 28, 28])]
    model, image = glimpse_detector.enroll(labels), draw_objects(objects, LARGE_SCENE_SIZE)
    expected, actual = (x.predict(image, threshold=0) for x in (glimpse_detector, model))
    assert len(actual.windows) > len(expected.windows)
    assert_same_objects(actual, expected, ["square"])
    assert_detects_exactly(model.enroll(remove=CATEGORY_IDS).predict(image), objects[1:])
