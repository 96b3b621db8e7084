import pickle

import numpy as np
import pytest
import torch
from bundled_graphs import PRESET_VITS, create_transformer_graph

from foveate.data.sample_photos import load_sample_photo
from foveate.models.backbone import Backbone
from foveate.models.onnx_transformer import OnnxTransformer
from foveate.models.transformer_graph import TransformerGraph

VIT = "vit_small_patch14_reg4_dinov2.lvd142m"
PHOTOS = [load_sample_photo(name) for name in ("astronaut", "chelsea", "rocket")]
IMAGES = torch.tensor(np.stack([photo.resize((98, 98)) for photo in PHOTOS]))


@pytest.fixture(scope="module")
def backbone():
    return Backbone(VIT)


def test_int8_features_are_close_to_float_but_not_equal(backbone):
    backbone.precision = "float"
    expected, float_description = backbone(IMAGES), backbone.get_output_signature()
    backbone.precision = "int8"
    for actual, reference in zip(backbone(IMAGES)[:2], expected[:2], strict=True):
        assert 0.985 < torch.cosine_similarity(actual, reference, dim=-1).mean() < 0.9999
    assert backbone.get_output_signature() != float_description
    assert set(backbone.network.state_dict(prefix="network.")) == set(backbone.state_dict())


def test_int8_features_do_not_depend_on_batch_threads_or_pickling(backbone):
    backbone.precision, thread_count = "int8", torch.get_num_threads()
    batched = backbone(IMAGES).feature_map
    torch.set_num_threads(1 if thread_count > 1 else 2)
    try:
        single = backbone(IMAGES[1:2]).feature_map
        unpickled = pickle.loads(pickle.dumps(backbone))(IMAGES).feature_map
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(single[0], batched[1])
    assert torch.equal(unpickled, batched)


def test_int8_encodes_the_same_windows_of_images_of_any_shape(backbone):
    images = [torch.tensor(np.array(photo)) for photo in PHOTOS]
    windows = torch.tensor([[0.1, 0, 0.7, 0.6], [0.3, 0.1, 1, 1], [0, 0, 1, 1]])
    outputs = []
    for backbone.precision in ("float", "int8"):
        _, embedding, saliency = backbone.encode_windows(images, windows, 98, return_saliency=True)
        outputs.append((embedding, saliency.flatten(1)))
    for expected, actual in zip(*outputs, strict=True):
        assert torch.cosine_similarity(actual, expected).min() > 0.97


@pytest.mark.parametrize("name", PRESET_VITS)
def test_bundled_graph_equals_a_fresh_export(name, monkeypatch):
    assert create_transformer_graph(name).bundled_path.exists()
    source, images = Backbone(name, pretrained=False, depth=2).source, IMAGES.permute(0, 3, 1, 2)
    expected = OnnxTransformer(source, int8=True).encode_images(images, (5, 6))
    assert expected
    monkeypatch.setattr(TransformerGraph, "_find_graph", lambda _: None)
    actual = OnnxTransformer(source, int8=True).encode_images(images, (5, 6))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    "name", ["vit_base_patch32_clip_224.openai", "deit_tiny_distilled_patch16_224.fb_in1k"]
)
def test_transformer_without_bundled_graph_is_exported(name):
    """They have positions for the class token, and an initial norm or a distillation token."""
    backbone = Backbone(name, pretrained=False, depth=2)
    expected = backbone(IMAGES[:, :64, :96]).feature_map
    backbone.precision = "int8"
    actual = backbone(IMAGES[:, :64, :96]).feature_map
    assert backbone.uses_int8
    assert torch.cosine_similarity(actual, expected, dim=-1).min() > 0.99


def test_session_failure_falls_back_to_float_with_one_warning(monkeypatch):
    warnings, backbone = [], Backbone(VIT, image_size=98)
    monkeypatch.setattr("foveate.console.logger.warning", warnings.append)
    monkeypatch.setattr("foveate.models.session.create_session", None)
    expected = backbone(IMAGES.float()).feature_map  # Only PyTorch takes float images.
    backbone.precision = "int8"
    for _ in range(2):
        assert torch.equal(backbone(IMAGES).feature_map, expected)
    assert (len(warnings), backbone.uses_int8) == (1, False)
