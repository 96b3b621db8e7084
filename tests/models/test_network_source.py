"""A preset's frozen ViT runs from the cache, without its timm network."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from classify_data import CLASS_NAMES, write_classify_dataset

import foveate
from foveate.data.sample_photos import load_sample_photo
from foveate.engine.settings import DEFAULT_BACKBONE
from foveate.models import network_source
from foveate.models.backbone import Backbone
from foveate.models.hub import find_pinned_weights
from foveate.models.lazy_submodule import create_lazy_submodules
from foveate.models.precision import disable_bfloat16

IMAGES = torch.tensor(np.array(load_sample_photo("chelsea").resize((56, 56))))[None]
PREDICT_AND_LIST_MODULES = """
import json, sys
from foveate.cli import app
app(["predict", *sys.argv[1:], "--json", "--device", "cpu"], standalone_mode=False)
print(json.dumps(list(sys.modules)))
"""


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("precision", ["float", "int8"])
@disable_bfloat16()
def test_warm_cache_gives_the_same_outputs_and_random_state_without_a_network(precision):
    runs = []
    for is_cold in (True, False):
        torch.manual_seed(0)
        backbone = Backbone(DEFAULT_BACKBONE, image_size=60)
        backbone.precision = precision
        outputs = backbone(IMAGES, return_saliency=True), torch.rand(3)
        runs.append((outputs, backbone.get_output_signature()))
        assert backbone.source.is_created == is_cold
    torch.testing.assert_close(runs[0][0], runs[1][0], atol=0, rtol=0)
    assert runs[0][1] == runs[1][1]
    create_lazy_submodules(backbone)
    assert "network.blocks.0.attn.qkv.weight" in backbone.state_dict()


@disable_bfloat16()
def test_onnx_float32_equals_pytorch():
    backbone = Backbone(DEFAULT_BACKBONE)
    assert backbone.uses_onnx_float32
    actual, expected = (backbone(x, return_saliency=True) for x in (IMAGES, IMAGES.float()))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_cached_values_are_stale_once_the_weights_file_changes(monkeypatch, tmp_path):
    Backbone(DEFAULT_BACKBONE)
    (path := tmp_path / "model.safetensors").touch()
    assert find_pinned_weights(DEFAULT_BACKBONE)
    monkeypatch.setattr(network_source, "find_pinned_weights", lambda _: path)
    assert [Backbone(DEFAULT_BACKBONE).source.is_created for _ in range(2)] == [True, False]
    os.utime(path, (0, 0))
    assert Backbone(DEFAULT_BACKBONE).source.is_created


@pytest.mark.parametrize("task", ["tag", "classify"])
def test_warm_command_imports_neither_timm_nor_onnx(task, tmp_path):
    model, image_path = "everyday", tmp_path / "image.png"
    load_sample_photo("chelsea").save(image_path)
    if task == "classify":
        data = write_classify_dataset(tmp_path / "data", dict.fromkeys(CLASS_NAMES[:2], 2))
        settings = {"backbone.precision": "int8", "attention.glance_size": 28}
        model = tmp_path / "model"
        foveate.train(task, data, out=model, size=42, settings=settings, device="cpu")
    expected = foveate.load(model, device="cpu").predict(image_path).to_json()
    command = [sys.executable, "-c", PREDICT_AND_LIST_MODULES, model, image_path]
    result, modules = map(json.loads, subprocess.check_output(command).splitlines())
    assert result["scores"] == pytest.approx(expected["scores"], abs=1e-5)
    assert not {"onnx", "scipy", "timm", "torch._dynamo", "torchvision"} & set(modules)
