"""No command replaces a file without --overwrite, or an input with it."""

import shutil
from dataclasses import replace

import classify_data
import pytest

import foveate
from foveate.tasks.classify import CLASSIFY
from foveate.tasks.demo import DemoData


def test_predict_replaces_its_output_only_with_overwrite(run_cli, output_case):
    arguments, path = output_case
    path.write_text("[]")
    for flags in ([], ["--resume"]):
        assert run_cli(*arguments, "--json", *flags)[:2] == (2, "")
        assert path.read_text() == "[]"
    assert run_cli(*arguments, "--overwrite")[0] == 0
    assert path.read_bytes() != b"[]"
    assert list(path.parent.iterdir()) == [path]
    assert run_cli(*arguments)[0] == 2


@pytest.mark.parametrize(
    ("kind", "flag"), [("dedupe", "--candidates"), ("boxes", "--boxes"), ("detect", "--images")]
)
def test_predict_never_replaces_an_input(run_cli, predict_arguments, tmp_path, kind, flag):
    arguments = list(predict_arguments[kind])
    index = arguments.index(flag) + 1
    expected = arguments[index].read_bytes()
    arguments[index] = shutil.copy(arguments[index], tmp_path / "input.json")
    (tmp_path / "link").symlink_to(tmp_path)
    assert run_cli(*arguments, "--out", tmp_path / "link" / "input.json", "--overwrite")[0] == 2
    assert (tmp_path / "input.json").read_bytes() == expected


def test_the_model_is_never_replaced(run_cli, models, labels, tmp_path):
    detector = shutil.copytree(models["detect"], tmp_path / "detector")
    output = "--out", detector / "model.json", "--overwrite"
    assert run_cli("predict", detector, labels.parent, *output)[0] == 2
    assert foveate.load(detector).classes
    assert run_cli("app", models["classify"], "--out", models["classify"])[0] == 2


@pytest.mark.parametrize(("kind", "name"), [("classify", "out.json"), ("boxes", "out.csv")])
def test_an_unsupported_format_is_rejected_before_predicting(
    run_cli, predict_arguments, tmp_path, kind, name
):
    assert run_cli(*predict_arguments[kind], "--json", "--out", tmp_path / name)[:2] == (2, "")
    assert not list(tmp_path.iterdir())


def test_a_report_is_replaced_only_with_overwrite(run_cli, models, dedupe_files, tmp_path):
    ground_truth, candidates = dedupe_files
    path = tmp_path / "report.html"
    arguments = "eval", models["dedupe"], ground_truth, "--candidates", candidates, "--report", path
    assert run_cli(*arguments)[0] == 0
    edited = path.read_bytes() + b"<p>note"
    path.write_bytes(edited)
    assert run_cli(*arguments)[:2] == (2, "")
    with pytest.raises(foveate.FoveateError):
        foveate.report(models["dedupe"], ground_truth, path, candidates=candidates)
    assert path.read_bytes() == edited
    assert run_cli(*arguments, "--overwrite")[0] == 0
    assert path.read_bytes() == edited.removesuffix(b"<p>note")


@pytest.mark.slow
def test_an_export_is_replaced_only_with_overwrite(run_cli, models, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("previous")
    assert run_cli("export", models["dedupe"], "--out", path, "--overwrite")[0] == 0
    assert path.read_bytes() != b"previous"
    with pytest.raises(foveate.FoveateError):
        foveate.export(models["dedupe"], path)


def test_the_demo_reruns_and_keeps_user_files(run_cli, tmp_path, tmp_path_factory, monkeypatch):
    images = classify_data.write_classify_dataset(
        tmp_path_factory.mktemp("demo"), dict.fromkeys(classify_data.CLASS_NAMES[:2], 2)
    )

    def write_tiny_demo(directory):
        splits = (
            shutil.copytree(images, directory / name, dirs_exist_ok=True)
            for name in ("train", "test")
        )
        return DemoData(*splits, {"settings": classify_data.CLASSIFY_SETTINGS})

    tiny_task = replace(CLASSIFY, write_demo=write_tiny_demo)
    monkeypatch.setattr("foveate.tasks.classify.CLASSIFY", tiny_task)
    arguments, directory = ("demo", "classify", "--out", tmp_path), tmp_path / "classify"
    directory.mkdir()
    (tmp_path / ".foveate-demo").touch()
    (directory / "report.html").write_text("from a run without a manifest")
    assert run_cli(*arguments)[0] == 0
    backup = tmp_path / "classify.previous-1" / "report.html"
    assert backup.read_text() == "from a run without a manifest"

    (directory / "notes.txt").write_text("notes")
    assert run_cli(*arguments)[0] == 0
    (directory / "report.html").write_text("edited")
    assert run_cli(*arguments)[0] == 2
    assert (directory / "report.html").read_text() == "edited"
    assert run_cli(*arguments, "--overwrite")[0] == 0
    assert (directory / "report.html").read_text("utf-8") != "edited"
    assert (directory / "notes.txt").read_text() == "notes"
