"""Converting Label Studio's flat exports (CSV, TSV, JSON-MIN) to the tasks of its full export.

A row is one annotation. A control is a labeling widget, such as <Choices>. Its column stores a
single choice as text and any other result as JSON. The other columns are the task's data and
Label Studio's built-in fields.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from foveate.console import format_items
from foveate.data.diagnostics import format_diagnostic
from foveate.data.file_search import is_image_file
from foveate.data.labels.documents import MalformedDocumentError, parse_json
from foveate.data.labels.source import LabelSource
from foveate.data.readers.label_studio_schema import Annotation, Result, Task
from foveate.data.readers.tables.column_selection import drop_metadata_columns, is_label_column_name
from foveate.data.readers.tables.json_records import build_table, parse_cell
from foveate.data.readers.tables.label_cells import parse_label_cells
from foveate.data.readers.tables.placeholders import is_placeholder
from foveate.data.readers.tables.row_splits import read_row_splits
from foveate.data.readers.tables.table import (
    Row,
    Table,
    is_image_column_name,
    normalize_column_name,
)
from foveate.errors import FoveateError

_BUILTIN_FIELDS = (
    *("id", "annotation id", "annotator", "created at", "updated at", "lead time"),
    "agreement",
)
_RESULT_CELL = re.compile(
    r"""[\[{].*?["'](choices|taxonomy|original_width|(rectangle|polygon|ellipse)labels)["']\s*:""",
    re.DOTALL,
)
_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points")


def is_label_studio_table(table: Table) -> bool:
    has_builtin_fields = {"annotation id", "lead time"} <= set(
        map(normalize_column_name, table.columns)
    )
    return has_builtin_fields or any(_has_result_cells(table, column) for column in table.columns)


def read_flat_json(source: LabelSource, file: Path) -> Table:
    try:
        records = parse_json(file, source.read_text(file), list[dict[str, Any]])
    except MalformedDocumentError as error:
        cause = f"is not a Label Studio export ({error})"
        raise FoveateError(file, cause, "Export the project again as JSON") from error
    return build_table(file, enumerate(records, 1))


def read_table_tasks(source: LabelSource, table: Table) -> tuple[list[Task], list[str]]:
    """Return the tasks of `table`, and diagnostics on the columns that were used."""
    columns_by_name = {normalize_column_name(column): column for column in table.columns}
    builtin_columns = [columns_by_name[name] for name in _BUILTIN_FIELDS if name in columns_by_name]
    candidate_columns = _find_candidate_columns(
        source, table, [c for c in table.columns if c not in builtin_columns]
    )
    control_columns = _select_control_columns(source, table, candidate_columns)
    choices_by_column, diagnostics = {}, list(table.diagnostics)
    for column in control_columns:
        rows = [row for row in table.rows if not _RESULT_CELL.match(row.get_cell(column))]
        text_table = Table(table.file, [column], rows, [])
        label_cells = parse_label_cells(text_table, column, source.options.separator or "|")
        choices_by_column[column] = label_cells.names_by_cell
        diagnostics += label_cells.diagnostics

    data_columns = [column for column in table.columns if column not in control_columns]
    task_columns = [
        c for c in data_columns if c not in builtin_columns or normalize_column_name(c) == "id"
    ]
    tasks: dict[tuple[str, ...], Task] = {}
    for row in table.rows:
        data = {column: row.get_cell(column) for column in data_columns}
        task = tasks.setdefault(tuple(map(row.get_cell, task_columns)), Task(data))
        results = [
            result
            for c in control_columns
            for result in _read_results(row, c, choices_by_column[c])
        ]
        annotation_id = row.get_cell(columns_by_name.get("annotation id", ""))
        has_missing_label = any(
            choices_by_column[c].get(row.get_cell(c), []) is None for c in control_columns
        )
        if results or (
            annotation_id and not is_placeholder(annotation_id) and not has_missing_label
        ):
            updated_at = row.get_cell(columns_by_name.get("updated at", ""))
            task.annotations.append(Annotation(results, updated_at=updated_at))
    remedy = "To use these columns, pass every label column to --label-columns"
    diagnostics += format_diagnostic("Labels from the columns", control_columns)
    diagnostics += format_diagnostic(
        "Columns ignored", [c for c in candidate_columns if c not in control_columns], remedy
    )
    return list(tasks.values()), diagnostics


def _has_result_cells(table: Table, column: str) -> bool:
    return any(map(_RESULT_CELL.match, table.get_value_counts(column)))


def _find_candidate_columns(source: LabelSource, table: Table, columns: list[str]) -> list[str]:
    """Return the non-empty `columns` that contain neither the image, the split nor the group."""
    options = source.options
    group_column = options.group_column and table.resolve_column(options.group_column, "--group-by")
    excluded_columns = [
        options.image_column,
        group_column,
        *read_row_splits(table, columns).columns,
    ]
    return [
        column
        for column in columns
        if column not in excluded_columns
        and not is_image_column_name(column)
        and table.get_value_counts(column)
        if not is_image_file(Path(next(iter(table.get_value_counts(column)))))
    ]


def _select_control_columns(
    source: LabelSource, table: Table, candidate_columns: list[str]
) -> list[str]:
    """Return the `candidate_columns` that contain labels, or the columns of --label-columns.

    A column of single choices has the same cells as a data field, so it is identified by name.
    """
    if source.options.label_columns:
        return [
            table.resolve_column(column, "--label-columns")
            for column in source.options.label_columns
        ]
    control_columns = [
        column
        for column in candidate_columns
        if _has_result_cells(table, column)
        or is_label_column_name(column)
        or "choice" in normalize_column_name(column)
    ]
    if not control_columns and len(control_columns := drop_metadata_columns(candidate_columns)) > 1:
        names_text = format_items(control_columns)
        cause = f"has several possible Label Studio choice columns ({names_text})"
        raise FoveateError(table.file, cause, "Pass --label-columns, or export as JSON")
    return control_columns


def _read_results(
    row: Row, column: str, choices_by_cell: dict[str, list[str] | None]
) -> Iterator[Result]:
    cell = row.get_cell(column)
    if not _RESULT_CELL.match(cell):
        values: Any = [{"choices": choices_by_cell[cell]}] if choices_by_cell.get(cell) else []
    else:
        values = parse_cell(cell)
    for value in values if isinstance(values, list) else [values]:
        try:
            yield _convert_result(column, value)
        except (msgspec.ValidationError, AttributeError) as error:
            cause = f"{column!r} contains {cell[:60]!r}, which is not the JSON of a result"
            raise FoveateError(row.location, cause, "Export the project again") from error


def _convert_result(column: str, value: Any) -> Result:
    # Flat exports omit region ids, so a shape and its labels are joined by their geometry.
    geometry = [value.get(key) for key in _GEOMETRY_KEYS]
    is_mask = not value.keys().isdisjoint(("rle", "imageDataURL", "vertices"))
    result = {
        "type": "brush" if is_mask else "region",
        "id": str(geometry) if any(geometry) else None,
        "from_name": column,
        "original_width": value.get("original_width"),
        "original_height": value.get("original_height"),
        "value": value,
    }
    return msgspec.convert(result, Result, strict=False)
