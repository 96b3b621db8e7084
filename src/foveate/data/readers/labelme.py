"""LabelMe: a JSON file for each image, with shapes in pixels and flags."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from foveate.data.dataset import Box, Dataset
from foveate.data.labels.documents import MalformedDocumentError, parse_json
from foveate.data.labels.source import LabelSource
from foveate.data.labels.text import read_leading_bytes
from foveate.data.names import normalize_class_name
from foveate.data.readers.boxes import (
    Point,
    compute_bounding_box,
    compute_ellipse_bounds,
    parse_declared_size,
)
from foveate.data.readers.image_annotations import ImageAnnotations, build_annotated_dataset
from foveate.errors import FoveateError

_FORMAT_SIGNATURE = re.compile(rb'"(shapes|imagePath|imageData)"\s*:')
_ZERO_AREA_SHAPE_TYPES = ("point", "points", "line", "linestrip")
_RECTANGLE_SHAPE_TYPES = ("rectangle", "oriented_rectangle", "rotation")


class _Shape(msgspec.Struct):
    points: list[Point]
    label: str | int | None = None
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = None
    flags: dict[str, Any] | None = None


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    flags: dict[str, bool] | None = None
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None


def find_files(source: LabelSource) -> list[Path]:
    """Return the LabelMe files and the other per-image JSON files in their directories.

    The other files are included so that a corrupt LabelMe file is reported.
    """
    files = source.find_files(".json")
    labelme_files = {file for file in files if _FORMAT_SIGNATURE.search(read_leading_bytes(file))}
    directories = {file.parent for file in labelme_files}
    return [
        file
        for file in files
        if file in labelme_files
        or (file.parent in directories and source.find_matching_images(file.stem, file))
    ]


def read_files(source: LabelSource, files: list[Path]) -> Dataset:
    images = []
    flag_names: set[str] = set()
    for file in files:
        document = _parse_document(source, file)
        images.append(_read_image_annotations(source, file, document))
        flag_names.update(map(normalize_class_name, document.flags or ()))
    return build_annotated_dataset(source, "LabelMe", images, flag_names)


def _parse_document(source: LabelSource, file: Path) -> _Document:
    try:
        return parse_json(file, source.read_text(file), _Document)
    except MalformedDocumentError as error:
        cause = f"is not a LabelMe file ({error})"
        raise FoveateError(file, cause, "Save the file again from LabelMe, or remove it") from error


def _read_image_annotations(
    source: LabelSource, file: Path, document: _Document
) -> ImageAnnotations:
    checked_flags = (flag for flag, is_set in (document.flags or {}).items() if is_set)
    annotations = ImageAnnotations(
        source.resolve_sidecar_image(file, (document.image_path or "").strip()),
        source.infer_splits_from_directory(file),
        parse_declared_size(document.image_width, document.image_height),
        tags=set(map(normalize_class_name, checked_flags)) - {""},
    )
    # The visible parts of one object are shapes with one label and one group_id.
    points_by_object: dict[tuple[str, bool, object], list[Point]] = defaultdict(list)
    for index, shape in enumerate(document.shapes):
        label = "" if shape.label is None else normalize_class_name(str(shape.label))
        if not label or shape.shape_type in _ZERO_AREA_SHAPE_TYPES:
            annotations.skipped_shapes.append(shape.shape_type or "polygon")
            continue
        is_part = shape.group_id is not None and shape.shape_type not in _RECTANGLE_SHAPE_TYPES
        object_id = str(shape.group_id) if is_part else index
        is_difficult = bool(shape.difficult or (shape.flags or {}).get("difficult"))
        points_by_object[label, is_difficult, object_id] += _compute_shape_points(shape)
    for (label, difficult, _), points in points_by_object.items():
        annotations.boxes.append(Box(label, compute_bounding_box(file, points), difficult))
    return annotations


def _compute_shape_points(shape: _Shape) -> list[Point]:
    if shape.shape_type == "circle" and len(shape.points) == 2:
        radius = math.dist(*shape.points)
        return compute_ellipse_bounds(shape.points[0], (radius, radius), 0)
    return shape.points
