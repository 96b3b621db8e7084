import pytest
import torch
from bundled_graphs import LIGHT_CNNS

from foveate.engine.settings import DEFAULT_BACKBONE
from foveate.models.backbone import Backbone


@pytest.mark.parametrize("name", LIGHT_CNNS)
@pytest.mark.parametrize("shape", [(1, 32, 32, 3), (3, 160, 96, 3)])
def test_bundled_graph_equals_pytorch(name, shape):
    backbone = Backbone(name, multi_layer=True)
    images = torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()
    expected = backbone.multi_layer_encoder(images.permute(0, 3, 1, 2))
    torch.testing.assert_close(backbone(images).feature_map, expected, atol=1e-3, rtol=1e-3)
    assert backbone._onnx_multi_layer_encoder.prepare_graph(export=False)  # It has not fallen back.


def test_cnn_without_bundled_graph_runs_without_an_export(monkeypatch, capsys):
    monkeypatch.setattr("foveate.models.runtime.export_graph", None)
    backbone = Backbone("resnet10t", pretrained=False, multi_layer=True)
    assert backbone(torch.zeros(2, 64, 96, 3).byte()).feature_map.shape[:3] == (2, 4, 6)
    assert not capsys.readouterr().err


def test_patch_stride_of_32_encodes_a_quarter_of_the_patches_onto_the_same_grid():
    backbone, patch_counts = Backbone(DEFAULT_BACKBONE, multi_layer=True, patch_stride=32), []
    images = torch.zeros(1, 128, 192, 3).byte()
    images[:, :, 96:, 0] = 255
    with backbone.network.patch_embed.register_forward_hook(
        lambda _module, _inputs, patches: patch_counts.append(patches[0, ..., 0].numel())
    ):
        feature_map = backbone(images).feature_map
    assert patch_counts == [4 * 6] and feature_map.shape[:3] == (1, 8, 12)
    assert feature_map.mean(1).diff(dim=1).norm(dim=2)[0].argmax() == 5  # The edge between colors.

    backbone.precision = "int8"
    assert backbone._int8_multi_layer_encoder.prepare_graph(export=False)
    cosines = torch.cosine_similarity(backbone(images).feature_map, feature_map, dim=3)
    assert cosines.mean() > 0.95
