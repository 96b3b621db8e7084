import json

import pytest
from detect_data import TINY_DETECT_SETTINGS, write_detect_dataset

import foveate
from foveate import FoveateError
from foveate.data.checks.boxes import align_boxes_to_images
from foveate.data.read import read_dataset
from foveate.engine.checkpoint import CheckpointStore


def test_invalid_labels_are_reported_and_training_continues(tmp_path, capsys):
    labels = write_detect_dataset(tmp_path, 12)
    document = json.loads(labels.read_text())
    first, image = document["annotations"][0], document["images"][2]
    document["annotations"] += [
        first | {"bbox": [5, 5, 0, 0]},
        first | {"bbox": [900, 900, 10, 10]},
        first | {"bbox": [0, 0, 100, 100], "iscrowd": 1},
    ]
    image["width"], image["height"] = image["height"], image["width"]
    labels.write_text(json.dumps(document))
    (tmp_path / "p3.png").write_bytes(b"corrupt")
    foveate.train("detect", labels, out=tmp_path / "model", settings=TINY_DETECT_SETTINGS)
    stderr = " ".join(capsys.readouterr().err.split())
    assert f"EXIF rotation (1): {tmp_path / 'p2.png'}" in stderr
    assert f"no area (1): {tmp_path / 'p1.png'}" in stderr
    assert "unreadable" in stderr and "p3.png" in stderr


def test_labels_without_boxes_are_rejected(tag_labels, tmp_path):
    with pytest.raises(FoveateError, match="no boxes") as raised:
        foveate.train("detect", tag_labels, out=tmp_path, settings=TINY_DETECT_SETTINGS)
    assert raised.value.subject == tag_labels


def test_image_with_another_aspect_ratio_than_its_labels_is_left_out(tmp_path):
    labels = write_detect_dataset(tmp_path, 3)
    document = json.loads(labels.read_text())
    document["images"][1] |= {"width": 400, "height": 170}
    labels.write_text(json.dumps(document))
    paths = align_boxes_to_images(read_dataset(labels)).paths
    assert [path.name for path in paths] == ["p0.png", "p2.png"]
    assert "other-shape" in [problem.kind for problem in foveate.check(labels).problems]


def test_resume_after_each_epoch_of_both_stages_gives_the_same_model(tmp_path, monkeypatch):
    labels, settings = (
        write_detect_dataset(tmp_path, 10),
        TINY_DETECT_SETTINGS | {"training.epochs": 2},
    )
    foveate.train("detect", labels, out=tmp_path / "expected", settings=settings)
    options, save = {"out": tmp_path / "resumed", "settings": settings}, CheckpointStore.save

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "save", save_and_interrupt)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                foveate.train("detect", labels, resume=True, **options)
    foveate.train("detect", labels, resume=True, **options)
    expected = (tmp_path / "expected/model.json").read_text()
    assert (tmp_path / "resumed/model.json").read_text() == expected
