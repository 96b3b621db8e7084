"""Deciding from the training data whether horizontal flips preserve its labels.

If flips preserve a class, its examples face left as often as right. The tests here look for a class
whose examples share a direction, such as a left arrow or a digit. Disabling flips needlessly only
loses an augmentation, while enabling them wrongly merges classes, so a run that cannot finish the
tests disables flips.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from foveate import distributed
from foveate.console import format_items, logger, track_progress
from foveate.data.dataset import BoxXYXY, Dataset, Sample
from foveate.data.image import ImageLoader, read_upright_size
from foveate.data.parallel import map_in_threads
from foveate.engine.time_budget import TimeFraction
from foveate.engine.trainer import Trainer

_BATCH_SIZE = 8
_MAX_INSTANCES, _MIN_PER_CLASS, _MAX_PER_CLASS = 1024, 16, 192
_MIN_AGREEMENT, _MAX_P_VALUE, _MIN_MEAN_COSINE = 0.8, 0.02, 0.5
_MIN_TWO_GROUP_COSINE = 0.8  # Two unrelated photos reach _MIN_MEAN_COSINE once in 13 times.
_MIN_SIDE_AGREEMENT = 0.9
_CROP_SIZE, _GRID_SIZE, _ORIENTATION_BINS = 32, 4, 8

type Descriptor = Callable[[Tensor], Tensor]
"""A function from uint8 images [N, S, S, 3] to features [N, D]."""


class Instance(NamedTuple):
    """A labeled image, or a `box` in an image. Instances of one `group` are not independent."""

    path: Path
    box: BoxXYXY | None
    class_name: str
    group: Hashable


def list_instances(dataset: Dataset, use_boxes: bool) -> list[Instance]:
    instances = []
    for sample in dataset.samples:
        labels: list[tuple[BoxXYXY | None, str]] = [(None, tag) for tag in sorted(sample.tags)]
        if use_boxes:
            labels = [(box.xyxy, box.class_name) for box in sample.boxes or () if not box.crowd]
        group = sample.group or sample.path
        instances += [Instance(sample.path, box, name, group) for box, name in labels]
    return instances


def find_flip_sensitive_classes(
    instances: Sequence[Instance],
    image_loader: ImageLoader,
    trainer: Trainer,
    embed_images: Descriptor | None = None,
    image_size: int = _CROP_SIZE,
) -> list[str]:
    """Return the classes that look different when flipped, and those untested at the deadline.

    Args:
        embed_images: Computes backbone embeddings of `image_size` crops. Pass it if the subject
            may be anywhere in an image.
    """
    instances = [instance for instance in instances if instance.path in trainer.image_scan.digests]
    descriptors: list[Descriptor] = [_compute_gradient_features, _compute_color_features]
    descriptors += [embed_images] if embed_images else []
    load_crops = partial(_load_crops, image_loader=image_loader, size=image_size)
    deadline = trainer.allocate_deadline(TimeFraction.AUXILIARY)
    return trainer.checkpoints.get_or_store_decision(
        f"flip-sensitive classes of {len(instances)} instances",
        lambda: _run_flip_tests(_sample_by_class(instances), load_crops, descriptors, deadline),
    )


def find_position_dependent_classes(dataset: Dataset) -> list[str]:
    """Return the classes that differ by horizontal position, such as a left and a right lung."""
    sensitive_classes = []
    for measure_offsets in (_measure_offsets_from_center, _measure_offsets_from_others):
        offsets = defaultdict(list)
        for sample in dataset.samples:
            for name, offset in measure_offsets(sample):
                offsets[name].append(offset)
        sides = {name: find_common_sign(values) for name, values in offsets.items()}
        if {-1, 1} <= set(sides.values()):
            sensitive_classes += [name for name, side in sides.items() if side]
    return sensitive_classes


def find_common_sign(offsets: Sequence[float]) -> int:
    """Return the sign (1 or -1) of a significant majority of the nonzero `offsets`, or else 0."""
    signs = np.sign(offsets)
    count = int(np.count_nonzero(signs))
    sign = int(np.sign(signs.sum()))
    majority_count = int((signs == sign).sum())
    is_common = majority_count >= _MIN_SIDE_AGREEMENT * count
    return sign if is_common and _is_significant(majority_count, count) else 0


def decide_flip_augmentation(sensitive_classes: Sequence[str]) -> bool:
    """Return whether to augment with flips. If not, log the `sensitive_classes` that prevent it."""
    if sensitive_classes:
        names = format_items(sorted(set(sensitive_classes)))
        logger.info(f"Horizontal flips are off, since left and right may matter for: {names}.")
    return not sensitive_classes


def _sample_by_class(instances: Sequence[Instance]) -> dict[str, list[Instance]]:
    """Return a random sample of each class's instances.

    Each sample is sorted by path, so that an image is decoded once for all of its boxes.
    """
    instances_by_class = defaultdict(list)
    for instance in random.Random(0).sample(instances, len(instances)):
        instances_by_class[instance.class_name].append(instance)
    class_count = max(len(instances_by_class), 1)
    count = min(max(_MAX_INSTANCES // class_count, _MIN_PER_CLASS), _MAX_PER_CLASS)
    return {
        name: sorted(class_instances[:count], key=attrgetter("path"))
        for name, class_instances in sorted(instances_by_class.items())
    }


@torch.no_grad()
def _run_flip_tests(
    instances_by_class: dict[str, list[Instance]],
    load_crops: Callable[[Sequence[Instance]], Tensor],
    descriptors: Sequence[Descriptor],
    deadline: float,
) -> list[str]:
    sensitive_classes: list[str] = []
    with track_progress("Testing flips", len(instances_by_class), deadline) as advance:
        for index, (name, class_instances) in enumerate(instances_by_class.items()):
            image_groups = [
                list(image_instances)
                for _, image_instances in groupby(class_instances, attrgetter("path"))
            ]
            batches = torch.cat([*map_in_threads(load_crops, image_groups)]).split(_BATCH_SIZE)
            for descriptor in descriptors:
                differences = []
                for batch in batches:
                    if distributed.is_past_deadline(deadline):
                        untested_classes = list(instances_by_class)[index:]
                        names = format_items(untested_classes)
                        logger.info(f"The time limit leaves flips untested for: {names}.")
                        return sensitive_classes + untested_classes
                    features, flipped_features = descriptor(batch), descriptor(batch.flip(2))
                    differences.append(features.float() - flipped_features.float())
                groups = [instance.group for instance in class_instances]
                is_directional = _is_directional(torch.cat(differences).cpu(), groups)
                if distributed.broadcast_value(is_directional):
                    sensitive_classes.append(name)
                    break
            advance(1)
    return sensitive_classes


def _load_crops(instances: Sequence[Instance], image_loader: ImageLoader, size: int) -> Tensor:
    """Return the uint8 crops [N, size, size, 3] of `instances`, which all have the same path."""
    path = instances[0].path
    width, height = read_upright_size(path)
    boxes = np.array([instance.box or (0, 0, width, height) for instance in instances], float)
    boxes = boxes.clip(0, (width, height, width, height))
    shortest_side = max((boxes[:, 2:] - boxes[:, :2]).min(), size)
    min_size = math.ceil(min(width, height) * size / shortest_side)
    image = image_loader.load(path, min_size=min_size).image
    corners = (boxes * image.width / width).round().astype(int).tolist()
    crops = (image.crop((x1, y1, max(x2, x1 + 1), max(y2, y1 + 1))) for x1, y1, x2, y2 in corners)
    resized_crops = [crop.resize((size, size), Image.Resampling.BILINEAR) for crop in crops]
    return torch.from_numpy(np.array(resized_crops))


def _is_directional(differences: Tensor, groups: Sequence[Hashable]) -> bool:
    """Return whether an image can be distinguished from its flipped copy using the other groups.

    Args:
        differences: Each image's features minus the features of its flipped copy, [N, D].
    """
    if len(set(groups)) == 1:  # With a single group, treat its instances as independent.
        groups = range(len(groups))
    group_ids = torch.tensor([groups.index(group) for group in groups])
    is_independent = group_ids[:, None] != group_ids
    if not is_independent.any():
        return False
    # A flip negates an image's direction, so under symmetry each cosine's sign is random.
    directions = functional.normalize(differences, eps=1e-3)
    cosines = directions @ directions.T * is_independent
    mean_votes = cosines.sum(1)
    nearest_votes = cosines.gather(1, cosines.abs().argmax(1, keepdim=True))[:, 0]
    group_count = len(set(groups))
    min_mean_cosine = _MIN_MEAN_COSINE if group_count > 2 else _MIN_TWO_GROUP_COSINE
    if cosines.sum() / is_independent.sum() >= min_mean_cosine:  # Works for small samples.
        return True
    agreement = max(float((votes > 0).float().mean()) for votes in (mean_votes, nearest_votes))
    # Votes come in mutual pairs, so only half of them are independent.
    trial_count = group_count // 2
    return agreement >= _MIN_AGREEMENT and _is_significant(agreement * trial_count, trial_count)


def _is_significant(success_count: float, trial_count: int) -> bool:
    from scipy.stats import binom  # A slow import, which prediction does not need.

    return bool(binom.sf(success_count - 1, trial_count, 0.5) <= _MAX_P_VALUE)


def _compute_color_features(images: Tensor) -> Tensor:
    pixels = images.permute(0, 3, 1, 2) / 255
    return functional.adaptive_avg_pool2d(pixels, 2 * _GRID_SIZE).flatten(1)


def _compute_gradient_features(images: Tensor) -> Tensor:
    """Return histograms of unsigned gradient orientation, which are independent of color."""
    dy, dx = torch.gradient(images.permute(0, 3, 1, 2) / 255, dim=(2, 3))
    bins = torch.arange(_ORIENTATION_BINS)[:, None, None, None, None]
    angles = bins * math.pi / _ORIENTATION_BINS
    responses = (torch.atan2(dy, dx) - angles).cos().pow(8) * torch.hypot(dx, dy)
    histograms = functional.adaptive_avg_pool2d(responses.sum(2).transpose(0, 1), _GRID_SIZE)
    return histograms.flatten(1).sqrt()


def _measure_offsets_from_center(sample: Sample) -> Iterator[tuple[str, float]]:
    if sample.size:
        centers = _compute_class_centers(sample)
        yield from ((name, x - sample.size[0] / 2) for name, x in centers.items())


def _measure_offsets_from_others(sample: Sample) -> Iterator[tuple[str, float]]:
    if len(centers := _compute_class_centers(sample)) > 1:
        mean = fmean(centers.values())
        yield from ((name, x - mean) for name, x in centers.items())


def _compute_class_centers(sample: Sample) -> dict[str, float]:
    """Return the mean x coordinate of each class's box centers."""
    centers = defaultdict(list)
    for box in sample.boxes or ():
        centers[box.class_name].append((box.xyxy[0] + box.xyxy[2]) / 2)
    return {name: fmean(values) for name, values in centers.items()}
