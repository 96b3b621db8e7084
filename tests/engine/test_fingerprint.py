"""`--resume` continues only a run with the same data and settings."""

import shutil
from contextlib import contextmanager

import pytest
import tiny_runs
from PIL import Image
from tag_data import write_tag_dataset

import foveate


@contextmanager
def expect_mismatch(model_directory):
    with pytest.raises(foveate.FoveateError, match="other data or settings") as raised:
        yield
    assert raised.value.subject == model_directory


def replace_with_same_length(image_path):
    """Write other pixels into a file of the same length. Decoders ignore trailing bytes."""
    length = image_path.stat().st_size
    Image.new("RGB", (8, 8), "green").save(image_path)
    image_path.write_bytes(image_path.read_bytes().ljust(length, b"\0"))
    assert image_path.stat().st_size == length


def test_fingerprint_covers_settings_and_labels_but_not_the_location(train_tiny, tmp_path):
    labels = write_tag_dataset(tmp_path / "data", 12)
    train_tiny(data=labels)
    labels = labels.parent.rename(tmp_path / "moved") / labels.name
    train_tiny(data=labels, resume=True)
    with expect_mismatch(tmp_path / "model"):
        train_tiny(data=labels, resume=True, seed=1)
    foveate.load(tmp_path / "model").save(tmp_path / "saved")
    with expect_mismatch(tmp_path / "saved"):
        train_tiny(data=labels, resume=True, out="saved")
    labels.write_text(labels.read_text().replace("001.png,square", "001.png,disc"))
    with expect_mismatch(tmp_path / "model"):
        train_tiny(data=labels, resume=True)


def test_overwrite_replaces_an_undertrained_model_with_other_settings(train_tiny, tmp_path):
    train_tiny(time_limit=0.001)
    with expect_mismatch(tmp_path / "model"):
        train_tiny({"training.epochs": 1}, resume=True)
    model = train_tiny({"training.epochs": 1}, resume=True, overwrite=True)
    assert len(model.history["training"]) == 1


@pytest.mark.parametrize("task", tiny_runs.IMAGE_TASKS)
def test_finished_model_is_rejected_after_an_image_was_replaced(task, get_tiny_run, tmp_path):
    arguments, model_directory, _ = get_tiny_run(task)
    root = shutil.copytree(model_directory.parent, tmp_path / "copy")
    data = root / arguments["data"].relative_to(model_directory.parent)
    arguments = arguments | {"data": data, "out": root / "model", "resume": True}
    foveate.train(**arguments)
    replace_with_same_length(sorted((root / "data").rglob("*.png"))[1])
    with expect_mismatch(root / "model"):
        foveate.train(**arguments)


def test_interrupted_run_is_rejected_after_an_image_was_replaced(
    train_tiny, interrupt_training, tag_labels, tmp_path
):
    labels = shutil.copytree(tag_labels.parent, tmp_path / "data") / tag_labels.name
    with interrupt_training():
        train_tiny(data=labels)
    replace_with_same_length(labels.parent / "001.png")
    with expect_mismatch(tmp_path / "model"):
        train_tiny(data=labels, resume=True)


def test_images_are_ignored_for_a_deduper_that_does_not_read_them(tmp_path):
    arguments = tiny_runs.prepare_tiny_run("dedupe", tmp_path / "data") | {
        "out": tmp_path / "model"
    }
    arguments["settings"] = {"removal.method": "nms"}
    (tmp_path / "data" / "0001.jpg").write_bytes(b"old")
    expected = foveate.train(**arguments).thresholds
    (tmp_path / "data" / "0001.jpg").write_bytes(b"new")
    assert foveate.train(**arguments, resume=True).thresholds == expected
