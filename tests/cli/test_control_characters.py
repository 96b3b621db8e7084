"""Control characters in file names and labels are escaped on the terminal, and exact in JSON."""

import json

import pytest
from dedupe_data import create_coco_documents, write_json
from PIL import Image

CONTROLS = "\x1b[2J\x07\x9b\x7f\u202e\u2066"
ESCAPED = r"\x1b[2J\x07\x9b\x7f\u202e\u2066"


def assert_escaped(text):
    assert ESCAPED in text
    assert all(line.replace("\t", "").isprintable() for line in text.split("\n"))


def test_predict_prints_one_escaped_line_for_each_image(run_cli, models, tmp_path):
    path = tmp_path / f"é{CONTROLS}\r\n\t.png"
    Image.new("RGB", (64, 64)).save(path)
    (tmp_path / f"corrupt{CONTROLS}.png").write_text("not an image")
    printed = run_cli("predict", models["tag"], tmp_path)[1]
    assert_escaped(printed)
    assert [line.count("\t") for line in printed.splitlines()] == [1, 1] and "é" in printed
    printed = run_cli("predict", models["tag"], path, "--json")[1]
    assert printed.rstrip("\n").isprintable() and json.loads(printed)["image"] == str(path)


@pytest.mark.parametrize("name", ["check", "train"])
def test_errors_are_escaped(run_cli, tmp_path, name):
    arguments = {"check": [], "train": ["tag", "--out", tmp_path / "model"]}[name]
    status, _, messages = run_cli(name, *arguments, tmp_path / CONTROLS)
    assert status == 2
    assert_escaped(messages)


def test_check_escapes_problems(run_cli, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (64, 64)).save(tmp_path / name / "1.png")
    (tmp_path / "a" / f"{CONTROLS}.png").write_text("not an image")
    assert_escaped(run_cli("check", tmp_path)[1])


def test_class_names_are_escaped_in_tables_and_messages(run_cli, tmp_path):
    for name in (f"a{CONTROLS}z", "b"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (64, 64), (len(name), 0, 0)).save(tmp_path / name / "1.png")
    _, printed, messages = run_cli("check", tmp_path)
    assert_escaped(printed + messages)


def test_coco_results_on_stdout_are_ascii_and_exact(run_cli, models, tmp_path):
    rows = [row | {"image_id": CONTROLS} for row in create_coco_documents(1)[1]]
    candidates = write_json(tmp_path / "raw.json", rows)
    printed = run_cli("predict", models["dedupe"], "--candidates", candidates)[1]
    assert printed.rstrip("\n").isprintable()
    assert {row["image_id"] for row in json.loads(printed)} == {CONTROLS}
