"""Format detection: sources without labels, mixed formats and unrelated files."""

import os
import subprocess
import sys

import pytest
from label_files import assert_rejected, make_createml, make_voc

from foveate.data.file_search import find_images
from foveate.data.read import read_dataset
from foveate.data.readers.registry import FORMATS
from foveate.errors import FoveateError


@pytest.mark.parametrize("images", ["1.jpg", "images/1.jpg", "train/1.jpg test/1.jpg"])
def test_images_without_labels_are_rejected(write_files, images):
    root = write_files(images)
    assert_rejected(root, root, FORMATS[0].description)


def test_missing_or_empty_source_is_rejected(tmp_path):
    assert_rejected(tmp_path / "missing", tmp_path / "missing", "no such file")
    assert_rejected(tmp_path, tmp_path, "no labels")


def test_per_image_formats_are_combined(write_files, summarize):
    files = {"a.xml": make_voc(), "a.txt": "1 .5 .5 .5 .5", "b.txt": "1 .5 .5 .5 .5"}
    files |= {"c.json": make_createml(["c.jpg"]), "classes.txt": "nut\nwasher"}
    dataset = read_dataset(write_files("a.jpg b.jpg c.jpg", files))
    assert summarize(dataset) == {"a.jpg": "nut", "b.jpg": "washer", "c.jpg": "bolt"}
    assert any("a.txt" in diagnostic for diagnostic in dataset.diagnostics)


def test_class_indices_are_not_mixed_with_class_names(write_files):
    with pytest.raises(FoveateError, match=r"b\.txt"):
        read_dataset(write_files("a.jpg b.jpg", {"a.xml": make_voc(), "b.txt": "0 .5 .5 .5 .5"}))


@pytest.mark.parametrize(
    "labels",
    [
        {},
        {"T.CSV": "image,tags\na,café\nb,café\nc,café\n"},
        {"CLASSES.TXT": "café", **{f"café/{n}.TXT": "0 .5 .5 .5 .5" for n in "abc"}},
    ],
)
def test_macos_and_windows_metadata_files_are_ignored(write_files, labels):
    os_files = ".DS_Store ._T.CSV ._data.yaml ._a.json ._classes.txt ~$t.xlsx Thumbs.db desktop.ini"
    files = {
        f"{parent}/{name}": b"\0\5\26\7" for name in os_files.split() for parent in (".", "café")
    }
    files = {name.replace("é", "e\u0301"): text for name, text in (files | labels).items()}
    images = "café/a.JPG café/b.WEBP café/c.TIFF __MACOSX/café/a.JPG".replace("é", "e\u0301")
    dataset = read_dataset(write_files(images, files))
    assert (dataset.classes, len(dataset)) == (("café",), 3)


def test_names_are_decoded_in_a_non_utf8_locale(write_files):
    table = "image,tags\ncafé/고양이.jpg,café\n"
    root = write_files("set/café/고양이.jpg", {"t.csv": table})
    script = (
        "from pathlib import Path; from foveate.data.read import *;"
        "options = ReadOptions(images=Path('set'));"
        "print(ascii([read_dataset(Path(p), options).classes for p in ('set', 't.csv')]))"
    )
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, env=locale)
    assert output.decode().strip() == ascii([("café",)] * 2)


def test_hidden_files_and_symlink_cycles_are_skipped(write_files):
    root = write_files(
        "b/1.JPG a/2.png a/._2.png .cache/3.jpg a/2.foveate.jpg", {"a/.DS_Store": "", "a/n.txt": ""}
    )
    (root / "a/up").symlink_to(root)
    assert find_images(root) == [root / "a/2.png", root / "b/1.JPG"]
