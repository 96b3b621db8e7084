"""Models that a release saved load and predict as they did in that release."""

import json
import shutil
from functools import partial

import dedupe_data
import pytest
import tag_data
from saved_predictions import copy_everyday_in_float, flatten_json, predict_fixture

import foveate

MODEL_NAMES = "tag", "tag-16-bit", "classify", "detect", "dedupe"


def assert_predictions_match(model_directory, directory):
    """Every recorded value must hold. Later releases may add keys."""
    expected = flatten_json(json.loads((directory / "expected.json").read_text()))
    actual = flatten_json(predict_fixture(foveate.load(model_directory, device="cpu"), directory))
    assert expected["/predictions/length"] > 0
    for key, value in expected.items():
        if isinstance(value, float):
            value = pytest.approx(value, rel=1e-4, abs=1e-4)
        assert actual[key] == value, key


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_format_1_model_predicts_the_same(fixture_root, name):
    assert_predictions_match(fixture_root / name / "model", fixture_root / name)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_format_1_model_predicts_the_same_after_saving_again(fixture_root, name, tmp_path):
    foveate.load(fixture_root / name / "model", device="cpu").save(tmp_path / "model")
    assert_predictions_match(tmp_path / "model", fixture_root / name)


def test_everyday_predicts_the_same(fixture_root, tmp_path):
    assert_predictions_match(copy_everyday_in_float(tmp_path / "model"), fixture_root / "everyday")


def test_format_1_tagger_enrolls_a_tag_and_warns_without_negatives(run_cli, fixture_root, tmp_path):
    directory = fixture_root / "tag" / "model"
    data = tag_data.write_new_tags(tmp_path / "new", ["triangle"], 9)
    arguments = "enroll", directory, data, "--out", tmp_path / "model", "--overwrite"
    status, _, stderr = run_cli(*arguments)
    assert status == 0 and "Warning: triangle" in stderr
    (data / "square").mkdir()
    for index in range(9):
        tag_data.draw_tag_image((12 * index, 9 * index)).save(data / "square" / f"{index}.png")
    status, _, stderr = run_cli(*arguments)
    assert status == 0 and "Warning: triangle" not in stderr
    model = foveate.load(directory, device="cpu")
    enrolled = foveate.load(tmp_path / "model", device="cpu")
    images = tag_data.draw_new_tag_image("triangle", 100)[0], tag_data.draw_tag_image((15, 70))
    positive, negative = (enrolled.predict(image).scores for image in images)
    assert positive.pop("triangle") > enrolled.thresholds["triangle"] > negative.pop("triangle")
    assert [positive, negative] == [model.predict(image).scores for image in images]
    enrolled.enroll(remove="triangle").save(tmp_path / "restored")
    assert_predictions_match(tmp_path / "restored", fixture_root / "tag")


def test_resume_accepts_a_format_1_tagger_whose_defaults_have_changed(fixture_root, tmp_path):
    directory = shutil.copytree(fixture_root / "tag" / "model", tmp_path / "model")
    labels = tag_data.write_tag_dataset(tmp_path / "data", 60)
    resume = partial(foveate.train, "tag", labels, out=directory, resume=True)
    settings = tag_data.TAG_SETTINGS | {"attention.width": 16}
    assert resume(settings=settings).settings.attention.steps == 5
    with pytest.raises(foveate.FoveateError, match="other data or settings"):
        resume(settings=settings | {"attention.steps": 3})


def test_resume_accepts_a_finished_format_1_model(fixture_root, tmp_path):
    directory = shutil.copytree(fixture_root / "dedupe" / "model", tmp_path / "model")
    labels, candidates = dedupe_data.write_coco(tmp_path / "data", 120)
    settings = dedupe_data.DEDUPE_SETTINGS | {"removal.method": "network"}
    resume = partial(foveate.train, "dedupe", labels, candidates=candidates, out=directory)
    for overrides in ({"jitter": 0.1}, {"fold_count": 4}):  # Format 1 had only the first.
        with pytest.raises(foveate.FoveateError, match="other data or settings"):
            resume(settings=settings | overrides, resume=True)
    expected = foveate.load(directory).with_thresholds(target_recall=0.8).thresholds
    assert resume(settings=settings, resume=True, target_recall=0.8).thresholds == expected
    assert resume(settings=settings, resume=True).thresholds == expected
