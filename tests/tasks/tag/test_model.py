from itertools import islice

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from tag_data import BACKGROUND, HEIGHT, SHAPE_SIZE, TAG_SETTINGS, WIDTH, draw_tag_image

import foveate
from foveate.engine.predictor import PredictionFailure

CORNERS = {"square": (15, 70), "disc": (110, 10)}


def test_tagger_learns_the_shapes(tagger, tag_test_labels):
    evaluation = tagger.evaluate(tag_test_labels)
    assert evaluation.mean_ap == pytest.approx(1)
    assert evaluation.at_thresholds["OF1"] > 0.95
    assert tagger.predict(draw_tag_image()).labels == []


def test_recurrent_attention_learns_the_shapes_and_logs_its_policy(
    tag_labels, tag_test_labels, tmp_path
):
    settings = TAG_SETTINGS | {"attention.steps": 5, "training.weight_decay": 0.05}
    tagger = foveate.train("tag", tag_labels, out=tmp_path, settings=settings)
    assert tagger.evaluate(tag_test_labels).mean_ap == pytest.approx(1)
    first, *_, last = tagger.history["training"]
    assert last["reward"] > first["reward"]
    assert last["entropy"] < first["entropy"]


def test_region_of_each_tag_is_on_its_object_and_determines_its_score(tagger):
    image = draw_tag_image(**CORNERS)
    labels = {label.name: label for label in tagger.predict(image).labels}

    def predict_masked(box, name):
        masked = image.copy()
        ImageDraw.Draw(masked).rectangle(box, BACKGROUND)
        return tagger.predict(masked).scores[name]

    for name, other in (("square", "disc"), ("disc", "square")):
        (x, y), (x1, y1, x2, y2) = labels[name].point, labels[name].box
        left, top = CORNERS[name]
        assert x1 <= x <= x2 and y1 <= y <= y2
        assert left - 7 <= x <= left + SHAPE_SIZE + 7 and top - 5 <= y <= top + SHAPE_SIZE + 5
        assert predict_masked(labels[name].box, name) < predict_masked(labels[other].box, name)


def test_file_image_array_and_rotated_file_give_the_same_result(tagger, tmp_path):
    image, exif = draw_tag_image(**CORNERS), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "upright.png")
    image.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    sources = [image, np.array(image), tmp_path / "upright.png", tmp_path / "rotated.png"]
    results = [tagger.predict(source) for source in sources]
    assert all(result.labels == results[0].labels for result in results)
    assert {result.draw().size for result in results} == {(WIDTH, HEIGHT)}
    assert results[0].draw() != image == draw_tag_image(**CORNERS)


def test_infinite_stream_may_contain_failures_and_reuse_its_buffer(tagger):
    def generate_frames():
        yield "missing.png"
        buffer = np.array(draw_tag_image())
        while True:
            for name, corner in CORNERS.items():
                buffer[:] = draw_tag_image(**{name: corner})
                yield buffer

    failure, *results = islice(tagger.predict(generate_frames()), 5)
    assert isinstance(failure, PredictionFailure) and "missing.png" in failure.error
    assert [result.labels[0].name for result in results] == ["square", "disc"] * 2


def test_target_recall_refits_the_thresholds_of_a_saved_model(train_tiny, tmp_path):
    train_tiny({"training.epochs": 1, "training.learning_rate": 1e-5, "policy.kind": "random"})
    model = foveate.load(tmp_path / "model")
    low, high = (model.with_thresholds(target_recall=target) for target in (0.2, 1))
    assert high.evaluate_validation().at_thresholds["OR"] == 1
    assert 0.2 <= low.evaluate_validation().at_thresholds["OR"] < 1
    low.save(tmp_path / "low")
    assert foveate.load(tmp_path / "low").thresholds == low.thresholds != high.thresholds


def test_file_in_two_class_directories_is_one_image_with_both_tags(tagger, tmp_path):
    for name, corner in CORNERS.items():
        (tmp_path / name).mkdir()
        draw_tag_image(**{name: corner}).save(tmp_path / name / "single.png")
        draw_tag_image(**CORNERS).save(tmp_path / name / "both.png")
    evaluation = tagger.evaluate(tmp_path)
    assert (evaluation.image_count, evaluation.at_thresholds["OF1"]) == (3, 1)
