"""Converting a sample's labels to the boxes that a format can store."""

from dataclasses import replace

from foveate.data.checks.boxes import is_outside_image
from foveate.data.dataset import Box, Dataset, Sample
from foveate.data.writers.data_loss import DataLoss, DataLossCounts

_PIXEL_DECIMALS = 3


def round_coordinate(value: float) -> int | float:
    """Remove floating-point noise, and return whole pixels as `int` for strict parsers."""
    rounded_value = round(float(value), _PIXEL_DECIMALS)
    return int(rounded_value) if rounded_value.is_integer() else rounded_value


def get_image_size(sample: Sample) -> tuple[int, int]:
    assert sample.size, "writers require sample.size, the image size after EXIF orientation"
    return sample.size


def get_boxless_tags(sample: Sample) -> list[str]:
    return sorted(sample.tags.difference(box.class_name for box in sample.boxes or ()))


def drop_unknown_tags(dataset: Dataset, losses: DataLossCounts) -> Dataset:
    """Count the unknown tags, and omit the samples that would be left as negatives."""
    samples = []
    for sample in dataset.samples:
        if sample.unknown_tags and not sample.tags and not sample.boxes:
            losses[DataLoss.UNLABELLED_IMAGES] += 1
            continue
        # A class that is unknown because its boxes are difficult is stored by the difficult flag.
        boxless_tags = sample.unknown_tags.difference(box.class_name for box in sample.boxes or ())
        losses[DataLoss.UNKNOWN_TAGS] += len(boxless_tags)
        samples.append(sample)
    return dataset.with_samples(samples)


def convert_tags_to_boxes(dataset: Dataset, losses: DataLossCounts) -> Dataset:
    """Return `dataset` with a full-image box for every image-level label that has no box."""
    samples = []
    for sample in drop_unknown_tags(dataset, losses).samples:
        boxes = [Box(name, (0, 0, *get_image_size(sample))) for name in get_boxless_tags(sample)]
        losses[DataLoss.TAGS_AS_BOXES] += len(boxes)
        samples.append(replace(sample, boxes=(*(sample.boxes or ()), *boxes)) if boxes else sample)
    return dataset.with_samples(samples)


def clip_boxes(dataset: Dataset, losses: DataLossCounts) -> Dataset:
    """Clip boxes to their image, and omit the samples that lose all of their boxes."""
    samples = []
    for sample in dataset.samples:
        size = get_image_size(sample)
        boxes = tuple(filter(None, (clip_box(box, size, losses) for box in sample.boxes or ())))
        if sample.boxes and not boxes:
            losses[DataLoss.UNLABELLED_IMAGES] += 1
        else:
            samples.append(replace(sample, boxes=boxes))
    return dataset.with_samples(samples)


def clip_box(box: Box, size: tuple[int, int], losses: DataLossCounts) -> Box | None:
    """Return the part of `box` inside an image of `size`, or None if that has no area."""
    if is_outside_image(box, size):
        losses[DataLoss.EMPTY_BOXES] += 1
        return None
    x1, y1, x2, y2 = box.xyxy
    corners = max(x1, 0), max(y1, 0), min(x2, size[0]), min(y2, size[1])
    if corners == box.xyxy:
        return box
    max_overflow = max(-x1, -y1, x2 - size[0], y2 - size[1])
    losses[DataLoss.CLIPPED_BOXES] += round_coordinate(max_overflow) > 0
    return replace(box, xyxy=corners)
