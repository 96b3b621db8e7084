"""Finding the box columns of a table, and parsing their coordinates."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import chain, product
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from foveate.data.limits import MAX_COORDINATE
from foveate.data.readers.tables.booleans import are_booleans
from foveate.data.readers.tables.table import Row, Table, normalize_column_name
from foveate.errors import FoveateError


class BoxFormat(Enum):
    XYXY = "x1, y1, x2, y2"
    XYWH = "left, top, width, height"
    CXCYWH = "center x, center y, width, height"
    POLYGON = "four points"


@dataclass(frozen=True)
class BoxColumns:
    """The column `names` of a box, and the box `formats` that are consistent with the names.

    `names` has one column per coordinate, or a single column whose cells are coordinate lists.
    """

    names: tuple[str, ...]
    formats: tuple[BoxFormat, ...]


_BOX_AFFIX = re.compile(r"^(bounding ?box|bnd ?box|bbox|box|bb|rect)(es)?(?= |$)|( (px|pixels?))$")
_LIST_COLUMN_FORMATS = {
    "": (BoxFormat.XYXY, BoxFormat.XYWH, BoxFormat.CXCYWH),
    "xyxy": (BoxFormat.XYXY,),
    "xywh": (BoxFormat.XYWH,),
    "cxcywh": (BoxFormat.CXCYWH,),
}
_SIZE_KEYS = ("w h", "width height")
_CENTER_KEYS = ("xcenter ycenter", "xcentre ycentre", "centerx centery", "centrex centrey")
_TOP_LEFT_KEYS = ("xmin ymin", "minx miny", "x1 y1", "x0 y0", "left top", "xtl ytl")
_BOTTOM_RIGHT_KEYS = ("xmax ymax", "maxx maxy", "x2 y2", "x1 y1", "right bottom", "xbr ybr")
_MISSING_VALUES = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "[]"})
_QUOTE = re.compile(r"""(?<!\d)["']|["'](?!\d)""")
# In 1,234 and 1.234, the separator may be for decimals or for thousands.
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_TOO_LARGE_AS_THOUSANDS = re.compile(r"-?([3-9]\d|\d{3})\.\d{3}")
# A thousands separator is unambiguous if it is a space, or if decimals follow.
_NUMBER_WITH_THOUSANDS = re.compile(
    r"-?\d{1,3}([., '])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+|(?<= \d{3}))"
)


def find_box_columns(table: Table) -> BoxColumns | None:
    # The longer name takes precedence: if bbox_width exists, width is the image width.
    columns_by_key = {
        _get_coordinate_key(column): column
        for column in sorted(table.columns, key=len)
        if normalize_column_name(column)
    }
    for scheme, formats in _list_naming_schemes():
        if all(key in columns_by_key for key in scheme.split()):
            names = tuple(columns_by_key[key] for key in scheme.split())
            if not _are_tag_columns(table, names):
                return BoxColumns(names, formats)
    for key, formats in _LIST_COLUMN_FORMATS.items():
        cells = table.get_value_counts(columns_by_key[key]) if key in columns_by_key else ()
        if any(len(_split_coordinates(cell)) == 4 for cell in cells):
            return BoxColumns((columns_by_key[key],), formats)
    return None


def read_coordinates(table: Table, columns: BoxColumns) -> NDArray[np.float64]:
    """Return [rows, 4], or [rows, 8] for polygons. A row without a box is all NaN."""
    if len(columns.names) == 1:
        cells = [_read_coordinate_list(row, columns.names[0]) for row in table.rows]
    else:
        cells = [*map(list, zip(*map(table.get_column, columns.names), strict=True))]
    texts_by_cell = {
        cell: _remove_thousands_separators(cell) for cell in set(chain.from_iterable(cells))
    }
    decimal_separators = {
        separator
        for separator, text in product(".,", texts_by_cell.values())
        if separator in text and not _AMBIGUOUS_NUMBER.fullmatch(text)
    }
    if not decimal_separators and any(
        map(_TOO_LARGE_AS_THOUSANDS.fullmatch, texts_by_cell.values())
    ):
        decimal_separators = {"."}
    values_by_cell = {
        cell: _parse_number(text, decimal_separators) for cell, text in texts_by_cell.items()
    }
    coordinates = np.array([[values_by_cell[cell] for cell in row] for row in cells])
    is_invalid = ~(np.abs(coordinates) <= MAX_COORDINATE)
    for index in np.flatnonzero(is_invalid.any(1) & ~np.isnan(coordinates).all(1))[:1]:
        cell = cells[index][is_invalid[index].argmax()]
        cause = f"has the invalid box coordinate {cell!r}"
        if _AMBIGUOUS_NUMBER.fullmatch(cell):
            cause = f"has the coordinate {cell!r}, whose separator may be for decimals or thousands"
        remedy = "Write plain numbers, such as 1048 or 48.5, or none for an image without boxes"
        raise FoveateError(table.rows[index].location, cause, remedy)
    return coordinates


def _list_naming_schemes() -> Iterator[tuple[str, tuple[BoxFormat, ...]]]:
    """Yield space-separated coordinate keys and their possible formats, in order of precedence."""
    yield "x1 y1 x2 y2 x3 y3 x4 y4", (BoxFormat.POLYGON,)
    for top_left, bottom_right in zip(_TOP_LEFT_KEYS, _BOTTOM_RIGHT_KEYS, strict=True):
        yield f"{top_left} {bottom_right}", (BoxFormat.XYXY,)
    for size, center in product(_SIZE_KEYS, (*_CENTER_KEYS, "cx cy", "xc yc")):
        yield f"{center} {size}", (BoxFormat.CXCYWH,)
    for size, top_left in product(_SIZE_KEYS, _TOP_LEFT_KEYS):
        yield f"{top_left} {size}", (BoxFormat.XYWH,)
    for size in _SIZE_KEYS:
        yield f"x y {size}", (BoxFormat.XYWH, BoxFormat.CXCYWH)


def _are_tag_columns(table: Table, names: tuple[str, ...]) -> bool:
    """Whether the columns left, top, right and bottom are boolean tags and not coordinates."""
    starts_with_left = _get_coordinate_key(names[0]) == "left"
    return starts_with_left and all(are_booleans(table.get_value_counts(name)) for name in names)


def _get_coordinate_key(column: str) -> str:
    """`Bbox X Min (px)` has the key `xmin`, and `bbox` has the empty key."""
    return _BOX_AFFIX.sub("", normalize_column_name(column)).replace(" ", "")


def _split_coordinates(cell: str) -> list[str]:
    """Split `cell` at spaces and semicolons, and also at commas unless that gave four values."""
    text = _QUOTE.sub("", cell).strip("[]() ")
    values = [value.rstrip(",") for value in text.replace(";", " ").split()]
    return values if len(values) == 4 else text.replace(",", " ").split()


def _read_coordinate_list(row: Row, column: str) -> list[str]:
    cell = row.get_cell(column)
    values = [""] * 4 if cell.lower() in _MISSING_VALUES else _split_coordinates(cell)
    if len(values) != 4:
        cause = f"has {cell[:60]!r} in the column {column!r}, instead of four numbers"
        raise FoveateError(row.location, cause, "Write one box per row")
    return values


def _remove_thousands_separators(cell: str) -> str:
    text = normalize("NFKC", cell)
    match = _NUMBER_WITH_THOUSANDS.fullmatch(text)
    return text.replace(match[1], "") if match else text


def _parse_number(text: str, decimal_separators: set[str]) -> float:
    """Return NaN for a missing value, and infinity for an invalid or ambiguous one."""
    if text.lower() in _MISSING_VALUES:
        return np.nan
    if match := _AMBIGUOUS_NUMBER.fullmatch(text):
        # The decimal separator of the other cells decides what 1,234 means.
        if decimal_separators and match[1] not in decimal_separators:
            text = text.replace(match[1], "")
        elif not decimal_separators or (match[1] == "," and decimal_separators != {","}):
            return np.inf
    try:
        return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.inf
