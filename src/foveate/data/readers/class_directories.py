"""Reader for one directory per class: cat/1.jpg, train/cat/1.jpg or cat/train/1.jpg."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from foveate.data.dataset import Dataset, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.directory_tree import DirectoryLabel, parse_directory_tree
from foveate.data.labels.source import LabelSource
from foveate.data.labels.split_lists import apply_split_lists
from foveate.data.labels.unknown_files import reject_unknown_label_files


def find_files(source: LabelSource) -> list[Path]:
    labels_by_path = get_directory_labels(source)
    return [path for path, label in labels_by_path.items() if label.class_name]


def read_files(source: LabelSource, image_paths: list[Path]) -> Dataset:
    labels_by_path = get_directory_labels(source)
    class_names_by_path = {path: labels_by_path[path].class_name or "" for path in image_paths}
    dataset = build_dataset_from_path_labels(source, "class folders", class_names_by_path)
    # site1/cat and site2/cat have the same structure as cat/site1 and dog/site1.
    subdirectories_by_class = defaultdict(set)
    for path, name in class_names_by_path.items():
        if not labels_by_path[path].split:
            subdirectories_by_class[name].add(path.parent.name)
    shared_subdirectories = (
        set.intersection(*subdirectories_by_class.values())
        if len(subdirectories_by_class) > 1
        else set()
    )
    heading = "Subdirectories that every class directory has"
    remedy = "If these subdirectories are the classes, move them to the top level"
    diagnostics = (
        format_diagnostic(heading, sorted(shared_subdirectories), remedy)
        if len(shared_subdirectories) > 1
        else []
    )
    return replace(dataset, diagnostics=(*dataset.diagnostics, *diagnostics))


def get_directory_labels(source: LabelSource) -> dict[Path, DirectoryLabel]:
    return source.read_cached(_parse_directory_labels, source.path) if source.is_directory else {}


def build_dataset_from_path_labels(
    source: LabelSource, format: str, class_names_by_path: dict[Path, str]
) -> Dataset:
    """Return a data set with one sample per image in `class_names_by_path`."""
    reject_unknown_label_files(source, class_names_by_path)
    labels_by_path = get_directory_labels(source)
    samples = [
        Sample(
            path, frozenset([name]), splits=frozenset(filter(None, [labels_by_path[path].split]))
        )
        for path, name in class_names_by_path.items()
    ]
    diagnostics: list[str] = []
    if not any(sample.splits for sample in samples):
        samples, diagnostics = apply_split_lists(source, samples, list(class_names_by_path))
    unused_files = source.find_files(
        ".csv", ".tsv", ".xlsx", ".xls", ".ods", ".json", ".xml", ".mat"
    )
    remedy = "If one of these files contains the labels, pass its path instead of the directory"
    diagnostics += format_diagnostic(
        "Files not used", unused_files, remedy, format_item=source.format_path
    )
    classes = tuple(sorted(set(class_names_by_path.values())))
    return Dataset(source.path, format, classes, tuple(samples), diagnostics=tuple(diagnostics))


def _parse_directory_labels(source: LabelSource, root: Path) -> dict[Path, DirectoryLabel]:
    return parse_directory_tree(root, source.list_images(root))
