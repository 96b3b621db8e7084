"""Horizontal flips are used only where they preserve the labels."""

import json

import classify_data
import detect_data
import pytest
import tag_data
from arrow_data import write_arrows
from dedupe_data import write_json
from PIL import ImageDraw
from tiny_runs import read_manifest

import foveate


def read_settings(model_directory):
    return read_manifest(model_directory)["settings"]


@pytest.mark.slow
def test_detector_distinguishes_left_and_right_arrows(tmp_path):
    labels, test_labels = write_arrows(tmp_path / "a", 40), write_arrows(tmp_path / "b", 12, seed=1)
    foveate.train("detect", labels, out=tmp_path / "model", settings=detect_data.DETECT_SETTINGS)
    assert foveate.load(tmp_path / "model").evaluate(test_labels).to_json()["AP50"] > 0.9


def test_detector_flips_symmetric_classes(tmp_path):
    labels = detect_data.write_detect_dataset(tmp_path / "data", 20)
    foveate.train(
        "detect", labels, out=tmp_path / "model", settings=detect_data.TINY_DETECT_SETTINGS
    )
    assert read_settings(tmp_path / "model")["augmentation"]["mirror"] is True


def test_detector_does_not_flip_classes_that_differ_only_by_side(tmp_path):
    labels = detect_data.write_detect_dataset(tmp_path, 12)
    document = json.loads(labels.read_text()) | {"annotations": []}
    for index, image in enumerate(document["images"]):
        objects = [("square", [x + index, 10 + 5 * index, 30, 30]) for x in (5, 70)]
        detect_data.draw_objects(objects, (image["width"], image["height"])).save(
            tmp_path / image["file_name"]
        )
        document["annotations"] += [
            {"image_id": image["id"], "category_id": category_id, "bbox": box}
            for category_id, (_, box) in zip(
                detect_data.CATEGORY_IDS.values(), objects, strict=True
            )
        ]
    foveate.train(
        "detect",
        write_json(labels, document),
        out=tmp_path / "m",
        settings=detect_data.TINY_DETECT_SETTINGS,
    )
    assert read_settings(tmp_path / "m")["augmentation"]["mirror"] is False


def test_rare_class_and_oversized_box_do_not_disable_flips(tmp_path):
    """The rare class's two boxes are both darker on the left, as any two may be by chance."""
    labels = detect_data.write_detect_dataset(tmp_path, 10)
    document = json.loads(labels.read_text())
    document["categories"].append({"id": 9, "name": "rare"})
    for image, width in zip(document["images"][::5], (10, 20), strict=True):
        pixels = detect_data.draw_objects([], (image["width"], image["height"]))
        ImageDraw.Draw(pixels).rectangle((20, 20, 19 + width, 59), "black")
        pixels.save(tmp_path / image["file_name"])
        document["annotations"].append(
            {"image_id": image["id"], "category_id": 9, "bbox": [20, 20, 40, 40]}
        )
    document["annotations"][0]["bbox"][2:] = 90_000, 90_000
    foveate.train(
        "detect",
        write_json(labels, document),
        out=tmp_path / "m",
        settings=detect_data.TINY_DETECT_SETTINGS,
    )
    assert read_settings(tmp_path / "m")["augmentation"]["mirror"] is True


def draw_disc(image, class_name, box, color):
    x, y, size, _ = box
    ImageDraw.Draw(image).ellipse(
        (x, y, x + size - 1, y + size - 1), color, outline="blue", width=3 * (class_name == "left")
    )


@pytest.mark.parametrize(("drawing", "expected"), [({}, "none"), ({"draw": draw_disc}, "picture")])
def test_tagger_flips_only_symmetric_classes(drawing, expected, tmp_path):
    labels = write_arrows(tmp_path / "data", 60, arrow_count=1, **drawing)
    settings = tag_data.TINY_TAG_SETTINGS | {"backbone.sizes": [96], "views.mirror": "picture"}
    foveate.train("tag", labels, out=tmp_path / "model", settings=settings)
    assert read_settings(tmp_path / "model")["views"]["mirror"] == expected


@pytest.mark.parametrize(("drawing", "expected"), [({}, False), ({"draw": draw_disc}, True)])
@pytest.mark.slow
def test_tuned_classifier_flips_only_symmetric_classes(drawing, expected, tmp_path):
    labels = write_arrows(tmp_path / "data", 40, arrow_count=1, **drawing)
    settings = (
        classify_data.CLASSIFY_SETTINGS
        | classify_data.SHORT_TRAINING_SETTINGS
        | {"backbone.tune": True, "learner": "linear"}
    )
    foveate.train("classify", labels, out=tmp_path / "model", settings=settings)
    assert read_settings(tmp_path / "model")["augmentation"]["mirror"] is expected


def test_deduper_learns_that_the_left_of_two_boxes_is_correct(tmp_path):
    """Both candidates of an object have one score distribution, so only their order helps."""
    images, annotations, candidates = [], [], []
    for index in range(120):
        images.append({"id": index, "file_name": f"{index}.jpg", "width": 800, "height": 600})
        x, y, size = 50 + 4 * index, 400 - 3 * index, 80 + index % 40
        row = {"image_id": index, "category_id": 1}
        annotations.append(row | {"bbox": [x, y, size, size]})
        for shift, score in zip((0, 0.2), (0.8, 0.7)[:: index % 2 * 2 - 1], strict=True):
            candidates.append(row | {"bbox": [x + shift * size, y, size, size], "score": score})
    document = {"images": images, "annotations": annotations}
    labels = write_json(
        tmp_path / "truth.json", document | {"categories": [{"id": 1, "name": "a"}]}
    )
    model = foveate.train(
        "dedupe",
        labels,
        candidates=write_json(tmp_path / "raw.json", candidates),
        out=tmp_path / "model",
        settings={"training": {"learning_rate": 0.01, "small_set": 0}, "removal.method": "network"},
    )
    assert model.evaluate_validation().headline()["AP75"] > 0.95
