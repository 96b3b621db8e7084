"""Parsing the rows of a CSV or TSV file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from foveate.data.readers.tables.table import NumberedRow
from foveate.errors import FoveateError

_DELIMITERS = "\t;,|"
_MAX_SAMPLED_ROWS = 50
# Excel supports a first line such as sep=; that declares the delimiter.
_DELIMITER_DECLARATION = re.compile(r'"?sep=([\t;,|])"?(?=[\r\n])')


def parse_delimited_rows(file: Path, text: str) -> list[NumberedRow]:
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise FoveateError(
            f"{file}:{line_number}", "contains a NUL character", "Save the file as 'CSV UTF-8'"
        )
    declaration = _DELIMITER_DECLARATION.match(text)
    delimiter = declaration[1] if declaration else _infer_delimiter(text)
    # A JSON cell of polygons can be longer than the csv module's default limit.
    previous_limit = csv.field_size_limit(min(len(text) + 2, 2**31 - 1))
    try:
        return list(_parse_rows(file, text[declaration.end() if declaration else 0 :], delimiter))
    finally:
        csv.field_size_limit(previous_limit)


def _infer_delimiter(text: str) -> str:
    """Return the delimiter that splits the most rows. A tag separator does not split the header."""
    first_lines = text[: csv.field_size_limit()].splitlines()

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = islice(csv.reader(first_lines, delimiter=delimiter), _MAX_SAMPLED_ROWS)
        length_counts = Counter(len(row) for row in rows if len(row) > 1)
        return length_counts.total(), max(length_counts.values(), default=0)

    return max(_DELIMITERS, key=score_delimiter)


def _parse_rows(file: Path, text: str, delimiter: str) -> Iterator[NumberedRow]:
    """Yield the non-blank rows, each with the number of its first line."""
    # The appended blank line is part of a row only if a quoted cell is unterminated.
    stream = io.StringIO(f"{text}\n\n", newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    start_line = 1
    with suppress(csv.Error):
        for row in reader:
            if row and stream.tell() == len(text) + 2:
                break
            if any(cells := [*map(str.strip, row)]):
                yield start_line, cells
            start_line = reader.line_num + 1
        else:
            return
    remedy = "Add the closing quotation mark"
    raise FoveateError(f"{file}:{start_line}", "has an unterminated quoted cell", remedy)
