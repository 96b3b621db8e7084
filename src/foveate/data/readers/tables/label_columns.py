"""Reading each table row's tags from list columns, boolean (0/1) columns or both."""

from collections.abc import Sequence
from dataclasses import dataclass

from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.options import ReadOptions
from foveate.data.names import normalize_class_name
from foveate.data.readers.tables.booleans import parse_booleans, read_boolean
from foveate.data.readers.tables.column_selection import is_boolean_column, select_label_columns
from foveate.data.readers.tables.label_cells import parse_label_cells
from foveate.data.readers.tables.table import Row, Table
from foveate.data.readers.tables.tag_lists import (
    infer_separator,
    is_bracketed,
    is_plural_column_name,
)
from foveate.errors import FoveateError

RowTags = tuple[frozenset[str], frozenset[str]]
"""A row's present tags and its unknown tags."""

# The tags in each distinct cell of a list column. None marks an unlabeled cell.
_TagsByCell = dict[str, list[str] | None]

_MAX_COLUMNS_IN_DIAGNOSTIC = 100


@dataclass(frozen=True)
class LabelColumns:
    """The parsed label `columns`. `row_tags` has an entry per table row, None if unlabeled."""

    classes: list[str]
    row_tags: Sequence[RowTags | None]
    columns: list[str]
    diagnostics: list[str]


def read_label_columns(
    table: Table, candidate_columns: list[str], options: ReadOptions
) -> LabelColumns:
    if options.label_columns:
        columns = [table.resolve_column(name, "--label-columns") for name in options.label_columns]
        boolean_columns = [
            column
            for column in columns
            if is_boolean_column(table, column, columns) or not table.get_value_counts(column)
        ]
        list_columns = [column for column in columns if column not in boolean_columns]
    else:
        list_columns, boolean_columns = select_label_columns(table, candidate_columns)
    tags_by_column: dict[str, _TagsByCell] = {}
    diagnostics = []
    for column in list_columns:
        separator = options.separator or infer_separator(table, column, boolean_columns)
        is_multi_label = bool(separator) or is_plural_column_name(column)
        cells = parse_label_cells(table, column, separator, is_multi_label, boolean_columns)
        tags_by_column[column] = _match_column_spelling(cells.names_by_cell, boolean_columns)
        diagnostics += [_format_list_diagnostic(table, column, separator), *cells.diagnostics]
    tag_lists = [tags or [] for cells in tags_by_column.values() for tags in cells.values()]
    listed_tags = {tag for tags in tag_lists for tag in tags}
    if tags_by_column and not options.label_columns:
        ignored_columns = _find_unlisted_columns(table, boolean_columns, listed_tags)
        boolean_columns = [column for column in boolean_columns if column not in ignored_columns]
        remedy = "If these columns are tags, list every tag column in --label-columns"
        heading = "0/1 columns not read as tags"
        diagnostics += format_diagnostic(
            heading, ignored_columns, remedy, _MAX_COLUMNS_IN_DIAGNOSTIC
        )
    diagnostics += _format_boolean_diagnostics(table, boolean_columns)
    classes = sorted({*map(normalize_class_name, listed_tags.union(boolean_columns))})
    # A single tag per row may be the primary one of several, but a list is taken as exhaustive.
    is_exhaustive = not options.label_columns and any(len(tags) > 1 for tags in tag_lists)
    rows = _read_all_row_tags(table, tags_by_column, boolean_columns, is_exhaustive)
    return LabelColumns(classes, rows, [*tags_by_column, *boolean_columns], diagnostics)


def _match_column_spelling(tags_by_cell: _TagsByCell, boolean_columns: list[str]) -> _TagsByCell:
    """Spell each tag that has a boolean column as that column's name."""
    columns_by_tag = {_normalize_tag(column): column for column in boolean_columns}

    def match_spelling(tag: str) -> str:
        return tag if tag in boolean_columns else columns_by_tag.get(_normalize_tag(tag), tag)

    return {cell: tags and [*map(match_spelling, tags)] for cell, tags in tags_by_cell.items()}


def _normalize_tag(tag: str) -> str:
    return normalize_class_name(tag.replace("_", " ")).casefold()


def _find_unlisted_columns(
    table: Table, boolean_columns: list[str], listed_tags: set[str]
) -> list[str]:
    """Return the boolean columns that do not duplicate a list column, and so may be metadata."""
    if listed_tags.isdisjoint(boolean_columns):
        return boolean_columns
    return [
        column
        for column in boolean_columns
        if column not in listed_tags and True in parse_booleans(table.get_value_counts(column))
    ]


def _read_all_row_tags(
    table: Table,
    tags_by_column: dict[str, _TagsByCell],
    boolean_columns: list[str],
    is_exhaustive: bool,
) -> list[RowTags | None]:
    """Return the tags of each row. Rows with equal label cells share one parsed result."""
    row_keys = list(zip(*map(table.get_column, (*tags_by_column, *boolean_columns)), strict=True))
    tags_by_key: dict[tuple[str, ...], RowTags | None] = {}
    for row, key in zip(table.rows, row_keys, strict=True):
        if key not in tags_by_key:
            tags_by_key[key] = _read_row_tags(row, tags_by_column, boolean_columns, is_exhaustive)
    return [tags_by_key[key] for key in row_keys]


def _read_row_tags(
    row: Row,
    tags_by_column: dict[str, _TagsByCell],
    boolean_columns: list[str],
    is_exhaustive: bool,
) -> RowTags | None:
    tag_lists = [cells.get(row.get_cell(column), []) for column, cells in tags_by_column.items()]
    tags = {tag for tag_list in tag_lists for tag in tag_list or ()}
    unknown_tags = set()
    remedy = "Correct one of the cells, or select the columns with --label-columns"
    for column in boolean_columns:
        is_present = read_boolean(row, column)
        if is_present is None:
            unknown_tags.add(column)
        elif not is_present and column in tags:
            cause = f"lists the tag {column!r}, but its 0/1 column is false"
            raise FoveateError(row.location, cause, remedy)
        elif is_present and column not in tags and is_exhaustive and None not in tag_lists:
            cause = f"does not list the tag {column!r}, but its 0/1 column is true"
            raise FoveateError(row.location, cause, remedy)
        elif is_present:
            tags.add(column)
    if not tags and None in tag_lists and len(unknown_tags) == len(boolean_columns):
        return None
    present_tags = frozenset(map(normalize_class_name, tags))
    return present_tags, frozenset(map(normalize_class_name, unknown_tags - tags))


def _format_list_diagnostic(table: Table, column: str, separator: str | None) -> str:
    if separator:
        syntax = f"separated by {separator!r}"
    elif any(map(is_bracketed, table.get_value_counts(column))):
        syntax = "as lists in brackets"
    else:
        syntax = "one per cell"
    return f"Tags from the column {column!r}, {syntax}; override with --separator."


def _format_boolean_diagnostics(table: Table, boolean_columns: list[str]) -> list[str]:
    incomplete_columns = {
        column: counts
        for column in boolean_columns
        if (counts := table.get_value_counts(column)).total() < len(table.rows)
    }
    positive_only_columns = [
        column
        for column, counts in incomplete_columns.items()
        if False not in parse_booleans(counts)
    ]
    remedy = "If a column is not a tag, list the tag columns in --label-columns"
    return [
        *format_diagnostic(
            "Tags from 0/1 columns", boolean_columns, remedy, _MAX_COLUMNS_IN_DIAGNOSTIC
        ),
        *format_diagnostic(
            "Columns with empty cells, which are read as unknown", list(incomplete_columns)
        ),
        *format_diagnostic(
            "Columns with no negatives", positive_only_columns, "Write 0 for an absent tag"
        ),
    ]
