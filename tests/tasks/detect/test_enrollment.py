from dataclasses import replace

import pytest
import torch
from detect_data import (
    CATEGORY_IDS,
    LARGE_SCENE_SIZE,
    assert_detects_exactly,
    assert_same_objects,
    draw_objects,
    write_triangle_dataset,
)

import foveate
from foveate import FoveateError

OBJECTS = [("square", [8, 8, 40, 40]), ("disc", [110, 8, 36, 36]), ("triangle", [60, 66, 44, 44])]


@pytest.fixture(scope="module")
def triangle_labels(tmp_path_factory):
    return write_triangle_dataset(tmp_path_factory.mktemp("triangles"))


@pytest.fixture(scope="module")
def enrolled_detector(detector, triangle_labels):
    return detector.enroll(triangle_labels)


def test_new_class_is_detected_at_the_default_threshold(enrolled_detector, tmp_path):
    result = enrolled_detector.predict(draw_objects(OBJECTS))
    triangles = [x for x in result.objects if x.name == "triangle"]
    assert_detects_exactly(replace(result, objects=triangles), OBJECTS[2:])
    metrics = enrolled_detector.evaluate(write_triangle_dataset(tmp_path, seed=1)).to_json()
    assert metrics["classes"]["triangle"]["AP50"] > 0.8


@pytest.mark.parametrize("size", [(160, 120), LARGE_SCENE_SIZE], ids=["one pass", "tiled"])
def test_trained_classes_keep_their_boxes_and_scores(detector, enrolled_detector, size):
    image = draw_objects(OBJECTS, size)
    expected, actual = (x.predict(image, threshold=0) for x in (detector, enrolled_detector))
    assert actual.windows == expected.windows
    assert_same_objects(actual, expected, CATEGORY_IDS)


def test_command_saves_a_detector_with_a_class_removed(
    run_cli, detector_directory, enrolled_detector, triangle_labels, tmp_path
):
    flags = "--remove", enrolled_detector.classes[0], "--out", tmp_path / "model"
    assert run_cli("enroll", detector_directory, triangle_labels, *flags)[0] == 0
    model, image = foveate.load(tmp_path / "model"), draw_objects(OBJECTS)
    assert model.classes == enrolled_detector.classes[1:]
    expected, actual = (x.predict(image, threshold=0) for x in (enrolled_detector, model))
    assert {x.name for x in actual.objects} == {*model.classes}
    assert_same_objects(actual, expected, model.classes)


def test_category_id_of_a_new_class_never_repeats_an_earlier_one(enrolled_detector):
    assert enrolled_detector.class_ids == CATEGORY_IDS | {"triangle": 8}


def test_class_replaces_all_others_without_stored_features(detector, triangle_labels):
    enrollment = replace(detector.enrollment, background=torch.zeros(0))
    model = replace(detector, enrollment=enrollment).enroll(triangle_labels, replace=True)
    assert model.classes == ("triangle",)
    assert_detects_exactly(model.predict(draw_objects(OBJECTS[2:])), OBJECTS[2:])


def test_labels_without_boxes_are_refused(detector):
    with pytest.raises(FoveateError, match="no boxes"):
        detector.enroll([(draw_objects(OBJECTS[2:]), ["triangle"])])


def test_removed_classes_still_prevent_the_tiling_of_an_enlarged_image(enrolled_detector):
    image = draw_objects(OBJECTS).resize((800, 600))
    result = enrolled_detector.enroll(remove=CATEGORY_IDS).predict(image)
    assert not result.windows and result.counts == {"triangle": 1}
