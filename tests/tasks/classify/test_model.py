import csv
import json
import random
import shutil

import pytest
from classify_data import CLASS_NAMES, draw_class_image, write_classify_dataset
from PIL import Image

import foveate
from foveate import FoveateError


def generate_image(class_name):
    return draw_class_image(class_name, random.Random(9))


def test_known_classes_are_predicted_and_others_rejected(classifier, unseen_images):
    metrics = classifier.evaluate(unseen_images).to_json()
    assert metrics["examples"] == 24
    assert metrics["accuracy"] == metrics["balanced_accuracy"] == 1
    assert metrics["known_refused"] < 0.2 < 0.8 < metrics["unknown_refused"]
    assert metrics["confusion"] == {name: {name: 8} for name in CLASS_NAMES[:3]}


def test_threshold_and_target_recall_override_the_defaults(classifier):
    unknown, known = generate_image(CLASS_NAMES[-1]), generate_image(CLASS_NAMES[0])
    assert classifier.predict(unknown).label is None
    assert classifier.predict(unknown, threshold=0).label in CLASS_NAMES[:3]
    assert classifier.predict(known, threshold=1).label is None
    assert sum(classifier.predict(known).scores.values()) == pytest.approx(1)
    strict = classifier.with_thresholds(target_recall=0.5)
    assert strict.thresholds[CLASS_NAMES[0]] > classifier.thresholds[CLASS_NAMES[0]]


def test_tiny_classes_need_neither_training_nor_their_files(train_classifier, tmp_path):
    model = train_classifier({CLASS_NAMES[0]: 1, CLASS_NAMES[7]: 7})
    assert model.history == {}
    with pytest.raises(FoveateError, match=r"red disc \(1\)"):
        model.evaluate_episodes(tmp_path / "data", way=2, shot=5)
    shutil.rmtree(tmp_path / "data")
    model = foveate.load(tmp_path / "model").enroll(
        write_classify_dataset(tmp_path / "third", {CLASS_NAMES[2]: 1})
    )
    assert [model.predict(generate_image(x)).top_class for x in model.classes] == [*model.classes]


def test_single_class_rejects_other_images(train_classifier, tmp_path):
    rows = "".join(f"data/red disc/{index}.png,mine\n" for index in range(40))
    (tmp_path / "labels.csv").write_text(f"image,label\n{rows}")
    write_classify_dataset(tmp_path / "data", {CLASS_NAMES[0]: 40})
    model = train_classifier(tmp_path / "labels.csv")
    assert [model.predict(generate_image(x)).label for x in (CLASS_NAMES[0], CLASS_NAMES[-1])] == [
        "mine",
        None,
    ]


def test_image_in_two_class_directories_is_skipped(train_classifier, tmp_path, capsys):
    data = write_classify_dataset(tmp_path / "data", dict.fromkeys(CLASS_NAMES[:2], 4))
    shutil.copy(data / CLASS_NAMES[0] / "0.png", data / CLASS_NAMES[1] / "copy.png")
    assert sorted(train_classifier(data).enrollment.gallery.counts.tolist()) == [3, 4]
    assert "several classes" in capsys.readouterr().err


def test_multi_label_data_is_rejected(train_classifier, tag_labels):
    with pytest.raises(FoveateError, match="tag task"):
        train_classifier(tag_labels)


def test_predict_command_prints_writes_and_draws(run_cli, classifier_directory, tmp_path):
    generate_image(CLASS_NAMES[0]).save(tmp_path / "=a.png")
    (tmp_path / "broken.png").write_text("not an image")
    options = "--json", "--out", tmp_path / "out.csv", "--draw", tmp_path / "drawn"
    status, stdout, _ = run_cli("predict", classifier_directory, tmp_path, *options)
    result, failure = map(json.loads, stdout.splitlines())
    assert (status, result["label"], result["width"]) == (0, CLASS_NAMES[0], 96)
    assert "error" in failure
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["label"] for row in rows] == [CLASS_NAMES[0], ""]
    [drawing] = (tmp_path / "drawn").iterdir()
    assert Image.open(drawing).size == (2 * 256, 192)


def test_other_tasks_reject_episodes_and_boxes(run_cli, tagger_directory, tag_labels):
    for arguments in (
        ["predict", tagger_directory, tag_labels.parent, "--boxes", tag_labels],
        ["eval", tagger_directory, tag_labels, "--way", 2],
    ):
        status, _, stderr = run_cli(*arguments)
        assert (status, "not a classifier" in stderr) == (2, True)
