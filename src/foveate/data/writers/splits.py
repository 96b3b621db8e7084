"""Mapping a data set's splits to those that a format can store."""

from collections.abc import Iterable, Sequence

from foveate.data.dataset import Sample
from foveate.data.split_names import TEST, TRAIN, TRAINVAL, VALIDATION, normalize_split_name
from foveate.data.writers.data_loss import DataLoss, DataLossCounts

OTHER_SPLIT = "other"
"""The split of the images that are in none of train, val, trainval and test."""

# As in training: test images are excluded from train, and training images from val.
_SPLIT_PRECEDENCE = (TEST, TRAIN, VALIDATION, TRAINVAL)


def select_primary_split(splits: Iterable[str]) -> str | None:
    """Return the split with the highest precedence in `splits`, or None if `splits` is empty."""

    def get_sort_key(name: str) -> tuple[int, str]:
        split = normalize_split_name(name)
        return _SPLIT_PRECEDENCE.index(split) if split in _SPLIT_PRECEDENCE else len(
            _SPLIT_PRECEDENCE
        ), name

    return min(splits, key=get_sort_key, default=None)


def assign_standard_splits(samples: Sequence[Sample], losses: DataLossCounts) -> list[set[str]]:
    """Return each sample's splits among train, val, trainval and test.

    If only some samples have a standard split, the remaining samples are assigned train if the data
    set has no training split, and otherwise `OTHER_SPLIT`.
    """
    normalized_names = {
        name: normalize_split_name(name)
        for name in set().union(*(sample.splits for sample in samples))
    }
    sample_splits = [{normalized_names[name] for name in sample.splits} for sample in samples]
    losses[DataLoss.SPLITS] += sum(
        not splits.issubset(_SPLIT_PRECEDENCE) for splits in sample_splits
    )
    sample_splits = [splits.intersection(_SPLIT_PRECEDENCE) for splits in sample_splits]
    if not any(sample_splits):
        return sample_splits
    has_training_split = not {TRAIN, TRAINVAL}.isdisjoint(normalized_names.values())
    loss = DataLoss.UNLISTED_IMAGES if has_training_split else DataLoss.ADDED_SPLITS
    losses[loss] += sample_splits.count(set())
    return [splits or {OTHER_SPLIT if has_training_split else TRAIN} for splits in sample_splits]
