"""Training, evaluation and enrollment on data in memory."""

import numpy as np
import pandas as pd
import pytest
from detect_data import TINY_DETECT_SETTINGS, write_detect_dataset
from PIL import Image
from safetensors import safe_open
from tag_data import draw_new_tag_image, write_tag_dataset
from tiny_runs import read_weights
from torchvision.transforms.functional import to_tensor

import foveate
from foveate.data.read import open_dataset


def load_pairs(labels):
    return [(to_tensor(Image.open(x.path)), x.tags) for x in open_dataset(labels).samples]


def test_tagger_resumes_evaluates_and_enrolls(
    train_tiny, interrupt_training, empty_cache, tmp_path, capsys
):
    labels = write_tag_dataset(tmp_path / "photos", 16)
    model = train_tiny(data=load_pairs(labels), out="uninterrupted")
    with interrupt_training():
        train_tiny(data=load_pairs(labels))
    with pytest.raises(foveate.FoveateError):
        train_tiny(data=[(1 - image, tags) for image, tags in load_pairs(labels)], resume=True)
    capsys.readouterr()
    train_tiny(data=load_pairs(labels), resume=True)
    assert "0 to compute" in capsys.readouterr().err
    assert read_weights(tmp_path / "model") == read_weights(tmp_path / "uninterrupted")

    frame = pd.DataFrame(load_pairs(labels), columns=["image", "tags"])
    evaluation = foveate.report(model, frame, tmp_path / "report.html")
    assert evaluation.headline() == model.evaluate(labels).headline()
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "data:image/jpeg" in report and "memory/0000" in report

    examples = [(draw_new_tag_image("triangle", seed)[0], "triangle") for seed in range(2)]
    assert model.enroll(examples).classes == (*model.classes, "triangle")


def test_detector_caches_no_pixels_of_images_in_memory(empty_cache, tmp_path):
    labels = write_detect_dataset(tmp_path / "shapes", 5)
    pairs = [
        (
            np.array(Image.open(x.path)),
            {"boxes": [b.xyxy for b in x.boxes], "labels": [b.class_name for b in x.boxes]},
        )
        for x in open_dataset(labels).samples
    ]
    model = foveate.train("detect", pairs, out=tmp_path / "model", settings=TINY_DETECT_SETTINGS)
    headline = model.evaluate(pairs).headline()
    entries = [safe_open(path, "pt") for path in empty_cache.rglob("*.safetensors")]
    assert {name for x in entries for name in x.keys()} == {"feature_map", "embedding"}  # noqa: SIM118
    assert headline == model.evaluate(labels).headline()
