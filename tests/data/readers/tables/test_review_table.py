import csv
import shutil
from pathlib import Path

import pytest
from label_files import has_diagnostic

from foveate.data.read import read_dataset
from foveate.data.readers.tables.review_table import format_review_header, format_review_row

CLASS_NAMES = [
    "a",
    "b",
    "a|b",
    "a, b",
    "a b",
    "N/A",
    "고양이",
    "=1+1",
    "-",
    "'@x",
    "[a]",
    'say "a"',
    "1",
]
CLASS_NAMES += ["error", "score:a", "cafe\u0301", "a\\b"]


def write_review_table(table, classes, rows):
    table.parent.mkdir(exist_ok=True)
    cells = [
        format_review_row(
            image, table.parent, classes, labels, classes[:1], {classes[0]: 0.5}, error
        )
        for image, labels, error in rows
    ]
    with table.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([format_review_header(classes), *cells])
    return cells


def test_class_names_round_trip_without_formula_cells(write_files):
    label_sets = [
        [],
        CLASS_NAMES,
        *([name] for name in CLASS_NAMES),
        *(["a", name] for name in CLASS_NAMES[1:]),
    ]
    directory = write_files([f"{index:02}.jpg" for index in range(len(label_sets))])
    rows = [(directory / f"{n:02}.jpg", labels, None) for n, labels in enumerate(label_sets)]
    cells = write_review_table(directory / "review.csv", CLASS_NAMES, rows)
    dataset = read_dataset(directory / "review.csv")
    assert [sample.tags for sample in dataset.samples] == [set(labels) for labels in label_sets]
    assert set(dataset.classes) == set(CLASS_NAMES)
    assert not any(cell.startswith(tuple("=+-@")) for row in cells for cell in row)


@pytest.mark.parametrize("table", ["review.csv", "out/review.csv"])
def test_paths_resolve_from_any_working_directory(write_files, monkeypatch, table):
    names = sorted(["=a.jpg", " b.jpg", "c, d;e.jpg", "f\\g.jpg", "é/'h.JPG"])
    directory = write_files(names).resolve()
    monkeypatch.chdir(directory)
    write_review_table(Path(table), ["cat"], [(Path(name), ["cat"], None) for name in names])
    monkeypatch.chdir(directory / "é")
    assert read_dataset(Path("..") / table).paths == [directory / name for name in names]


def test_image_with_unknown_suffix_round_trips(write_files):
    directory = write_files("a.jpg")
    shutil.copy(directory / "a.jpg", directory / "b.img")
    write_review_table(directory / "review.csv", ["cat"], [(directory / "b.img", ["cat"], None)])
    assert [path.name for path in read_dataset(directory / "review.csv").paths] == ["b.img"]


def test_image_with_error_is_unlabeled_unless_corrected(write_files):
    directory = write_files("a.jpg b.jpg c.jpg")
    rows = [("a.jpg", [], "broken"), ("b.jpg", ["cat"], "broken"), ("c.jpg", [], None)]
    write_review_table(
        directory / "review.csv", ["cat"], [(directory / name, *rest) for name, *rest in rows]
    )
    samples = read_dataset(directory / "review.csv").samples
    assert [(s.path.stem, s.tags) for s in samples] == [("b", {"cat"}), ("c", set())]


def test_corrections_may_use_commas_and_new_tags(write_files):
    text = "Image;Labels;Uncertain;Error;Score:cat\na.jpg;cat, red fox;cat;;0,5\n"
    dataset = read_dataset(write_files("a.jpg", {"review.csv": text}))
    assert dataset.samples[0].tags == {"cat", "red fox"}
    assert has_diagnostic(dataset, "(1): 'red fox'")
