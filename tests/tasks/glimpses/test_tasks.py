"""Both tasks learn, from image-level labels, a subject that only a glimpse can resolve."""

import json
from functools import cache

import numpy as np
import pytest
from glimpse_data import (
    CLASS_NAMES,
    GLIMPSE_SETTINGS,
    SCENE_SIZE,
    SUBJECT_SIZE,
    draw_scene,
    write_scenes,
)
from PIL import Image
from tiny_runs import read_weights

import foveate
from foveate.models.backbone import Backbone
from foveate.onnx_export.onnx_file import OnnxFile

TASK_SETTINGS = {
    "tag": GLIMPSE_SETTINGS,
    "classify": GLIMPSE_SETTINGS
    | {
        "backbone": {"sizes": [28], "precision": "int8"},
        "attention.glance_size": 28,
        "glimpses.glance_sizes": [84],
        "glimpses.size": 56,
    },
}
both_tasks = pytest.mark.parametrize("task", TASK_SETTINGS)


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root / "training", 110), write_scenes(root / "test", 30, first_seed=1000)
    return root


@pytest.fixture(scope="module")
def train_model(scene_directory):
    def train_task(task, directory, settings=None, **options):
        settings = TASK_SETTINGS[task] | (settings or {})
        return foveate.train(
            task, scene_directory / "training", out=directory, settings=settings, **options
        )

    return train_task


@pytest.fixture(scope="module")
def get_directory(scene_directory, train_model):
    @cache
    def train_once(task):
        train_model(task, scene_directory / task, device="cpu")
        return scene_directory / task

    return train_once


@both_tasks
def test_glimpses_are_selected_and_beat_the_glance(task, get_directory, scene_directory, run_cli):
    output = json.loads(run_cli("eval", get_directory(task), scene_directory / "test", "--json")[1])
    name, (glance, *_, last) = {"tag": "mAP", "classify": "accuracy"}[task], output["budgets"]
    assert glance[name] < 0.8 and last[name] == output[name] > 0.9
    assert glance["mean_glimpse_count"] == 0 < output["mean_glimpse_count"]
    _, stdout, _ = run_cli(
        "eval", get_directory(task), scene_directory / "test", "--json", "--max-glimpses=0"
    )
    assert json.loads(stdout)[name] == pytest.approx(glance[name])


@both_tasks
def test_result_depends_on_neither_the_batch_nor_the_cache(
    task, get_directory, scene_directory, device
):
    model = foveate.load(get_directory(task), device=device)
    paths = sorted((scene_directory / "test").rglob("*.png"))
    results = list(model.predict(paths))
    for path, result in zip(paths[::6], results[::6], strict=True):
        single_result = model.predict(path)
        assert single_result.windows == result.windows
        assert single_result.scores == pytest.approx(result.scores, abs=0.01)
    mean_count = np.mean([len(result.windows) for result in results])
    assert model.evaluate(scene_directory / "test").mean_glimpse_count == pytest.approx(mean_count)


@both_tasks
def test_budget_limits_a_copy_and_is_saved(task, get_directory, tmp_path):
    model, (image, _) = foveate.load(get_directory(task)), draw_scene("vertical", 2000)
    model.with_max_glimpses(0).save(tmp_path / "glance")
    result = foveate.load(tmp_path / "glance").predict(image)
    assert result.windows == [] and result.draw()
    assert (
        model.predict(image).windows[:1] == model.with_max_glimpses(1).predict(image).windows != []
    )
    assert len(model.with_max_glimpses(10_000).predict(image).windows) >= 1


def test_only_the_windows_of_the_result_are_encoded(get_directory, scene_directory, monkeypatch):
    model, batch_sizes, forward = foveate.load(get_directory("tag")), [], Backbone.forward

    def record_batch(self, images, *arguments):
        batch_sizes.append(len(images))
        return forward(self, images, *arguments)

    monkeypatch.setattr(Backbone, "forward", record_batch)
    results = list(model.predict(scene_directory / "test"))
    assert sum(batch_sizes) == sum(1 + len(result.windows) for result in results)
    assert len(batch_sizes) < len(results)


@pytest.mark.parametrize("zoom", [1, 3])
def test_label_is_located_in_its_window_in_pixels_of_the_original(get_directory, zoom):
    model, errors = foveate.load(get_directory("tag")), []
    for seed in range(3000, 3010):
        image, center = draw_scene(CLASS_NAMES[seed % 2], seed)
        image = image.resize([zoom * length for length in SCENE_SIZE], Image.Resampling.NEAREST)
        label = model.predict(image, threshold=0).labels[0]
        assert label.box[0] <= label.point[0] <= label.box[2]
        errors.append(np.abs(np.divide(label.point, zoom) - center).max())
    assert np.median(errors) < 14  # A patch of the glance is 39 px wide.


def test_single_pass_is_kept_where_glimpses_gain_nothing(tmp_path, capsys):
    for seed in range(110):
        name = ("dark", "bright")[seed % 2]
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        image = draw_scene("vertical", seed)[0].point(
            lambda x, seed=seed: x // 2 + 127 * (seed % 2)
        )
        image.save(tmp_path / "data" / name / f"{seed}.jpg")
    foveate.train("tag", tmp_path / "data", out=tmp_path / "default", settings=GLIMPSE_SETTINGS)
    assert "Trying glimpses" not in capsys.readouterr().err  # The single pass is nearly perfect.
    settings = GLIMPSE_SETTINGS | {"glimpses.max_baseline_metric": 1.0}
    model = foveate.train("tag", tmp_path / "data", out=tmp_path / "model", settings=settings)
    assert "Selected: a single pass" in capsys.readouterr().err
    assert model.predict(image).windows == []
    assert "budgets" in model.evaluate(tmp_path / "data").to_json()


def test_interrupted_search_resumes_to_the_same_weights(
    get_directory, train_model, interrupt_training, tmp_path
):
    with interrupt_training(checkpoint_count=7):
        train_model("tag", tmp_path / "model", device="cpu")
    assert (tmp_path / "model" / "windows-1.checkpoint").exists()
    train_model("tag", tmp_path / "model", device="cpu", resume=True)
    assert read_weights(tmp_path / "model") == read_weights(get_directory("tag"))


def test_always_is_refused_for_images_without_spare_pixels(train_tiny):
    with pytest.raises(foveate.FoveateError) as raised:
        train_tiny({"glimpses.mode": "always"})
    assert "glimpses.mode" in raised.value.subject


def test_max_glimpses_is_refused_for_dedupe(run_cli, get_tiny_run, scene_directory):
    arguments = get_tiny_run("dedupe").directory, scene_directory / "test", "--max-glimpses=1"
    status, _, stderr = run_cli("predict", *arguments)
    assert status == 2 and "--max-glimpses" in stderr


def test_classifier_enrolls_classes_through_its_glimpses(get_directory, scene_directory, tmp_path):
    for seed in range(4000, 4010):
        name = CLASS_NAMES[seed % 2]
        (tmp_path / "new" / name[0]).mkdir(parents=True, exist_ok=True)
        draw_scene(name, seed)[0].save(tmp_path / "new" / name[0] / f"{seed}.png")
    model = foveate.load(get_directory("classify")).enroll(tmp_path / "new", replace=True)
    model.save(tmp_path / "model")
    results = foveate.load(tmp_path / "model").predict(scene_directory / "test" / "vertical")
    assert np.mean([result.top_class == "v" for result in results]) > 0.8


@pytest.mark.slow
@both_tasks
def test_exported_loop_takes_the_same_windows(task, get_directory, scene_directory, tmp_path):
    paths = sorted((scene_directory / "test").rglob("*.png"))[::5]
    foveate.export(get_directory(task), tmp_path / "model.onnx", check_on=paths)
    model, file = foveate.load(get_directory(task), device="cpu"), OnnxFile(tmp_path / "model.onnx")
    outputs = file.run({"pictures": np.stack([file.load_image(path) for path in paths])})
    for windows, result in zip(outputs["windows"], model.predict(paths), strict=True):
        taken_windows = windows[windows[:, 2] > 0] * (SCENE_SIZE * 2)
        np.testing.assert_allclose(taken_windows, np.reshape(result.windows, (-1, 4)), atol=0.1)


@pytest.fixture(scope="module")
def enrolled_tagger_directory(get_directory, scene_directory):
    """The tagger, whose tag `vertical` is replaced by an enrolled tag."""
    data = write_scenes(scene_directory / "examples", 20, first_seed=4000)
    model = foveate.load(get_directory("tag"), device="cpu").enroll(data, remove=["vertical"])
    model.save(scene_directory / "enrolled")
    return scene_directory / "enrolled"


def test_tagger_enrolls_a_tag_through_its_glimpses(
    get_directory, enrolled_tagger_directory, scene_directory
):
    directories = get_directory("tag"), enrolled_tagger_directory
    model, enrolled = (foveate.load(directory, device="cpu") for directory in directories)
    scenes = [draw_scene("vertical", seed) for seed in range(5000, 5006)]
    distances = []
    for image, center in scenes:
        expected, result = model.predict(image), enrolled.predict(image, threshold=0)
        assert result.windows == expected.windows
        assert result.scores["horizontal"] == expected.scores["horizontal"]
        [point] = [label.point for label in result.labels if label.name == "vertical"]
        distances.append(np.abs(np.subtract(point, center)).max())
    assert np.median(distances) < SUBJECT_SIZE
    glance_ap, glimpse_ap = (
        x.evaluate(scene_directory / "test").classes["vertical"].ap
        for x in (enrolled.with_max_glimpses(0), enrolled)
    )
    assert glimpse_ap > 0.9 > glance_ap


@pytest.mark.slow
def test_exported_loop_scores_an_enrolled_tag(enrolled_tagger_directory, scene_directory, tmp_path):
    path = next((scene_directory / "test" / "vertical").iterdir())
    foveate.export(enrolled_tagger_directory, tmp_path / "model.onnx", check_on=[path])
    file, model = OnnxFile(tmp_path / "model.onnx"), foveate.load(enrolled_tagger_directory)
    [scores] = file.run({"pictures": file.load_image(path)[None]})["scores"]
    np.testing.assert_allclose(scores, [*model.predict(path).scores.values()], atol=1e-4)
