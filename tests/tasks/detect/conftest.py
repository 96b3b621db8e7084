import pytest
from detect_data import write_detect_dataset


@pytest.fixture(scope="session")
def detect_test_labels(tmp_path_factory):
    return write_detect_dataset(tmp_path_factory.mktemp("test-shapes"), 15, seed=1)
