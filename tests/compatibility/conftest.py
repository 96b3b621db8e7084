import tarfile

import pytest
from saved_predictions import FIXTURE_DIRECTORY


@pytest.fixture(scope="session")
def fixture_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("format-1")
    with tarfile.open(FIXTURE_DIRECTORY / "format-1.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root
