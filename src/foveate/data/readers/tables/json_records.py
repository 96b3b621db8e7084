"""Conversion between JSON values and the text cells of a table."""

import ast
import io
import json
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from foveate.data.labels.documents import MalformedDocumentError, parse_json
from foveate.data.readers.tables.table import NotATableError, Row, Table, Worksheet
from foveate.errors import FoveateError


def parse_cell(cell: str) -> Any:
    """Return the list or dict in a JSON or Python literal, or else `cell` itself."""
    if cell.startswith(("[", "{")):
        for parse in (json.loads, _parse_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(value := parse(cell), list | dict):
                    format_cell(value).encode()  # Raises ValueError for a lone surrogate.
                    return value
    return cell


def _parse_literal(cell: str) -> Any:
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        return ast.literal_eval(cell)


def format_cell(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def build_table(file: Path, records: Iterable[tuple[int, Mapping[str, Any]]]) -> Table:
    """Build a table from (line number, record) pairs. A missing key gives an empty cell."""
    records = list(records)
    columns = list(dict.fromkeys(key for _, record in records for key in record))
    worksheet = Worksheet(file, None, {column: index for index, column in enumerate(columns)})
    rows = [
        Row(worksheet, line_number, [format_cell(record.get(column, "")) for column in columns])
        for line_number, record in records
    ]
    return Table(file, columns, rows, [])


def read_json_lines(file: Path, text: str) -> Table:
    records = []
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                records.append((line_number, parse_json(file, line, dict[str, Any])))
        except MalformedDocumentError as error:
            cause = f"is not a JSON object ({error})"
            raise FoveateError(
                f"{file}:{line_number}", cause, "Write one object per line"
            ) from error
    if not records:
        raise NotATableError(file, "has no records", "Add a JSON object for each image")
    # An absent label is unknown, like null, whereas an empty cell would be a negative.
    null_record = {key: None for _, record in records for key in record}
    return build_table(file, ((number, null_record | record) for number, record in records))
