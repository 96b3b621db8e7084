"""Selecting the training, validation and evaluation samples of a data set."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from foveate.data.dataset import Dataset
from foveate.data.groups import get_group_indices
from foveate.data.split_names import TEST, TRAIN, TRAINVAL, VALIDATION, normalize_split_name
from foveate.errors import FoveateError


def select_training_splits(dataset: Dataset, split: str | None) -> tuple[Dataset, Dataset | None]:
    """Return the training samples, and the data set's validation split if it has one.

    If `split` is given, it is the training split and there is no validation split. Samples of a
    test split are excluded from both results.
    """
    test_indices = _get_split_indices(dataset, TEST)
    if split is None:
        training_indices, validation_indices = _get_default_split_indices(dataset, test_indices)
    else:
        training_indices = _get_split_indices(dataset, _require_split(dataset, split))
        validation_indices = set()
    if not training_indices - test_indices:
        raise FoveateError(
            dataset.source,
            "all selected training images are in the test split, which is never trained on",
            "Choose another split with --split, or rename this one",
        )
    validation_indices -= training_indices | test_indices
    validation_subset = _select_subset(dataset, validation_indices) if validation_indices else None
    return _select_subset(dataset, training_indices - test_indices), validation_subset


def select_enrollment_split(dataset: Dataset, split: str | None) -> Dataset:
    """Return the samples of `split`, or all samples outside the test split if `split` is None."""
    if split is not None:
        return _select_subset(dataset, _get_split_indices(dataset, _require_split(dataset, split)))
    if not (indices := set(range(len(dataset))) - _get_split_indices(dataset, TEST)):
        raise FoveateError(dataset.source, "has only a test split", "Select it with --split")
    return _select_subset(dataset, indices)


def select_validation_split(dataset: Dataset, training: Dataset) -> Dataset:
    """Return the validation split of the `--val` data, or else all but its test split."""
    indices = _get_split_indices(dataset, VALIDATION) or set(range(len(dataset)))
    training_paths = {path.resolve() for path in training.paths}
    non_training_indices = {
        i for i in indices if dataset.samples[i].path.resolve() not in training_paths
    }
    if not (validation_indices := non_training_indices - _get_split_indices(dataset, TEST)):
        cause = "has only training and test images, which cannot be used for validation"
        raise FoveateError(dataset.source, cause, "Pass other images to --val, or omit it")
    return _select_subset(dataset, validation_indices)


def select_evaluation_split(dataset: Dataset, split: str | None) -> tuple[Dataset, str | None]:
    """Return the samples of `split` and the split name.

    The default is the test split, then the validation split, then all samples with the name None.
    """
    if split is None:
        name = _find_split_name(dataset, TEST) or _find_split_name(dataset, VALIDATION)
        if name is None and len(names := _get_split_names(dataset)) > 1:
            cause = "has no test or validation split to evaluate"
            raise FoveateError(dataset.source, cause, f"Set --split to one of {', '.join(names)}")
    else:
        name = _require_split(dataset, split)
    if name is None:
        return dataset, None
    return _select_subset(dataset, _get_split_indices(dataset, name)), name


def split_off_validation(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """Return (training, validation), with about `fraction` of the samples in validation."""
    tags, groups = [s.tags for s in dataset.samples], [s.group for s in dataset.samples]
    validation_indices = select_holdout_indices(tags, groups, fraction, seed)
    training_indices = set(range(len(dataset))) - validation_indices
    return _select_subset(dataset, training_indices), _select_subset(dataset, validation_indices)


def select_holdout_indices(
    tags: Sequence[Collection[str]], groups: Sequence[Hashable], fraction: float, seed: int
) -> set[int]:
    """Return the indices of about `fraction` of each tag's samples, in whole groups.

    Every tag keeps at least one training sample. This is systematic sampling of groups that are
    sorted by their tags, so each tag combination contributes `fraction`, to within one group.
    """
    tag_counts = Counter(tag for sample_tags in tags for tag in sample_tags)
    sorted_groups = _sort_groups_by_tags(
        tags, get_group_indices(groups), tag_counts.copy(), random.Random(seed)
    )
    holdout_indices: set[int] = set()
    quota, skipped_groups = 0.0, []

    def can_hold_out(group: list[int]) -> bool:
        group_counts = Counter(tag for index in group for tag in tags[index])
        keeps_every_tag = all(tag_counts[tag] > count for tag, count in group_counts.items())
        return keeps_every_tag and len(holdout_indices) + len(group) < len(tags)

    for group in filter(can_hold_out, sorted_groups):
        quota += fraction * len(group)
        if quota < len(group) / 2:
            skipped_groups.append(group)
            continue
        quota -= len(group)
        holdout_indices.update(group)
        tag_counts.subtract(tag for index in group for tag in tags[index])
    # There may be few groups, each of which exceeds the quota.
    if quota >= 0.5 and quota > len(holdout_indices):
        large_groups = [g for g in skipped_groups if len(g) >= quota and can_hold_out(g)]
        if large_groups:
            smallest_group = min(large_groups, key=len)
            holdout_indices.update(smallest_group)
    return holdout_indices


def _sort_groups_by_tags(
    tags: Sequence[Collection[str]],
    groups: Sequence[list[int]],
    tag_counts: Counter[str],
    generator: random.Random,
) -> Iterator[list[int]]:
    """Yield the groups sorted by their rarest tag, then their next rarest, with random ties."""
    names = sorted(tag_counts)
    generator.shuffle(names)
    ranks = {tag: rank for rank, tag in enumerate(sorted(names, key=tag_counts.__getitem__))}
    groups_by_key = defaultdict(list)
    for indices in groups:
        key = tuple(sorted({ranks[tag] for index in indices for tag in tags[index]}))
        groups_by_key[key].append(indices)
    for key in sorted(groups_by_key):
        generator.shuffle(groups_by_key[key])
        yield from groups_by_key[key]


def _get_default_split_indices(
    dataset: Dataset, test_indices: set[int]
) -> tuple[set[int], set[int]]:
    validation_indices = _get_split_indices(dataset, VALIDATION)
    non_test_indices = set(range(len(dataset))) - test_indices
    trainval_indices = _get_split_indices(dataset, TRAINVAL) or non_test_indices
    default_indices = trainval_indices - validation_indices or trainval_indices
    return _get_split_indices(dataset, TRAIN) or default_indices, validation_indices


def _get_split_names(dataset: Dataset) -> list[str]:
    return sorted({name for sample in dataset.samples for name in sample.splits})


def _find_split_name(dataset: Dataset, split: str) -> str | None:
    """Return the data set's spelling of `split`, or None if it has no such split."""
    return next(iter(_find_spellings(dataset, split)), None)


def _find_spellings(dataset: Dataset, split: str) -> list[str]:
    canonical_name = normalize_split_name(split)
    return [
        name for name in _get_split_names(dataset) if normalize_split_name(name) == canonical_name
    ]


def _require_split(dataset: Dataset, split: str) -> str:
    if name := _find_split_name(dataset, split):
        return name
    names_text = ", ".join(_get_split_names(dataset))
    remedy = (
        f"Set --split to one of {names_text}" if names_text else "It has no splits, so omit --split"
    )
    raise FoveateError(dataset.source, f"has no split named {split!r}", remedy)


def _get_split_indices(dataset: Dataset, split: str) -> set[int]:
    spellings = set(_find_spellings(dataset, split))
    return {index for index, sample in enumerate(dataset.samples) if sample.splits & spellings}


def _select_subset(dataset: Dataset, indices: set[int]) -> Dataset:
    return dataset.with_samples(dataset.samples[index] for index in sorted(indices))
