import pytest
from dedupe_data import DEDUPE_SETTINGS, write_coco

import foveate


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The ground ground_truth and the candidates of images that the deduper was not trained on."""
    return write_coco(tmp_path_factory.mktemp("unseen"), 40, seed=1)


@pytest.fixture(scope="session")
def deduper_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deduper")
    ground_truth, candidates = write_coco(directory, 300)
    foveate.train(
        "dedupe",
        ground_truth,
        candidates=candidates,
        out=directory / "model",
        settings=DEDUPE_SETTINGS,
    )
    return directory / "model"


@pytest.fixture(scope="session")
def deduper(deduper_directory):
    return foveate.load(deduper_directory)
