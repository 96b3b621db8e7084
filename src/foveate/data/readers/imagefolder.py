"""Hugging Face imagefolder: a metadata.jsonl or metadata.csv in any directory above its images."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveate.data.dataset import Dataset
from foveate.data.labels.documents import MalformedDocumentError, parse_yaml
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.readers.tables import box_table, table_files, tag_table
from foveate.data.readers.tables.box_columns import BoxFormat, find_box_columns
from foveate.data.readers.tables.column_selection import is_label_column_name
from foveate.data.readers.tables.json_records import format_cell, parse_cell
from foveate.data.readers.tables.nested_boxes import expand_nested_boxes
from foveate.data.readers.tables.table import Table
from foveate.errors import FoveateError

_METADATA_FILE_NAMES = ("metadata.jsonl", "metadata.csv")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_UNLABELED_INDEX = "-1"


def find_files(source: LabelSource) -> list[Path]:
    files = source.find_files(*_METADATA_FILE_NAMES)
    files = [file for file in files if file.name in _METADATA_FILE_NAMES]
    files = [file for file in files if b"file_name" in read_leading_bytes(file)]
    if not files or not source.is_directory:
        return files
    # The generic table reader rejects multiple versions of the labels.
    has_multiple_versions = len({file.parent for file in files}) < len(files)
    if has_multiple_versions or not set(table_files.find_label_tables(source)) <= set(files):
        return []
    return files


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    table = expand_nested_boxes(table_files.read_tables(source, files))
    table = _decode_class_labels(table, _read_class_names(source))
    if find_box_columns(table) and len(source.options.label_columns or ()) < 2:
        dataset = box_table.build_dataset(source, table, BoxFormat.XYWH)
    else:
        dataset = tag_table.build_dataset(source, table)
    return replace(dataset, format="Hugging Face imagefolder")


def _read_class_names(source: LabelSource) -> dict[str, dict[str, str]]:
    """Return {feature name: {class index: class name}} from the data set card (README.md)."""
    card_path = source.root / "README.md"
    if not card_path.is_file() or not (match := _FRONT_MATTER.match(source.read_text(card_path))):
        return {}
    try:
        return dict(_find_class_labels(parse_yaml(card_path, match[1]), ""))
    except MalformedDocumentError as error:
        cause = f"has a YAML header that cannot be parsed ({error})"
        raise FoveateError(card_path, cause, "Repair or remove the header") from error


def _find_class_labels(node: Any, feature_name: str) -> Iterator[tuple[str, dict[str, str]]]:
    if isinstance(node, dict):
        feature_name = str(node.get("name", feature_name))
        if isinstance(label := node.get("class_label"), dict):
            names = label.get("names")
            names = dict(enumerate(names)) if isinstance(names, list) else names
            if isinstance(names, dict):
                yield feature_name, {str(index): str(name) for index, name in names.items()}
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _find_class_labels(child, feature_name)


def _decode_class_labels(table: Table, names_by_feature: dict[str, dict[str, str]]) -> Table:
    """Replace class indices by their names. ClassLabel writes -1 for an unlabeled image."""
    decoded_cells = {}
    for column in table.columns:
        names, cells = names_by_feature.get(column, {}), table.get_value_counts(column)
        if names or (is_label_column_name(column) and "0" in cells):
            decoded_cells[column] = {cell: _decode_cell(cell, names) for cell in cells}
    rows = []
    for row in table.rows:
        row_cells = list(row.cells)
        for column in decoded_cells.keys() & row.worksheet.column_indices.keys():
            index = row.worksheet.column_indices[column]
            row_cells[index] = decoded_cells[column].get(row.get_cell(column), "")
        rows.append(row._replace(cells=row_cells))
    return Table(table.file, table.columns, rows, table.diagnostics)


def _decode_cell(cell: str, names_by_index: dict[str, str]) -> str:
    if cell == _UNLABELED_INDEX:
        return "unlabeled"
    value = parse_cell(cell)
    indices = [str(index) for index in value] if isinstance(value, list) else [cell]
    # In a JSON list, a name is neither split at separators nor read as a placeholder.
    has_class_name = not names_by_index.keys().isdisjoint(indices)
    return (
        format_cell([names_by_index.get(index, index) for index in indices])
        if has_class_name
        else cell
    )
