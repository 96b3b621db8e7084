"""Boolean columns: 0/1, yes/no, true/false and their spreadsheet variants."""

import re
from collections import Counter
from unicodedata import normalize

from foveate.data.readers.tables.table import Row
from foveate.errors import FoveateError

_BOOLEAN_VALUES: dict[str, bool | None] = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "x"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n"], False),
    **dict.fromkeys(["", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"], None),
}
_MAX_DISTINCT_VALUES = 1000
_NUMBER = re.compile(r"[-+]?\d([.,]\d+)?(e[+-]?\d+)?")


def read_boolean(row: Row, column: str) -> bool | None:
    """Return the cell's value, or None if it is unknown."""
    cell = row.get_cell(column)
    try:
        return _BOOLEAN_VALUES[cell if cell in _BOOLEAN_VALUES else _normalize_cell(cell)]
    except KeyError:
        raise FoveateError(
            row.location,
            f"the 0/1 column {column!r} contains {cell!r}",
            "Write 1, 0, or nothing if unknown; omit a non-tag column from --label-columns",
        ) from None


def are_booleans(value_counts: Counter[str]) -> bool:
    """Whether the cells in `value_counts` are booleans, allowing a minority of invalid cells."""
    if len(value_counts) > _MAX_DISTINCT_VALUES:
        return False
    normalized_cells = {cell: _normalize_cell(cell) for cell in value_counts}
    valid_cells = [
        cell for cell in value_counts if _BOOLEAN_VALUES.get(normalized_cells[cell]) is not None
    ]
    invalid_cells = [cell for cell in value_counts if normalized_cells[cell] not in _BOOLEAN_VALUES]
    if not valid_cells or not invalid_cells:
        return bool(valid_cells)
    if len(invalid_cells) == 1 and normalized_cells[invalid_cells[0]] == "-1":
        return True
    return sum(value_counts[c] for c in valid_cells) > 2 * sum(
        value_counts[c] for c in invalid_cells
    )


def is_true(cell: str) -> bool:
    return bool(_BOOLEAN_VALUES.get(cell if cell in _BOOLEAN_VALUES else _normalize_cell(cell)))


def parse_booleans(value_counts: Counter[str]) -> set[bool | None]:
    """Return the distinct values of a column, with None for unknown and invalid cells."""
    return {_BOOLEAN_VALUES.get(_normalize_cell(cell)) for cell in value_counts}


def _normalize_cell(cell: str) -> str:
    text = normalize("NFKC", cell).lower()
    return f"{float(text.replace(',', '.')):.17g}" if _NUMBER.fullmatch(text) else text
