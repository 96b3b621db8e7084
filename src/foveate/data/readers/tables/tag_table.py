"""Tables of image-level labels: one CSV, TSV or Excel file, or one per split."""

from pathlib import Path

from foveate.data.dataset import Dataset, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LabelSource
from foveate.data.readers import class_directories
from foveate.data.readers.tables import review_table, table_files
from foveate.data.readers.tables.booleans import are_booleans
from foveate.data.readers.tables.label_columns import RowTags, read_label_columns
from foveate.data.readers.tables.split_columns import SplitColumns
from foveate.data.readers.tables.table import Table
from foveate.errors import FoveateError


def find_files(source: LabelSource) -> list[Path]:
    return table_files.find_table_files(source)


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    return build_dataset(source, table_files.read_tables(source, files))


def build_dataset(source: LabelSource, table: Table) -> Dataset:
    options = source.options
    allows_review_table = options.label_columns in (None, (review_table.LABELS_COLUMN,))
    if allows_review_table and review_table.is_review_table(table):
        if source.is_directory and class_directories.find_files(source):
            cause = "contains predictions, and the directories beside it could be classes"
            remedy = "Pass the table's path, or move the table elsewhere to use the directories"
            raise FoveateError(table.file, cause, remedy)
        split_columns = SplitColumns(source, table, review_table.IMAGE_COLUMN)
        labels = review_table.read_review_labels(table, options.separator)
        row_tags, worksheet_diagnostics = labels.row_tags, list[str]()
    else:
        split_columns = SplitColumns(source, table)
        labels = read_label_columns(table, split_columns.other_columns, options)
        if not options.label_columns:
            _check_rows_are_positives(table, split_columns, labels.columns)
        row_tags, worksheet_diagnostics = table_files.drop_unlabeled_worksheets(
            source, table, labels.columns, labels.row_tags
        )
    ignored_columns = [c for c in split_columns.other_columns if c not in labels.columns]
    remedy = "To use any of these columns, list every tag column in --label-columns"
    diagnostics = (
        *split_columns.format_diagnostics(),
        *labels.diagnostics,
        *worksheet_diagnostics,
        *format_diagnostic("Columns ignored", ignored_columns, remedy, 20),
    )
    samples = (
        Sample(path, *_merge_row_tags(image_rows), splits=splits, group=group)
        for path, splits, group, image_rows in split_columns.group_by_image(row_tags)
    )
    return Dataset(
        source.path, "table", tuple(labels.classes), tuple(samples), diagnostics=diagnostics
    )


def _merge_row_tags(rows: list[RowTags]) -> RowTags:
    """A tag is present if it is in any row, and unknown if it is unknown in all rows."""
    if len(rows) == 1:
        return rows[0]
    tags, unknown_tags = zip(*rows, strict=True)
    return frozenset().union(*tags), unknown_tags[0].intersection(*unknown_tags)


def _check_rows_are_positives(
    table: Table, split_columns: SplitColumns, label_columns: list[str]
) -> None:
    """Raise if an ignored 0/1 column varies within an image, since it may mark negative rows."""
    ignored_columns = [c for c in split_columns.other_columns if c not in label_columns]
    if not any(are_booleans(table.get_value_counts(column)) for column in ignored_columns):
        return
    image_column = split_columns.image_column
    rows = [row for row in table.rows if row.get_cell(image_column)]
    image_count = len(table.get_value_counts(image_column))
    varying_columns = [
        column
        for column in ignored_columns
        if len({(row.get_cell(image_column), row.get_cell(column)) for row in rows}) > image_count
    ]
    if len(varying_columns) >= 4:  # The rows are boxes, which are positives whatever their flags.
        return
    for column in varying_columns:
        if are_booleans(table.get_value_counts(column)):
            raise FoveateError(
                table.file,
                f"the 0/1 column {column!r} may mark some rows as negatives",
                "Delete such rows, or read every row as a positive with "
                f"--label-columns {label_columns[0]}",
            )
