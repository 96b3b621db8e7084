import json
import random

import numpy as np
import pytest
import torch
from classify_data import CLASS_NAMES, draw_class_image
from detect_data import write_detect_dataset

from foveate.data.inputs import open_dataset
from foveate.engine.predictor import PredictionFailure
from foveate.models.classifier import ClassifierInference
from foveate.tasks.classify.examples import read_examples
from foveate.tasks.classify.extractor import ClassifierExtractor, crop_box


def test_model_trained_on_boxes_classifies_a_detectors_boxes(run_cli, train_classifier, tmp_path):
    train_classifier(write_detect_dataset(tmp_path / "training", 30))
    labels = write_detect_dataset(tmp_path / "new", 5, seed=1)
    annotations = json.loads(labels.read_text())["annotations"]
    rows = [row | {"category_id": 0, "score": 0.5} for row in annotations]
    rows.append({"image_id": 100, "category_id": 0, "score": 0.5, "bbox": [9, 9, 40, 40]})
    (tmp_path / "boxes.json").write_text(json.dumps(rows))
    arguments = "predict", tmp_path / "model", labels.parent, "--boxes", tmp_path / "boxes.json"
    _, stdout, _ = run_cli(*arguments, "--images", labels, "--json", "--out", tmp_path / "o.json")
    names = [x["name"] for line in stdout.splitlines() for x in json.loads(line)["objects"]]
    expected = [{7: "square", 3: "disc"}[row["category_id"]] for row in annotations]
    assert names[0] is None
    assert np.mean(np.array(names[1:]) == expected) >= 0.8
    written = json.loads((tmp_path / "o.json").read_text())
    assert len(written["annotations"]) == sum(name is not None for name in names)
    status, _, stderr = run_cli(*arguments)
    assert (status, "--images" in stderr) == (2, True)


def test_batch_spans_images_past_empty_and_unreadable_ones(classifier, tmp_path, monkeypatch):
    box_counts, batch_sizes, forward = (
        {"a": 2, "b": 0, "c": 2, "d": 1},
        [],
        ClassifierInference.forward,
    )
    images = {
        x: draw_class_image(name, random.Random(0))
        for x, name in zip("abd", CLASS_NAMES, strict=False)
    }
    for stem, image in images.items():
        image.save(tmp_path / f"{stem}.png")
    (tmp_path / "c.png").write_text("not an image")
    rows = [
        {"image_id": stem, "category_id": 0, "score": 0.5, "bbox": [10 + 30 * index, 8, 50, 50]}
        for stem, count in box_counts.items()
        for index in range(count)
    ]
    (tmp_path / "boxes.json").write_text(json.dumps(rows))

    def record_batch_size(self, batch):
        batch_sizes.append(len(batch))
        return forward(self, batch)

    monkeypatch.setattr(ClassifierInference, "forward", record_batch_size)
    first, empty, failure, last = classifier.predict_boxes(tmp_path, tmp_path / "boxes.json")
    assert batch_sizes == [3]
    assert isinstance(failure, PredictionFailure)
    assert (empty.objects, empty.width, len(first.objects), len(last.objects)) == ([], 96, 2, 1)
    for stem, result in (("a", first), ("d", last)):
        for prediction in result.objects:
            expected = classifier.predict(crop_box(images[stem], prediction.box, 0.1))
            assert prediction.scores == pytest.approx(expected.scores, abs=2e-3)
            assert prediction.familiarity == pytest.approx(expected.familiarity, abs=2e-3)


def test_cached_box_features_depend_on_box_margin(classifier, tmp_path, monkeypatch):
    examples = read_examples(open_dataset(write_detect_dataset(tmp_path / "data", 3)))

    def embed_boxes(box_margin):
        settings = classifier.settings.with_overrides({"box_margin": box_margin})
        extractor = ClassifierExtractor(classifier.network, settings, classifier.image_loader)
        return extractor.embed_examples(examples)

    embed_boxes(0.1)
    actual = embed_boxes(1.0)
    monkeypatch.setenv("FOVEATE_CACHE", str(tmp_path / "other-cache"))
    torch.testing.assert_close(actual, embed_boxes(1.0))
