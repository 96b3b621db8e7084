"""The decision between a class and unknown, with few examples."""

import random
from statistics import fmean

import numpy as np
import onnxruntime
import pytest
from classify_data import CLASS_NAMES, CLASSIFY_SETTINGS, draw_class_image, write_classify_dataset
from PIL import Image

import foveate
from foveate.data.sample_photos import load_sample_photo

BLANK_IMAGES = [Image.new("RGB", (96, 72), color) for color in ("black", "white", "seagreen")]


def generate_noise(count, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(count, 72, 96, 3), dtype=np.uint8)
    return [Image.fromarray(image) for image in pixels]


def train_model(directory, counts):
    data = write_classify_dataset(directory / "data", counts)
    return foveate.train("classify", data, out=directory / "model", settings=CLASSIFY_SETTINGS)


def measure_acceptance(model, images):
    return fmean(result.label is not None for result in model.predict(images))


def generate_known(class_names, count=20):
    generator = random.Random(7)
    return [
        draw_class_image(class_names[index % len(class_names)], generator) for index in range(count)
    ]


@pytest.fixture(scope="module")
def one_shot_model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("one-shot"), dict.fromkeys(CLASS_NAMES[:3], 1))


@pytest.mark.parametrize(("class_count", "shots"), [(1, 1), (2, 1), (5, 1), (1, 3), (3, 5)])
def test_few_examples_accept_known_images_and_reject_noise_and_blanks(tmp_path, class_count, shots):
    model = train_model(tmp_path, dict.fromkeys(CLASS_NAMES[:class_count], shots))
    assert measure_acceptance(model, generate_known(model.classes)) >= 0.9
    assert measure_acceptance(model, [*generate_noise(4), *BLANK_IMAGES]) == 0


def test_one_shot_model_rejects_another_domain(one_shot_model):
    photos = [load_sample_photo(name) for name in ("astronaut", "chelsea", "coffee")]
    assert measure_acceptance(one_shot_model, photos) == 0


@pytest.mark.parametrize("replace", [False, True])
def test_enrolled_class_of_one_example_is_calibrated(one_shot_model, tmp_path, replace):
    model = one_shot_model.enroll(
        write_classify_dataset(tmp_path / "new", {CLASS_NAMES[7]: 1}), replace=replace
    )
    assert measure_acceptance(model, generate_known([CLASS_NAMES[7]])) >= 0.9
    assert measure_acceptance(model, [*generate_noise(4), *BLANK_IMAGES]) == 0


def test_classes_of_noise_and_blank_images_accept_their_own(one_shot_model, tmp_path):
    for name, image in {"static": generate_noise(1)[0], "dark": BLANK_IMAGES[0]}.items():
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "0.png")
    queries = [*generate_noise(3, seed=1), Image.new("RGB", (80, 60), (4, 4, 4))]
    labels = [result.label for result in one_shot_model.enroll(tmp_path).predict(queries)]
    assert labels == ["static"] * 3 + ["dark"]


def test_thresholds_fall_as_target_recall_rises(one_shot_model):
    thresholds = [
        one_shot_model.with_thresholds(target_recall=recall).thresholds[CLASS_NAMES[0]]
        for recall in (0.5, 0.9, 0.99, 1)
    ]
    assert thresholds[0] > thresholds[1] > thresholds[2] > thresholds[3] == 0
    assert one_shot_model.predict(BLANK_IMAGES[0], threshold=0).label is not None


def test_removed_class_leaves_no_trace_and_rule_survives_saving(one_shot_model, tmp_path):
    enrolled = one_shot_model.enroll(write_classify_dataset(tmp_path / "new", {CLASS_NAMES[7]: 1}))
    enrolled.enroll(remove=[CLASS_NAMES[7]]).save(tmp_path / "model")
    model, images = (
        foveate.load(tmp_path / "model"),
        [*generate_known(CLASS_NAMES, 12), *BLANK_IMAGES],
    )
    assert model.thresholds == pytest.approx(one_shot_model.thresholds)
    expected = [result.familiarity for result in one_shot_model.predict(images)]
    assert [result.familiarity for result in model.predict(images)] == pytest.approx(expected)


@pytest.mark.slow
def test_onnx_export_rejects_the_same_images(one_shot_model, tmp_path):
    foveate.export(one_shot_model, tmp_path / "model.onnx")
    images = [*generate_known(CLASS_NAMES[:3], 3), *generate_noise(1), BLANK_IMAGES[0]]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    labels, familiarities = session.run(["label", "familiarity"], {"pictures": np.stack(images)})
    results = list(one_shot_model.predict(images))
    assert labels.tolist() == [
        *(one_shot_model.classes.index(r.label) for r in results[:3]),
        -1,
        -1,
    ]
    assert familiarities == pytest.approx([result.familiarity for result in results], abs=0.01)
