"""Training from class names, with a teacher that recognizes colors."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from tag_data import TAG_SETTINGS, TINY_TAG_SETTINGS, write_tag_dataset
from tiny_runs import read_manifest
from torch.nn import functional

import foveate
from foveate.errors import FoveateError
from foveate.tasks.teacher import scoring

COLORS = ("red", "green", "blue")
CLASSES = {"square": "red", "disc": "blue"}
CLASSIFY_SETTINGS = {
    "backbone": {"name": "resnet18.a1_in1k", "sizes": [64]},
    "attention.glance_size": 64,
}


class ColorModel:
    """An `ImageTextModel`. A region is a vertical strip.

    The dimensions are the colors, one for every image, and one for every text without a color.
    """

    image_size, encoded_count = 48, 0

    def __init__(self, name, device):
        pass

    def get_output_signature(self):
        return {"weights": "colors"}

    def encode_images(self, images, grid_size, region_size):
        ColorModel.encoded_count += len(images)
        regions = [images, *(images.tensor_split(grid_size, 2) if grid_size else ())]
        colors = torch.stack([(x > 200).any(1).any(1) for x in regions], 1).float()
        embeddings = functional.pad(functional.pad(colors, (0, 1), value=0.5), (0, 1))
        return functional.normalize(embeddings, dim=-1)

    def encode_texts(self, texts):
        rows = [[color in text for color in COLORS] for text in texts]
        weights = 20.0 * torch.tensor([[*row, False, not any(row)] for row in rows])
        return functional.pad(weights, (0, 1), value=-16)


@pytest.fixture(autouse=True)
def _use_color_model(monkeypatch):
    monkeypatch.setattr(scoring, "ImageTextModel", ColorModel)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """The paths of 12 images with only a square, and of 12 with only a disc."""
    directory = write_tag_dataset(tmp_path_factory.mktemp("shapes"), 48, seed=7).parent
    paths = sorted(directory.glob("*.png"))
    return {"square": paths[1::4], "disc": paths[2::4]}


def train_classifier(data, out, **options):
    return foveate.train("classify", data, out=out, settings=CLASSIFY_SETTINGS, **options)


def test_tagger_learns_from_descriptions(tag_labels, tag_test_labels, tmp_path, monkeypatch):
    images, out, report = tag_labels.parent, tmp_path / "model", tmp_path / "report.html"
    foveate.train("tag", images, classes=CLASSES, out=out, settings=TAG_SETTINGS, report=report)
    monkeypatch.delattr(scoring, "ImageTextModel")
    model = foveate.load(out)
    assert model.evaluate(tag_test_labels).at_thresholds["CF1"] > 0.9
    assert "mAP" in model.evaluate(tag_test_labels).headline()
    assert next(iter(model.evaluate_validation().headline())) == "agreement_mAP"
    assert "validation_agreement_mAP" in model.history["training"][0]
    assert "model-labeled" in report.read_text()
    assert len(foveate.select(model, images, 3)) == 3


def test_command_reports_agreement_and_caches_the_teacher(shapes, run_cli, empty_cache, tmp_path):
    (images := tmp_path / "images").mkdir()
    for path in shapes["square"] + shapes["disc"]:
        (images / path.name).write_bytes(path.read_bytes())
    (images / "damaged.png").write_bytes(b"not an image")
    out, ColorModel.encoded_count = tmp_path / "model", 0
    options = ["--backbone", "resnet18.a1_in1k", "--size", 64, "--out", out, "--no-report"]
    arguments = ["train", "classify", images, *options, "--classes"]
    status, stdout, stderr = run_cli(*arguments, "square: red,blue")
    assert status == 0 and "balanced agreement" in stdout and "damaged.png" in stderr
    assert set(read_manifest(out)["validation"]) == {"agreement", "balanced_agreement"}
    assert foveate.load(out).predict(shapes["disc"][0]).top_class == "blue"
    assert "already finished" in run_cli(*arguments, "square: red,blue", "--resume")[2]
    assert run_cli(*arguments, "square: green,blue", "--resume")[0] == 2
    assert run_cli(*arguments, "red,blue", "--overwrite")[0] == 0
    assert ColorModel.encoded_count == 24


@pytest.mark.parametrize("classes", [None, {"square": "blue", "Disc": "red"}])
def test_user_labels_override_missing_or_wrong_descriptions(classes, shapes, tmp_path):
    labeled = [(path, name) for name, paths in shapes.items() for path in paths[:3]]
    images = shapes["square"] + shapes["disc"]
    model = train_classifier(labeled, tmp_path / "model", unlabeled=images, classes=classes)
    assert model.enrollment.gallery.counts.tolist() == [12, 12]
    assert [x.top_class for x in model.predict(images)] == ["square"] * 12 + ["disc"] * 12
    selected_paths = {Path(selected.image) for selected in foveate.select(model, images, 24)}
    assert selected_paths and selected_paths.isdisjoint(path for path, _ in labeled)


def test_named_tag_is_added_to_user_labels(shapes, tag_labels, tag_test_labels, tmp_path):
    labeled = [(path, ["square"] * (name == "square")) for name in shapes for path in shapes[name]]
    options = {"classes": "disc: blue", "unlabeled": tag_labels.parent, "settings": TAG_SETTINGS}
    model = foveate.train("tag", labeled, out=tmp_path / "model", **options)
    assert model.classes == ("square", "disc")
    assert model.evaluate(tag_test_labels).at_thresholds["CF1"] > 0.9


def test_user_validation_measures_accuracy_and_is_not_trained_on(shapes, tmp_path):
    validation = [(path, name) for name, paths in shapes.items() for path in paths[:4]]
    images = [Image.open(path) for path in shapes["square"] + shapes["disc"]]
    model = train_classifier(images, tmp_path / "model", classes=CLASSES, val=validation)
    assert model.evaluate_validation().headline()["accuracy"] == 1
    assert model.enrollment.gallery.counts.tolist() == [8, 8]


def test_resume_labels_the_images_that_a_time_limit_omitted(tag_labels, tmp_path):
    options = {"classes": CLASSES, "out": tmp_path / "model", "settings": TINY_TAG_SETTINGS}
    model = foveate.train("tag", tag_labels.parent, time_limit=0.001, **options)
    assert model.training_record.progress.images_omitted
    resumed_model = foveate.train("tag", tag_labels.parent, resume=True, **options)
    records = model.training_record, resumed_model.training_record
    assert records[1].progress.is_complete
    assert len(records[0].image_index.hashes) < len(records[1].image_index.hashes)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("detect", {"classes": "red,blue"}, "--classes"),
        ("classify", {"classes": "red"}, "--classes"),
        ("tag", {"classes": "green"}, "teacher.min_probability"),
        ("tag", {"classes": "red", "split": "train"}, "--split"),
    ],
)
def test_unusable_classes_are_rejected(task, options, message, tag_test_labels, tmp_path):
    with pytest.raises(FoveateError, match=message):
        foveate.train(task, tag_test_labels.parent, out=tmp_path / "model", **options)


def test_label_file_is_not_ignored(tag_test_labels, tmp_path):
    with pytest.raises(FoveateError, match="--unlabeled"):
        foveate.train("tag", tag_test_labels, classes="red", out=tmp_path / "model")
