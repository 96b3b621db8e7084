"""The feature cache is private, versioned, and holds features of the bytes that were checked."""

import hashlib
import os
import stat

import pytest
import timm
import tiny_runs
import torch
from feature_caching import assert_features_are_correct, fill_cache_and_count
from PIL import Image
from tiny_runs import IMAGE_TASKS

import foveate
from foveate.cache.feature_cache import FeatureCache


def list_modes(directory):
    paths = directory, *directory.rglob("*")
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}


def list_entries(cache_directory):
    return set(cache_directory.rglob("*.safetensors"))


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("task", [*IMAGE_TASKS, "classify-boxes"])
def test_image_replaced_during_training_is_rejected(
    tmp_path, monkeypatch, empty_cache, task, caching
):
    arguments = tiny_runs.prepare_tiny_run(task.removesuffix("-boxes"), tmp_path / "data")
    if task == "classify-boxes":
        arguments["data"] = tiny_runs.prepare_tiny_run("detect", tmp_path / "boxes")["data"]
    directory = arguments["data"] if arguments["data"].is_dir() else arguments["data"].parent
    image_path = sorted(directory.rglob("*.png"))[1]
    original, create_model = image_path.read_bytes(), timm.create_model
    with Image.open(image_path) as image:
        replacement = tiny_runs.draw_random_image(0, image.size)

    def replace_image_and_create_model(*positional, **keywords):
        """Training builds the backbone after checking the images and before extracting features."""
        replacement.save(image_path)
        return create_model(*positional, **keywords)

    monkeypatch.setattr(timm, "create_model", replace_image_and_create_model)
    if not caching:
        monkeypatch.setenv("FOVEATE_CACHE_GB", "0")
    with pytest.raises(foveate.FoveateError) as raised:
        foveate.train(**arguments, out=tmp_path / "model")
    assert raised.value.subject == image_path
    digest = hashlib.sha256(original).hexdigest()
    assert digest not in {entry.stem for entry in list_entries(empty_cache)}


@pytest.mark.skipif(os.name != "posix", reason="requires mode bits")
def test_new_and_existing_cache_are_private(train_tiny, empty_cache):
    empty_cache.mkdir()
    empty_cache.chmod(0o755)
    features, expected_modes = empty_cache / "features", {(True, 0o700), (False, 0o600)}
    train_tiny(out="first")
    assert list_modes(features) == expected_modes

    for path in (features, *features.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    train_tiny(out="second")
    assert list_modes(features) == expected_modes
    assert stat.S_IMODE(empty_cache.stat().st_mode) == 0o755


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_extraction_version_is_part_of_every_key(tmp_path, monkeypatch, empty_cache, task):
    arguments = tiny_runs.prepare_tiny_run(task, tmp_path / "data")
    foveate.train(**arguments, out=tmp_path / "first")
    entry_count = len(list_entries(empty_cache))
    monkeypatch.setattr("foveate.cache.feature_cache.EXTRACTION_VERSION", -1)
    foveate.train(**arguments, out=tmp_path / "second")
    assert len(list_entries(empty_cache)) == 2 * entry_count > 0


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda b: b[:-100], lambda b: b"", lambda b: b[:-999] + bytes(999), lambda b: bytes(len(b))],
)
def test_corrupt_entry_is_recomputed(extractor, files, empty_cache, corrupt_bytes):
    fill_cache_and_count(extractor, files)
    path = min(list_entries(empty_cache))
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    assert fill_cache_and_count(extractor, files) == 1
    assert_features_are_correct(extractor, files)


def test_partially_written_batch_is_recomputed_completely(empty_cache):
    cache, requests = FeatureCache(), []
    keys = [cache.get_key(cache.hash_description({}), f"{index:064}") for index in range(4)]

    def compute_entries(indices):
        requests.append(indices)
        return [{"index": torch.tensor([index])} for index in indices]

    for _ in ("miss", "hit"):
        cache.get_or_compute(keys, compute_entries)
    (cache.root / keys[-1]).unlink()
    entries = cache.get_or_compute(keys, compute_entries)
    assert [entry["index"].item() for entry in entries] == [0, 1, 2, 3]
    assert requests == [[0, 1, 2, 3]] * 2
