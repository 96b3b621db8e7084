"""`foveate predict --format`, and the conversions of each task's result that it is built on."""

import json
import shutil

import numpy as np
import pytest

import foveate
from foveate.data.read import read_dataset
from foveate.data.writers import xmp


def list_predicted_names(record):
    labels = record.get("labels", record.get("objects", [{"name": record.get("label")}]))
    return {label["name"] for label in labels} - {None}


@pytest.mark.parametrize(
    ("task", "format"),
    [("tag", "label-studio"), ("classify", "directories"), ("detect", "yolo"), ("boxes", "cvat")],
)
def test_prelabels_hold_the_printed_results(run_cli, predict_arguments, tmp_path, task, format):
    flags = "--format", format, "--out", tmp_path / "out", "--json"
    thresholds = ("--threshold", 0) * (task != "detect")
    status, printed, _ = run_cli(*predict_arguments[task], *flags, *thresholds)
    records = [json.loads(line) for line in printed.splitlines()]
    expected = {x["image"].rpartition("/")[2]: list_predicted_names(x) for x in records}
    assert status == 0 and any(expected.values())
    assert {x.path.name: x.tags for x in read_dataset(tmp_path / "out").samples} == expected
    assert [path.name for path in tmp_path.glob("out/.*")] == [".foveate-files.json"]


@pytest.mark.parametrize(("format", "name"), [("voc", "out"), ("coco", "out.json")])
def test_prelabels_resume_and_need_overwrite(
    run_cli, interrupt_command, models, labels, tmp_path, format, name
):
    (corrupt_image := tmp_path / "corrupt.jpg").write_text("not an image")
    arguments = "predict", models["tag"], corrupt_image, labels.parent, "--threshold", 0
    arguments += "--format", format, "--out", tmp_path / name
    interrupt_command(5, *arguments)
    assert run_cli(*arguments)[0] == 2
    status, printed, _ = run_cli(*arguments, "--resume", "--json")
    assert (status, len(printed.splitlines())) == (0, 8)
    assert len(read_dataset(tmp_path / name)) == 12
    assert run_cli(*arguments, "--json")[:2] == (2, "")
    assert run_cli(*arguments, "--overwrite")[0] == 0


def test_interrupted_sidecars_are_completed(run_cli, models, labels, tmp_path, monkeypatch):
    images = shutil.copytree(labels.parent, tmp_path / "images")
    arguments = "predict", models["tag"], images, "--format", "xmp", "--out", images
    read_xmp = xmp.read_xmp

    def read_or_interrupt(path):
        if path.name == "p5.png":
            raise KeyboardInterrupt
        return read_xmp(path)

    with monkeypatch.context() as patch:
        patch.setattr(xmp, "read_xmp", read_or_interrupt)
        assert run_cli(*arguments)[0] == 130
    assert 0 < len(list(images.glob("*.xmp"))) < 12
    assert run_cli(*arguments, "--resume")[0] == 0
    assert len(list(images.glob("*.png.xmp"))) == 12 and not list(images.glob(".*"))


@pytest.mark.parametrize("flags", [["--format", "yolo"], ["--link"], ["--frame-stride", 2]])
def test_flags_without_their_counterpart_are_rejected(run_cli, predict_arguments, flags):
    assert run_cli(*predict_arguments["tag"], *flags)[:2] == (2, "")


@pytest.mark.filterwarnings("ignore:OpenCV")
@pytest.mark.parametrize(("task", "field"), [("tag", "labels"), ("detect", "objects")])
def test_to_supervision_gives_detections(models, labels, task, field):
    import supervision

    model, path = foveate.load(models[task]), labels.parent / "p0.png"
    result = model.predict(path, threshold=0)
    detections, expected = result.to_supervision(), getattr(result, field)
    assert len(detections) == len(expected) > 0
    assert np.allclose(detections.xyxy, [label.box for label in expected])
    assert np.allclose(detections.confidence, [label.score for label in expected])
    names = [model.classes[index] for index in detections.class_id]
    assert names == list(detections["class_name"]) == [label.name for label in expected]
    empty_detections = model.predict(path, threshold=1).to_supervision()
    assert len(supervision.Detections.merge([empty_detections, detections])) == len(expected)


@pytest.mark.filterwarnings("ignore:OpenCV")
def test_to_supervision_gives_a_classifiers_scores(models, labels):
    model = foveate.load(models["classify"])
    result = model.predict(labels.parent / "p0.png")
    [class_id], [score] = result.to_supervision().get_top_k(1)
    assert model.classes[class_id] == result.top_class
    assert score == pytest.approx(result.scores[result.top_class])
