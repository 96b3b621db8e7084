import numpy as np
import pytest
import timm
import torch
from torch.nn import functional

from foveate import FoveateError
from foveate.data.sample_photos import load_sample_photo
from foveate.models.backbone import Backbone
from foveate.models.hub import PINNED_REVISIONS
from foveate.models.precision import disable_bfloat16
from foveate.models.split_backbone import SplitBackbone
from foveate.nn.halves import Halves

VIT, MOBILENET = "vit_small_patch14_reg4_dinov2.lvd142m", "mobilenetv3_large_100.ra_in1k"
PHOTOS = [load_sample_photo(name) for name in ("astronaut", "chelsea")]


@pytest.fixture(autouse=True)
def _use_float32():
    with disable_bfloat16(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def create_batch(width, height):
    return torch.tensor(np.stack([photo.resize((width, height)) for photo in PHOTOS]))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_device=False)


@pytest.mark.parametrize(
    ("name", "size", "stride", "shape"),
    [
        ("resnet18.a1_in1k", 96, None, (3, 3, 512)),
        ("resnet18.a1_in1k", 96, 8, (12, 12, 128)),
        ("convnext_atto.d2_in1k", 64, None, (2, 2, 320)),
        ("mobilenetv3_small_050.lamb_in1k", 64, None, (2, 2, 288)),
        ("vit_small_patch14_reg4_dinov2.lvd142m", 28, None, (2, 2, 384)),
        ("deit_tiny_distilled_patch16_224.fb_in1k", 64, None, (4, 4, 192)),
        ("swin_tiny_patch4_window7_224.ms_in1k", 224, None, (7, 7, 768)),
        ("levit_128s.fb_dist_in1k", 224, None, (4, 4, 384)),
    ],
)
def test_output_shapes(name, size, stride, shape, device):
    backbone = Backbone(name, image_size=size, stride=stride, pretrained=False).to(device)
    output = backbone(torch.zeros(2, size, size, 3, dtype=torch.uint8))
    assert output.feature_map.shape == (2, *shape)
    assert output.embedding.shape == (2, backbone.channels)
    assert output.feature_map.device.type == device.type
    assert output.saliency is None


@pytest.mark.parametrize("image_size", [56, None])
def test_output_equals_timm_with_its_preprocessing(image_size, device):
    output = Backbone(VIT, image_size=image_size).to(device)(create_batch(56, 56))
    pinned = {"hf_hub_id": f"timm/{VIT}@{PINNED_REVISIONS[f'timm/{VIT}']}"}
    reference = timm.create_model(VIT, True, pretrained_cfg_overlay=pinned, img_size=56).eval()
    config = timm.data.resolve_model_data_config(reference)
    config |= {"input_size": (3, 56, 56), "crop_mode": "squash"}
    images = torch.stack([*map(timm.data.create_transform(**config), PHOTOS)])
    tokens, [feature_map] = reference.forward_intermediates(images, 1, norm=True)
    assert_close(output.feature_map, feature_map.permute(0, 2, 3, 1))
    assert_close(output.embedding, tokens[:, 0])


def test_image_size_is_rounded_down_to_whole_patches():
    assert Backbone(VIT, image_size=40, pretrained=False).image_size == 28


def test_non_square_images_give_a_non_square_feature_map():
    assert Backbone(VIT)(create_batch(56, 28)).feature_map.shape == (2, 2, 4, 384)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet5000", {}),
        ("hf-hub:timm/resnet18.a1_in1k", {}),
        (VIT, {"image_size": 8}),
        ("resnet18.a1_in1k", {"image_size": 64, "stride": 3}),
        ("pit_ti_224.in1k", {"image_size": 64}),
        ("crossvit_tiny_240.in1k", {"image_size": 240}),
        ("pit_ti_224.in1k", {"multi_layer": True}),
    ],
)
def test_unsupported_backbone_is_rejected(name, options):
    with pytest.raises(FoveateError) as raised:
        Backbone(name, pretrained=False, **options)
    assert raised.value.subject == name


def test_class_token_is_accepted_as_feature_map_on_request():
    options = {"image_size": 64, "pretrained": False, "require_feature_map": False}
    output = Backbone("pit_ti_224.in1k", **options)(create_batch(64, 64))
    assert output.feature_map.shape[1:3] == (1, 1)


@pytest.mark.parametrize("name", [VIT, MOBILENET])
def test_multi_layer_batch_equals_single_images(name, device):
    backbone, images = Backbone(name, multi_layer=True).to(device), create_batch(96, 64)
    feature_map = backbone(images).feature_map
    assert feature_map.shape == (2, 4, 6, backbone.channels)
    assert_close(backbone(images[1:]).feature_map, feature_map[1:])


def test_multi_layer_transformer_splits_large_images(device):
    backbone, images = Backbone(VIT, multi_layer=True).to(device), create_batch(928, 32)
    parts = [backbone(part).feature_map for part in images.split([448, 480], 2)]
    assert_close(backbone(images).feature_map, torch.cat(parts, 2))


def test_encode_windows_crops_from_the_indexed_images(device):
    backbone, images = Backbone(VIT).to(device), [torch.tensor(np.array(x)) for x in PHOTOS]
    windows = torch.tensor([[0, 0.5, 1, 1], [0.25, 0, 0.5, 1], [1, 1, 1, 1]])
    output = backbone.encode_windows(images, windows, 56, torch.tensor([1, 0, 1]))
    crops = images[1][150:], images[0][:, 128:256], images[1][-1:, -1:]
    for crop, embedding in zip(crops, output.embedding, strict=True):
        crop = crop.permute(2, 0, 1)[None]
        resized = functional.interpolate(crop, (56, 56), mode="bicubic", antialias=True)
        assert_close(embedding, backbone(resized.permute(0, 2, 3, 1)).embedding[0])


@pytest.mark.parametrize("name", [VIT, MOBILENET, "Conv-4"])
def test_split_backbone_encodes_windows_as_its_halves_do(name, device):
    split = SplitBackbone(Backbone(name)).to(device).eval()
    images = [torch.tensor(np.array(photo)).permute(2, 0, 1) for photo in PHOTOS]
    arguments = images, torch.tensor([[0.1, 0, 0.7, 0.6], [0.3, 0.1, 1, 1]]), 56
    embeddings, saliency = split.encode_windows(*arguments)
    assert_close((embeddings, saliency), Halves.encode_windows(split, *arguments))
    assert split.infer_shapes(56) == (embeddings.shape[1], saliency.shape[1:])


def test_only_a_backbone_without_pretrained_weights_enters_training_mode():
    for name, expected in ((MOBILENET, False), ("Conv-4", True)):
        split = SplitBackbone(Backbone(name, tune=True)).train()
        assert split.backbone.network.training == expected
        assert all(key.startswith("halves.") for key in split.state_dict())


def test_description_follows_tuned_weights():
    backbone = Backbone("resnet18.a1_in1k", image_size=32, tune=True, pretrained=False)
    before = backbone.get_output_signature()
    next(backbone.parameters()).data.add_(1e-3)
    assert backbone.get_output_signature() != before
