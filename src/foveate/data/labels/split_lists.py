"""Splits given as text files that list images, such as ImageSets/Main/train.txt."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from foveate.data.dataset import Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.file_search import list_directory_files
from foveate.data.labels.path_index import iterate_path_suffixes, normalize_path
from foveate.data.labels.source import LabelSource
from foveate.data.split_names import (
    find_first_split,
    infer_split_from_path_component,
    match_split_name,
    normalize_split_name,
    parse_split_directory,
)

# In order of precedence, relative to a directory above the label files.
_LIST_DIRECTORIES = (
    *("ImageSets/Main", "ImageSets", ".", "splits", "meta"),
    *("ImageSets/Segmentation", "annotations"),
)
_LIST_SUFFIXES = (".txt", ".csv", ".lst")
_SPLIT_TABLE_STEM_PATTERN = re.compile(r"((data|dataset|train|val|test)[_-])*splits?")
# VOC's per-class lists end each line with 1, 0 or -1.
_CLASS_FLAG_PATTERN = re.compile(r"\s+(-1|0|1)$")


def apply_split_lists(
    source: LabelSource, samples: Sequence[Sample], label_files: Sequence[Path]
) -> tuple[list[Sample], list[str]]:
    """Return the samples with the splits of the nearest split lists, and diagnostics.

    A sample that is in no split list keeps its splits, except those that a split list defines.
    """
    label_file_set = set(label_files)

    @cache
    def find_split_lists(directory: Path) -> tuple[tuple[Path, str], ...]:
        for name in _LIST_DIRECTORIES:
            files = [
                f
                for f in list_directory_files(directory / name)
                if f.suffix.lower() in _LIST_SUFFIXES
            ]
            files = [file for file in files if file not in label_file_set]
            has_only_lists = name.startswith("ImageSets")
            if split_lists := _assign_list_splits(files, has_only_lists):
                return split_lists
        # VOC's annotation directory is a sibling of ImageSets, whatever its name.
        is_root = directory == source.root and not (directory.parent / "ImageSets").is_dir()
        is_inside = directory.is_relative_to(source.root) and directory != directory.parent
        return find_split_lists(directory.parent) if is_inside and not is_root else ()

    indices_by_lists = defaultdict(list)
    for index, file in enumerate(label_files):
        indices_by_lists[find_split_lists(file.parent)].append(index)
    updated_samples, diagnostics = list(samples), []
    for split_lists, indices in indices_by_lists.items():
        if split_lists:
            group = [samples[index] for index in indices]
            splits, group_diagnostics = _match_lists(source, split_lists, group)
            listed_splits = {normalize_split_name(split) for names in splits for split in names}
            for index, sample, names in zip(indices, group, splits, strict=True):
                names = names or {
                    s for s in sample.splits if normalize_split_name(s) not in listed_splits
                }
                updated_samples[index] = replace(sample, splits=frozenset(names))
            diagnostics += group_diagnostics
    return updated_samples, diagnostics


def _assign_list_splits(
    files: Sequence[Path], has_only_lists: bool
) -> tuple[tuple[Path, str], ...]:
    """Return each list with its split. cat_train.txt is skipped if train.txt exists.

    The split is empty for a file such as splits.csv, in which each line has a split name.
    """
    files_by_stem = {file.stem.lower(): file for file in files}
    exact_splits = {normalize_split_name(stem) for stem in files_by_stem if match_split_name(stem)}
    last_word_counts = Counter(stem.rpartition("_")[2] for stem in files_by_stem)
    split_counts = Counter(map(infer_split_from_path_component, files_by_stem))
    split_lists = []
    for stem, file in files_by_stem.items():
        last_word, named_split = stem.rpartition("_")[2], infer_split_from_path_component(stem)
        if last_word != stem and last_word in files_by_stem:
            continue
        if _SPLIT_TABLE_STEM_PATTERN.fullmatch(stem) and not parse_split_directory(stem):
            split_lists.append((file, ""))
        elif (
            split := match_split_name(last_word)
            if last_word_counts[last_word] > 1
            else match_split_name(stem)
        ):
            split_lists.append((file, split))
        elif (
            named_split
            and split_counts[named_split] == 1
            and normalize_split_name(named_split) not in exact_splits
        ):
            split_lists.append((file, named_split))
        elif has_only_lists:
            split_lists.append((file, stem))
    return tuple(split_lists)


def _match_lists(
    source: LabelSource, split_lists: Sequence[tuple[Path, str]], samples: Sequence[Sample]
) -> tuple[list[set[str]], list[str]]:
    indices_by_key = defaultdict(list)
    for index, sample in enumerate(samples):
        path = normalize_path(str(sample.path))
        path_keys = {*iterate_path_suffixes(path)}
        path_keys.update(iterate_path_suffixes(path.removesuffix(sample.path.suffix.casefold())))
        if sample.id is not None:
            path_keys.add(normalize_path(str(sample.id)))
        for key in path_keys:
            indices_by_key[key].append(index)

    @cache
    def select_matches(key: str, canonical_split: str) -> list[int]:
        indices_in_split = [
            i
            for i in indices_by_key[key]
            if canonical_split in map(normalize_split_name, samples[i].splits)
        ]
        return indices_in_split or indices_by_key[key]

    splits: list[set[str]] = [set() for _ in samples]
    diagnostics = []
    for file, split in split_lists:
        keys_by_line = {
            line: _find_path_key(line, indices_by_key) for line in source.read_lines(file)
        }
        entries = {
            (key, name)
            for line, key in keys_by_line.items()
            if key and (name := split or find_first_split(re.split(r'[\s,;"]+', line)[1:]))
        }
        for key, name in entries:
            for index in select_matches(key, normalize_split_name(name)):
                splits[index].add(name)
        unmatched_lines = [line for line, key in keys_by_line.items() if not key]
        heading = f"Entries of {source.format_path(file)} that match no labeled image"
        diagnostics += format_diagnostic(heading, unmatched_lines, limit=3)
        if not keys_by_line:
            diagnostics.append(f"{source.format_path(file)} is empty, so it defines no split.")
    return splits, diagnostics


def _find_path_key(line: str, indices_by_key: dict[str, list[int]]) -> str | None:
    """Return the longest indexed suffix of the line's path. Further columns are ignored."""
    first_column = re.split(r"[\s,;]", line, maxsplit=1)[0]
    columns = (line, _CLASS_FLAG_PATTERN.sub("", line), first_column)
    # A line may hold two paths, which a suffix of the whole line would confuse.
    for name in columns[::-1] if re.search(r"\.[A-Za-z]{3,4}$", first_column) else columns:
        for key in iterate_path_suffixes(normalize_path(name.strip("\"'"))):
            for candidate in (key, key.rpartition(".")[0]):
                if candidate in indices_by_key:
                    return candidate
    return None
