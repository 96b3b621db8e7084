from unittest.mock import Mock

import pytest
import torch

from foveate.cache.feature_cache import FeatureCache
from foveate.data.image import ImageLoader
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile
from foveate.engine.resident_features import ResidentFeatures
from foveate.engine.settings import BackboneSettings
from foveate.files import hash_file


@pytest.mark.parametrize(("batch_capacity", "expected_read_count"), [(0, 4), (1, 2), (2, 0)])
def test_features_that_fit_are_read_once(
    tag_labels, device, monkeypatch, batch_capacity, expected_read_count
):
    settings = BackboneSettings(name="resnet18.a1_in1k", sizes=[32])
    extractor = FeatureExtractor.from_settings(settings, ImageLoader(), device)
    files = [ImageFile(x, hash_file(x)) for x in sorted(tag_labels.parent.rglob("*.png"))[:4]]
    [view], features = extractor.views, ResidentFeatures(extractor, files)
    expected = extractor(extractor.load_images(files), view)
    features.free_bytes = batch_capacity * 2 * 2048  # Two float16 vectors of 512 for each image.
    for indices in ([0, 1], [2, 3]):
        features.load_batch(indices, view)

    get_entry, keys = FeatureCache.get, []
    monkeypatch.setattr(FeatureCache, "get", lambda *x: keys.append(x[1]) or get_entry(*x))
    actual = features.load_batch([3, 0, 2, 1], view)
    assert len(keys) == expected_read_count
    assert torch.equal(actual.feature_map, expected.feature_map[[3, 0, 2, 1]])
    assert torch.equal(actual.embedding, expected.embedding[[3, 0, 2, 1]])


def test_features_are_copied_to_cuda_from_pinned_memory(monkeypatch):
    extractor = Mock(stack_entries=list)
    extractor.get_backbone().device = torch.device("cuda")
    extractor.extract_features.return_value = [{"embedding": torch.arange(3.0)}]
    allocate, copy = Mock(return_value=torch.empty(1, 3)), Mock(side_effect=lambda x, *_, **__: x)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**20, 2**20))
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "to", lambda *x, **options: copy(*x, **options))
    [entry] = ResidentFeatures(extractor, [Mock()]).load_batch([0], Mock())
    assert entry["embedding"].tolist() == [0, 1, 2]
    assert allocate.call_args.kwargs["pin_memory"] and copy.call_args.kwargs["non_blocking"]
