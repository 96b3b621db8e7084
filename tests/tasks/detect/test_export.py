from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import tiny_runs
import torch
from detect_data import (
    LARGE_SCENE_SIZE,
    SMALL_OBJECT_SETTINGS,
    draw_objects,
    write_detect_dataset,
    write_small_object_dataset,
    write_triangle_dataset,
)
from doc_examples import read_examples

import foveate
from foveate.data.sample_photos import load_sample_photo
from foveate.engine.settings import DEFAULT_BACKBONE
from foveate.models.precision import disable_bfloat16
from foveate.onnx_export.onnx_file import OnnxFile
from foveate.onnx_export.writer import write_onnx
from foveate.tasks.detect.export import DetectorExportWrapper

pytestmark = pytest.mark.slow

OBJECTS = [("square", [10, 10, 40, 40]), ("disc", [120, 50, 36, 36])]
GLIMPSE_SETTINGS = SMALL_OBJECT_SETTINGS | {
    "backbone.sizes": [64],
    "glimpses.steps": 2,
    "training.epochs": 1,
    "refit_epochs": 0,
}


def raise_class_logits(model):
    """Make a barely trained detector return boxes."""
    for level in model.network.proposer.levels:
        level.class_head.bias.data += 3


def train_glimpse_detector(root, settings):
    labels = write_small_object_dataset(root / "data", 10)
    options = {"out": root / "model", "settings": GLIMPSE_SETTINGS | settings, "device": "cpu"}
    raise_class_logits(model := foveate.train("detect", labels, **options))
    return model


@pytest.fixture(scope="module")
def glimpse_detector(tmp_path_factory):
    return train_glimpse_detector(
        tmp_path_factory.mktemp("glimpses"), {"removal.method": "network"}
    )


@pytest.fixture
def scene_path(tmp_path):
    """A photo, since the windows of a uniform background would have equal scores."""
    load_sample_photo("coffee").resize(LARGE_SCENE_SIZE).save(path := tmp_path / "scene.png")
    return path


def test_exported_file_detects_the_same_objects(detector, run_cli, detector_directory, tmp_path):
    draw_objects(OBJECTS, (200, 100)).save(image_path := tmp_path / "wide.png")
    path = tmp_path / "model.onnx"
    assert run_cli("export", detector_directory, "--out", path, "--check-on", image_path)[0] == 0
    exec(read_examples("export.md")[0], namespace := {})
    outputs, expected = namespace["run_model"](str(path), image_path), detector.predict(image_path)
    assert len(expected.objects) >= 2
    boxes = outputs["boxes"][outputs["kept"]] * ([200, 100] * 2)
    np.testing.assert_allclose(boxes, [x.box for x in expected.objects], atol=0.1)


def test_fast_preset_predicts_and_exports_without_relation_modules(tmp_path):
    labels, settings = write_detect_dataset(tmp_path / "data", 10), {"head.relations": [0, 0]}
    settings |= {"refit_epochs": 0, "training": {"epochs": 1, "min_epoch_steps": 8}}
    options = {"preset": "fast", "size": 64, "settings": settings}
    raise_class_logits(model := foveate.train("detect", labels, out=tmp_path / "m", **options))
    assert model.predict(tmp_path / "data" / "p3.png", threshold=0).objects[0].attended == []
    assert foveate.export(model, tmp_path / "model.onnx") < 0.01


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_transformer_windows_follow_the_image_shape(tmp_path, precision):
    request = tiny_runs.prepare_tiny_run("detect", tmp_path / "data")
    request["settings"] = request["settings"] | {"backbone.precision": precision}
    model = foveate.train(**request, out=tmp_path / "model", backbone=DEFAULT_BACKBONE)
    raise_class_logits(model)
    load_sample_photo("coffee").resize((4000, 20)).save(strip := tmp_path / "strip.png")
    assert 0 < foveate.export(model, tmp_path / "model.onnx", check_on=strip) < 0.01


def test_file_with_glimpses_visits_the_same_windows(glimpse_detector, scene_path, tmp_path):
    path = tmp_path / "model.onnx"
    assert foveate.export(glimpse_detector, path) < 0.01
    exec(read_examples("export.md")[0], namespace := {})
    outputs = namespace["run_model"](str(path), scene_path)
    expected, size = glimpse_detector.predict(scene_path, threshold=0), LARGE_SCENE_SIZE * 2
    assert outputs["window_counts"] == len(expected.windows) > 1
    np.testing.assert_allclose(outputs["windows"] * size, expected.windows, atol=0.1)
    np.testing.assert_allclose(outputs["boxes"][0] * size, expected.objects[0].box, atol=0.1)

    # Sides that are no multiples of the divisor give the same boxes in pixels as the padded image.
    file = OnnxFile(path)
    image = file.load_image(scene_path)[:-32, :-64]
    padded_image = np.pad(image, [(0, 32), (0, 64), (0, 0)], "edge")
    boxes, padded_boxes = (
        file.run({"pictures": x[None]})["boxes"] * (x.shape[1::-1] * 2)
        for x in (image, padded_image)
    )
    assert len(boxes)
    np.testing.assert_allclose(boxes, padded_boxes.clip(max=image.shape[1::-1] * 2), atol=0.01)


def test_int8_file_obeys_max_glimpses_and_stores_one_backbone(scene_path, tmp_path):
    settings = {"backbone.name": DEFAULT_BACKBONE, "backbone.precision": "int8"}
    model = train_glimpse_detector(tmp_path, settings | {"removal.method": "nms"})
    model.window_network.min_score.fill_(torch.finfo().min)
    wrapper, path = DetectorExportWrapper(model.with_max_glimpses(2)), tmp_path / "model.onnx"
    assert write_onnx(wrapper, {}, path, []) < 0.01
    file = OnnxFile(path)
    assert file.run({"pictures": file.load_image(scene_path)[None]})["window_counts"] == 2
    weight_count = sum(x.numel() for x in wrapper.backbone.parameters())
    assert weight_count < path.stat().st_size < 2 * weight_count


def test_export_keeps_max_glimpses(glimpse_detector, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "foveate.onnx_export.writer.write_onnx", lambda wrapper, *_: wrapper.model.max_glimpses
    )
    assert foveate.export(glimpse_detector.with_max_glimpses(1), tmp_path / "model.onnx") == 1


@pytest.mark.parametrize(("margin", "expected"), [(0.005, 0), (0.05, np.inf)])
@torch.no_grad()
@disable_bfloat16()
def test_only_a_near_tie_may_change_the_windows(glimpse_detector, scene_path, margin, expected):
    network, scores = deepcopy(glimpse_detector.window_network), []
    wrapper = DetectorExportWrapper(replace(glimpse_detector, window_network=network))
    with network.register_forward_hook(lambda *call: scores.append(call[-1][0])):
        wrapper.model.predict(scene_path)
    network.min_score.fill_(scores[0].max() - 1e-3)
    extractor = glimpse_detector.extractor
    pixels = extractor.load_image(scene_path).get_pixels(extractor.views[0])
    outputs = dict(zip(wrapper.output_names, map(np.asarray, wrapper(pixels[None])), strict=True))
    network.min_score.fill_(scores[0].max() + margin)
    assert len(outputs["windows"]) > len(wrapper.model.predict(scene_path).windows) == 0
    assert wrapper.compute_parity_error(scene_path, outputs) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("fixture_name", ["detector", "glimpse_detector"])
def test_file_has_the_enrolled_classes(request, fixture_name, tmp_path):
    labels = write_triangle_dataset(tmp_path / "data")
    model = request.getfixturevalue(fixture_name).enroll(labels, remove=["disc"])
    path, image_path = tmp_path / "model.onnx", tmp_path / "data" / "p0.png"
    assert foveate.export(model, path, check_on=image_path) < 0.01
    file = OnnxFile(path)
    outputs = file.run({"pictures": file.load_image(image_path)[None]})
    assert set(outputs["labels"]) <= {0, 1} and 1 in outputs["labels"][outputs["kept"]]
