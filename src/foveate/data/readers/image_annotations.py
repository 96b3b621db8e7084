"""Per-image annotations from labeling tools, and their conversion to a `Dataset`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from foveate.data.dataset import Box, Dataset, Sample
from foveate.data.diagnostics import format_diagnostic
from foveate.data.labels.source import LabelSource
from foveate.data.readers.boxes import build_box_sample

DEFAULT_CLASS = "object"
"""The class of every box in a file that names no classes."""
# LabelMe's reserved labels, which also occur in other tools' exports.
_IGNORE_CLASS, BACKGROUND_CLASS = "__ignore__", "_background_"
_RESERVED_CLASSES = {_IGNORE_CLASS, BACKGROUND_CLASS, "__background__"}


@dataclass(slots=True)
class ImageAnnotations:
    """The boxes and tags of one image.

    Attributes:
        tags: Image-level class names.
        skipped_shapes: The type of each shape that cannot be converted to a box.
    """

    path: Path
    splits: frozenset[str]
    size: tuple[int, int] | None = None
    group: str | None = None
    boxes: list[Box] = field(default_factory=list)
    tags: set[str] = field(default_factory=set)
    skipped_shapes: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.boxes or self.tags or self.skipped_shapes)


def build_annotated_dataset(
    source: LabelSource,
    format: str,
    images: Sequence[ImageAnnotations],
    declared_classes: Iterable[str] = (),
    diagnostics: Iterable[str] = (),
) -> Dataset:
    """Convert `images` to samples. `declared_classes` are included even if no image has them."""
    images = [image for image in images if _IGNORE_CLASS not in image.tags]
    box_classes = {box.class_name for image in images for box in image.boxes} - _RESERVED_CLASSES
    classes = box_classes.union(declared_classes, *(image.tags for image in images)) - {""}
    skipped_shapes = [
        (image.path, shape_type) for image in images for shape_type in image.skipped_shapes
    ]
    skipped_diagnostics = format_diagnostic(
        "Skipped shapes with no class or no area",
        skipped_shapes,
        limit=3,
        format_item=lambda shape: f"{shape[1]} in {source.format_path(shape[0])}",
    )
    # An image with only skipped shapes contains objects, so it must not become a negative.
    usable_images = (
        image for image in images if image.boxes or image.tags or not image.skipped_shapes
    )
    samples = tuple(_build_sample(image, box_classes) for image in usable_images)
    return Dataset(
        source.path,
        format,
        tuple(sorted(classes)),
        samples,
        diagnostics=(*diagnostics, *skipped_diagnostics),
    )


def drop_unannotated_frames(
    source: LabelSource, jobs: Iterable[Sequence[ImageAnnotations]]
) -> tuple[list[ImageAnnotations], list[str]]:
    """Return the frames of `jobs` without the unannotated trailing frames, and diagnostics.

    CVAT and VIA export every frame and no record of progress. The empty frames at the end of a job
    count as unannotated if there are several, and more than in any earlier run of empty frames.
    """
    retained_frames: list[ImageAnnotations] = []
    dropped_frames: list[ImageAnnotations] = []
    for frames in jobs:
        run_length, max_run_length = 0, 1
        for frame in frames:
            if frame.is_empty:
                run_length += 1
            else:
                run_length, max_run_length = 0, max(max_run_length, run_length)
        end_index = len(frames) - (run_length if run_length > max_run_length else 0)
        retained_frames += frames[:end_index]
        dropped_frames += frames[end_index:]
    heading = "Skipped empty frames at the end of a job, which may not have been annotated yet"
    remedy = f"If these frames are negatives, tag the job's last frame as {BACKGROUND_CLASS}"
    return retained_frames, format_diagnostic(
        heading, [frame.path for frame in dropped_frames], remedy, 3, source.format_path
    )


def drop_reserved_classes(source: LabelSource, dataset: Dataset) -> Dataset:
    """Remove `_background_` and `__ignore__` from the classes and the samples."""
    samples, ignored_paths = [], []
    for sample in dataset.samples:
        if reserved_tags := (sample.tags | sample.unknown_tags) & _RESERVED_CLASSES:
            boxes = sample.boxes and tuple(
                b for b in sample.boxes if b.class_name not in reserved_tags
            )
            tags, unknown_tags = sample.tags - reserved_tags, sample.unknown_tags - reserved_tags
            if _IGNORE_CLASS in reserved_tags:
                ignored_paths.append(sample.path)
                # An ignored region may contain any class, so its image is not a negative.
                if not (tags or unknown_tags):
                    continue
            sample = replace(sample, tags=tags, unknown_tags=unknown_tags, boxes=boxes)
        samples.append(sample)
    heading = f"Images whose {_IGNORE_CLASS} regions are skipped"
    diagnostics = format_diagnostic(heading, ignored_paths, limit=3, format_item=source.format_path)
    return replace(
        dataset,
        classes=tuple(name for name in dataset.classes if name not in _RESERVED_CLASSES),
        class_ids={k: v for k, v in dataset.class_ids.items() if k not in _RESERVED_CLASSES},
        samples=tuple(samples),
        diagnostics=(*dataset.diagnostics, *diagnostics),
    )


def _build_sample(image: ImageAnnotations, box_classes: set[str]) -> Sample:
    sample = build_box_sample(image.path, image.boxes, image.splits, image.size)
    if box_classes and not image.tags and not image.group:
        return sample
    # A tag for a class that has boxes only in other images marks these boxes as incomplete.
    has_complete_boxes = box_classes and box_classes.isdisjoint(
        image.tags - sample.tags - sample.unknown_tags
    )
    return replace(
        sample,
        tags=sample.tags | image.tags,
        unknown_tags=sample.unknown_tags - image.tags,
        boxes=sample.boxes if has_complete_boxes else None,
        group=image.group,
    )
