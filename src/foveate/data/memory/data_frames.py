"""Reading a pandas or Polars DataFrame as the table readers read a file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from foveate.console import format_items
from foveate.data.dataset import Dataset
from foveate.data.image_io.arrays import is_array
from foveate.data.memory.images import is_in_memory_image
from foveate.data.memory.source import MemorySource
from foveate.data.readers.image_annotations import drop_reserved_classes
from foveate.data.readers.tables import box_table, tag_table
from foveate.data.readers.tables.box_columns import find_box_columns
from foveate.data.readers.tables.json_records import build_table
from foveate.data.readers.tables.nested_boxes import expand_nested_boxes
from foveate.data.readers.tables.table import is_image_column_name
from foveate.errors import FoveateError

_BOX_COORDINATE_COUNT = 4


def read_data_frame(source: MemorySource, frame: Any) -> Dataset:
    """Return the data set of a `frame` of tags or boxes. Rows are numbered from 0 in messages."""
    if not len(frame) or len(set(map(str, frame.columns))) < len(frame.columns):
        cause = f"has the shape {frame.shape}, with no rows or with repeated column names"
        raise FoveateError(source.path, cause, "Pass a row for each image, and unique names")
    columns = _store_images(source, {str(name): frame[name].to_list() for name in frame.columns})
    rows = zip(*columns.values(), strict=True)
    records = (dict(zip(columns, map(_to_json_value, row), strict=True)) for row in rows)
    table = build_table(source.path, enumerate(records))
    if len(source.options.label_columns or ()) < 2:
        expanded_table = expand_nested_boxes(table)
        if find_box_columns(expanded_table):
            return drop_reserved_classes(source, box_table.build_dataset(source, expanded_table))
    return tag_table.build_dataset(source, table)


def _store_images(source: MemorySource, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Replace the images of the image column by their names, and drop other columns of images."""
    candidates = [name for name, cells in columns.items() if any(map(_is_image_cell, cells))]
    other_columns = {name: cells for name, cells in columns.items() if name not in candidates}
    if not (image_column := _select_image_column(source, candidates)):
        return other_columns
    source.options = replace(source.options, image_column=image_column)
    names = [
        source.store_image(cell, index) if is_in_memory_image(cell) else cell
        for index, cell in enumerate(columns[image_column])
    ]
    return {image_column: names, **other_columns}


def _select_image_column(source: MemorySource, candidates: Sequence[str]) -> str | None:
    if requested_name := source.options.image_column:
        return next((x for x in candidates if x.casefold() == requested_name.casefold()), None)
    columns = list(filter(is_image_column_name, candidates)) or candidates
    if len(columns) > 1:
        cause = f"has several columns of images ({format_items(columns)})"
        raise FoveateError(source.path, cause, "Select one with image_column")
    return columns[0] if columns else None


def _is_image_cell(cell: Any) -> bool:
    """Return whether `cell` is an image, and not an array of labels or of boxes."""
    if is_array(cell):
        return cell.ndim > 2 or (cell.ndim == 2 and cell.shape[1] > _BOX_COORDINATE_COUNT)
    return is_in_memory_image(cell)


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    is_json_scalar = value is None or isinstance(value, str | int | float)
    return value if is_json_scalar else str(value)
