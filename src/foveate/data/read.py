"""Reading a data set from a label file or a directory, with format detection."""

import gc
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveate.console import format_items, logger
from foveate.data.dataset import Dataset, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.groups import assign_groups, parse_group_column
from foveate.data.image import ImageLoader
from foveate.data.labels.merge import merge_samples
from foveate.data.labels.options import ReadOptions
from foveate.data.labels.source import LabelSource
from foveate.data.labels.unknown_files import find_sidecar_files, reject_unknown_label_files
from foveate.data.labels.uploads import resolve_upload_names
from foveate.data.memory.data_frames import read_data_frame
from foveate.data.memory.images import is_data_frame
from foveate.data.memory.pairs import read_pairs
from foveate.data.memory.source import MemorySource
from foveate.data.memory.store import is_existing_file
from foveate.data.readers import class_directories, coco
from foveate.data.readers.boxes import has_normalized_boxes
from foveate.data.readers.image_annotations import drop_reserved_classes
from foveate.data.readers.registry import FORMATS, LabelFormat
from foveate.data.readers.tables import table_files
from foveate.data.split_names import parse_split_directory
from foveate.errors import FoveateError

__all__ = ["ReadOptions", "find_unlabeled_images", "open_dataset", "read_dataset", "read_labels"]

LabeledData = str | os.PathLike[str] | Dataset | Iterable[Any]
"""A label file or directory, a `Dataset`, a DataFrame, or a sequence of (image, label)."""

_DEFAULT_OPTIONS = ReadOptions()
_MAX_LISTED_CLASS_COUNT = 100


def open_dataset(
    data: LabeledData,
    images: str | os.PathLike[str] | None = None,
    image_column: str | None = None,
    label_columns: Sequence[str] | None = None,
    separator: str | None = None,
    *,
    group_by: str | None = None,
    labels_only: bool = False,
    image_loader: ImageLoader | None = None,
) -> Dataset:
    """Read `data` unless it is a `Dataset`, assign its groups, and print what was inferred.

    Args:
        image_loader: That of the model which will read `data`, if it is already trained.
    """
    if isinstance(data, Dataset):
        return assign_groups(data, group_by) if group_by else data
    if isinstance(label_columns, str):
        label_columns = [column.strip() for column in label_columns.split(",")]
    options = ReadOptions(
        images=Path(images) if images else None,
        image_column=image_column,
        label_columns=tuple(label_columns) if label_columns else None,
        separator=separator,
        group_column=parse_group_column(group_by),
    )
    if isinstance(data, str | os.PathLike):
        dataset = (read_labels if labels_only else read_dataset)(Path(data), options)
    else:
        dataset = _read_in_memory_data(data, options, image_loader or ImageLoader(), labels_only)
        data = dataset.source
    logger.info(f"{data}: {dataset.format}, {len(dataset)} images, {len(dataset.classes)} classes.")
    for diagnostic in dataset.diagnostics:
        logger.info(f"  {diagnostic}")
    return assign_groups(dataset, group_by) if group_by else dataset


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable garbage collection, which doubles the time to read millions of acyclic objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_garbage_collection()
def read_dataset(source: Path, options: ReadOptions = _DEFAULT_OPTIONS) -> Dataset:
    """Return the labeled images whose files exist. `diagnostics` reports what was inferred."""
    label_source = _open_source(source, options)
    return _select_existing_samples(label_source, _read_source(label_source), source)


def _read_in_memory_data(
    data: Any, options: ReadOptions, image_loader: ImageLoader, labels_only: bool
) -> Dataset:
    _check_image_directory(options)
    name, read = ("DataFrame", read_data_frame) if is_data_frame(data) else ("data", read_pairs)
    source = MemorySource(f"{name} in memory", options, image_loader)
    dataset = _finalize_dataset(source, read(source, data))
    return dataset if labels_only else _select_existing_samples(source, dataset, source.path)


def _select_existing_samples(
    label_source: LabelSource, declared_dataset: Dataset, source: Path
) -> Dataset:
    existing_samples = [s for s in declared_dataset.samples if is_existing_file(s.path)]
    if not existing_samples:
        declared_paths = declared_dataset.paths
        first_paths = map(label_source.format_path, declared_paths[:3])
        paths_text = format_items([*first_paths, *declared_paths[3:]], 3)
        cause = f"none of the images that it labels was found ({paths_text})"
        cause = ". ".join(
            [
                cause,
                *(
                    diagnostic.rstrip(".")
                    for diagnostic in _format_encoding_diagnostics(label_source)
                ),
            ]
        )
        raise FoveateError(source, cause, "Specify the image directory with --images")
    dataset = declared_dataset.with_samples(existing_samples)
    diagnostics = (
        *declared_dataset.diagnostics,
        *_describe_contents(dataset),
        *_describe_exclusions(label_source, declared_dataset, dataset),
    )
    return replace(dataset, source=source, diagnostics=diagnostics)


@_disable_garbage_collection()
def read_labels(source: Path, options: ReadOptions = _DEFAULT_OPTIONS) -> Dataset:
    """Return every labeled image, whether or not its file exists."""
    return replace(_read_source(_open_source(source, options)), source=source)


def find_unlabeled_images(dataset: Dataset, images: Path | None) -> list[Path]:
    """Return the images near the label files, or in the directory `images`, without a sample."""
    source = LabelSource(dataset.source, ReadOptions(images))
    return _find_unlabeled_paths(source, set(map(str, dataset.paths)))


def _open_source(path: Path, options: ReadOptions) -> LabelSource:
    if not path.exists():
        raise FoveateError(path, "no such file or directory", "Check the path")
    _check_image_directory(options)
    return LabelSource(path, options)


def _check_image_directory(options: ReadOptions) -> None:
    if options.images and not options.images.is_dir():
        raise FoveateError(options.images, "is not a directory", "Check the path given to --images")


def _read_source(source: LabelSource) -> Dataset:
    for format in FORMATS:
        if files := format.find_files(source):
            if (column := source.options.group_column) and not format.is_table:
                cause = f"is {format.description}, not a table, so it has no column {column!r}"
                raise FoveateError(source.path, cause, "Use --group-by folder or time instead")
            dataset = resolve_upload_names(source, format.read_files(source, files))
            if format.is_per_image:
                dataset = _add_other_formats(source, dataset, format, files)
            if format.has_reserved_classes:
                dataset = drop_reserved_classes(source, dataset)
            return _finalize_dataset(source, dataset)
    coco.reject_incomplete_files(source)
    raise _build_unknown_format_error(source)


def _finalize_dataset(source: LabelSource, dataset: Dataset) -> Dataset:
    """Validate a reader's `dataset`, merge the samples of each image, and infer their splits."""
    _validate_labels(source, dataset)
    samples, merge_diagnostics = merge_samples(source, dataset.samples)
    merged_samples = tuple(_infer_splits_from_image_directories(source, samples))
    diagnostics = (*_format_encoding_diagnostics(source), *dataset.diagnostics, *merge_diagnostics)
    return replace(
        dataset, samples=merged_samples, source_samples=merged_samples, diagnostics=diagnostics
    )


def _add_other_formats(
    source: LabelSource, dataset: Dataset, format: LabelFormat, files: list[Path]
) -> Dataset:
    """Add the images that only another per-image format labels, as after a switch in labelImg."""
    unread_files = set(find_sidecar_files(source, (".txt", ".xml", ".json"))).difference(files)
    suffixes = {file.suffix for file in files}
    labeled_paths = set(dataset.paths)
    pending_files = {
        file for file in unread_files if labeled_paths.isdisjoint(source.find_sidecar_images(file))
    }
    for other_format in FORMATS:
        if not pending_files or not other_format.is_per_image or other_format is format:
            continue
        if pending_files.isdisjoint(other_files := other_format.find_files(source)):
            continue
        other_dataset = other_format.read_files(source, other_files)
        is_numeric = [
            all(map(str.isdigit, d.classes)) for d in (dataset, other_dataset) if d.classes
        ]
        if len(set(is_numeric)) > 1:
            cause = (
                f"mixes {dataset.format} ({source.format_path(files[0])}) and "
                f"{other_dataset.format} ({source.format_path(other_files[0])}), "
                "and only one of them has class names"
            )
            raise FoveateError(source.path, cause, "Add a classes.txt, with one name on each line")
        samples = [sample for sample in other_dataset.samples if sample.path not in labeled_paths]
        labeled_paths.update(sample.path for sample in samples)
        added_files = sorted(pending_files.intersection(other_files))
        unread_files.difference_update(added_files)
        pending_files.difference_update(added_files)
        heading = f"Also read, as {other_dataset.format}"
        diagnostics = format_diagnostic(heading, added_files, "", 3, source.format_path)
        dataset = replace(
            dataset,
            format=f"{dataset.format} and {other_dataset.format}",
            classes=tuple(dict.fromkeys(dataset.classes + other_dataset.classes)),
            class_ids={},
            samples=(*dataset.samples, *samples),
            diagnostics=(*dataset.diagnostics, *diagnostics, *other_dataset.diagnostics),
        )
    unused_files = sorted(
        file for file in unread_files if file in pending_files or file.suffix not in suffixes
    )
    diagnostics = format_diagnostic(
        "Label files of another format, not read", unused_files, "", 3, source.format_path
    )
    return replace(dataset, diagnostics=(*dataset.diagnostics, *diagnostics))


def _validate_labels(source: LabelSource, dataset: Dataset) -> None:
    if not dataset.samples or not dataset.classes:
        cause = f"has no labels (read as {dataset.format})"
        raise FoveateError(source.path, cause, "Label some images first")
    box_samples = [sample for sample in dataset.samples if sample.boxes]
    if box_samples and all(map(has_normalized_boxes, box_samples)):
        cause = (
            f"has only bbox coordinates between 0 and 1 (first in {box_samples[0].path.name}), "
            f"but {dataset.format} boxes are in pixels"
        )
        raise FoveateError(source.path, cause, "Multiply them by the image's width and height")


def _infer_splits_from_image_directories(
    source: LabelSource, samples: list[Sample]
) -> list[Sample]:
    """Infer the splits of box samples from directories such as images/train and images/test.

    Return `samples` unchanged if any has a split, or if any image is outside a split directory.
    """
    if any(sample.splits for sample in samples) or all(s.boxes is None for s in samples):
        return samples
    root = source.image_directory or source.root
    splits = []
    for sample in samples:
        directories = sample.path.parts[len(root.parts) : -1]
        split = next(filter(None, map(parse_split_directory, directories)), None)
        if not split or not sample.path.is_relative_to(root):
            return samples
        splits.append(frozenset([split]))
    if len(set(splits)) == 1:
        return samples
    return [replace(s, splits=names) for s, names in zip(samples, splits, strict=True)]


def _format_encoding_diagnostics(source: LabelSource) -> list[str]:
    return [
        guess.format_diagnostic(source.format_path(file))
        for file, guess in source.encoding_guesses.values()
    ]


def _build_unknown_format_error(source: LabelSource) -> FoveateError:
    format_hint = f"Use one of: {'; '.join(format.description for format in FORMATS)}"
    if not source.is_directory:
        return FoveateError(source.path, "is not a label file in a known format", format_hint)
    if unused_files := source.find_files(*table_files.SUFFIXES):
        table_files.read_tables(source, unused_files[:1])  # Raises if the file is not a table.
        remedy = "Specify the table as the data, and its image directory with --images"
        cause = ". ".join(
            ["does not name any image in this directory", *_format_encoding_diagnostics(source)]
        )
        return FoveateError(unused_files[0], cause.rstrip("."), remedy)
    reject_unknown_label_files(source, {})
    if unused_files := source.find_files(".json", ".xml", ".xls", ".ods"):
        return FoveateError(unused_files[0], "is not a label file in a known format", format_hint)
    if image_paths := source.list_images(source.path):
        directory_labels = class_directories.get_directory_labels(source)
        if mask_paths := sorted(set(image_paths).difference(directory_labels)):
            cause = (
                f"has segmentation masks ({source.format_path(mask_paths[0])}), which are not read"
            )
            remedy = f"If that directory is a class, rename it. {format_hint}"
            return FoveateError(source.path, cause, remedy)
        return FoveateError(source.path, "has images but no labels in a known format", format_hint)
    return FoveateError(source.path, "has no images and no labels", "Check the path")


def _describe_contents(dataset: Dataset) -> list[str]:
    used_classes = {tag for sample in dataset.samples for tag in sample.tags}
    unused_classes = [name for name in dataset.classes if name not in used_classes]
    split_sizes = Counter(name for sample in dataset.samples for name in sample.splits)
    empty_count = sum(not sample.tags and not sample.unknown_tags for sample in dataset.samples)
    empty_diagnostic = f"Images labeled as empty, which count as negatives: {empty_count}."
    return [
        *format_diagnostic("Classes", [*map(repr, dataset.classes)], limit=_MAX_LISTED_CLASS_COUNT),
        *format_diagnostic("Classes without images", [*map(repr, unused_classes)]),
        *format_diagnostic(
            "Splits", [f"{name} {count}" for name, count in sorted(split_sizes.items())]
        ),
        *([empty_diagnostic] if empty_count else []),
    ]


def _describe_exclusions(
    source: LabelSource, declared_dataset: Dataset, dataset: Dataset
) -> list[str]:
    existing_paths = set(map(str, dataset.paths))
    missing_paths = [path for path in declared_dataset.paths if str(path) not in existing_paths]
    has_splits = any(sample.splits for sample in dataset.samples)
    paths_without_split = [
        sample.path for sample in dataset.samples if has_splits and not sample.splits
    ]
    paths_by_heading = {
        "Excluded, labeled but the image is missing": missing_paths,
        "Excluded, images with no row or label file": _find_unlabeled_paths(source, existing_paths),
        "Images in no split": paths_without_split,
    }
    return [
        diagnostic
        for heading, paths in paths_by_heading.items()
        for diagnostic in format_diagnostic(heading, paths, limit=3, format_item=source.format_path)
    ]


def _find_unlabeled_paths(source: LabelSource, labeled_paths: set[str]) -> list[Path]:
    image_paths = source.list_images(source.image_directory or source.root)
    return [path for path in image_paths if str(path) not in labeled_paths]
