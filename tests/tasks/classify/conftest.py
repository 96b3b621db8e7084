import pytest
from classify_data import CLASS_NAMES, CLASSIFY_SETTINGS, write_classify_dataset

import foveate


@pytest.fixture(scope="session")
def unseen_images(tmp_path_factory):
    """Images of the `classifier` fixture's three classes, and of two that it lacks."""
    counts = dict.fromkeys([*CLASS_NAMES[:3], *CLASS_NAMES[-2:]], 8)
    return write_classify_dataset(tmp_path_factory.mktemp("unseen") / "kinds", counts, seed=1)


@pytest.fixture
def train_classifier(tmp_path):
    """Train into `tmp_path / "model"`, on a data set or on images written for {class: count}."""

    def train_model(data, settings=None):
        data = write_classify_dataset(tmp_path / "data", data) if isinstance(data, dict) else data
        settings = CLASSIFY_SETTINGS | (settings or {})
        return foveate.train("classify", data, out=tmp_path / "model", settings=settings)

    return train_model
