"""Cells that list tags: `cat|dog`, `cat dog` or `['cat', 'dog']`."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from foveate.data.readers.tables.json_records import parse_cell
from foveate.data.readers.tables.placeholders import is_placeholder
from foveate.data.readers.tables.table import Table, matches_column_name, normalize_column_name
from foveate.errors import FoveateError

_SEPARATORS = "|;,\n"
_PLURAL_SUFFIXES = ("tags", "labels", "classes", "categories", "keywords", "ids")
_QUOTED_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_LABEL_KEY = re.compile(r"(tag|label|class|classe|category|categorie|choice|name)s?( name)?")


def split_tags(cell: str, separator: str | None) -> list[str]:
    if is_bracketed(cell):
        tags = _parse_bracketed_tags(cell, separator)
    elif separator is None:
        tags = [cell]
    else:
        tags = cell.split(None if separator == " " else separator)
    return [tag.strip() for tag in tags if tag.strip()]


def is_bracketed(cell: str) -> bool:
    """Whether `cell` is a list, set or tuple as Python, NumPy or JSON prints one."""
    brackets = cell[:1] + cell[-1:]
    return brackets in ("[]", "{}") or (brackets == "()" and cell[1] in "'\")")


def is_plural_column_name(column: str) -> bool:
    return normalize_column_name(column).endswith(_PLURAL_SUFFIXES)


def infer_separator(table: Table, column: str, literal_names: Collection[str]) -> str | None:
    """Return the tag separator of `column`, or None if each cell is a single tag.

    Args:
        literal_names: Names that may be tags, and so are not searched for separators.
    """
    cells = [
        cell
        for cell in table.get_value_counts(column)
        if not (is_bracketed(cell) or is_placeholder(cell) or cell in literal_names)
    ]
    separators = [
        separator for separator in _SEPARATORS if any(separator in cell for cell in cells)
    ]
    if len(separators) > 1:
        cause = f"the tags in {column!r} could be separated by {' or '.join(map(repr, separators))}"
        raise FoveateError(table.file, cause, "Pass the tag separator to --separator")
    if separators:
        return separators[0]
    return " " if _is_space_separated(table, column, cells, literal_names) else None


def _is_space_separated(
    table: Table, column: str, cells: list[str], literal_names: Collection[str]
) -> bool:
    """Whether spaces separate tags (`haze primary`) or are part of a tag (`traffic light`).

    Words that also occur alone, or in many different combinations, are separate tags.
    """
    phrases = [cell for cell in cells if len(cell.split()) > 1]
    if not phrases:
        return False
    word_counts = Counter(word for cell in cells for word in set(cell.split()))
    phrase_words = {word for phrase in phrases for word in phrase.split()}
    standalone_words = phrase_words & {*cells, *(name.replace(" ", "_") for name in literal_names)}
    if standalone_words == phrase_words or len(cells) > len(word_counts):
        return True
    # A singular column name implies one class per cell, such as grey heron and purple heron.
    may_be_list = is_plural_column_name(column) and max(word_counts.values()) > 1
    if not standalone_words and not may_be_list:
        return False
    example = max(phrases, key=lambda phrase: max(word_counts[word] for word in phrase.split()))
    raise FoveateError(
        table.file,
        f"{example!r} in the column {column!r} could be one tag or several",
        "Pass --separator ' ' if spaces separate tags, or --separator '|' if they do not",
    )


def _parse_bracketed_tags(cell: str, separator: str | None) -> list[str]:
    # Strings are parsed separately, since Python would concatenate NumPy's ['a' 'b'] into 'ab'.
    inner_text = cell[1:-1]
    if not _QUOTED_STRING.sub("", inner_text).replace(",", "").strip():
        return [_unquote_string(string) for string in _QUOTED_STRING.findall(inner_text)]
    if re.fullmatch(r"[\d\s.]+", inner_text):
        return inner_text.split()
    if re.search(r"""^\s*[\[{(]|["']\s*:""", inner_text):
        if (tags := _extract_tags(parse_cell(cell))) is None:
            cause = f"contains JSON that is not a list of class names ({cell[:60]})"
            raise FoveateError(cell, cause, "List the names, or use --label-columns")
        return tags
    return [tag.strip(" '\"") for tag in inner_text.split(separator or ",")]


def _extract_tags(value: Any) -> list[str] | None:
    """Return the names in `{"cat": 1}`, `{"labels": ["cat"]}` or `[{"name": "cat"}]`, or None."""
    if isinstance(value, dict):
        label_keys = [key for key in value if matches_column_name(_LABEL_KEY, str(key))]
        if all(flag in (0, 1) for flag in value.values()) and not (label_keys and len(value) == 1):
            return [str(name) for name, flag in value.items() if flag]
        value = value[label_keys[0]] if len(label_keys) == 1 else None
        if isinstance(value, str | int):
            return [str(value)]
    if not isinstance(value, list):
        return None
    tags = []
    for item in value:
        item_tags = [str(item)] if isinstance(item, str | int) else None
        if (item_tags := _extract_tags(item) if isinstance(item, dict) else item_tags) is None:
            return None
        tags += item_tags
    return tags


def _unquote_string(string: str) -> str:
    if "\\" in string:
        with suppress(ValueError, SyntaxError):
            return json.loads(string) if string[0] == '"' else ast.literal_eval(string)
    return string[1:-1]
