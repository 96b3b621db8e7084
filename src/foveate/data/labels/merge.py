"""Merging samples that name the same image."""

from collections.abc import Iterable
from dataclasses import replace

from foveate.data.dataset import Box, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LabelSource

# Above this IoU, boxes of one class in two entries of an image are the same object.
_DUPLICATE_IOU = 0.7


def merge_samples(source: LabelSource, samples: Iterable[Sample]) -> tuple[list[Sample], list[str]]:
    """Return one sample for each image, sorted by path, and diagnostics."""
    samples_by_path: dict[tuple[str, ...], Sample] = {}
    conflicting_paths = {}
    for sample in samples:
        key = sample.path.parts
        if existing_sample := samples_by_path.get(key):
            if existing_sample.boxes is not None and sample.boxes is not None:
                if existing_sample.boxes != sample.boxes:
                    conflicting_paths[key] = sample.path
                boxes = (b for b in sample.boxes if not _is_duplicate(b, existing_sample.boxes))
                sample = replace(sample, boxes=tuple(boxes))
            sample = existing_sample.merge_sample(sample)
        samples_by_path[key] = sample
    resolution = (
        f"Their boxes are merged; one that repeats another at IoU > {_DUPLICATE_IOU} is dropped"
    )
    heading = "Images labeled more than once, with different boxes"
    diagnostics = format_diagnostic(
        heading, list(conflicting_paths.values()), resolution, 3, source.format_path
    )
    return [samples_by_path[key] for key in sorted(samples_by_path)], diagnostics


def _is_duplicate(box: Box, other_boxes: Iterable[Box]) -> bool:
    x1, y1, x2, y2 = box.xyxy
    for other_box in other_boxes:
        if other_box.class_name == box.class_name:
            left, top, right, bottom = other_box.xyxy
            width, height = min(x2, right) - max(x1, left), min(y2, bottom) - max(y1, top)
            intersection = max(width, 0) * max(height, 0)
            union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - intersection
            if intersection > _DUPLICATE_IOU * union > 0:
                return True
    return False
