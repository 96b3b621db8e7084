"""Reading a sequence of (image, label), such as a torchvision data set."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import fspath
from pathlib import Path
from typing import Any

from foveate.data.dataset import Box, Dataset, Sample
from foveate.data.image_io.arrays import describe_array, is_array
from foveate.data.memory.images import (
    copy_images,
    is_batch,
    is_labeled_pair,
    is_path,
    iterate_items,
)
from foveate.data.memory.source import MemorySource
from foveate.data.names import normalize_class_name
from foveate.data.readers.boxes import build_box_sample, validate_coordinates
from foveate.errors import FoveateError

_PAIR_REMEDY = "Pass a path, a DataFrame, or pairs such as zip(images, labels)"
_LABEL_REMEDY = (
    "Pass a class name or index, a list of tag names, or a dict of 'boxes' [N, 4] and 'labels' [N]"
)


def read_pairs(source: MemorySource, pairs: Any) -> Dataset:
    """Return the data set of `pairs`. Their attribute `classes`, if any, names class indices."""
    class_names = [str(name) for name in getattr(pairs, "classes", ())]
    image_names, samples = [], []
    for index, (image, label) in enumerate(_iterate_pairs(pairs)):
        samples.append(_parse_label(f"label {index}", label, class_names))
        image_names.append(fspath(image) if is_path(image) else source.store_image(image, index))
    [paths] = source.resolve_images({source.path: image_names}).values()
    samples = [replace(x, path=paths[name]) for x, name in zip(samples, image_names, strict=True)]
    classes = sorted({name for sample in samples for name in sample.tags})
    return Dataset(source.path, "(image, label) pairs", tuple(classes), tuple(samples))


def _iterate_pairs(pairs: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each pair, also of a batch with its labels, which `pairs` itself may be."""
    is_one_batch = is_labeled_pair(pairs) and is_batch(pairs[0])
    for index, item in enumerate([pairs] if is_one_batch else iterate_items(pairs)):
        if not is_labeled_pair(item):
            cause = f"is {_describe_value(item)}, not (image, label)"
            raise FoveateError(f"item {index}", cause, _PAIR_REMEDY)
        image, label = item
        if not is_batch(image):
            yield image, label
            continue
        images = list(copy_images(image))
        labels = _to_builtin(label)
        if not isinstance(labels, list | tuple) or len(labels) != len(images):
            cause = f"has {len(images)} images, but its labels are {_describe_value(label)}"
            raise FoveateError(f"item {index}", cause, "Pass one label for each image")
        yield from zip(images, labels, strict=True)


def _parse_label(subject: str, label: Any, class_names: Sequence[str]) -> Sample:
    """Return a sample without a path."""
    if isinstance(label, Mapping) and {"boxes", "labels"} <= label.keys():
        return build_box_sample(Path(), _parse_boxes(subject, label, class_names), frozenset())
    value = _to_builtin(label)
    if isinstance(value, str | int):
        value = [value]
    elif not (
        isinstance(value, list | tuple | set | frozenset) and all(isinstance(x, str) for x in value)
    ):
        # A vector of numbers could be class indices, or a multi-hot or one-hot encoding.
        raise FoveateError(subject, f"{_describe_value(label)} is ambiguous", _LABEL_REMEDY)
    return Sample(Path(), frozenset(_get_class_name(subject, x, class_names) for x in value))


def _parse_boxes(subject: str, target: Mapping[str, Any], class_names: Sequence[str]) -> list[Box]:
    """Parse the target dict of torchvision's detection models."""
    box_format = getattr(getattr(target["boxes"], "format", None), "name", "XYXY")
    if box_format != "XYXY":
        raise FoveateError(subject, f"has {box_format} boxes", "Convert them to XYXY")
    try:
        labels = _to_builtin(target["labels"])
        crowd_flags = _to_builtin(target.get("iscrowd", [False] * len(labels)))
        rows = zip(_to_builtin(target["boxes"]), labels, crowd_flags, strict=True)
        boxes = [
            Box(
                _get_class_name(subject, _to_builtin(label), class_names),
                (float(x1), float(y1), float(x2), float(y2)),
                crowd=bool(is_crowd),
            )
            for (x1, y1, x2, y2), label, is_crowd in rows
        ]
    except (TypeError, ValueError) as error:
        cause = "its boxes are {} and its labels are {}".format(
            *(_describe_value(target[key]) for key in ("boxes", "labels"))
        )
        raise FoveateError(subject, cause, _LABEL_REMEDY) from error
    validate_coordinates(subject, (value for box in boxes for value in box.xyxy))
    return boxes


def _get_class_name(subject: str, label: object, class_names: Sequence[str]) -> str:
    if isinstance(label, int) and class_names:
        if not 0 <= label < len(class_names):
            cause = f"{label} is not an index of the data set's {len(class_names)} classes"
            raise FoveateError(subject, cause, _LABEL_REMEDY)
        label = class_names[label]
    if not isinstance(label, str | int) or not (name := normalize_class_name(str(label))):
        raise FoveateError(subject, f"{label!r} is not a class", _LABEL_REMEDY)
    return name


def _to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _describe_value(value: object) -> str:
    return f"an {describe_array(value)}" if is_array(value) else reprlib.repr(value)
