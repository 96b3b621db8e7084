"""Reading the rows of an Excel workbook."""

import zipfile
import zlib
from pathlib import Path

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from foveate.data.labels.text import check_file_size
from foveate.data.readers.tables.table import NumberedRow
from foveate.errors import FoveateError, get_first_line

SUFFIXES = (".xlsx", ".xlsm")
_READ_ERRORS = (
    CalamineError,
    zipfile.BadZipFile,
    zlib.error,
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
)


def read_workbook_rows(file: Path) -> dict[str, list[NumberedRow]]:
    """Return the rows of each visible worksheet, by worksheet name."""
    try:
        _check_uncompressed_size(file)
        with file.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            return {
                metadata.name: _read_worksheet_rows(
                    workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
                )
                for metadata in workbook.sheets_metadata
                if metadata.typ == SheetTypeEnum.WorkSheet
                and metadata.visible == SheetVisibleEnum.Visible
            }
    except _READ_ERRORS as error:
        cause = f"cannot be read as an Excel workbook ({get_first_line(error)})"
        remedy = "Save the file again as .xlsx without a password, or as 'CSV UTF-8'"
        raise FoveateError(file, cause, remedy) from error


def _check_uncompressed_size(file: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        check_file_size(file, sum(member.file_size for member in archive.infolist()))
        # A member that exceeds its declared size fails its checksum.
        if damaged_member := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged_member} is damaged")


def _read_worksheet_rows(sheet: CalamineSheet) -> list[NumberedRow]:
    row_offset, column_offset = sheet.start or (0, 0)
    rows = [[*map(_format_cell, row)] for row in sheet.to_python(preserve_errors=True)]
    # Copy a vertically merged cell to each row. Horizontal merges are titles and are not copied.
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges or ():
        first_index, column_index = first_row - row_offset, column - column_offset
        if first_index >= 0 and 0 <= column_index < sheet.width:
            for row in rows[first_index + 1 : last_row - row_offset + 1]:
                if any(row):
                    row[column_index] = rows[first_index][column_index]
    return [(line_number, row) for line_number, row in enumerate(rows, row_offset + 1) if any(row)]


def _format_cell(cell: object) -> str:
    """Return `cell` as text. Excel stores numbers as floats, so 17.0 is formatted as 17."""
    if isinstance(cell, CellError):
        return cell.value  # As in a CSV export. An empty cell would be read as a negative.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
