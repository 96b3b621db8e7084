"""Reading the image path, the splits and the group of each table row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LabelSource
from foveate.data.names import normalize_class_name
from foveate.data.readers.tables.column_selection import (
    is_requested_label_column,
    select_image_column,
)
from foveate.data.readers.tables.placeholders import find_placeholders
from foveate.data.readers.tables.row_splits import read_row_splits
from foveate.data.readers.tables.table import Row, Table, Worksheet
from foveate.data.split_names import find_first_split, search_split_name
from foveate.errors import FoveateError


class SplitColumns:
    """The columns that assign each row to an image, a split and a group.

    Attributes:
        other_columns: The remaining columns, which may contain labels.
    """

    def __init__(self, source: LabelSource, table: Table, image_column: str | None = None) -> None:
        self._source, self._table = source, table
        self._worksheets = list(dict.fromkeys(row.worksheet for row in table.rows))
        if image_column:
            self.image_column = table.resolve_column(image_column, "--image-column")
        else:
            self.image_column = select_image_column(source, table)
        self.group_column = self._resolve_group_column()
        columns = [c for c in table.columns if c not in (self.image_column, self.group_column)]
        split_candidates = [c for c in columns if not is_requested_label_column(source.options, c)]
        self._row_splits = read_row_splits(table, split_candidates)
        self.other_columns = [c for c in columns if c not in self._row_splits.columns]
        group_counts = table.get_value_counts(self.group_column or "")
        self._group_placeholders = find_placeholders(group_counts)

    def format_diagnostics(self) -> list[str]:
        source, table = self._source, self._table
        files = [*dict.fromkeys(sheet.file for sheet in self._worksheets)]
        clauses = [f"Images from the column {self.image_column!r}"]
        clauses += [f"splits from {column!r}" for column in self._row_splits.columns]
        clauses += [f"groups from {self.group_column!r}"] if self.group_column else []
        names = table.get_column(self.image_column)
        skipped_lines = [
            row.line_number for row, name in zip(table.rows, names, strict=True) if not name
        ]
        return [
            *format_diagnostic(
                "Tables", files if source.is_directory else [], format_item=source.format_path
            ),
            *table.diagnostics,
            f"{', '.join(clauses)}.",
            *format_diagnostic("Skipped lines without an image", skipped_lines),
        ]

    def resolve_image_paths(self) -> list[Path | None]:
        """Return each row's image path, or None if its image cell is empty."""
        rows, names = self._table.rows, self._table.get_column(self.image_column)
        names_by_file: dict[Path, list[str]] = {sheet.file: [] for sheet in self._worksheets}
        # A worksheet is hashed by identity, which is faster than hashing a path for every row.
        names_by_worksheet = {sheet: names_by_file[sheet.file] for sheet in self._worksheets}
        for row, name in zip(rows, names, strict=True):
            if name:
                names_by_worksheet[row.worksheet].append(name)
        paths_by_file = self._source.resolve_images(names_by_file)
        paths_by_sheet = {sheet: paths_by_file[sheet.file] for sheet in self._worksheets}
        return [
            paths_by_sheet[row.worksheet].get(name) for row, name in zip(rows, names, strict=True)
        ]

    def group_by_image[Labels](
        self, row_labels: Sequence[Labels | None], paths: Sequence[Path | None] | None = None
    ) -> Iterator[tuple[Path, frozenset[str], str | None, list[Labels]]]:
        """Yield each image's path, splits, group and `row_labels`. Rows with None are skipped."""
        paths = paths or self.resolve_image_paths()
        indices_by_image: dict[str, list[int]] = defaultdict(list)
        for index, (path, labels) in enumerate(zip(paths, row_labels, strict=True)):
            if path and labels is not None:
                indices_by_image[str(path)].append(index)
        row_splits, rows = self._assign_splits(paths), self._table.rows
        for indices in indices_by_image.values():
            path, splits = paths[indices[0]], row_splits[indices[0]]
            assert path is not None
            if len(indices) > 1:
                splits = splits.union(*(row_splits[index] for index in indices))
            group = self._read_group([rows[i] for i in indices]) if self.group_column else None
            image_labels = [labels for i in indices if (labels := row_labels[i]) is not None]
            yield path, splits, group, image_labels

    def _resolve_group_column(self) -> str | None:
        options = self._source.options
        if not options.group_column:
            return None
        column = self._table.resolve_column(options.group_column, "--group-by")
        if is_requested_label_column(options, column):
            cause = f"the column {column!r} is in both --label-columns and --group-by"
            raise FoveateError(self._table.file, cause, "Set --group-by to another column")
        return column

    def _read_group(self, image_rows: list[Row]) -> str | None:
        group = ""
        for row in image_rows:
            row_group = normalize_class_name(row.get_cell(self.group_column or ""))
            if row_group in self._group_placeholders:
                continue
            if row_group and group and row_group != group:
                image_name = row.get_cell(self.image_column)
                cause = f"assigns the image {image_name} to two groups, {group!r} and {row_group!r}"
                remedy = f"Assign each image one value of {self.group_column!r}"
                raise FoveateError(row.location, cause, remedy)
            group = group or row_group
        return group or None

    def _assign_splits(self, paths: Sequence[Path | None]) -> list[frozenset[str]]:
        """Return each row's splits: from its cell, its worksheet's name or its image directory."""
        worksheet_splits = {
            sheet: self._infer_worksheet_splits(sheet) for sheet in self._worksheets
        }
        get_split_set = cache(lambda name: frozenset([name] if name else []))
        row_splits = [
            get_split_set(name) or worksheet_splits[row.worksheet]
            for row, name in zip(self._table.rows, self._row_splits.split_names, strict=True)
        ]
        if any(row_splits):
            return row_splits
        directories = [path.parts[:-1] if path else None for path in paths]
        splits_by_directory = {
            parts: self._infer_directory_split(parts) for parts in {*directories} if parts
        }
        # Directories named train and test are splits, but train alone may be a class.
        if len({*splits_by_directory.values()} - {None}) < 2:
            return row_splits
        return [get_split_set(parts and splits_by_directory[parts]) for parts in directories]

    def _infer_worksheet_splits(self, worksheet: Worksheet) -> frozenset[str]:
        has_other_sheets = sum(other.file == worksheet.file for other in self._worksheets) > 1
        split = search_split_name(worksheet.name) if worksheet.name and has_other_sheets else None
        return frozenset([split]) if split else self._source.infer_splits_from_name(worksheet.file)

    def _infer_directory_split(self, path_parts: tuple[str, ...]) -> str | None:
        return find_first_split(Path(self._source.format_path(Path(*path_parts))).parts)
