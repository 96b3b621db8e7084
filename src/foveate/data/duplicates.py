"""Merging and removing exact duplicates: image files with the same SHA-256 digest."""

from collections.abc import Mapping
from pathlib import Path

from foveate.console import format_items, logger
from foveate.data.dataset import Dataset, Sample


def merge_duplicates(dataset: Dataset, digests: Mapping[Path, str]) -> Dataset:
    """Return the samples that have a digest, with duplicates merged into one that has all tags.

    In class directories, an image with two tags is stored twice. Unmerged, each file would be a
    negative for the other's tag, and could leak into validation. Duplicates with different boxes
    are not merged.
    """
    samples_by_key: dict[object, Sample] = {}
    duplicate_names = []
    for sample in dataset.samples:
        if sample.path not in digests:
            continue
        key = digests[sample.path], sample.boxes
        if existing_sample := samples_by_key.get(key):
            duplicate_names.append(sample.path.name)
        samples_by_key[key] = existing_sample.merge_sample(sample) if existing_sample else sample
    if duplicate_names:
        logger.info(
            f"Duplicate images, counted once with all their tags: {format_items(duplicate_names)}."
        )
    return dataset.with_samples(samples_by_key.values())


def remove_training_duplicates(
    training: Dataset, validation: Dataset, digests: Mapping[Path, str]
) -> Dataset:
    """Return `validation` without the images whose digest occurs in `training`."""
    training_path_by_digest = {digests[path]: path for path in training.paths}
    duplicate_pairs = [
        f"{path} = {training_path_by_digest[digests[path]]}"
        for path in validation.paths
        if digests[path] in training_path_by_digest
    ]
    if duplicate_pairs:
        pairs_text = format_items(duplicate_pairs, 3)
        logger.warning(f"Duplicates of training images, excluded from validation: {pairs_text}.")
    unique_samples = (
        sample
        for sample in validation.samples
        if digests[sample.path] not in training_path_by_digest
    )
    return validation.with_samples(unique_samples)
