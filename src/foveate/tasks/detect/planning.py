"""Deriving the image size, the windows and the proposal count from the data."""

import math
from typing import NamedTuple

import numpy as np

from foveate.console import logger
from foveate.data.checks.boxes import is_outside_image
from foveate.data.dataset import Box, Dataset
from foveate.errors import FoveateError
from foveate.models.detector.proposers import MAX_PROPOSALS
from foveate.models.multi_layer import GRID_STRIDE, MAX_WINDOW_SIZE
from foveate.tasks.detect.settings import DetectSettings

_MIN_SIZE, _MAX_SIZE = 384, 1536
_PREFERRED_OBJECT_SIZE, _MIN_OBJECT_SIZE = 32, 14
_MIN_PROPOSALS, _PROPOSALS_PER_OBJECT = 128, 3
_MAX_RESOLUTION = 5120
_MIN_GLANCE_OBJECT_SIZE = 16
_MIN_WINDOW_SIZE, _MAX_WINDOW_SIZE, _MIN_CROP_SIZE = 256, 768, 128


class _ObjectSizes(NamedTuple):
    """The 10th, 50th and 95th percentile, as fractions of the image's side length."""

    small: float
    median: float
    large: float


def resolve_sizes(settings: DetectSettings, training: Dataset) -> DetectSettings:
    """Fill in the image size, the windows and the proposal count, where they are automatic."""
    relative_sizes = [
        math.sqrt(_compute_area(box) / math.prod(sample.size))
        for sample in training.samples
        for box in sample.boxes or ()
        if sample.size and not (box.crowd or box.difficult or is_outside_image(box, sample.size))
    ]
    if not relative_sizes:
        remedy = "Label some objects, with boxes in pixels"
        raise FoveateError(training.source, "no training image has a box to learn from", remedy)
    object_sizes = _ObjectSizes(*np.quantile(relative_sizes, [0.1, 0.5, 0.95]))
    small_size, median_size, _ = object_sizes
    settings = _resolve_glimpses(settings, object_sizes, measure_image_size(training, 0.5))
    reduction = settings.glimpses.reduction
    size = next(iter(settings.backbone.sizes), None)
    size = size or _select_size(small_size, median_size, settings)
    max_object_count = max(len(sample.boxes or ()) for sample in training.samples)
    max_object_count = math.ceil(max_object_count / reduction**2)
    min_count = _MIN_PROPOSALS // reduction
    default_count = max(min_count, _PROPOSALS_PER_OBJECT * max_object_count)
    count = settings.proposals.count or min(default_count, MAX_PROPOSALS)
    view_name = "a window" if reduction > 1 else "an image"
    logger.info(
        f"Size {size}, at which the median object is {median_size * size:.0f} px wide. "
        f"{count} proposals, for up to {max_object_count} objects in {view_name}."
    )
    if small_size * size * reduction < _MIN_OBJECT_SIZE / 2:
        name = "glimpses.reduction" if reduction > 1 else "--size"
        logger.warning(f"Over a tenth of the objects are under 7 px. Consider a larger {name}.")
    if count < max_object_count:
        logger.warning(
            "Some images have more objects than proposals. Raise proposals.count, or tile them."
        )
    # A square larger than the images would be mostly padding.
    crop = min(settings.augmentation.crop, 32 * math.ceil(0.85 * size / 32))
    overrides = {"backbone.sizes": [size], "proposals.count": count, "augmentation.crop": crop}
    if len(training) > settings.augmentation.second_view:
        overrides["augmentation.second_view"] = 0
    return settings.with_overrides(overrides)


def measure_image_size(dataset: Dataset, quantile: float) -> int:
    """Return a quantile of the square roots of the images' pixel counts."""
    sizes = [math.sqrt(math.prod(sample.size)) for sample in dataset.samples if sample.size]
    return round(np.quantile(sizes, quantile))


def _resolve_glimpses(
    settings: DetectSettings, objects: _ObjectSizes, image_size: int
) -> DetectSettings:
    """Plan glimpses if small objects need a resolution that is too costly for a single pass."""
    glimpses, backbone = settings.glimpses, settings.backbone
    resolution = max(image_size, min(_MIN_OBJECT_SIZE / objects.median, _MAX_SIZE))
    resolution = min(resolution, _PREFERRED_OBJECT_SIZE / objects.small, _MAX_RESOLUTION)
    is_needed = resolution > max(MAX_WINDOW_SIZE, backbone.usual_size)
    is_automatic = glimpses.mode == "auto" and backbone.neck == "detail" and not backbone.sizes
    if not (glimpses.mode == "always" or (is_automatic and is_needed)):
        return settings.with_overrides({"glimpses": {"mode": "never", "reduction": 1, "size": 0}})

    # The glance is as small as it can be while it still shows the median object.
    size = min(max(_MIN_GLANCE_OBJECT_SIZE / objects.median, _MIN_SIZE), MAX_WINDOW_SIZE)
    size = next(iter(backbone.sizes), size)
    default_reduction = max(2, int(resolution / size), math.ceil(resolution / MAX_WINDOW_SIZE))
    reduction = glimpses.reduction or default_reduction
    default_size = _round_size(resolution / default_reduction, 64, MAX_WINDOW_SIZE)
    size = next(iter(backbone.sizes), default_size)
    # An object lies in the window that owns its patch, unless it fills a patch of the glance.
    large_size = objects.large * size * reduction
    patch_size = GRID_STRIDE * reduction
    overlap = patch_size + min(large_size, patch_size)
    window_size = _round_size(overlap / glimpses.overlap, _MIN_WINDOW_SIZE, _MAX_WINDOW_SIZE)
    window_size = glimpses.size or window_size
    logger.info(
        f"Objects are small, so a glance selects windows of {window_size} px at {reduction} times "
        "its resolution. glimpses.mode=never takes a single pass."
    )
    crop = min(settings.augmentation.crop, _round_size(2 * large_size, _MIN_CROP_SIZE, _MAX_SIZE))
    return settings.with_overrides(
        {
            "backbone.sizes": [size],
            "glimpses": {"mode": "always", "reduction": reduction, "size": window_size},
            "augmentation": {"crop": crop, "second_view": 0},
        }
    )


def _round_size(size: float, min_size: int, max_size: int) -> int:
    return min(max(32 * round(size / 32), min_size), max_size)


def _select_size(small_size: float, median_size: float, settings: DetectSettings) -> int:
    """Return the image size, given two object sizes as fractions of the image's side length."""
    size = min(max(_PREFERRED_OBJECT_SIZE / small_size, _MIN_SIZE), settings.backbone.usual_size)
    return 32 * round(max(size, min(_MIN_OBJECT_SIZE / median_size, _MAX_SIZE)) / 32)


def _compute_area(box: Box) -> float:
    x1, y1, x2, y2 = box.xyxy
    return max(x2 - x1, 0) * max(y2 - y1, 0)
