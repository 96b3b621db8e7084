import pytest
from feature_caching import create_extractor, write_image_files


@pytest.fixture
def files(tmp_path, empty_cache):
    return write_image_files(tmp_path / "data")


@pytest.fixture
def extractor(empty_cache):
    return create_extractor()
