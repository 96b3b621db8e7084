"""Recognizing split names in directory names, file names and table cells."""

import re
from collections.abc import Iterable

TRAIN, VALIDATION, TRAINVAL, TEST = "train", "val", "trainval", "test"

_SYNONYMS = {"training": TRAIN, "valid": VALIDATION, "validation": VALIDATION, "testing": TEST}
# These denote a split in a split column, but are too common as directory names.
_COLUMN_SYNONYMS = {"dev": VALIDATION, "eval": VALIDATION, "holdout": TEST}
_SPLIT_WORD = "|".join([TRAIN, VALIDATION, TRAINVAL, TEST, *_SYNONYMS])
_SPLIT_PATTERN = re.compile(rf"({_SPLIT_WORD})(?:\d{{4}})?")
_GENERIC_WORD = r"(?:obj|list|set|data|dataset|split|images?|imgs?|labels?|annotations?|[\W_])"
_SPLIT_DIRECTORY_PATTERN = re.compile(
    rf"{_GENERIC_WORD}*(?P<split>{_SPLIT_WORD}){_GENERIC_WORD}*\d*"
)


def normalize_split_name(name: str) -> str:
    """Return the canonical name of a split: `val` for both `Valid` and `val2017`."""
    split = match_split_name(name) or name.lower()
    return (_SYNONYMS | _COLUMN_SYNONYMS).get(split, split)


def match_split_name(name: str) -> str | None:
    """Return the split if `name` is a split name with an optional year: `train`, `val2017`."""
    match = _SPLIT_PATTERN.fullmatch(name.lower())
    return match[1] if match else None


def search_split_name(name: str) -> str | None:
    """Return the split that is a word of `name`: `instances_val2017.json`, `train_images`."""
    return find_first_split(re.split(r"[\W_]+", name))


def parse_split_directory(name: str) -> str | None:
    """Return the split of a directory such as `val2017`, `test1`, `TrainSet` or `train_images`."""
    match = _SPLIT_DIRECTORY_PATTERN.fullmatch(name.lower())
    return match["split"] if match else None


def infer_split_from_path_component(name: str) -> str | None:
    """Return the split of a directory or a file stem such as `TrainImages` or `seg_train`."""
    return parse_split_directory(name) or search_split_name(name)


def find_first_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(match_split_name, names)), None)
