"""Selecting the VIA attributes that contain class names. Each attribute is a table column."""

from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LabelSource
from foveate.data.readers.image_annotations import BACKGROUND_CLASS, DEFAULT_CLASS
from foveate.data.readers.tables.column_selection import (
    drop_metadata_columns,
    is_label_column_name,
    is_requested_label_column,
    select_class_column,
)
from foveate.data.readers.tables.label_cells import parse_label_cells
from foveate.data.readers.tables.table import Table
from foveate.errors import FoveateError


def read_region_classes(
    source: LabelSource, region_table: Table
) -> tuple[list[list[str]], list[str]]:
    """Return the class names of each region, and diagnostics."""
    nonempty_columns = _find_nonempty_columns(region_table, region_table.columns)
    columns = _find_requested_columns(source, region_table)
    if not columns and len(nonempty_columns) == 1:
        columns = nonempty_columns
    elif not columns and (column := select_class_column(region_table, nonempty_columns)):
        columns = [column]
    names_by_row, diagnostics = _read_class_names(
        source, region_table, columns, nonempty_columns, "region"
    )
    return names_by_row if columns else [[DEFAULT_CLASS]] * len(names_by_row), diagnostics


def read_file_tags(
    source: LabelSource, file_table: Table, candidate_columns: list[str], region_table: Table
) -> tuple[list[list[str]], list[str]]:
    """Return each image's tags, and diagnostics.

    If `region_table` has rows, only attributes with a name such as `label` are read as tags.
    """
    nonempty_columns = _find_nonempty_columns(file_table, candidate_columns)
    if source.options.label_columns:
        combined_table = Table(
            file_table.file, [*region_table.columns, *file_table.columns], [], []
        )
        for column in source.options.label_columns:
            combined_table.resolve_column(column, "--label-columns")
        columns = _find_requested_columns(source, file_table)
        return _read_class_names(source, file_table, columns, nonempty_columns, "file")
    columns = [
        column
        for column in nonempty_columns
        if is_label_column_name(column)
        or file_table.get_value_counts(column).keys() == {BACKGROUND_CLASS}
    ]
    if (
        not columns
        and not region_table.rows
        and len(columns := drop_metadata_columns(nonempty_columns)) > 1
    ):
        cause = (
            f"has several VIA file attributes that could contain the tags ({', '.join(columns)})"
        )
        raise FoveateError(file_table.file, cause, "Select the attributes with --label-columns")
    return _read_class_names(source, file_table, columns, nonempty_columns, "file")


def _find_nonempty_columns(table: Table, columns: list[str]) -> list[str]:
    """Return the `columns` that have a value. `{}` is a checkbox attribute with none checked."""
    return [column for column in columns if table.get_value_counts(column).keys() - {"{}"}]


def _find_requested_columns(source: LabelSource, table: Table) -> list[str]:
    return [column for column in table.columns if is_requested_label_column(source.options, column)]


def _read_class_names(
    source: LabelSource, table: Table, columns: list[str], nonempty_columns: list[str], scope: str
) -> tuple[list[list[str]], list[str]]:
    names_by_row: list[list[str]] = [[] for _ in table.rows]
    diagnostics = format_diagnostic(f"Classes from the {scope} attributes", columns)
    for column in columns:
        label_cells = parse_label_cells(table, column, source.options.separator)
        diagnostics += label_cells.diagnostics
        for row_names, cell in zip(names_by_row, table.get_column(column), strict=True):
            row_names += label_cells.names_by_cell.get(cell) or ()
    ignored_columns = [column for column in nonempty_columns if column not in columns]
    remedy = "To use these attributes, pass them to --label-columns"
    return names_by_row, [
        *diagnostics,
        *format_diagnostic(f"Ignored {scope} attributes", ignored_columns, remedy),
    ]
