from pathlib import Path

import pytest
from PIL import Image


@pytest.fixture
def write_files(tmp_path):
    """Return a function that writes 40x20 `images` and other `files`, and returns tmp_path."""

    def write(images="", files=None):
        for name in images.split() if isinstance(images, str) else images:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (40, 20)).save(tmp_path / name)
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return write


@pytest.fixture
def public_data():
    directory = Path(__file__).resolve().parents[3] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return directory


@pytest.fixture
def summarize():
    """Return a function that maps a data set to {file name: "sorted tags, then sorted splits"}."""

    def get_summary(dataset):
        return {
            s.path.name: " ".join([*sorted(s.tags), *sorted(s.splits)]) for s in dataset.samples
        }

    return get_summary
