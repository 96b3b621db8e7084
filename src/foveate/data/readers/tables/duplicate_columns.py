"""Detecting columns that encode the same labels, so that a choice between them is unnecessary."""

import re
from collections.abc import Sequence
from functools import lru_cache

from foveate.data.names import normalize_class_name
from foveate.data.readers.tables.booleans import is_true
from foveate.data.readers.tables.placeholders import is_placeholder
from foveate.data.readers.tables.table import Table, normalize_column_name

_WORD = re.compile(r"[^\s_|;,/\-'\"\[\](){}]+")
_NUMERIC = re.compile(r"[-\d\s.,;|\[\]]+")


def drop_duplicate_columns(table: Table, columns: Sequence[str]) -> list[str]:
    """Drop the columns that repeat another column's names, or encode them as numbers."""
    retained_columns = [column for column in columns if not is_numeric_column(table, column)]
    numeric_columns = [column for column in columns if column not in retained_columns]
    retained_columns += [
        c
        for c in numeric_columns
        if not any(is_encoding_of(table, c, [k]) for k in retained_columns)
    ]
    columns_by_content: dict[tuple[tuple[str, ...], ...], str] = {}
    for column in retained_columns:
        columns_by_content.setdefault(
            tuple(map(_to_sorted_words, table.get_column(column))), column
        )
    return [column for column in columns if column in columns_by_content.values()]


def is_numeric_column(table: Table, column: str) -> bool:
    cells = table.get_value_counts(column)
    return all(_NUMERIC.fullmatch(cell) or is_placeholder(cell) for cell in cells)


def is_encoding_of(table: Table, column: str, other_columns: Sequence[str]) -> bool:
    """Whether the values of `column` correspond one to one with those of `other_columns`."""
    codes = table.get_column(column)
    values = list(zip(*map(table.get_column, other_columns), strict=True))
    return len(set(codes)) == len(set(values)) == len(set(zip(codes, values, strict=True)))


def find_equivalent_boolean_columns(
    table: Table, column: str, boolean_columns: Sequence[str], prefixes: Sequence[str] = ()
) -> list[str]:
    """Return the boolean columns that encode exactly the tags in `column`, or [] if none do.

    Words are compared, so the result does not depend on the separator of the list.

    Args:
        prefixes: If given, a column name must be a prefix followed by the tag, as in `has_cat`.
    """
    column_words = {name: _to_sorted_words(name) for name in boolean_columns}
    if prefixes:
        alternatives = "|".join(re.escape(normalize_column_name(prefix)) for prefix in prefixes)
        pattern = re.compile(rf"(?:{alternatives}) (.+)")
        matches = {name: pattern.fullmatch(normalize_column_name(name)) for name in boolean_columns}
        column_words = {
            name: _to_sorted_words(match[1]) for name, match in matches.items() if match
        }
    if not column_words:
        return []
    vocabulary = {
        word for cell in table.get_value_counts(column) for word in _to_sorted_words(cell)
    }
    candidate_columns = [
        name for name, words in column_words.items() if words and {*words} <= vocabulary
    ]
    distinct_rows = set(zip(*map(table.get_column, [column, *candidate_columns]), strict=True))
    for cell, *values in distinct_rows:
        true_columns = (
            name for name, value in zip(candidate_columns, values, strict=True) if is_true(value)
        )
        expected_words = sorted(word for name in true_columns for word in column_words[name])
        if list(_to_sorted_words(cell)) != expected_words:
            return []
    return candidate_columns


def agrees_with_boolean_columns(table: Table, column: str, boolean_columns: Sequence[str]) -> bool:
    """Whether `column` agrees with all `boolean_columns`. `column` may list additional tags."""
    column_words = [_to_sorted_words(name) for name in boolean_columns]
    for cell, *values in set(zip(*map(table.get_column, [column, *boolean_columns]), strict=True)):
        tags = set(map(_to_sorted_words, re.split(r"[|;,]", cell)))
        pairs = zip(column_words, values, strict=True)
        if any((words in tags) != is_true(value) for words, value in pairs):
            return False
    return any(any(map(is_true, table.get_value_counts(name))) for name in boolean_columns)


@lru_cache(maxsize=2**16)
def _to_sorted_words(cell: str) -> tuple[str, ...]:
    if is_placeholder(cell.strip("[]'\"")):
        return ()
    return tuple(sorted(_WORD.findall(normalize_class_name(cell).casefold())))
