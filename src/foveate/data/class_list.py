"""Parsing `--classes`: class names, each with an optional description."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from foveate.data.labels.text import read_text
from foveate.data.names import normalize_class_name
from foveate.errors import FoveateError

ClassList = str | os.PathLike[str] | Iterable[str] | Mapping[str, str]
"""A file, comma-separated text, a sequence of entries, or descriptions by name."""

_FILE_NAME_PATTERN = re.compile(r"[^,]*\.(txt|csv|tsv|names|json|ya?ml)", re.IGNORECASE)
_ENTRY_REMEDY = "Write one class per line or between commas, as 'name' or 'name: description'"


def parse_class_list(classes: ClassList) -> dict[str, str]:
    """Return each class's description by name. It is empty if the class has none."""
    subject = "--classes"
    if isinstance(classes, Mapping):
        pairs = [(str(name), description or "") for name, description in classes.items()]
    else:
        if isinstance(classes, str) and not _is_file_name(classes):
            classes = classes.split(",")
        elif isinstance(classes, str | os.PathLike):
            subject = os.fspath(classes)
            lines = read_text(Path(classes)).splitlines()
            classes = (line for line in lines if not line.lstrip().startswith("#"))
        pairs = [_parse_entry(str(entry), subject) for entry in classes]

    descriptions: dict[str, str] = {}
    for name, description in (map(normalize_class_name, pair) for pair in pairs):
        if not name and description:
            raise FoveateError(subject, f"{description!r} has no class name", _ENTRY_REMEDY)
        if name.casefold() in map(str.casefold, descriptions):
            raise FoveateError(subject, f"lists {name!r} twice", "List each class once")
        if name:
            descriptions[name] = description
    if not descriptions:
        raise FoveateError(subject, "names no class", _ENTRY_REMEDY)
    return descriptions


def _is_file_name(text: str) -> bool:
    # Path.is_file raises for a name that is too long.
    return os.path.isfile(text) or bool(_FILE_NAME_PATTERN.fullmatch(text))  # noqa: PTH113


def _parse_entry(entry: str, subject: str) -> tuple[str, str]:
    """Split at the first colon. A spreadsheet adds quotes and trailing separators."""
    name, _, description = entry.strip().rstrip(",;").strip('"').partition(":")
    if re.search(r'[,;\t"]', name.strip()):
        raise FoveateError(subject, f"{name.strip()!r} is not one class name", _ENTRY_REMEDY)
    return name, description
