"""Tables with one box per row, as exported by Kaggle, Roboflow, TensorFlow and Open Images."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from foveate.data.dataset import UNIT_SIZE, Box, Dataset
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LabelSource
from foveate.data.readers.box_rotation import enclose_rotated_boxes, read_rotation
from foveate.data.readers.boxes import parse_declared_size, read_image_size_or_unit_size
from foveate.data.readers.image_annotations import (
    DEFAULT_CLASS,
    ImageAnnotations,
    build_annotated_dataset,
)
from foveate.data.readers.tables import table_files
from foveate.data.readers.tables.booleans import read_boolean
from foveate.data.readers.tables.box_columns import BoxFormat, find_box_columns, read_coordinates
from foveate.data.readers.tables.box_formats import FloatArray, convert_to_xyxy, infer_box_format
from foveate.data.readers.tables.column_selection import select_class_column
from foveate.data.readers.tables.label_cells import parse_label_cells
from foveate.data.readers.tables.nested_boxes import expand_nested_boxes
from foveate.data.readers.tables.placeholders import is_unlabeled
from foveate.data.readers.tables.split_columns import SplitColumns
from foveate.data.readers.tables.table import Row, Table, matches_column_name
from foveate.data.readers.yolo import MAX_NORMALIZED_COORDINATE
from foveate.errors import FoveateError

_ATTRIBUTE_COLUMN_NAMES = {
    "width": re.compile(r"((image|img|picture|original) ?)(w|width)|width"),
    "height": re.compile(r"((image|img|picture|original) ?)(h|height)|height"),
    "difficult": re.compile(r"(is ?)?difficult"),
    "crowd": re.compile(r"(is ?)?(crowd|group ?of)"),
}

_ImageSize = tuple[int, int]


def find_files(source: LabelSource) -> list[Path]:
    """Return the box table files, or [] if several --label-columns select a tag table."""
    if len(source.options.label_columns or ()) > 1:
        return []
    files = table_files.find_table_files(source)
    return files if files and find_box_columns(source.read_cached(_read_table, source.path)) else []


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    return build_dataset(source, source.read_cached(_read_table, source.path))


def _read_table(source: LabelSource, _: Path) -> Table:
    files = table_files.find_table_files(source)
    return expand_nested_boxes(table_files.read_tables(source, files))


def build_dataset(
    source: LabelSource, table: Table, default_format: BoxFormat | None = None
) -> Dataset:
    """Return the data set of a box `table`.

    `default_format` is used if the coordinates are valid in several box formats.
    """
    options, box_columns = source.options, find_box_columns(table)
    assert box_columns is not None
    split_columns = SplitColumns(source, table)
    other_columns = [c for c in split_columns.other_columns if c not in box_columns.names]
    attribute_columns = {
        attribute: column
        for column in other_columns
        for attribute, pattern in _ATTRIBUTE_COLUMN_NAMES.items()
        if matches_column_name(pattern, column)
    }
    other_columns = [c for c in other_columns if c not in attribute_columns.values()]
    if options.label_columns:
        class_column: str | None = table.resolve_column(options.label_columns[0], "--label-columns")
    else:
        class_column = select_class_column(table, other_columns)
    ignored_columns = [column for column in other_columns if column != class_column]
    paths = split_columns.resolve_image_paths()
    declared_sizes = _read_declared_sizes(table, attribute_columns)

    coordinates = read_coordinates(table, box_columns)
    box_indices = np.flatnonzero(~np.isnan(coordinates[:, 0]))
    if not len(box_indices):
        raise FoveateError(table.file, "has box columns but no boxes", "Fill or delete the columns")
    if _are_box_sizes(coordinates[box_indices], [declared_sizes[index] for index in box_indices]):
        declared_sizes = [None] * len(declared_sizes)
    is_normalized = bool(
        np.abs(coordinates[box_indices]).max() <= MAX_NORMALIZED_COORDINATE
        and (coordinates % 1 > 0).any()
    )
    get_image_sizes = cache(lambda: _read_image_sizes(paths, declared_sizes))
    box_format = infer_box_format(
        table,
        box_columns,
        coordinates[box_indices],
        is_normalized,
        lambda: get_image_sizes()[box_indices],
        default_format,
    )
    boxes = convert_to_xyxy(coordinates, box_format)
    if is_normalized:
        image_sizes = get_image_sizes()
        boxes = boxes * np.tile(np.nan_to_num(image_sizes, nan=1), 2)
        for index in np.flatnonzero(np.isnan(image_sizes[:, 0])):
            declared_sizes[index] = UNIT_SIZE
    if rotation := read_rotation(table, ignored_columns, box_format):
        boxes = enclose_rotated_boxes(boxes, rotation.radians)
        ignored_columns.remove(rotation.column)

    label_cells = parse_label_cells(table, class_column or "", options.separator or "|")
    annotations = _read_row_annotations(
        table, class_column, label_cells.names_by_cell, boxes, attribute_columns
    )
    row_labels, worksheet_diagnostics = table_files.drop_unlabeled_worksheets(
        source,
        table,
        [*box_columns.names, class_column or ""],
        [*zip(annotations, declared_sizes, strict=True)],
    )
    images = [
        _merge_image_rows(*image) for image in split_columns.group_by_image(row_labels, paths)
    ]
    unit = "normalized coordinates" if is_normalized else "pixels"
    diagnostics = [
        *split_columns.format_diagnostics(),
        f"Boxes from {', '.join(box_columns.names)}, as {box_format.value} in {unit}.",
        f"Classes from the column {class_column!r}." if class_column else "No class column.",
        *([f"Rotation from the column {rotation.column!r}."] if rotation else []),
        *label_cells.diagnostics,
        *worksheet_diagnostics,
        *format_diagnostic("Columns ignored", ignored_columns, limit=20),
    ]
    return build_annotated_dataset(source, "table of boxes", images, diagnostics=diagnostics)


def _read_declared_sizes(
    table: Table, attribute_columns: dict[str, str]
) -> list[_ImageSize | None]:
    @cache
    def parse_size(*cells: str) -> _ImageSize | None:
        try:
            return parse_declared_size(*(float(cell.replace(",", ".")) for cell in cells))
        except ValueError:
            return None

    columns = (table.get_column(attribute_columns.get(name, "")) for name in ("width", "height"))
    return [*map(parse_size, *columns)]


def _are_box_sizes(boxes: FloatArray, sizes: Sequence[_ImageSize | None]) -> bool:
    """Whether `sizes`, from the `width` and `height` columns, are box sizes and not image sizes."""
    if not all(sizes) or not boxes[:, :2].any():
        return False
    return bool(np.allclose(boxes[:, 2:] - boxes[:, :2], np.array(sizes), atol=1.5))


def _read_image_sizes(
    paths: Sequence[Path | None], declared_sizes: Sequence[_ImageSize | None]
) -> FloatArray:
    """Return [rows, 2] widths and heights, NaN where neither the table nor the image has them."""
    read_size = cache(lambda path: read_image_size_or_unit_size(path) if path else UNIT_SIZE)
    pairs = zip(paths, declared_sizes, strict=True)
    sizes = np.array([size or read_size(path) for path, size in pairs])
    return np.where((sizes == UNIT_SIZE).all(1, keepdims=True), np.nan, sizes)


def _read_row_annotations(
    table: Table,
    class_column: str | None,
    names_by_cell: Mapping[str, list[str] | None],
    boxes: FloatArray,
    attribute_columns: dict[str, str],
) -> list[Sequence[Box | str | None]]:
    """Return for each row a `Box` per class or, if it has no box, the class names as tags.

    None marks an object or an image whose class is unknown.
    """

    def read_attribute(row: Row, name: str) -> bool:
        column = attribute_columns.get(name)
        # Open Images writes -1 where an attribute was not annotated.
        if column is None or row.get_cell(column) in ("-1", "-1.0"):
            return False
        return bool(read_boolean(row, column))

    annotations: list[Sequence[Box | str | None]] = []
    box_mask = (~np.isnan(boxes[:, 0])).tolist()
    for row, box, has_box in zip(table.rows, boxes.tolist(), box_mask, strict=True):
        cell = row.get_cell(class_column or "")
        names = names_by_cell.get(cell, []) if class_column else [DEFAULT_CLASS] * has_box
        if names is None:
            annotations.append([None] if has_box or is_unlabeled(cell) else [])
            continue
        if has_box and not names:
            cause = f"has a box, but its {class_column!r} cell is empty"
            raise FoveateError(row.location, cause, "Add the class name")
        flags = read_attribute(row, "difficult"), read_attribute(row, "crowd")
        annotations.append([Box(name, tuple(box), *flags) for name in names] if has_box else names)
    return annotations


def _merge_image_rows(
    path: Path,
    splits: frozenset[str],
    group: str | None,
    rows: list[tuple[Sequence[Box | str | None], _ImageSize | None]],
) -> ImageAnnotations:
    image = ImageAnnotations(path, splits, next((size for _, size in rows if size), None), group)
    for annotation in (annotation for annotations, _ in rows for annotation in annotations):
        if isinstance(annotation, Box):
            image.boxes.append(annotation)
        elif annotation is None:
            image.skipped_shapes.append("row")
        else:
            image.tags.add(annotation)
    return image
