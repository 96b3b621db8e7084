"""Selecting the image column and the label columns of a table, by their names and values."""

import re
from collections.abc import Sequence
from pathlib import Path

from foveate.console import format_items
from foveate.data.file_search import is_image_file
from foveate.data.labels.options import ReadOptions
from foveate.data.labels.source import LabelSource
from foveate.data.names import normalize_class_name
from foveate.data.readers.tables.booleans import are_booleans, is_true, parse_booleans
from foveate.data.readers.tables.duplicate_columns import (
    agrees_with_boolean_columns,
    drop_duplicate_columns,
    find_equivalent_boolean_columns,
    is_encoding_of,
    is_numeric_column,
)
from foveate.data.readers.tables.placeholders import is_placeholder, is_unlabeled
from foveate.data.readers.tables.table import (
    Table,
    is_image_column_name,
    matches_column_name,
    normalize_column_name,
)
from foveate.data.readers.tables.tag_lists import is_bracketed
from foveate.errors import FoveateError

_MAX_SAMPLED_ROWS = 200
# Names of a column that lists tags, in order of precedence.
_LIST_COLUMN_NAMES = (
    re.compile(r"(?!(n|num|number of) )(.* )?(tag|label|keyword)s?( ?(name|list)s?)? ?\d*"),
    re.compile(r"(cls|class|classes|category|categories|species|target)( ?(name|list)s?)? ?\d*"),
    re.compile(r"(tag|label|class|category|attribute) ?(ids?|idx|index)"),
)
_METADATA_COLUMN_NAME = re.compile(
    r"(.* )?(id|index|source|site|location|camera|date|time|datetime|timestamp|notes?|comments?)"
    r"|(.* )?(width|height|url|licen[cs]e|caption|description|score|confidence|k?fold|count)"
    r"|annotator|labell?er|reviewer|author|user|(created|labell?ed) by|(created|updated) at"
    r"|text|prompt|lat(itude)?|lon(gitude)?|file size|(n|num) \w\w.*|unnamed \d+"
)
# Names that are never classes, even for a column of 0 and 1.
_IDENTIFIER_COLUMN_NAME = re.compile(r".* (id|index|count|fold)|kfold|(n|num|unnamed) .*")
_QUALITY_COLUMN_NAME = re.compile(r"(is ?)?(occluded|truncated|verified|confidence|score)")
_TYPE_COLUMN_NAME = re.compile(r"(.* )?(type|kind|code)( ?id)?")
_CLASS_INDEX_COLUMN_NAMES = ("label", "labels", "class", "target", "tag", "tags", "class id")
_BOOLEAN_PREFIXES = ("is", "has")
_SENTENCE = re.compile(r"^(?=.*\b(an?|the|is)\s)([\w',]+ ){4}", re.IGNORECASE)


def count_image_references(source: LabelSource, table: Table) -> dict[str, int]:
    """Count each column's distinct images in evenly spaced rows. Zero counts are omitted."""
    rows = table.rows[:: len(table.rows) // _MAX_SAMPLED_ROWS + 1]
    counts_by_column = {}
    for column in table.columns:
        references = {(row.get_cell(column), row.file) for row in rows if row.get_cell(column)}
        if count := sum(bool(source.find_matching_images(name, file)) for name, file in references):
            counts_by_column[column] = count
    return counts_by_column


def select_image_column(source: LabelSource, table: Table) -> str:
    if source.options.image_column:
        return table.resolve_column(source.options.image_column, "--image-column")
    reference_counts = count_image_references(source, table)
    if not reference_counts:
        columns = [
            c for c in table.columns if is_image_column_name(c) and table.get_value_counts(c)
        ]
        if len(columns) == 1:
            return columns[0]  # Some commands need only labels; the others report missing images.
        raise FoveateError(
            table.file,
            f"no column refers to an image under {source.image_directory or source.root}",
            "Set --images to the image directory, and --image-column to the column of file names",
        )

    def score_column(column: str) -> tuple[bool, bool, int]:
        has_suffix = is_image_file(Path(next(iter(table.get_value_counts(column)))))
        return is_image_column_name(column), has_suffix, reference_counts[column]

    def resolve_images(column: str) -> list[list[Path]]:
        rows = table.rows[:_MAX_SAMPLED_ROWS]
        return [source.find_matching_images(row.get_cell(column), row.file) for row in rows]

    best_column = max(reference_counts, key=score_column)
    for column in reference_counts:
        is_tied = column != best_column and score_column(column) == score_column(best_column)
        if is_tied and resolve_images(column) != resolve_images(best_column):
            cause = f"the columns {best_column!r} and {column!r} both refer to images"
            raise FoveateError(table.file, cause, "Select one column with --image-column")
    if is_image_file(Path(best_column)) or (
        source.find_matching_images(best_column, table.file)
        and not is_image_column_name(best_column)
    ):
        remedy = "Add a first line of column names, such as 'image,tags'"
        raise FoveateError(
            table.file, f"has no header: it starts with the image {best_column}", remedy
        )
    return best_column


def select_label_columns(
    table: Table, candidate_columns: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return (list columns, boolean columns): the `candidate_columns` that contain tags."""
    # Roboflow adds the column Unlabeled, and pandas nan, for rows that have 0 in all the others.
    candidate_columns = [
        c
        for c in candidate_columns
        if table.get_value_counts(c) and not is_unlabeled(c) and c != "nan"
    ]
    boolean_columns = [
        c for c in candidate_columns if is_boolean_column(table, c, candidate_columns)
    ]
    text_columns = [c for c in candidate_columns if c not in boolean_columns]
    for column in text_columns:
        prefixes = [column, *_BOOLEAN_PREFIXES]
        one_hot_columns = find_equivalent_boolean_columns(table, column, boolean_columns, prefixes)
        boolean_columns = [c for c in boolean_columns if c not in one_hot_columns]
    index_columns = _find_class_index_columns(table, candidate_columns, boolean_columns)
    boolean_columns = [c for c in boolean_columns if c not in index_columns]
    text_columns = [c for c in text_columns if c not in index_columns]

    if list_columns := find_list_columns(table, text_columns):
        first_column, *other_columns = list_columns
        if not other_columns and (
            equivalent_columns := find_equivalent_boolean_columns(
                table, first_column, boolean_columns
            )
        ):
            return [], [
                column
                for column in boolean_columns
                if column in equivalent_columns
                or True not in parse_booleans(table.get_value_counts(column))
            ]
        if _is_unrelated_to_booleans(table, first_column, drop_metadata_columns(boolean_columns)):
            raise _create_ambiguity_error(table, [*list_columns, *boolean_columns])
        return list_columns, boolean_columns

    text_columns = [
        column
        for column in drop_metadata_columns(text_columns)
        if not find_equivalent_boolean_columns(table, column, boolean_columns)
        and not _contains_captions(table, column)
    ]
    if drop_metadata_columns(boolean_columns) or not text_columns:
        boolean_columns = _select_boolean_tag_columns(table, boolean_columns)
    else:
        boolean_columns = []
    superset_columns = [
        c for c in text_columns if agrees_with_boolean_columns(table, c, boolean_columns)
    ]
    if len(superset_columns) == 1:
        return superset_columns, boolean_columns
    text_cells = (cell for column in text_columns for cell in table.get_value_counts(column))
    if len(boolean_columns) > 1 and not any("|" in c or is_bracketed(c) for c in text_cells):
        return [], boolean_columns
    text_columns = drop_duplicate_columns(table, text_columns)
    if len(boolean_columns) + len(text_columns) == 1:
        return text_columns, boolean_columns
    raise _create_ambiguity_error(table, [*text_columns, *boolean_columns] or candidate_columns)


def select_class_column(table: Table, candidate_columns: Sequence[str]) -> str | None:
    """Return the class column of a box table: by its name, or as the only text column."""
    columns = [column for column in candidate_columns if table.get_value_counts(column)]
    boolean_columns = [c for c in columns if are_booleans(table.get_value_counts(c))]
    class_columns = find_list_columns(table, columns) or find_list_columns(table, candidate_columns)
    if not class_columns:
        # Numeric columns with any other name are areas, scores and similar attributes.
        text_columns = [
            column
            for column in drop_metadata_columns(columns)
            if column not in boolean_columns and not is_numeric_column(table, column)
        ]
        class_columns = drop_duplicate_columns(table, text_columns)
    if len(class_columns) > 1:
        cause = f"has several possible class columns ({format_items(class_columns, 10)})"
        raise FoveateError(table.file, cause, "Select one column with --label-columns")
    if class_columns:
        return class_columns[0]
    if type_columns := [c for c in columns if matches_column_name(_TYPE_COLUMN_NAME, c)]:
        cause = f"the numeric column {type_columns[0]!r} may or may not contain class ids"
        raise FoveateError(table.file, cause, "Pass the column to --label-columns, or delete it")
    tag_columns = [c for c in boolean_columns if not matches_column_name(_QUALITY_COLUMN_NAME, c)]
    if len(tag_columns) > 1:
        cause = f"has boxes and 0/1 columns ({format_items(tag_columns)}), but no class column"
        remedy = "Add a column named 'class', or list the tag columns in --label-columns"
        raise FoveateError(table.file, cause, remedy)
    return None


def find_list_columns(table: Table, candidate_columns: Sequence[str]) -> list[str]:
    """Return the `candidate_columns` whose names denote a label list, such as `tags` or `class`."""
    columns = [
        c
        for pattern in _LIST_COLUMN_NAMES
        for c in candidate_columns
        if matches_column_name(pattern, c)
    ]
    columns = drop_duplicate_columns(table, columns) if len(columns) > 1 else columns
    for pattern in _LIST_COLUMN_NAMES:
        if matches := [column for column in columns if matches_column_name(pattern, column)]:
            # tag1 and tag2 form one list, but true_label and predicted_label conflict.
            stems = {normalize_column_name(column).rstrip(" 0123456789") for column in matches}
            if len(stems) > 1 or _are_label_versions(table, matches):
                raise _create_ambiguity_error(table, matches)
            return matches
    return []


def drop_metadata_columns(columns: Sequence[str]) -> list[str]:
    return [column for column in columns if not matches_column_name(_METADATA_COLUMN_NAME, column)]


def is_requested_label_column(options: ReadOptions, column: str) -> bool:
    """Whether --label-columns contains `column`, ignoring case."""
    names = (normalize_class_name(name).casefold() for name in options.label_columns or ())
    return normalize_class_name(column).casefold() in names


def is_label_column_name(column: str) -> bool:
    return any(matches_column_name(pattern, column) for pattern in _LIST_COLUMN_NAMES)


def is_boolean_column(table: Table, column: str, candidate_columns: Sequence[str]) -> bool:
    """Whether `column` is a boolean tag column.

    A column such as `label` contains class indices instead if it is the only 0/1 column.
    """
    if normalize_column_name(column) in _CLASS_INDEX_COLUMN_NAMES and not any(
        are_booleans(table.get_value_counts(other))
        for other in candidate_columns
        if other != column
    ):
        return False
    return are_booleans(table.get_value_counts(column))


def _find_class_index_columns(
    table: Table, candidate_columns: Sequence[str], boolean_columns: Sequence[str]
) -> list[str]:
    """Return the numeric label columns that only encode a set of one-hot columns."""
    numeric_columns = [
        c for c in candidate_columns if is_label_column_name(c) and is_numeric_column(table, c)
    ]
    class_columns = [c for c in drop_metadata_columns(boolean_columns) if c not in numeric_columns]
    if len(class_columns) < 2:
        return []
    index_columns = [c for c in numeric_columns if is_encoding_of(table, c, class_columns)]
    if not index_columns:
        return []
    rows = zip(*map(table.get_column, class_columns), strict=True)
    return index_columns if all(sum(map(is_true, cells)) == 1 for cells in rows) else []


def _select_boolean_tag_columns(table: Table, boolean_columns: Sequence[str]) -> list[str]:
    """Return the `boolean_columns` that are tags.

    A column with a metadata name, such as `camera`, is a tag if it uses the other tags' values.
    """
    tag_columns = drop_metadata_columns(boolean_columns)
    tag_values = {"0", "1"}.union(*map(table.get_value_counts, tag_columns))

    def is_tag_column(column: str) -> bool:
        value_counts, name = table.get_value_counts(column), normalize_column_name(column)
        is_row_index = name in ("id", "index") and len(value_counts) == len(table.rows)
        is_identifier = is_row_index or _IDENTIFIER_COLUMN_NAME.fullmatch(name)
        return not is_identifier and value_counts.keys() <= tag_values

    return [column for column in boolean_columns if column in tag_columns or is_tag_column(column)]


def _are_label_versions(table: Table, columns: Sequence[str]) -> bool:
    """Whether `columns` agree in most rows, as several annotators' versions of one label do."""
    if len(columns) < 2:
        return False
    rows = zip(*map(table.get_column, columns), strict=True)
    row_names = ([cell for cell in row if cell and not is_placeholder(cell)] for row in rows)
    return 2 * sum(len(set(names)) < len(names) for names in row_names) > len(table.rows)


def _contains_captions(table: Table, column: str) -> bool:
    cells = table.get_value_counts(column)
    return 2 * sum(bool(_SENTENCE.search(cell)) for cell in cells) > len(cells)


def _is_unrelated_to_booleans(table: Table, column: str, boolean_columns: Sequence[str]) -> bool:
    """Whether no cell of `column` names any of `boolean_columns`, so either may be metadata."""
    if len(boolean_columns) < 2 or matches_column_name(_LIST_COLUMN_NAMES[0], column):
        return False
    names = [*map(normalize_column_name, boolean_columns)]
    cells = map(normalize_column_name, table.get_value_counts(column))
    return not any(name in cell for cell in cells for name in names)


def _create_ambiguity_error(table: Table, columns: Sequence[str]) -> FoveateError:
    if not columns:
        return FoveateError(table.file, "has no tag column", "Add a column named 'tags'")
    cause = f"the tag columns are ambiguous (candidates: {format_items(columns, 10)})"
    return FoveateError(table.file, cause, "Select the tag columns with --label-columns")
