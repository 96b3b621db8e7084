"""The names of annotated images, and what `--draw` replaces."""

import json
from pathlib import Path

import pytest
from PIL import Image


@pytest.fixture
def run_draw(run_cli, models, tmp_path, monkeypatch):
    """Runs `predict --draw annotated`. A missing image is created, with a new width."""
    monkeypatch.chdir(tmp_path)
    widths = iter(range(101, 200))

    def run(names, *flags):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                Image.new("RGB", (next(widths), 100), "gray").save(path)
        return run_cli("predict", models["tag"], *names, "--draw", "annotated", *flags)

    return run


def read_widths():
    paths = Path("annotated").iterdir()
    return {path.name.removesuffix(".foveate.jpg"): Image.open(path).width for path in paths}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/1.jpg", "b/2.jpg"], {"1": 101, "2": 102}),
        (["a/1.jpg", "b/1.jpg"], {"a--1.jpg": 101, "b--1.jpg": 102}),
        (["a/1.jpg", "a/1.png"], {"a--1.jpg": 101, "a--1.png": 102}),
        (["x/a/1.jpg", "y/a/1.jpg"], {"x--a--1.jpg": 101, "y--a--1.jpg": 102}),
        (["a/1.jpg", "b/../a/1.jpg"], {"1": 101}),
    ],
)
def test_names_within_one_run(run_draw, names, expected):
    Path("b").mkdir()
    assert run_draw(names)[0] == 0
    assert read_widths() == expected


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_later_run_keeps_the_output_of_another_image(run_draw, flags):
    for name in ("x/a/1.jpg", "b/1.jpg", "y/a/1.jpg"):
        assert run_draw([name], *flags)[0] == 0
    expected = {"1": 101, "b--1.jpg": 102, "y--a--1.jpg": 103}
    assert read_widths() == expected
    assert run_draw(["y/a/1.jpg", "b/1.jpg", "x/a/1.jpg"], "--overwrite")[0] == 0
    assert read_widths() == expected
    assert json.loads(Image.open("annotated/1.foveate.jpg").info["comment"])["source"] == (
        "../x/a/1.jpg"
    )


@pytest.mark.parametrize("run_count", [1, 2])
@pytest.mark.parametrize(
    "names",
    [["a/x.jpg", "a/X.jpg"], ["a/" + "n" * 250 + ".jpg", "b/" + "n" * 250 + ".jpg"]],
    ids=["case", "length"],
)
def test_names_are_distinct_on_any_file_system(run_draw, names, run_count):
    for index in range(run_count):
        assert run_draw(names[index::run_count])[0] == 0
    widths = read_widths()
    assert len({name.casefold() for name in widths}) == 2
    assert sorted(widths.values()) == [101, 102]


def test_an_annotated_image_is_replaced_only_with_overwrite(run_draw):
    assert run_draw(["1.jpg"])[0] == 0
    Image.new("RGB", (150, 100)).save("1.jpg")
    assert run_draw(["0.jpg", "1.jpg"])[:2] == (2, "")
    assert read_widths() == {"1": 101}
    assert run_draw(["1.jpg"], "--overwrite")[0] == 0
    assert read_widths() == {"1": 150}


def test_an_input_is_never_replaced_by_an_annotated_image(run_draw):
    assert run_draw(["1.jpg", "annotated/1.foveate.jpg"], "--overwrite")[0] == 2
    assert read_widths() == {"1": 102}


def test_the_run_continues_after_a_draw_failure(run_draw):
    Image.new("RGB", (66_000, 40)).save("wide.png")  # A JPEG is at most 65,500 pixels wide.
    status, _, messages = run_draw(["wide.png", "1.jpg"], "--out", "out.jsonl")
    assert status == 0 and "wide.png" in messages
    assert read_widths() == {"1": 101}
    records = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [record["width"] for record in records] == [66_000, 101]
