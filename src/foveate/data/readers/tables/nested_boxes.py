"""Tables with all the boxes of an image in one row, like Hugging Face's `objects` column."""

import re
from typing import Any

from foveate.data.diagnostics import format_diagnostic
from foveate.data.readers.tables.box_columns import find_box_columns
from foveate.data.readers.tables.column_selection import is_label_column_name
from foveate.data.readers.tables.json_records import build_table, format_cell, parse_cell
from foveate.data.readers.tables.placeholders import is_placeholder
from foveate.data.readers.tables.table import (
    Row,
    Table,
    Worksheet,
    matches_column_name,
    normalize_column_name,
)
from foveate.errors import FoveateError

_BOX_COLUMN_NAME = re.compile(r"(bounding ?|b)?box(es)?( (xyxy|xywh|cxcywh))?")
_FLAG_COLUMN_NAME = re.compile(r"(is ?)?(difficult|crowd)")

_ObjectRecord = dict[str, Any]


def expand_nested_boxes(table: Table) -> Table:
    """Return a table with one row per box, or `table` itself if no column has nested boxes."""
    for column in table.columns:
        if not (first_cell := _find_nested_cell(table, column)):
            continue
        parallel_columns = (
            _find_parallel_columns(table, column) if first_cell.startswith("[[") else []
        )
        first_row = table.rows[table.get_column(column).index(first_cell)]
        try:
            first_objects = _read_objects(first_row, column, parallel_columns) or []
        except FoveateError:
            if '"bbox"' in first_cell or parallel_columns:
                raise
            continue
        if find_box_columns(build_table(table.file, enumerate(first_objects))):
            return _expand_column(table, column, parallel_columns)
    return table


def _find_nested_cell(table: Table, column: str) -> str | None:
    """Return the first cell that is a dict, or a list of lists or dicts, with a number in it."""
    cells = table.get_value_counts(column)
    return next((c for c in cells if c.startswith(("{", "[{", "[[")) and re.search(r"\d", c)), None)


def _find_parallel_columns(table: Table, column: str) -> list[str]:
    """Return a column of box lists and the columns that list their classes and flags."""
    if not matches_column_name(_BOX_COLUMN_NAME, column):
        return []
    label_columns = [
        c
        for c in table.columns
        if is_label_column_name(c) or matches_column_name(_FLAG_COLUMN_NAME, c)
    ]
    return [column, *label_columns]


def _read_objects(row: Row, column: str, parallel_columns: list[str]) -> list[_ObjectRecord] | None:
    """Return a record for each object of `row`, or None if the row is unlabeled."""
    cell = row.get_cell(column)
    if is_placeholder(cell):
        return None
    value = parse_cell(cell) if cell else []
    if parallel_columns and value:
        value = {name: parse_cell(row.get_cell(name)) for name in parallel_columns}
    if isinstance(value, dict):
        value = _transpose_fields(row, value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        cause = f"{column!r} contains {cell[:60]!r}, which is not a JSON list of objects"
        raise FoveateError(row.location, cause, 'Write {"bbox": [[x, y, w, h]], "category": [...]}')
    return [_flatten_object(item) for item in value]


def _transpose_fields(row: Row, fields: _ObjectRecord) -> list[_ObjectRecord]:
    """Convert a dict of lists to a list of dicts. A scalar applies to every object."""
    list_fields = {key: value for key, value in fields.items() if isinstance(value, list)}
    boxes = next(
        (
            list_fields[key]
            for key in list_fields
            if matches_column_name(_BOX_COLUMN_NAME, str(key))
        ),
        None,
    )
    if not list_fields or (boxes and not isinstance(boxes[0], list | dict)):
        return [fields] if fields else []
    object_count = len(boxes) if boxes is not None else max(map(len, list_fields.values()))
    for key, values in list_fields.items():
        if len(values) != object_count and is_label_column_name(str(key)):
            cause = f"has {object_count} boxes but {len(values)} values of {key!r}"
            raise FoveateError(row.location, cause, "Assign each box one class")
    scalar_fields = {key: value for key, value in fields.items() if key not in list_fields}
    list_fields = {
        key: values for key, values in list_fields.items() if len(values) == object_count
    }
    return [
        scalar_fields | {key: values[i] for key, values in list_fields.items()}
        for i in range(object_count)
    ]


def _flatten_object(fields: _ObjectRecord) -> _ObjectRecord:
    """Return `fields` with a `bbox` dict expanded to fields, and without masks and keypoints."""
    flat_fields: _ObjectRecord = {}
    for key, value in fields.items():
        is_box = matches_column_name(_BOX_COLUMN_NAME, str(key))
        if is_box and isinstance(value, dict):
            flat_fields |= {f"bbox_{name}": number for name, number in value.items()}
        elif is_box or is_label_column_name(str(key)) or not isinstance(value, list | dict):
            flat_fields[str(key)] = value
    return flat_fields


def _expand_column(table: Table, column: str, parallel_columns: list[str]) -> Table:
    objects_by_row = [_read_objects(row, column, parallel_columns) for row in table.rows]
    field_names = list(
        dict.fromkeys(key for items in objects_by_row for item in items or () for key in item)
    )
    # Object-level classes take precedence over image-level labels.
    has_class = any(
        is_label_column_name(key) or normalize_column_name(key) in ("name", "type")
        for key in field_names
    )
    ignored_columns = [
        c
        for c in table.columns
        if has_class and is_label_column_name(c) and c not in parallel_columns
    ]
    image_columns = [
        c for c in table.columns if c not in (column, *parallel_columns, *ignored_columns)
    ]
    columns = [
        *image_columns,
        *(f"{column} {key}" if key in image_columns else key for key in field_names),
    ]
    column_indices = {name: index for index, name in enumerate(columns)}
    worksheets = {
        worksheet: Worksheet(worksheet.file, worksheet.name, column_indices)
        for worksheet in dict.fromkeys(row.worksheet for row in table.rows)
        if column in worksheet.column_indices
    }
    rows = [
        Row(
            worksheets[row.worksheet],
            row.line_number,
            [
                *map(row.get_cell, image_columns),
                *(format_cell(item.get(key, "")) for key in field_names),
            ],
        )
        for row, row_objects in zip(table.rows, objects_by_row, strict=True)
        if row_objects is not None and row.worksheet in worksheets
        for item in row_objects or [{}]
    ]
    diagnostics = [
        f"Objects from the column {column!r}.",
        *format_diagnostic("Image labels ignored", ignored_columns),
    ]
    return Table(table.file, columns, rows, [*table.diagnostics, *diagnostics])
