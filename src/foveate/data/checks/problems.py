"""The non-fatal problems of a data set's labels and images."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from foveate.data.dataset import Dataset
from foveate.data.diagnostics import format_diagnostic
from foveate.data.image_scan import ImageScan
from foveate.data.split_names import TEST, TRAIN, TRAINVAL, VALIDATION, normalize_split_name

_DISJOINT_SPLITS = ({TRAIN, VALIDATION}, {TRAIN, TEST}, {VALIDATION, TEST}, {TRAINVAL, TEST})


@dataclass(frozen=True)
class Problem:
    """One `kind` of problem. Each of its `subjects` is a list of related paths or names."""

    kind: str
    description: str
    subjects: Sequence[Sequence[str]]

    def __str__(self) -> str:
        return format_diagnostic(self.description, self.subjects, format_item=_format_equal_names)[
            0
        ]

    def to_json(self) -> dict[str, object]:
        return {"kind": self.kind, "message": str(self), "subjects": self.subjects}


def build_problem(
    kind: str, description: str, subjects: Sequence[Sequence[object]]
) -> Iterator[Problem]:
    """Yield one problem, or none if `subjects` is empty."""
    if subjects:
        yield Problem(kind, description, [[*map(str, names)] for names in subjects])


def find_label_problems(dataset: Dataset) -> Iterator[Problem]:
    spellings = defaultdict(list)
    for name in dataset.classes:
        folded_name = unicodedata.normalize("NFKC", name).casefold()
        spellings[re.sub(r"[\s_]+|(?<=\D)-(?=\D)|[.,;:]+$", "", folded_name)].append(repr(name))
    similar_names = [names for names in spellings.values() if len(names) > 1]
    yield from build_problem(
        "similar-names", "Classes that differ only by case, spacing or punctuation", similar_names
    )

    leaked_paths = [
        [sample.path] for sample in dataset.samples if _spans_disjoint_splits(sample.splits)
    ]
    yield from build_problem(
        "in-several-splits", "Images in splits that should be disjoint", leaked_paths
    )
    splits_by_group = defaultdict[str, set[str]](set)
    for sample in dataset.samples:
        if sample.group is not None:
            splits_by_group[sample.group] |= sample.splits
    leaked_groups = [
        [group] for group, splits in splits_by_group.items() if _spans_disjoint_splits(splits)
    ]
    yield from build_problem(
        "group-across-splits", "Groups that span several splits", leaked_groups
    )


def find_image_problems(dataset: Dataset, scan: ImageScan) -> Iterator[Problem]:
    paths_by_error = defaultdict(list)
    for path, error in sorted(scan.decoding_errors.items()):
        paths_by_error[error.cause, error.remedy].append([path])
    for (cause, remedy), files in paths_by_error.items():
        yield from build_problem("unreadable", f"Skipped as unreadable: {cause}. {remedy}", files)

    splits_by_path = {sample.path: sample.splits for sample in dataset.samples}
    within_split_clusters: list[Sequence[Path]] = []
    cross_split_clusters: list[Sequence[Path]] = []
    for paths in scan.near_duplicates:
        # One path of each split comes first, so that the truncated message shows the leak.
        first_path_by_splits = {splits_by_path.get(path, frozenset()): path for path in paths[::-1]}
        ordered_paths = list(dict.fromkeys([*sorted(first_path_by_splits.values()), *paths]))
        is_leak = _spans_disjoint_splits(frozenset().union(*first_path_by_splits))
        (cross_split_clusters if is_leak else within_split_clusters).append(ordered_paths)
    description = "Duplicates or near-duplicates across splits, which inflate the metrics"
    yield from build_problem("duplicates-across-splits", description, cross_split_clusters)
    yield from build_problem("duplicates", "Duplicates or near-duplicates", within_split_clusters)


def _spans_disjoint_splits(splits: set[str] | frozenset[str]) -> bool:
    names = {*map(normalize_split_name, splits)} if len(splits) > 1 else set()
    return any(split_pair <= names for split_pair in _DISJOINT_SPLITS)


def _format_equal_names(names: Sequence[str]) -> str:
    return " = ".join(names[:3]) + " = ..." * (len(names) > 3)
