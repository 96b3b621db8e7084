import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from feature_caching import (
    assert_features_are_correct,
    create_extractor,
    fill_cache_and_count,
    hash_images,
    write_image_files,
)
from tag_data import draw_tag_image
from tiny_runs import draw_random_image
from torch.testing import assert_close

from foveate.cache.disk_usage import list_cache_files
from foveate.data.image import ImageLoader
from foveate.data.resize import ResizeRule
from foveate.engine.feature_extractor import FeatureExtractor, View
from foveate.engine.settings import DEFAULT_BACKBONE
from foveate.models.backbone import Backbone
from foveate.models.hub import PINNED_REVISIONS
from foveate.models.precision import disable_bfloat16

VIEW = View(32)


@pytest.fixture
def files(tmp_path, empty_cache):
    return write_image_files(tmp_path / "data")


def test_transformer_covers_the_whole_image_at_any_size():
    extractor = create_extractor(name=DEFAULT_BACKBONE, sizes=(40,), stride=0)
    images = extractor.load_images([draw_tag_image(), draw_tag_image(square=(150, 110))])
    assert images[0].get_pixels(View(40)).shape == (28, 28, 3)
    plain, marked = extractor(images, View(40)).feature_map
    assert not torch.equal(plain[-1, -1], marked[-1, -1])


@disable_bfloat16()
def test_features_equal_timm_with_its_preprocessing():
    name, image = DEFAULT_BACKBONE, draw_tag_image((10, 10), (100, 60))
    extractor = create_extractor(name=name, sizes=(56,), stride=0)
    feature_map, embedding, _ = extractor(extractor.load_images([image]), View(56))
    pinned = {"hf_hub_id": f"timm/{name}@{PINNED_REVISIONS[f'timm/{name}']}"}
    reference = timm.create_model(name, True, pretrained_cfg_overlay=pinned, img_size=56).eval()
    config = timm.data.resolve_model_data_config(reference)
    config |= {"input_size": (3, 56, 56), "crop_mode": "squash"}
    pixels = timm.data.create_transform(**config)(image)[None]
    tokens, (expected_map,) = reference.forward_intermediates(pixels, 1, norm=True)
    assert_close(feature_map, expected_map.permute(0, 2, 3, 1), atol=1e-3, rtol=1e-3)
    assert_close(embedding, tokens[:, 0], atol=1e-3, rtol=1e-3)


def test_cached_features_are_identical_to_computed_ones(files, device):
    extractor = create_extractor(device)
    expected = extractor(extractor.load_images(file.path for file in files), VIEW)
    assert not list_cache_files()
    for _ in ("miss", "hit"):
        assert_close(extractor(extractor.load_images(files), VIEW), expected, atol=0, rtol=0)
        assert len(list_cache_files()) == len(files)
    assert expected.feature_map.device.type == device.type


def test_features_are_computed_once(files):
    extractor = create_extractor()
    assert [fill_cache_and_count(extractor, files) for _ in range(2)] == [4, 0]
    assert not extractor.cache.is_write_disabled
    assert_features_are_correct(extractor, files)


def test_cached_image_is_never_decoded(files, monkeypatch):
    extractor = create_extractor()
    fill_cache_and_count(extractor, files)
    monkeypatch.setattr(ImageLoader, "load", lambda *_: pytest.fail("An image was decoded."))
    assert extractor(extractor.load_images(files), VIEW).embedding.shape == (4, 128)


def test_key_depends_on_the_content_and_not_on_the_file_name(files):
    extractor, paths = create_extractor(), [file.path for file in files]
    fill_cache_and_count(extractor, files)
    paths[0] = paths[0].rename(paths[0].with_name("renamed.png"))
    draw_tag_image(square=(3, 3)).save(paths[1])
    assert fill_cache_and_count(extractor, hash_images(paths)) == 1


def test_key_depends_on_the_view_the_loader_and_the_weights(files):
    extractor = create_extractor()
    fill_cache_and_count(extractor, files)
    extractor.views = [View(32, horizontal_flip=True)]
    assert fill_cache_and_count(extractor, files) == 4
    extractor.image_loader = ImageLoader(background=(0, 0, 0))
    assert fill_cache_and_count(extractor, files) == 4
    extractor = create_extractor()
    next(extractor.backbones.parameters()).add_(1e-3)
    assert fill_cache_and_count(extractor, files) == 4


def test_tuned_backbone_has_gradients_and_no_cache_entries(files):
    extractor = create_extractor(tune=True)
    assert extractor(extractor.load_images(files), VIEW).feature_map.requires_grad
    with torch.no_grad():
        extractor(extractor.load_images(files), VIEW)
    assert not list_cache_files()


def test_batch_of_mixed_shapes_equals_single_images(device):
    backbone = Backbone("resnet18.a1_in1k", multi_layer=True).to(device)
    rules, view = {64: ResizeRule("area", 64, 64)}, View(64)
    extractor = FeatureExtractor(ImageLoader(), rules, [backbone], [view], includes_pixels=True)
    sizes = (160, 40), (40, 160), (80, 80), (160, 40)
    images = extractor.load_images(draw_random_image(seed, size) for seed, size in enumerate(sizes))
    entries = extractor.extract_features(images, view)
    assert [x["feature_map"].shape[:2] for x in entries] == [(2, 8), (8, 2), (4, 4), (2, 8)]
    for image, entry in zip(images, entries, strict=True):
        assert_close([entry], extractor.extract_features([image], view), atol=1e-2, rtol=1e-2)
        assert torch.equal(entry["pixels"], image.get_pixels(view))


def test_decoder_threads_describe_the_backbone_once(files, monkeypatch):
    describe, calls = Backbone.get_output_signature, []

    def describe_slowly(backbone):
        calls.append(time.sleep(0.2))
        return describe(backbone)

    monkeypatch.setattr(Backbone, "get_output_signature", describe_slowly)
    with ThreadPoolExecutor(len(files)) as pool:
        list(pool.map(create_extractor().load_image, files))
    assert len(calls) == 1


@pytest.mark.parametrize("options", [{"name": DEFAULT_BACKBONE, "stride": 0}, {"tune": True}])
def test_square_backbones_stay_in_float32_on_a_cpu_with_bfloat16(options, monkeypatch):
    images = torch.from_numpy(np.array(draw_tag_image((5, 5)).resize((28, 28))))[None]
    backbone = create_extractor(sizes=(28,), **options).get_backbone()
    with disable_bfloat16():
        expected = backbone(images)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert_close(backbone(images), expected, atol=0, rtol=0)
