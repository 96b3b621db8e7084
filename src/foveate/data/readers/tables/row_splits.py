"""The columns of a table that assign rows to splits: by name, by number or as booleans."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from foveate.data.names import normalize_class_name
from foveate.data.readers.tables.booleans import are_booleans, is_true, read_boolean
from foveate.data.readers.tables.column_selection import is_label_column_name
from foveate.data.readers.tables.placeholders import is_placeholder
from foveate.data.readers.tables.table import Table, normalize_column_name
from foveate.data.split_names import (
    TEST,
    TRAIN,
    TRAINVAL,
    VALIDATION,
    match_split_name,
    normalize_split_name,
)

_STANDARD_SPLITS = (TRAIN, VALIDATION, TRAINVAL, TEST)
_SPLIT_COLUMN_NAME = re.compile(
    r"(.* )?(split|set|subset|partition|dataset|usage|phase|stage)( .*)?"
)
_BOOLEAN_SPLIT_COLUMN_NAME = re.compile(
    r"(?P<prefix>(?:is|in|for|used? (?:for|in)|split|set) ?)?(?P<name>\w+?)"
    r"(?P<suffix> (?:set|split|data|image|img|sample))?"
)
_CELEBA_SPLITS = {"0": TRAIN, "1": VALIDATION, "2": TEST}


class RowSplits(NamedTuple):
    """The split `columns` of a table, and each row's split name ("" if it has none)."""

    columns: list[str]
    split_names: list[str]


def read_row_splits(table: Table, candidate_columns: Sequence[str]) -> RowSplits:
    columns, split_names = [], [""] * len(table.rows)
    for column in candidate_columns:
        if (name_by_cell := _map_split_names(table, column)) is not None:
            columns = [column]
            split_names = [name_by_cell.get(cell, "") for cell in table.get_column(column)]
            break
    splits_by_column = _find_boolean_split_columns(
        table, [c for c in candidate_columns if c not in columns]
    )
    if not splits_by_column:
        return RowSplits(columns, split_names)
    unmarked_splits = (s for s in (TRAIN, TEST, VALIDATION) if s not in splits_by_column.values())
    default_split = next(unmarked_splits, "")
    for index, row in enumerate(table.rows):
        marked_splits = {
            split for column, split in splits_by_column.items() if read_boolean(row, column)
        }
        marked_splits.add(normalize_split_name(split_names[index]))
        # A held-out split takes precedence, since is_valid usually subdivides the train rows.
        split = next((s for s in (TEST, VALIDATION, TRAIN) if s in marked_splits), "")
        split_names[index] = split or split_names[index] or default_split
    return RowSplits([*columns, *splits_by_column], split_names)


def _map_split_names(table: Table, column: str) -> dict[str, str] | None:
    """Return the split name of each distinct cell, or None if `column` is not a split column."""
    column_name, value_counts = normalize_column_name(column), table.get_value_counts(column)
    is_numbered = (
        column_name in ("split", "partition") and value_counts.keys() == _CELEBA_SPLITS.keys()
    )
    if (
        is_numbered and 2 * value_counts["0"] >= value_counts.total()
    ):  # Folds would be of equal size.
        return _CELEBA_SPLITS
    if (
        (_SPLIT_COLUMN_NAME.fullmatch(column_name) and any(map(match_split_name, value_counts)))
        or (column_name == "split" and not are_booleans(value_counts))
        or (
            all(
                normalize_split_name(cell) in _STANDARD_SPLITS or is_placeholder(cell)
                for cell in value_counts
            )
            and sum(normalize_split_name(cell) in _STANDARD_SPLITS for cell in value_counts) > 1
        )
    ):
        return {
            c: normalize_class_name(c).lower().rstrip(".")
            for c in value_counts
            if not is_placeholder(c)
        }
    return None


def _find_boolean_split_columns(table: Table, candidate_columns: Sequence[str]) -> dict[str, str]:
    """Return the split that each column such as `is_valid` or `is_training_image` marks."""
    boolean_columns = [c for c in candidate_columns if are_booleans(table.get_value_counts(c))]
    splits_by_column, affixes = {}, {}
    for column in boolean_columns:
        match = _BOOLEAN_SPLIT_COLUMN_NAME.fullmatch(normalize_column_name(column))
        affixes[column] = (match["prefix"], match["suffix"]) if match else (None, None)
        if match and (split := normalize_split_name(match["name"])) in _STANDARD_SPLITS:
            splits_by_column[column] = split
    other_columns = [column for column in candidate_columns if column not in splits_by_column]
    label_columns = [*filter(is_label_column_name, other_columns)]

    def is_split_column(column: str) -> bool:
        name = normalize_column_name(column)
        label_cells = (cell for other in label_columns for cell in table.get_value_counts(other))
        if any(f" {name} " in f" {normalize_column_name(cell)} " for cell in label_cells):
            return False  # The column duplicates a tag of a list column.
        same_affix_columns = [
            c for c in boolean_columns if c != column and affixes[c] == affixes[column]
        ]
        if any(other in splits_by_column for other in same_affix_columns):
            return True
        if "train" in name.split():  # Next to `bus` or `is_bus`, `train` is a class name.
            return bool(other_columns) and not same_affix_columns
        # A column `valid` that is mostly true is a quality check.
        true_count = sum(map(is_true, table.get_column(column)))
        is_quality_check = name == "valid" and 2 * true_count > len(table.rows)
        return any(affixes[column]) or (true_count > 0 and not is_quality_check)

    return {column: split for column, split in splits_by_column.items() if is_split_column(column)}
