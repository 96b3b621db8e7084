"""The `Table` type, and header detection in the rows of a spreadsheet."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from foveate.console import format_items
from foveate.data.names import normalize_class_name
from foveate.errors import FoveateError

_MAX_HEADER_SEARCH_ROWS = 50
_IMAGE_COLUMN_NAME = re.compile(
    r"(image|img|picture|photo|file|f(?=.{4})|path)s? ?(file)? ?(name|path|id|index)?"
)

NumberedRow = tuple[int, list[str]]
"""The line number and the stripped cells of a non-blank row."""


class NotATableError(FoveateError):
    """A file has no tabular content, as opposed to being a malformed table."""


@dataclass(frozen=True, eq=False)
class Worksheet:
    """The origin of a row: a text file, whose `name` is None, or one sheet of a workbook."""

    file: Path
    name: str | None
    column_indices: dict[str, int] = field(default_factory=dict)

    def format_location(self, line_number: int) -> str:
        if self.name:
            return f"{self.file}, sheet {self.name!r}, row {line_number}"
        return f"{self.file}:{line_number}"


class Row(NamedTuple):
    worksheet: Worksheet
    line_number: int
    cells: list[str]

    @property
    def file(self) -> Path:
        return self.worksheet.file

    @property
    def location(self) -> str:
        return self.worksheet.format_location(self.line_number)

    def get_cell(self, column: str) -> str:
        index = self.worksheet.column_indices.get(column)
        return "" if index is None else self.cells[index]


@dataclass(frozen=True)
class Table:
    """Named columns of stripped text. Errors about the header are reported against `file`."""

    file: Path
    columns: list[str]
    rows: list[Row]
    diagnostics: list[str]
    _value_counts: dict[str, Counter[str]] = field(default_factory=dict)

    def get_column(self, name: str) -> list[str]:
        return [
            cells[worksheet.column_indices[name]] if name in worksheet.column_indices else ""
            for worksheet, _, cells in self.rows
        ]

    def get_value_counts(self, column: str) -> Counter[str]:
        """Return the count of each non-empty value, in order of first occurrence."""
        if column not in self._value_counts:
            self._value_counts[column] = Counter(filter(None, self.get_column(column)))
        return self._value_counts[column]

    def resolve_column(self, column: str, flag: str) -> str:
        """Return the column that the value of a command-line `flag` matches, ignoring case."""
        for name in sorted(self.columns, key=lambda name: name != column):
            if normalize_class_name(name).casefold() == normalize_class_name(column).casefold():
                return name
        remedy = f"Set {flag} to one of {format_items(self.columns, 30)}"
        raise FoveateError(self.file, f"has no column {column!r}", remedy)


def normalize_column_name(column: str) -> str:
    """Return lower-case words: `Image_Name` and `imageName` both become `image name`."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)
    return " ".join(re.findall(r"[^\W_]+", spaced_name.casefold()))


def matches_column_name(pattern: re.Pattern[str], column: str) -> bool:
    return bool(pattern.fullmatch(normalize_column_name(column)))


def is_image_column_name(column: str) -> bool:
    return matches_column_name(_IMAGE_COLUMN_NAME, column)


def parse_table(file: Path, rows: list[NumberedRow], worksheet_name: str | None = None) -> Table:
    worksheet = Worksheet(file, worksheet_name)
    header_index = _find_header_index(file, rows[:_MAX_HEADER_SEARCH_ROWS])
    (header_line, header), *body_rows = rows[header_index:]
    _check_duplicate_columns(worksheet.format_location(header_line), header, body_rows)
    worksheet.column_indices.update((name, index) for index, name in enumerate(header) if name)
    # Concatenated tables repeat their header.
    data_rows = [_parse_row(worksheet, header, *row) for row in body_rows if row[1] != header]
    if not data_rows:
        raise NotATableError(file, "has a header but no rows", "Add a row for each image")
    diagnostics = [f"The header of {file.name} is on line {header_line}."] if header_index else []
    return Table(file, list(worksheet.column_indices), data_rows, diagnostics)


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenate the rows. A column that one table lacks is empty in that table's rows."""
    if len(tables) == 1:
        return tables[0]
    columns = dict.fromkeys(column for table in tables for column in table.columns)
    rows = [row for table in tables for row in table.rows]
    diagnostics = [diagnostic for table in tables for diagnostic in table.diagnostics]
    return Table(tables[0].file, list(columns), rows, diagnostics)


def _find_header_index(file: Path, rows: list[NumberedRow]) -> int:
    """Return the index of the header in `rows`.

    Titles and comments are skipped: they have fewer non-empty cells than the data rows.
    """
    cell_counts = [sum(map(bool, cells)) for _, cells in rows]
    candidate_indices = [index for index, count in enumerate(cell_counts) if count > 1]
    if not candidate_indices:
        remedy = "Write a header, an image column and a tag column, separated by commas"
        raise NotATableError(file, "is not a table with two or more columns", remedy)
    modal_count = Counter(cell_counts[index] for index in candidate_indices).most_common(1)[0][0]
    for index in candidate_indices:
        is_first_image_column, *other_image_flags = map(
            is_image_column_name, filter(None, rows[index][1])
        )
        if is_first_image_column or (any(other_image_flags) and cell_counts[index] >= modal_count):
            return index
    # pandas leaves the name of its index column empty.
    return next(i for i in candidate_indices if cell_counts[i] + (not rows[i][1][0]) >= modal_count)


def _check_duplicate_columns(location: str, header: list[str], rows: list[NumberedRow]) -> None:
    """Raise if columns with the same name have different cells. COCO's N/A columns are equal."""
    for name, count in Counter(filter(None, header)).items():
        if count > 1 and any(_has_conflicting_cells(header, cells, name) for _, cells in rows):
            remedy = "Start the table with a header of unique column names"
            raise FoveateError(location, f"has {count} columns named {name!r}", remedy)


def _has_conflicting_cells(header: list[str], cells: list[str], name: str) -> bool:
    return len({cell for column, cell in zip(header, cells, strict=False) if column == name}) > 1


def _parse_row(worksheet: Worksheet, header: list[str], line_number: int, cells: list[str]) -> Row:
    if len(cells) == len(header):
        return Row(worksheet, line_number, cells)
    # A single cell is an image without tags. In any other short row, cells may have shifted.
    if any(cells[len(header) :]) or (len(cells) > 1 and any(header[len(cells) :])):
        raise FoveateError(
            worksheet.format_location(line_number),
            f"has {len(cells)} cells, but the header has {len(header)}",
            "Write one cell per column, and put a list of tags in quotation marks",
        )
    return Row(worksheet, line_number, cells + [""] * (len(header) - len(cells)))
