"""Small feature extractors and image files, for tests of the feature cache."""

import math
from functools import partial

import torch
from tag_data import write_tag_dataset

from foveate.data.image import ImageLoader
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile
from foveate.engine.settings import BackboneSettings
from foveate.engine.training_data import fill_cache
from foveate.files import hash_file


def create_extractor(device="cpu", **settings):
    defaults = {"name": "resnet18.a1_in1k", "sizes": (32,), "stride": 8}
    backbone_settings = BackboneSettings(**defaults | settings)
    return FeatureExtractor.from_settings(backbone_settings, ImageLoader(), torch.device(device))


def hash_images(paths):
    return [ImageFile(path, hash_file(path)) for path in paths]


def write_image_files(directory, image_count=4):
    return hash_images(sorted(write_tag_dataset(directory, image_count).parent.glob("*.png")))


def fill_cache_and_count(extractor, files):
    """Fill the cache as a new run would, and return the number of images that were encoded."""
    extractor.cache, batch_sizes = type(extractor.cache)(), []
    backbone = extractor.get_backbone()
    with backbone.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0]))):
        skipped_digests, is_cached = fill_cache(extractor, files, math.inf, seed=0)
    assert (skipped_digests, is_cached) == (set(), not extractor.cache.is_write_disabled)
    return sum(batch_sizes)


def assert_features_are_correct(extractor, files):
    """Compare with the features of plain paths, which never use the cache."""
    extract_features = partial(extractor, view=extractor.views[0])
    expected = extract_features(extractor.load_images(file.path for file in files))
    actual = extract_features(extractor.load_images(files))
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-5)
