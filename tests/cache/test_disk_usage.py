import os
from types import SimpleNamespace

import pytest
from feature_caching import assert_features_are_correct, fill_cache_and_count

from foveate.cache.disk_usage import list_cache_files
from foveate.data.image import ImageLoader
from foveate.engine.feature_extractor import View


def get_cache_size():
    return sum(file.size for file in list_cache_files())


def test_clearing_the_cache_affects_no_run_or_foreign_file(extractor, files, run_cli, empty_cache):
    fill_cache_and_count(extractor, files)
    images = extractor.load_images(files)
    (foreign_path := empty_cache / "features" / "mine.safetensors").write_text("not Foveate's")
    assert "4 entries" in run_cli("cache")[1]
    assert "0 entries" in run_cli("cache", "--clear")[1]
    assert foreign_path.exists()
    assert len(extractor.extract_features(images, View(32))) == 4
    assert_features_are_correct(extractor, files)


def test_full_cache_evicts_the_least_recently_used_entries(extractor, files, monkeypatch):
    def count_encoded(horizontal_flip=False, **loader_options):
        extractor.views = [View(32, horizontal_flip)]
        extractor.image_loader = ImageLoader(**loader_options)
        return fill_cache_and_count(extractor, files)

    count_encoded(horizontal_flip=True)
    for file in list_cache_files():
        os.utime(file.path, (0, 0))
    count_encoded()
    max_bytes = 1.4 * get_cache_size()
    monkeypatch.setenv("FOVEATE_CACHE_GB", str(max_bytes / 1e9))
    count_encoded(background=(0, 0, 0))
    assert not extractor.cache.is_write_disabled
    assert get_cache_size() <= max_bytes
    assert count_encoded() == 0
    assert count_encoded(horizontal_flip=True) > 0


@pytest.mark.parametrize("cause", ["size limit", "full disk", "not a directory"])
def test_features_are_computed_if_they_cannot_be_cached(
    extractor, files, monkeypatch, capsys, cause
):
    if cause == "size limit":
        monkeypatch.setenv("FOVEATE_CACHE_GB", "0.000001")
    elif cause == "full disk":
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setenv("FOVEATE_CACHE", str(files[0].path))
    fill_cache_and_count(extractor, files)
    assert "FOVEATE_CACHE" in capsys.readouterr().err
    assert (extractor.cache.is_write_disabled, list_cache_files()) == (True, [])
    assert_features_are_correct(extractor, files)
