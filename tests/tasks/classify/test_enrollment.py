import random
import shutil

import pytest
from classify_data import CLASS_NAMES, draw_class_image, write_classify_dataset

import foveate


def test_enroll_adds_extends_replaces_and_removes(run_cli, classifier_directory, tmp_path):
    existing, new = dict.fromkeys(CLASS_NAMES[1:3], 12), {CLASS_NAMES[0]: 2, CLASS_NAMES[-1]: 5}
    data = write_classify_dataset(tmp_path / "data", new, seed=2)

    def enroll_and_count(name, *arguments):
        assert run_cli("enroll", classifier_directory, *arguments, "--out", tmp_path / name)[0] == 0
        gallery = foveate.load(tmp_path / name).enrollment.gallery
        return dict(zip(gallery.classes, gallery.counts.tolist(), strict=True))

    assert enroll_and_count("added", data) == existing | new | {CLASS_NAMES[0]: 14}
    assert enroll_and_count("only", data, "--replace") == new
    assert enroll_and_count("swapped", data, "--remove", CLASS_NAMES[0]) == existing | new
    assert enroll_and_count("fewer", "--remove", CLASS_NAMES[0]) == existing
    image = draw_class_image(CLASS_NAMES[-1], random.Random(9))
    assert foveate.load(tmp_path / "added").predict(image).top_class == CLASS_NAMES[-1]
    assert run_cli("enroll", classifier_directory, data, "--out", classifier_directory)[0] == 2
    assert run_cli("enroll", classifier_directory, "--remove", "x", "--out", tmp_path / "x")[0] == 2


def test_enrolling_the_same_images_is_idempotent(classifier, classifier_directory):
    model = classifier.enroll(classifier_directory.parent / "data")
    assert model.thresholds == classifier.thresholds
    assert model.enrollment.gallery.counts.tolist() == [12] * 3


def test_image_in_a_second_class_is_reported(classifier, classifier_directory, tmp_path, capsys):
    shutil.copytree(
        classifier_directory.parent / "data" / CLASS_NAMES[0], tmp_path / "data" / "copy"
    )
    classifier.enroll(tmp_path / "data")
    assert "another class too" in capsys.readouterr().err


def test_class_of_near_duplicates_does_not_raise_later_thresholds(classifier, tmp_path):
    (tmp_path / "frames" / "still").mkdir(parents=True)
    for index in range(36):
        frame = draw_class_image(CLASS_NAMES[5], random.Random(9))
        frame.putpixel((index, 0), (0, 0, 0))
        frame.save(tmp_path / "frames" / "still" / f"{index}.png")
    later = write_classify_dataset(tmp_path / "later", {CLASS_NAMES[-1]: 1})
    expected = classifier.enroll(later).thresholds[CLASS_NAMES[-1]]
    actual = classifier.enroll(tmp_path / "frames").enroll(later).thresholds[CLASS_NAMES[-1]]
    assert actual == pytest.approx(expected, abs=0.05)


def test_additional_example_keeps_its_class_in_its_cohort(train_classifier, tmp_path):
    for name, classes in (("discs", CLASS_NAMES[:6]), ("bars", CLASS_NAMES[6:])):
        write_classify_dataset(tmp_path / "mixed" / name, dict.fromkeys(classes, 4))
    rows = [f"{path},{path.parts[-3]}" for path in (tmp_path / "mixed").rglob("*.png")]
    (tmp_path / "mixed.csv").write_text("\n".join(["image,label", *rows]))
    coarse = train_classifier(tmp_path / "mixed.csv")
    fine = coarse.enroll(
        write_classify_dataset(tmp_path / "fine", dict.fromkeys(CLASS_NAMES[:2], 16), seed=1)
    )
    extended = fine.enroll(write_classify_dataset(tmp_path / "more", {CLASS_NAMES[0]: 1}, seed=2))
    assert fine.thresholds[CLASS_NAMES[0]] > fine.thresholds["bars"] + 0.2
    assert extended.thresholds == pytest.approx(fine.thresholds, abs=0.03)


def test_one_shot_model_is_calibrated_by_later_examples(train_classifier, tmp_path):
    first = train_classifier(dict.fromkeys(CLASS_NAMES[:3], 1))
    second = first.enroll(
        write_classify_dataset(tmp_path / "more", dict.fromkeys(CLASS_NAMES[:2], 1), seed=1)
    )
    assert 0 < first.thresholds[CLASS_NAMES[0]] < second.thresholds[CLASS_NAMES[0]]
    assert (first.enrollment.calibration_count, second.enrollment.calibration_count) == (0, 2)
    second.save(tmp_path / "second")
    assert foveate.load(tmp_path / "second").thresholds == second.thresholds


def test_scores_are_calibrated_once_there_is_a_second_class(train_classifier, tmp_path, capsys):
    one_class = train_classifier({CLASS_NAMES[0]: 5})
    assert "as another class" in capsys.readouterr().err
    two_classes = one_class.enroll(write_classify_dataset(tmp_path / "other", {CLASS_NAMES[7]: 5}))
    assert one_class.enrollment.logit_scale == 1 != two_classes.enrollment.logit_scale
