"""Checking a data set, for `foveate check` and before training."""

import math
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from foveate.console import logger
from foveate.data.checks.problems import build_problem
from foveate.data.checks.result import CheckResult
from foveate.data.dataset import Dataset
from foveate.data.groups import group_near_duplicates
from foveate.data.image_scan import ImageScan, scan_images
from foveate.data.memory.store import is_existing_file
from foveate.data.read import LabeledData, find_unlabeled_images, open_dataset
from foveate.data.splits import split_off_validation
from foveate.errors import FoveateError


def check(data: LabeledData, **read_options: Any) -> CheckResult:
    """Count the labels of `data`, decode its images, and list its problems.

    Args:
        read_options: `images`, `image_column`, `label_columns`, `separator` and `group_by`, as
            for `train`.
    """
    dataset = open_dataset(data, **read_options, labels_only=True)
    exists_by_path = {path: is_existing_file(path) for path in dataset.paths}
    missing_paths = [[path] for path, exists in exists_by_path.items() if not exists]
    scan = scan_images([path for path, exists in exists_by_path.items() if exists])
    image_directory = Path(read_options["images"]) if read_options.get("images") else None
    unlabeled_paths = []
    if isinstance(data, str | os.PathLike):
        unlabeled_paths = [[path] for path in find_unlabeled_images(dataset, image_directory)]
    problems = (
        *build_problem("missing", "Labeled, but not found", missing_paths),
        *build_problem("unlabelled", "Images with no row or label file", unlabeled_paths),
    )
    return CheckResult.from_scan(dataset, scan, problems)


def validate_samples(
    dataset: Dataset,
    training: Dataset,
    validation: Dataset | None,
    validation_fraction: float,
    deadline: float = math.inf,
) -> tuple[Dataset, ImageScan]:
    """Print the check's result. Return `training` with near-duplicates grouped, and the scan.

    Images of other splits of `dataset` are decoded last, and only to report duplicates.

    Args:
        validation_fraction: The fraction that will be held out if `validation` is None.
        deadline: The time at which decoding stops, once every class has an image.
    """
    splits = [training, validation] if validation else [training]
    min_count, paths = shuffle_paths(splits)
    scan = scan_images(list(dict.fromkeys(paths + dataset.paths)), deadline, min_count)
    scanned_count = sum(path in scan.digests or path in scan.decoding_errors for path in paths)
    if scanned_count < len(paths):
        logger.warning(
            f"The time limit allows {scanned_count} of {len(paths)} images. The rest are excluded."
        )
    CheckResult.from_scan(_add_validation_split(dataset, validation), scan).print_summary()
    has_groups = any(sample.group is not None for sample in training.samples)
    training = group_near_duplicates(
        training, scan.near_duplicates, scan.mutual_neighbors, validation_fraction
    )
    needs_holdout = validation_fraction and not validation
    if has_groups and needs_holdout and not split_off_validation(training, 0.4, 0)[1]:
        cause = "has no group that can be held out, as each has the only images of a class"
        raise FoveateError(training.source, cause, "Use a finer --group-by, or pass --val")
    return training, scan


class ShuffledPaths(NamedTuple):
    """The first `class_cover_count` of `paths` include every class of every split."""

    class_cover_count: int
    paths: list[Path]


def shuffle_paths(splits: Sequence[Dataset]) -> ShuffledPaths:
    samples = [
        (split_index, sample)
        for split_index, split in enumerate(splits)
        for sample in split.samples
    ]
    random.Random(0).shuffle(samples)
    path_by_class = {
        (split_index, tag): s.path for split_index, s in samples for tag in sorted(s.tags)
    }
    paths = dict.fromkeys([*path_by_class.values(), *(sample.path for _, sample in samples)])
    return ShuffledPaths(len(set(path_by_class.values())), list(paths))


def _add_validation_split(dataset: Dataset, validation: Dataset | None) -> Dataset:
    """Add the samples given with `--val` to `dataset` as its validation split."""
    existing_paths = set(dataset.paths)
    if not validation or not (
        new_samples := [s for s in validation.samples if s.path not in existing_paths]
    ):
        return dataset
    existing_samples = (
        replace(s, splits=s.splits or frozenset({"train"})) for s in dataset.samples
    )
    samples = (
        *existing_samples,
        *(replace(sample, splits=frozenset({"val"})) for sample in new_samples),
    )
    classes = tuple(dict.fromkeys(dataset.classes + validation.classes))
    return replace(dataset, samples=samples, classes=classes)
