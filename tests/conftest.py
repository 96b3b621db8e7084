import os
import sys
from contextlib import contextmanager
from functools import cache

import classify_data
import dedupe_data
import detect_data
import pytest
import tiny_runs
import torch
from tag_data import TAG_SETTINGS, TINY_TAG_SETTINGS, write_tag_dataset

import foveate
from foveate.cli import main
from foveate.engine.checkpoint import CheckpointStore

DEVICE_NAMES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

# httpcore2 passes this timeout to epoll, which raises OverflowError above 2^31 milliseconds.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 2**31 // 1000))


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=DEVICE_NAMES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def tag_labels(tmp_path_factory):
    """The CSV file of the tagger's training images."""
    return write_tag_dataset(tmp_path_factory.mktemp("tag-training"), 80)


@pytest.fixture(scope="session")
def tag_test_labels(tmp_path_factory):
    """The CSV file of images that the tagger is not trained on."""
    return write_tag_dataset(tmp_path_factory.mktemp("tag-test"), 24, seed=1)


@pytest.fixture(scope="session")
def detect_labels(tmp_path_factory):
    """The COCO file of the detector's training images."""
    return detect_data.write_detect_dataset(tmp_path_factory.mktemp("detect-training"), 60)


@pytest.fixture(scope="session")
def get_trained_model(tmp_path_factory, tag_labels, detect_labels):
    """Return a function that gives the `TrainingRun` of an accurate model, trained only once."""

    @cache
    def train_model(task, device_name):
        root = tmp_path_factory.mktemp(task)
        if task == "tag":
            arguments = {"data": tag_labels, "settings": TAG_SETTINGS}
        elif task == "classify":
            data = classify_data.write_classify_dataset(
                root / "data", dict.fromkeys(classify_data.CLASS_NAMES[:3], 12)
            )
            arguments = {"data": data, "settings": classify_data.CLASSIFY_SETTINGS}
        elif task == "detect":
            arguments = {"data": detect_labels, "settings": detect_data.DETECT_SETTINGS}
        else:
            data, candidates = dedupe_data.write_coco(root / "data", 80)
            settings = dedupe_data.DEDUPE_SETTINGS | {"removal.method": "network"}
            arguments = {"data": data, "candidates": candidates, "settings": settings}
        return tiny_runs.run_training(arguments | {"task": task, "device": device_name}, root)

    return lambda task, device=DEVICE_NAMES[-1]: train_model(task, str(device))


@pytest.fixture(scope="session")
def get_tiny_run(tmp_path_factory):
    """Return a function that gives a task's uninterrupted tiny `TrainingRun`, trained only once."""

    @cache
    def train_model(task, device_name):
        root = tmp_path_factory.mktemp(f"tiny-{task}")
        arguments = tiny_runs.prepare_tiny_run(task, root / "data")
        return tiny_runs.run_training(arguments | {"device": device_name}, root)

    return lambda task, device="cpu": train_model(task, str(device))


@pytest.fixture(scope="session")
def tagger_directory(get_trained_model):
    return get_trained_model("tag").directory


@pytest.fixture(scope="session")
def tagger(tagger_directory):
    return foveate.load(tagger_directory)


@pytest.fixture(scope="session")
def classifier_directory(get_trained_model):
    return get_trained_model("classify").directory


@pytest.fixture(scope="session")
def classifier(classifier_directory):
    return foveate.load(classifier_directory)


@pytest.fixture(scope="session")
def detector_directory(get_trained_model):
    return get_trained_model("detect").directory


@pytest.fixture(scope="session")
def detector(detector_directory):
    return foveate.load(detector_directory)


@pytest.fixture
def train_tiny(tag_labels, tmp_path):
    """Return a function that trains a tagger for a few steps, where accuracy does not matter."""

    def train_tagger(settings=None, data=tag_labels, out="model", **options):
        defaults = {
            f"{name}.{key}": value
            for name in TINY_TAG_SETTINGS
            for key, value in TINY_TAG_SETTINGS[name].items()
        }
        settings = defaults | (settings or {})
        return foveate.train("tag", data, out=tmp_path / out, settings=settings, **options)

    return train_tagger


@pytest.fixture
def interrupt_training():
    """Return a context manager in which Ctrl-C ends training after `checkpoint_count` saves."""

    @contextmanager
    def expect_interrupt(checkpoint_count=1):
        save, calls = CheckpointStore.save, []

        def save_and_interrupt(*arguments):
            calls.append(save(*arguments))
            if len(calls) == checkpoint_count:
                raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CheckpointStore, "save", save_and_interrupt)
            yield

    return expect_interrupt


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs `foveate` and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["foveate", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, *capsys.readouterr()

    return run_command
