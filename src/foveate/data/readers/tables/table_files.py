"""Finding and parsing the table files of a data set, whether they contain tags or boxes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from foveate.console import format_items
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LabelSource
from foveate.data.readers.tables import excel
from foveate.data.readers.tables.column_selection import count_image_references
from foveate.data.readers.tables.delimited import parse_delimited_rows
from foveate.data.readers.tables.json_records import read_json_lines
from foveate.data.readers.tables.table import NotATableError, Table, concatenate_tables, parse_table
from foveate.data.split_names import search_split_name
from foveate.errors import FoveateError

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *excel.SUFFIXES)
_JSON_LINES_STEMS = ("metadata", "labels", "annotations", "data", "dataset")
_NON_LABEL_PREFIXES = ("sample_submission", "readme", "credits", "attribution")
_MAX_SEARCH_DEPTH = 2  # Reaches Roboflow's train/_classes.csv.


def find_table_files(source: LabelSource) -> list[Path]:
    if not source.is_directory:
        return source.find_files(*SUFFIXES, ".txt", ".jsonl")
    return source.require_one_file_per_split(find_label_tables(source))


def find_label_tables(source: LabelSource) -> list[Path]:
    """Return a directory's tables that refer to images, without copies in a second file format."""
    # Other JSON Lines files are logs and predictions.
    json_lines_files = [
        file
        for file in source.find_files(".jsonl")
        if search_split_name(file.name) or file.stem in _JSON_LINES_STEMS
    ]
    files = [*source.find_files(*SUFFIXES, ".txt"), *json_lines_files]
    files = [file for file in files if source.read_cached(_is_label_table, file)]
    if len(files) < 2:
        return files
    unique_files: dict[object, Path] = {}
    for file in files:
        table = source.read_cached(_read_table, file)
        content = (*table.columns, *(tuple(row.cells) for row in table.rows))
        unique_files.setdefault((file.parent, source.infer_splits_from_name(file), content), file)
    return list(unique_files.values())


def find_export_tables(source: LabelSource, is_export: Callable[[Table], bool]) -> list[Path]:
    """Return the tables for which `is_export` is true. Raise if another label table conflicts."""
    export_files = []
    for file in source.find_files(*SUFFIXES):
        with suppress(FoveateError):  # The generic table reader reports a malformed table.
            if not _exceeds_search_depth(source, file) and is_export(
                source.read_cached(_read_table, file)
            ):
                export_files.append(file)
    if not export_files or not source.is_directory:
        return export_files
    return source.require_one_file_per_split(
        list(dict.fromkeys([*export_files, *find_label_tables(source)]))
    )


def read_tables(source: LabelSource, files: list[Path]) -> Table:
    return concatenate_tables([source.read_cached(_read_table, file) for file in files])


def drop_unlabeled_worksheets[Labels](
    source: LabelSource, table: Table, columns: Sequence[str], row_labels: Sequence[Labels | None]
) -> tuple[list[Labels | None], list[str]]:
    """Return `row_labels`, with None in worksheets that lack `columns`, and diagnostics."""
    worksheets = dict.fromkeys(row.worksheet for row in table.rows)
    unlabeled_sheets = [
        sheet for sheet in worksheets if sheet.column_indices.keys().isdisjoint(columns)
    ]
    names = [sheet.name or source.format_path(sheet.file) for sheet in unlabeled_sheets]
    filtered_labels = [
        None if row.worksheet in unlabeled_sheets else labels
        for row, labels in zip(table.rows, row_labels, strict=True)
    ]
    return filtered_labels, format_diagnostic("Skipped tables without a label column", names)


def _exceeds_search_depth(source: LabelSource, file: Path) -> bool:
    return len(file.parts) - len(source.path.parts) > _MAX_SEARCH_DEPTH


def _is_label_table(source: LabelSource, file: Path) -> bool:
    """Whether a file found in a directory is a label table, and not a README or a caption."""
    if _exceeds_search_depth(source, file) or file.stem.lower().startswith(_NON_LABEL_PREFIXES):
        return False
    try:
        table = source.read_cached(_read_table, file)
    except FoveateError as error:
        # If a malformed table were skipped, the directories beside it would be read as classes.
        if file.suffix.lower() == ".txt" or isinstance(error, NotATableError):
            return False
        raise
    return bool(count_image_references(source, table))


def _read_table(source: LabelSource, file: Path) -> Table:
    if file.suffix.lower() == ".jsonl":
        return read_json_lines(file, source.read_text(file))
    if file.suffix.lower() in excel.SUFFIXES:
        return _read_workbook(source, file)
    return parse_table(file, parse_delimited_rows(file, source.read_text(file)))


def _read_workbook(source: LabelSource, file: Path) -> Table:
    """Read the only worksheet that refers to images, or one worksheet per split."""
    tables_by_sheet = {}
    for name, rows in excel.read_workbook_rows(file).items():
        with suppress(NotATableError):
            tables_by_sheet[name] = parse_table(file, rows, name)
    if not tables_by_sheet:
        remedy = "Write a header, an image column and a tag column"
        raise NotATableError(file, "has no sheet with two or more columns", remedy)
    sheet_names = [
        name for name, table in tables_by_sheet.items() if count_image_references(source, table)
    ]
    sheet_names = sheet_names or [*tables_by_sheet][:1]
    splits = {*map(search_split_name, sheet_names)} - {None}
    if len(sheet_names) > 1 and len(splits) < len(sheet_names):
        cause = f"has several sheets that refer to images ({format_items(sheet_names)})"
        raise FoveateError(
            file, cause, "Hide all sheets but one, or name the sheets train, val and test"
        )
    table = concatenate_tables([tables_by_sheet[name] for name in sheet_names])
    if len(tables_by_sheet) > 1:
        table.diagnostics.append(f"Sheets read from {file.name}: {format_items(sheet_names)}.")
    return table
