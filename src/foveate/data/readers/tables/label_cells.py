"""Parsing the class names in each distinct cell of a label column."""

import re
from collections.abc import Collection
from typing import NamedTuple

from foveate.data.diagnostics import format_diagnostic
from foveate.data.names import normalize_class_name
from foveate.data.readers.tables.placeholders import find_placeholders, is_placeholder, is_unlabeled
from foveate.data.readers.tables.table import Table
from foveate.data.readers.tables.tag_lists import is_bracketed, split_tags
from foveate.errors import FoveateError

_INTEGER = re.compile(r"(-?\d+)(\.0+)?")
_SCIENTIFIC_NOTATION = re.compile(r"\d(\.\d+)?[eE]\+0\d")  # As numpy.savetxt writes integers.
_JSON_FRAGMENT = re.compile(r"""[\[{]["']""")
_MULTI_HOT_VECTOR = re.compile(r"\[(\s*[01](\.0*)?[,\s])+\s*[01](\.0*)?\s*\]")


class LabelCells(NamedTuple):
    """`names_by_cell` maps each non-empty cell to its class names, or to None if unlabeled."""

    names_by_cell: dict[str, list[str] | None]
    diagnostics: list[str]


def parse_label_cells(
    table: Table,
    column: str,
    separator: str | None,
    is_multi_label: bool = False,
    literal_names: Collection[str] = (),
) -> LabelCells:
    """Split the cells of `column`, drop placeholders and merge `1.0` with `1`.

    Args:
        is_multi_label: Whether an image can have no label, in which case `nan` means no label.
        literal_names: Class names that are never split or read as placeholders.
            The names in a JSON list are literal too.
    """
    cells = table.get_value_counts(column)
    if cells and all(map(_MULTI_HOT_VECTOR.fullmatch, cells)):
        cause = f"the column {column!r} contains vectors of 0 and 1, with no class names"
        raise FoveateError(table.file, cause, "List the tag names, or use a column per tag")
    raw_names = {
        cell: [cell] if cell in literal_names else _split_cell(table, column, cell, separator)
        for cell in cells
    }
    all_literal_names = set(literal_names).union(
        *(raw_names[cell] for cell in cells if cell.startswith('["'))
    )
    names = {name for cell_names in raw_names.values() for name in cell_names} - all_literal_names
    placeholders = (
        set(filter(is_placeholder, names)) if is_multi_label else find_placeholders(names)
    )
    canonical_names = _map_integer_names(names - placeholders)
    # If empty lists are written as [], a missing value means unlabeled.
    missing_means_empty = is_multi_label and not any(map(is_bracketed, cells))

    def resolve_names(cell_names: list[str]) -> list[str] | None:
        class_names = [
            canonical_names.get(name, name) for name in cell_names if name not in placeholders
        ]
        if class_names or not cell_names:
            return class_names
        return [] if missing_means_empty and not is_unlabeled(cell_names[0]) else None

    heading = f"Values of {column!r} that are read as missing, not as classes"
    remedy = 'If such a value is a class, write it as a JSON list, such as ["NA"]'
    diagnostics = format_diagnostic(heading, sorted(map(repr, placeholders)), remedy)
    return LabelCells({cell: resolve_names(raw_names[cell]) for cell in cells}, diagnostics)


def _split_cell(table: Table, column: str, cell: str, separator: str | None) -> list[str]:
    try:
        if _JSON_FRAGMENT.search(cell) and not is_bracketed(cell):
            cause = f"contains incomplete JSON ({cell[:60]})"
            raise FoveateError(cell, cause, "Repair the cell, or export the labels again")
        return [*filter(None, map(normalize_class_name, split_tags(cell, separator)))]
    except FoveateError as error:
        row = table.rows[table.get_column(column).index(cell)]
        raise FoveateError(row.location, f"{column!r} {error.cause}", error.remedy) from error


def _map_integer_names(names: Collection[str]) -> dict[str, str]:
    """Map names such as `1.0` to `1`, if all `names` are integers or `1` is also a name.

    pandas writes an integer column that has a missing value as floats.
    """
    integer_names = {name: match[1] for name in names if (match := _INTEGER.fullmatch(name))}
    float_values = {name: float(name) for name in names if _SCIENTIFIC_NOTATION.fullmatch(name)}
    integer_names |= {
        name: str(int(value)) for name, value in float_values.items() if value.is_integer()
    }
    if len(integer_names) == len(names):
        return integer_names
    return {name: integer for name, integer in integer_names.items() if integer in names}
