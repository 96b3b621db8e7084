"""YOLO: a text file for each image, with a class index and a box or polygon in each row."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from foveate.data.dataset import Box, BoxXYXY, Dataset, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LabelSource
from foveate.data.labels.split_lists import apply_split_lists
from foveate.data.readers.boxes import build_box_sample, read_image_size_or_unit_size, scale_boxes
from foveate.data.readers.yolo_files import (
    ImageLabelPair,
    find_manifest_label_files,
    pair_files_by_manifest,
    pair_files_by_stem,
    select_label_files,
)
from foveate.data.readers.yolo_layout import YAML_SUFFIXES, ClassList, YoloLayout
from foveate.data.readers.yolo_rows import LabelRow, find_box_row_lengths, read_rows
from foveate.errors import FoveateError

# Normalized boxes can extend slightly past the image; larger values are pixel coordinates.
MAX_NORMALIZED_COORDINATE = 2.0


def find_files(source: LabelSource) -> list[Path]:
    if source.is_directory:
        files = select_label_files(source, source.find_files(".txt"))
        # Without label files here, an invalid YAML file is not evidence of this format.
        with suppress(FoveateError):
            files = files or find_manifest_label_files(source)
        return files
    if not source.find_files(*YAML_SUFFIXES):
        return []
    if not (files := find_manifest_label_files(source)):
        remedy = "Check its 'path', 'train' and 'val', and that labels/ is beside images/"
        raise FoveateError(source.path, "references no YOLO label file", remedy)
    return files


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    layout = YoloLayout(source)
    pairs, diagnostics = pair_files_by_manifest(source, layout, files)
    has_manifest_splits = bool(pairs)
    if not has_manifest_splits:
        pairs, diagnostics = pair_files_by_stem(source, layout, files)
    samples, row_diagnostics = _read_samples(source, pairs)
    if not has_manifest_splits:
        label_files = [pair.label_file or pair.image_path for pair in pairs]
        samples, split_diagnostics = apply_split_lists(source, samples, label_files)
        diagnostics += split_diagnostics
    class_lists = {pair.class_list.file: pair.class_list for pair in pairs}
    class_ids: dict[str, int] = {}
    for class_list in class_lists.values():
        for index, name in sorted(class_list.names.items()):
            class_ids.setdefault(name, index)
    if unnamed_classes := {tag for sample in samples for tag in sample.tags} - class_ids.keys():
        class_ids |= {name: int(name) for name in sorted(unnamed_classes, key=int)}
        diagnostics.append("No names in a data.yaml or classes.txt, so classes are named by index.")
    if len(set(class_ids.values())) < len(class_ids):
        class_ids = {name: index for index, name in enumerate(class_ids)}
    diagnostics += [
        diagnostic for manifest in layout.manifests for diagnostic in manifest.diagnostics
    ]
    all_diagnostics = tuple(dict.fromkeys([*diagnostics, *layout.diagnostics, *row_diagnostics]))
    return Dataset(
        source.path, "YOLO", tuple(class_ids), tuple(samples), class_ids, all_diagnostics
    )


def _read_samples(
    source: LabelSource, pairs: Sequence[ImageLabelPair]
) -> tuple[list[Sample], list[str]]:
    rows_by_pair, duplicate_locations = [], []
    for pair in pairs:
        unique_rows: dict[object, LabelRow] = {}
        for row in read_rows(source, pair.label_file, pair.class_list) if pair.label_file else ():
            if unique_rows.setdefault((row.class_index, row.values), row) is not row:
                duplicate_locations.append(row.location)
        rows_by_pair.append(list(unique_rows.values()))
    ambiguous_rows = [
        row
        for pair, rows in zip(pairs, rows_by_pair, strict=True)
        if pair.class_list.has_keypoints is None
        for row in rows
    ]
    box_row_lengths = find_box_row_lengths(ambiguous_rows)
    samples = []
    for pair, rows in zip(pairs, rows_by_pair, strict=True):
        boxes = []
        for row in rows:
            is_box = pair.class_list.has_keypoints or len(row.values) in box_row_lengths
            corners = _get_corners(row, is_box)
            boxes.append(Box(_get_class_name(row, pair.class_list), corners))
        size = read_image_size_or_unit_size(pair.image_path)
        samples.append(
            build_box_sample(pair.image_path, scale_boxes(boxes, *size), pair.splits, size)
        )
    extra_value_locations = [
        row.location for row in ambiguous_rows if len(row.values) in box_row_lengths - {4}
    ]
    extra_values_heading = "Rows whose confidence, track id or keypoints after the box are ignored"
    locations_by_heading = {
        "Duplicate rows, read once": duplicate_locations,
        extra_values_heading: extra_value_locations,
    }
    return samples, [
        diagnostic
        for heading, locations in locations_by_heading.items()
        for diagnostic in format_diagnostic(
            heading, locations, limit=3, format_item=lambda s: source.format_path(Path(s))
        )
    ]


def _get_class_name(row: LabelRow, class_list: ClassList) -> str:
    if class_list.file and row.class_index not in class_list.names:
        cause = (
            f"class {row.class_index} is not among the {len(class_list.names)} "
            f"that {class_list.file.name} declares"
        )
        remedy = "Use 0-based class indices, or add the class name to that file"
        raise FoveateError(row.location, cause, remedy)
    return class_list.names.get(row.class_index, str(row.class_index))


def _get_corners(row: LabelRow, is_box: bool) -> BoxXYXY:
    values = row.values[:4] if is_box else row.values
    if len(values) < 4 or len(values) % 2:
        cause = f"has {len(values)} numbers after the class"
        remedy = "Write a box as center x, center y, width, height, or a polygon as x y pairs"
        raise FoveateError(row.location, cause, remedy)
    if not all(abs(value) < MAX_NORMALIZED_COORDINATE for value in values):
        remedy = "Divide the coordinates by the image's width and height"
        raise FoveateError(row.location, "has coordinates that are not between 0 and 1", remedy)
    if is_box:
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    xs, ys = values[::2], values[1::2]
    return min(xs), min(ys), max(xs), max(ys)
