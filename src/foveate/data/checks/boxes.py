"""Aligning ground-truth boxes with their images, and reporting the boxes that do not fit."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from foveate.data.checks.orientation import (
    EDGE_TOLERANCE,
    BoxFrame,
    ImageGeometry,
    are_boxes_within,
    infer_dataset_frame,
    infer_sample_frame,
    transform_to_upright,
)
from foveate.data.checks.problems import Problem, build_problem
from foveate.data.dataset import UNIT_SIZE, Box, Dataset, Sample
from foveate.data.readers.boxes import has_normalized_boxes, scale_boxes
from foveate.errors import FoveateError, UnreadableImageError

_DESCRIPTION_BY_KIND = {
    "turned": "Boxes not used, as they may have been drawn before the image's EXIF rotation",
    "exif-transformed": "Boxes were drawn on the stored pixels, and get the EXIF orientation too",
    "exif-unverified": "Boxes are assumed to follow the EXIF rotation or mirroring of these images",
    "other-shape": "Boxes not used, as their labels declare a size of another aspect ratio",
    "other-size": "Boxes are scaled to these images, whose labels declare another size",
    "wrong-size": "These labels declare a size that fits neither the image nor the boxes",
    "box-normalized": "Boxes not used, as their coordinates are fractions of the image, not pixels",
    "box-outside": "These images have boxes that lie outside them or have no area",
    "box-past-edge": "These images have boxes that extend past their edge",
}


def align_boxes_to_images(dataset: Dataset) -> Dataset:
    """Return the samples with their image's size and boxes in pixels, after EXIF orientation."""
    if sample_without_boxes := next(
        (sample for sample in dataset.samples if sample.boxes is None), None
    ):
        remedy = "Use labels with a box for every object, such as Pascal VOC, COCO or YOLO"
        raise FoveateError(dataset.source, f"{sample_without_boxes.path.name} has no boxes", remedy)
    alignments = map(_BoxAligner(dataset).align_sample, dataset.samples)
    if not (samples := [sample for sample, _ in alignments if sample]):
        cause = "every image is rotated, or has another aspect ratio than its labels declare"
        remedy = "Label the images at their own size, with the EXIF orientation applied"
        raise FoveateError(dataset.source, cause, remedy)
    return dataset.with_samples(samples)


def find_box_problems(dataset: Dataset) -> Iterator[Problem]:
    aligner, subjects_by_kind = _BoxAligner(dataset), defaultdict(list)
    for sample in dataset.samples:
        for kind in aligner.align_sample(sample)[1] if sample.boxes is not None else ():
            subjects_by_kind[kind].append([sample.path])
    for kind, description in _DESCRIPTION_BY_KIND.items():
        yield from build_problem(kind, description, subjects_by_kind[kind])


def is_outside_image(box: Box, size: tuple[int, int]) -> bool:
    x1, y1, x2, y2 = box.xyxy
    return min(x2, size[0]) <= max(x1, 0) or min(y2, size[1]) <= max(y1, 0)


class _BoxAligner:
    def __init__(self, dataset: Dataset) -> None:
        self._source_samples = dataset.source_samples or dataset.samples
        self._get_geometry = cache(_read_geometry)

    @cached_property
    def _dataset_frame(self) -> BoxFrame:
        frames = {
            infer_sample_frame(sample, geometry)
            for sample in self._source_samples
            if sample.boxes and (geometry := self._get_geometry(sample.path))
            if geometry.orientation != 1
        }
        return infer_dataset_frame(frames)

    def align_sample(self, sample: Sample) -> tuple[Sample | None, list[str]]:
        """Return the aligned sample, or None if its boxes are ambiguous, and its problem kinds."""
        if not (geometry := self._get_geometry(sample.path)):
            has_size = sample.size not in (None, UNIT_SIZE)
            return sample, _find_bounds_problems(sample) if has_size else []
        size, boxes, problem_kinds = geometry.size, sample.boxes or (), []
        if not boxes:
            return replace(sample, size=size), []
        if has_normalized_boxes(sample):
            return None, ["box-normalized"]
        declared_size = sample.size or size
        if geometry.orientation != 1:
            frame = infer_sample_frame(sample, geometry)
            is_indefinite = frame in (BoxFrame.AMBIGUOUS, BoxFrame.UNDETERMINED)
            if is_indefinite and self._dataset_frame is not BoxFrame.UNDETERMINED:
                frame = self._dataset_frame
            if declared_size == geometry.stored_size:
                declared_size = size
            if frame is BoxFrame.AMBIGUOUS or (frame is BoxFrame.STORED and declared_size != size):
                return None, ["turned"]
            if frame is BoxFrame.STORED:
                boxes = tuple(transform_to_upright(box, geometry) for box in boxes)
                problem_kinds.append("exif-transformed")
            elif frame is BoxFrame.UNDETERMINED:
                problem_kinds.append("exif-unverified")
        if declared_size != size:
            if declared_size == size[::-1]:
                return None, ["turned"]
            if math.isclose(*(w / h for w, h in (declared_size, size)), rel_tol=0.02):
                boxes = tuple(
                    scale_boxes(boxes, size[0] / declared_size[0], size[1] / declared_size[1])
                )
                problem_kinds.append("other-size")
            elif are_boxes_within(boxes, declared_size):
                return None, ["other-shape"]  # The boxes could refer to either size.
            else:
                problem_kinds.append("wrong-size")
        sample = replace(sample, size=size, boxes=boxes)
        return sample, problem_kinds + _find_bounds_problems(sample)


def _read_geometry(path: Path) -> ImageGeometry | None:
    try:
        return ImageGeometry.from_file(path)
    except UnreadableImageError:  # The image scan reports and excludes the image.
        return None


def _find_bounds_problems(sample: Sample) -> list[str]:
    assert sample.size
    boxes = sample.boxes or ()
    if any(is_outside_image(box, sample.size) for box in boxes):
        return ["box-outside"]
    is_inside = all(min(box.xyxy) >= -EDGE_TOLERANCE for box in boxes)
    return [] if is_inside and are_boxes_within(boxes, sample.size) else ["box-past-edge"]
