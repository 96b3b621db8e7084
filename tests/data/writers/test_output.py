"""`convert` replaces only its own earlier output, and only as a whole."""

import errno
import shutil
from pathlib import Path

import pytest

import foveate
from foveate import FoveateError

OUTPUTS = [("coco", "out.json"), ("csv", "out.csv"), ("coco", "out"), ("yolo", "out")]


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


def assert_fails_without_changes(directory, *arguments, error=FoveateError, **options):
    before = read_tree(directory)
    with pytest.raises(error):
        foveate.convert(*arguments, **options)
    assert read_tree(directory) == before


@pytest.mark.parametrize(("format", "output_name"), OUTPUTS)
def test_existing_output_needs_overwrite(run_cli, coco_source, tmp_path, format, output_name):
    arguments = ["--format", format, "--out", tmp_path / output_name]
    assert run_cli("convert", coco_source, *arguments)[0] == 0
    before = read_tree(tmp_path)
    assert run_cli("convert", coco_source / "instances_val.json", *arguments)[0] == 2
    assert read_tree(tmp_path) == before
    assert run_cli("convert", coco_source / "instances_val.json", *arguments, "--overwrite")[0] == 0
    assert foveate.check(tmp_path / output_name).counts.image_count == 1


@pytest.mark.parametrize(
    ("format", "output_name"),
    [("xml", "out"), ("yolo", "data.yaml"), ("coco", "out.csv"), ("voc", "source/a.jpg")],
)
def test_invalid_format_or_path_is_rejected(coco_source, tmp_path, format, output_name):
    assert_fails_without_changes(
        tmp_path, coco_source, format, tmp_path / output_name, overwrite=True
    )


@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_overwrite_removes_stale_files_and_keeps_unrelated_ones(coco_source, tmp_path, format):
    foveate.convert(coco_source, "yolo", tmp_path / "out")
    (tmp_path / "out/labels/train.cache").write_text("written by Ultralytics")
    (tmp_path / "out/notes.md").write_text("unrelated")
    source = coco_source / "instances_val.json"
    foveate.convert(source, format, tmp_path / "out", overwrite=True)
    foveate.convert(source, format, tmp_path / "fresh")
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "fresh") | {"notes.md": b"unrelated"}


@pytest.mark.parametrize("is_earlier_output", [True, False])
@pytest.mark.parametrize("name", ["images/unrelated.jpg", "labels/train/unrelated.txt"])
def test_overwrite_never_deletes_unrelated_file(coco_source, tmp_path, name, is_earlier_output):
    if is_earlier_output:
        foveate.convert(coco_source, "yolo", tmp_path / "out")
    (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "out" / name).write_text("unrelated")
    assert_fails_without_changes(tmp_path, coco_source, "yolo", tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("source_name", ["source", "source/instances_val.json", "link.json"])
def test_overwrite_never_replaces_input_file(coco_source, tmp_path, source_name):
    labels = coco_source / "instances_val.json"
    (tmp_path / "link.json").symlink_to(labels)
    assert_fails_without_changes(tmp_path, tmp_path / source_name, "coco", labels, overwrite=True)


@pytest.mark.parametrize("source_name", ["out", "out/data.yaml", "link", "table.csv", "links"])
def test_overwrite_never_replaces_directory_with_inputs(coco_source, tmp_path, source_name):
    foveate.convert(coco_source, "yolo", tmp_path / "out")
    (tmp_path / "link").symlink_to("out")
    (tmp_path / "table.csv").write_text("image,label\nout/images/train/a.jpg,cat\n")
    for name, target in {"cat/1.jpg": "train/a.jpg", "dog/2.jpg": "val/c.jpg"}.items():
        (tmp_path / "links" / name).parent.mkdir(parents=True)
        (tmp_path / "links" / name).symlink_to(tmp_path / "out/images" / target)
    assert_fails_without_changes(
        tmp_path, tmp_path / source_name, "voc", tmp_path / "out", overwrite=True
    )


def test_rewriting_output_images_leaves_inputs_unchanged(coco_source, tmp_path):
    before = read_tree(coco_source)
    foveate.convert(coco_source, "yolo", tmp_path / "out")
    (tmp_path / "out/images/train/a.jpg").write_bytes(b"repaired in place")
    assert read_tree(coco_source) == before


@pytest.mark.parametrize("is_earlier_output", [True, False])
def test_failed_copy_leaves_nothing(coco_source, tmp_path, monkeypatch, is_earlier_output):
    def fail_copy(source, destination):
        raise OSError(errno.ENOSPC, "No space left on device")

    if is_earlier_output:
        foveate.convert(coco_source, "yolo", tmp_path / "out")
    monkeypatch.setattr(shutil, "copyfile", fail_copy)
    assert_fails_without_changes(
        tmp_path, coco_source, "voc", tmp_path / "out", overwrite=True, error=OSError
    )


def test_interrupted_replacement_restores_earlier_output(coco_source, tmp_path, monkeypatch):
    foveate.convert(coco_source, "yolo", tmp_path / "out")
    rename = Path.rename

    def interrupt_rename(source, destination):
        if destination.name == "JPEGImages":
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupt_rename)
    arguments = coco_source, "voc", tmp_path / "out"
    assert_fails_without_changes(tmp_path, *arguments, overwrite=True, error=KeyboardInterrupt)


def test_output_may_be_empty_working_directory(coco_source, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    foveate.convert("../source", "voc", ".")
    assert foveate.check(".").counts.image_count == 3


def test_file_in_linked_directory_finds_its_images(coco_source, tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/er")
    foveate.convert(coco_source, "coco", tmp_path / "link/out.json")
    assert foveate.convert(tmp_path / "link/out.json", "csv", tmp_path / "x.csv").image_count == 3
