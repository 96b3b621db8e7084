"""Reader for class names in file names: scratch_12.jpg, Maine_Coon (3).jpg or 007_cat.jpg."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from foveate.data.dataset import Dataset
from foveate.data.labels.source import LabelSource
from foveate.data.names import decode_file_name, normalize_class_name
from foveate.data.readers.class_directories import (
    build_dataset_from_path_labels,
    get_directory_labels,
)
from foveate.data.split_names import search_split_name

_NAME_THEN_NUMBER = re.compile(r"(\D*?[^\W\d_])[\s._-]*\(?\d+\)?")
_NUMBER_THEN_NAME = re.compile(r"\d+[\s._-]+([^\W\d_]\D*)")
# Words that cameras, scanners and export scripts put before a counter.
_COUNTER_WORDS = re.compile(
    r"_?(img|imgp|image|images|im|pic|pict|picture|photo|foto|bild|frame|scan|screenshot|snapshot|"
    r"capture|shot|file|sample|tile|patch|slice|page|untitled|download|output|copy|video|vid|cam|"
    r"dsc[a-z]?|dcim|dcp|pxl|mvimg|cimg|gopr|dji|sam|mg|p|pano|wp|received|unnamed)"
)
_MIN_MATCH_FRACTION = 0.8


def find_files(source: LabelSource) -> list[Path]:
    return list(source.read_cached(_parse_file_names, source.path))


def read_files(source: LabelSource, image_paths: list[Path]) -> Dataset:
    class_names = source.read_cached(_parse_file_names, source.path)
    return build_dataset_from_path_labels(source, "class in file name", class_names)


def _parse_file_names(source: LabelSource, root: Path) -> dict[Path, str]:
    """Return the class of each image, or {} unless the file names clearly contain classes."""
    labels_by_path = get_directory_labels(source)
    if len({label.class_name for label in labels_by_path.values()} - {None}) > 1:
        return {}
    paths_by_directory = defaultdict(list)
    for path in labels_by_path:
        paths_by_directory[path.parent].append(path)
    class_names: dict[Path, str] = {}
    # Directories are matched separately: Kaggle has train/cat.1.jpg and the unlabeled test/1.jpg.
    for paths in paths_by_directory.values():
        # 1_left.jpg and 1_right.jpg are two views of one sample.
        has_unique_numbers = len({re.sub(r"\D", "", path.stem) for path in paths}) == len(paths)
        for pattern in [_NAME_THEN_NUMBER, *[_NUMBER_THEN_NAME] * has_unique_numbers]:
            matches = {p: name for p in paths if (name := _parse_class_name(p.stem, pattern))}
            if len(matches) >= _MIN_MATCH_FRACTION * len(paths):
                class_names |= matches
    class_counts = Counter(class_names.values())
    are_class_names = 1 < len(class_counts) < len(class_names) and not all(
        map(search_split_name, class_counts)
    )
    return class_names if are_class_names else {}


def _parse_class_name(stem: str, pattern: re.Pattern[str]) -> str | None:
    if not (match := pattern.fullmatch(normalize_class_name(decode_file_name(stem)))):
        return None
    words = re.split(r"[\W_]+", match[1].strip("_").lower())
    is_letter = len(match[1]) == 1 and match[1].isascii()
    return None if is_letter or _COUNTER_WORDS.fullmatch(words[-1]) else match[1]
