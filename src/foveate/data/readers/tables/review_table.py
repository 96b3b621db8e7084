"""The review table: predictions that a user corrects in a spreadsheet and then trains on."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from foveate.data.diagnostics import format_diagnostic
from foveate.data.names import normalize_class_name
from foveate.data.readers.tables.label_columns import LabelColumns
from foveate.data.readers.tables.placeholders import is_placeholder
from foveate.data.readers.tables.table import Table
from foveate.data.readers.tables.tag_lists import is_bracketed, split_tags

IMAGE_COLUMN, LABELS_COLUMN = "image", "labels"
_UNCERTAIN_COLUMN, _ERROR_COLUMN = "uncertain", "error"
_SCORE_PREFIX = "score:"
_SEPARATOR = "|"
# A spreadsheet evaluates a cell that starts with one of these, unless an apostrophe precedes it.
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")


def format_review_header(classes: Sequence[str]) -> list[str]:
    score_columns = (_SCORE_PREFIX + name for name in classes)
    return [IMAGE_COLUMN, LABELS_COLUMN, _UNCERTAIN_COLUMN, _ERROR_COLUMN, *score_columns]


def format_review_row(
    image: Path,
    directory: Path,
    classes: Sequence[str],
    labels: Sequence[str],
    uncertain: Sequence[str],
    scores: Mapping[str, float],
    error: str | None,
) -> list[str]:
    """Return one image's cells, for a table that is saved in `directory`."""
    return [
        _format_path(image, directory),
        _format_tags(labels, classes),
        _format_tags(uncertain, classes),
        escape_formula(error or ""),
        *(f"{scores[name]:.4f}" if name in scores else "" for name in classes),
    ]


def escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA_PREFIX.match(cell) else cell


def is_review_table(table: Table) -> bool:
    columns = {column.lower() for column in table.columns}
    has_predictions = _get_scored_classes(table) or {_UNCERTAIN_COLUMN, _ERROR_COLUMN} <= columns
    return {IMAGE_COLUMN, LABELS_COLUMN} <= columns and bool(has_predictions)


def read_review_labels(table: Table, separator: str | None) -> LabelColumns:
    """Read tags from `labels` only. An image with an error and no tags is unlabeled."""
    classes = set(_get_scored_classes(table))
    columns_by_name = {
        column.lower(): column for column in table.columns
    }  # Names may be capitalized.
    labels_column = columns_by_name[LABELS_COLUMN]
    error_column = columns_by_name.get(_ERROR_COLUMN, _ERROR_COLUMN)
    tags_by_cell = {
        cell: frozenset(_parse_tags(cell, classes, separator or _SEPARATOR))
        for cell in ("", *table.get_value_counts(labels_column))
    }
    error_cells = {
        cell for cell in table.get_value_counts(error_column) if not is_placeholder(cell)
    }
    row_tags = (tags_by_cell[cell] for cell in table.get_column(labels_column))
    rows = [
        (tags, frozenset[str]()) if tags or error not in error_cells else None
        for tags, error in zip(row_tags, table.get_column(error_column), strict=True)
    ]
    new_classes = sorted(set().union(*tags_by_cell.values()) - classes)
    diagnostics = [
        f"Tags from the column {labels_column!r} of reviewed predictions.",
        *format_diagnostic(
            "Tags that are new to the model", [*map(repr, new_classes)] if classes else []
        ),
    ]
    return LabelColumns(sorted([*classes, *new_classes]), rows, [labels_column], diagnostics)


def _get_scored_classes(table: Table) -> list[str]:
    return [c[len(_SCORE_PREFIX) :] for c in table.columns if c.lower().startswith(_SCORE_PREFIX)]


def _format_path(image_path: Path, directory: Path) -> str:
    """Return `image_path` relative to `directory`, so that table and images can move together."""
    image_path, directory = image_path.parent.resolve() / image_path.name, directory.resolve()
    is_same_drive = image_path.drive == directory.drive
    path = Path(os.path.relpath(image_path, directory)) if is_same_drive else image_path
    cell = path.as_posix()
    return f"./{cell}" if _FORMULA_PREFIX.match(cell) or cell[0].isspace() else cell


def _format_tags(tags: Sequence[str], classes: Collection[str]) -> str:
    """Return `cat|dog`, or a JSON list if that would not parse back to `tags`."""
    cell = escape_formula(_SEPARATOR.join(tags))
    if _parse_tags(cell.strip(), classes, _SEPARATOR) == list(tags):
        return cell
    return json.dumps(list(tags), ensure_ascii=False)


def _parse_tags(cell: str, classes: Collection[str], separator: str) -> list[str]:
    if is_placeholder(cell) and cell not in classes:
        return []
    if _FORMULA_PREFIX.match(cell):
        cell = cell.removeprefix("'")
    if is_bracketed(cell):
        return split_tags(cell, None)
    tags = []
    for item in [cell] if cell in classes else map(str.strip, cell.split(separator)):
        # Manual corrections often use commas or semicolons instead of the separator.
        tags += [item] if item in classes else split_tags(re.sub(r"[;\n]", ",", item), ",")
    return [tag if tag in classes else normalize_class_name(tag) for tag in tags]
