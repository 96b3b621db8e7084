import csv
import json
import shutil
import subprocess
import sys

import pytest
import timm
from doc_examples import ROOT
from tag_data import draw_tag_image

import foveate
from foveate.data.read import read_dataset
from foveate.data.sample_photos import load_sample_photo
from foveate.engine.settings import read_toml
from foveate.tasks.tag import TAG

SMALL_MODEL_FLAGS = ["--backbone", "resnet18.a1_in1k", "--size", "64", "--set", "training.epochs=1"]


@pytest.fixture
def inputs(tmp_path):
    directory = tmp_path / "inputs"
    (directory / "nested").mkdir(parents=True)
    draw_tag_image(square=(10, 10)).save(directory / "one.png")
    draw_tag_image(disc=(90, 50)).save(directory / "nested" / "one.png")
    (directory / "unreadable.jpg").write_bytes(b"not an image")
    return directory


@pytest.mark.parametrize(
    ("task", "metric", "minimum"),
    [
        ("tag", "mAP", 0.95),
        ("classify", "accuracy", 0.9),
        ("detect", "AP50", 0.8),
        ("dedupe", "AP", 0.7),
    ],
)
@pytest.mark.slow
def test_demo_reaches_its_metric_and_writes_annotated_images(
    run_cli, tmp_path, task, metric, minimum
):
    assert run_cli("demo", task, "--out", tmp_path)[0] == 0
    manifest = json.loads((tmp_path / task / "model" / "model.json").read_text())
    assert manifest["validation"][metric] > minimum
    assert "astronaut" in (tmp_path / task / "report.html").read_text("utf-8")
    assert len(list(tmp_path.glob("*/looked/*.jpg"))) == 24 * (task != "dedupe")


def test_bundled_tagger_predicts_without_training(run_cli, tmp_path):
    load_sample_photo("chelsea").save(tmp_path / "photo.jpg")
    status, printed, _ = run_cli(
        "predict", "everyday", tmp_path / "photo.jpg", "--draw", tmp_path / "out"
    )
    assert status == 0 and "\tcat " in printed and (tmp_path / "out" / "photo.foveate.jpg").exists()


def test_help_does_not_import_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "foveate", "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "predict" in process.stdout
    assert "torch" not in process.stderr


def test_predict_prints_a_json_line_per_image_including_unreadable_ones(
    run_cli, tagger_directory, inputs
):
    status, printed, _ = run_cli("predict", tagger_directory, inputs, "--json", "--threshold", 0)
    nested, one, unreadable = map(json.loads, printed.splitlines())
    assert status == 0
    assert (one["image"], one["width"], one["height"]) == (str(inputs / "one.png"), 160, 120)
    assert [label["name"] for label in one["labels"]] == ["square", "disc"]
    assert set(nested["labels"][0]) == {"name", "score", "box", "point"}
    assert set(unreadable) == {"image", "error"}


def test_corrected_csv_is_trainable_and_not_overwritten(
    run_cli, tagger_directory, inputs, tmp_path
):
    csv_path = tmp_path / "out" / "csv_path.csv"
    run_cli("predict", tagger_directory, inputs, "--out", csv_path, "--threshold", 0.5)
    rows = list(csv.reader(csv_path.read_text("utf-8-sig").splitlines()))
    rows[1][rows[0].index("labels")] += "|café"
    with csv_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    assert run_cli("predict", tagger_directory, inputs, "--out", csv_path)[0] == 2
    assert [sample.tags for sample in read_dataset(csv_path).samples] == [
        {"disc", "café"},
        {"square"},
    ]
    assert run_cli("train", "tag", csv_path, "--out", tmp_path / "next", *SMALL_MODEL_FLAGS)[0] == 0


def test_score_at_the_threshold_is_marked_uncertain(run_cli, tagger, tagger_directory, inputs):
    image_path, csv_path = inputs / "one.png", inputs / "csv_path.csv"
    score = tagger.predict(image_path).scores["square"]
    run_cli("predict", tagger_directory, image_path, "--out", csv_path, "--threshold", score)
    (row,) = csv.DictReader(csv_path.read_text("utf-8-sig").splitlines())
    assert row["uncertain"] == "square"


def test_eval_output_matches_the_api(run_cli, tagger, tagger_directory, tag_test_labels):
    _, printed, _ = run_cli("eval", tagger_directory, tag_test_labels, "--json")
    assert json.loads(printed) == tagger.evaluate(tag_test_labels).to_json()
    _, printed, _ = run_cli("eval", tagger_directory, tag_test_labels, "--target-recall", 1)
    assert all(word in printed for word in ("square", "mAP", "11-point", "CF1", "at top 3"))


@pytest.mark.parametrize(
    ("arguments", "subject", "detail"),
    [
        ("train tag nowhere --out m", "nowhere", "path"),
        ("train tag empty --out m", "empty", "images"),
        ("train paint TABLE --out m", "paint", "tag, classify, detect, dedupe"),
        ("train tag TABLE --out m --preset huge", "--preset huge", "default, fast, best, paper"),
        ("train tag TABLE --out m --backbone resnet18.a1_in1", "a1_in1", "resnet18.a1_in1k"),
        ("train tag TABLE --out m --size 5", "backbone.sizes", "16"),
        ("train tag TABLE --out m --device abacus", "abacus", "cpu"),
        ("train tag TABLE --out m --time-limit soon", "--time-limit soon", "10m"),
        ("train tag TABLE --out m --config unreadable.jpg", "unreadable.jpg", "TOML"),
        ("train tag TABLE --out unreadable.jpg", "unreadable.jpg", "--out"),
        ("train tag TABLE --out MODEL", "/model", "--overwrite"),
        ("predict unreadable.jpg TABLE", "unreadable.jpg", "pickle"),
        ("predict MODEL nowhere.jpg", "nowhere.jpg", "path"),
        ("predict MODEL empty", "empty", "no images"),
        ("predict MODEL unreadable.jpg", "unreadable.jpg", "supported format"),
        ("predict MODEL unreadable.jpg --out unreadable.jpg", "unreadable.jpg", ".jsonl or .csv"),
        ("predict MODEL unreadable.jpg --threshold 50", "--threshold 50", "0 to 1"),
        ("eval MODEL TABLE --target-recall 90", "--target-recall 90", "0.9"),
        ("eval MODEL TABLE --split test", "labels.csv", "'test'"),
        ("demo --out .", ".", "--out"),
    ],
)
def test_bad_input_prints_one_error_and_exits_with_2(
    run_cli, tag_labels, tagger_directory, tmp_path, monkeypatch, arguments, subject, detail
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "unreadable.jpg").write_bytes(b"\x80not an image")
    names = {"TABLE": tag_labels, "MODEL": shutil.copytree(tagger_directory, tmp_path / "model")}
    status, _, messages = run_cli(*(names.get(word, word) for word in arguments.split()))
    assert status == 2
    assert messages.count("Error:") == 1
    actual_subject, _, explanation = messages.partition("Error: ")[2].partition(": ")
    assert subject in actual_subject
    assert detail in explanation


def test_backbone_download_failure_names_the_backbone(run_cli, tag_labels, tmp_path, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("foveate.models.hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", raise_connection_error)
    status, _, messages = run_cli(
        "train", "tag", tag_labels, "--out", tmp_path / "m", *SMALL_MODEL_FLAGS
    )
    assert status == 2 and "resnet18.a1_in1k: the backbone cannot be downloaded" in messages


def test_bundled_tagger_settings_match_its_recipe():
    model, recipe = foveate.load("everyday"), read_toml(ROOT / "recipes" / "everyday.toml")
    assert model.settings == TAG.resolve_settings("default", recipe, {"backbone.precision": "int8"})
