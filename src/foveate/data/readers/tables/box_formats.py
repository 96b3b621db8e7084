"""Inferring the box format when the column names are ambiguous, and converting boxes to xyxy."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from foveate.data.readers.tables.box_columns import BoxColumns, BoxFormat
from foveate.data.readers.tables.table import Table
from foveate.errors import FoveateError

FloatArray = NDArray[np.float64]

# A fraction of the image size. Boxes in the wrong format exceed the image by much more than this.
_OUT_OF_BOUNDS_TOLERANCE = 0.05
_MIN_BOXES_TO_PREFER_XYXY = 5


def convert_to_xyxy(coordinates: FloatArray, box_format: BoxFormat) -> FloatArray:
    positions, sizes = coordinates[:, :2], coordinates[:, 2:4]
    match box_format:
        case BoxFormat.XYWH:
            return np.hstack([positions, positions + sizes])
        case BoxFormat.CXCYWH:
            return np.hstack([positions - sizes / 2, positions + sizes / 2])
        case BoxFormat.POLYGON:
            points = coordinates.reshape(len(coordinates), -1, 2)
            return np.hstack([points.min(1), points.max(1)])
    return coordinates


def infer_box_format(
    table: Table,
    columns: BoxColumns,
    coordinates: FloatArray,
    is_normalized: bool,
    get_image_sizes: Callable[[], FloatArray],
    default_format: BoxFormat | None = None,
) -> BoxFormat:
    """Return the only format in which the [N, 4] `coordinates` are valid boxes.

    Args:
        get_image_sizes: Returns [N, 2] widths and heights, or NaN. May read image files.
        default_format: The file format's convention, used unless the coordinates exclude it.
    """
    formats = list(columns.formats)
    if len(formats) > 1 and not is_normalized:
        formats.remove(BoxFormat.CXCYWH)  # cxcywh comes from YOLO, which is always normalized.
    boxes_by_format = {
        box_format: convert_to_xyxy(coordinates, box_format) for box_format in formats
    }
    if len(boxes_by_format) > 1:
        boxes_by_format = {
            box_format: boxes
            for box_format, boxes in boxes_by_format.items()
            if _compute_inverted_fraction(boxes) < 0.01
        }
    if len(boxes_by_format) > 1:
        scale = 1 if is_normalized else np.tile(get_image_sizes(), 2)
        boxes_by_format = _filter_formats_by_bounds(
            {f: boxes / scale for f, boxes in boxes_by_format.items()}
        )
    if default_format and default_format in boxes_by_format:
        boxes_by_format = {default_format: boxes_by_format[default_format]}
    # Formats that give equal boxes, as xyxy and xywh do at the origin, are not ambiguous.
    distinct_formats = {
        boxes.tobytes(): box_format for box_format, boxes in boxes_by_format.items()
    }
    if len(distinct_formats) != 1:
        alternatives = " or ".join(f"[{box_format.value}]" for box_format in formats)
        remedy = "Rename the column to bbox_xyxy, bbox_xywh or bbox_cxcywh"
        if len(columns.names) > 1:
            remedy = "Rename the first two columns to left and top, or x_center and y_center"
        cause = f"the boxes in {', '.join(columns.names)} could be {alternatives}"
        raise FoveateError(table.file, cause, remedy)
    (box_format,) = distinct_formats.values()
    if _compute_inverted_fraction(boxes_by_format[box_format]) > 0.5:
        cause = f"most boxes have a negative width or height when read as {box_format.value}"
        raise FoveateError(table.file, cause, "Rename the columns to match their contents")
    return box_format


def _compute_inverted_fraction(boxes: FloatArray) -> float:
    return float((boxes[:, 2:] < boxes[:, :2]).any(1).mean())


def _filter_formats_by_bounds(
    boxes_by_format: dict[BoxFormat, FloatArray],
) -> dict[BoxFormat, FloatArray]:
    """Keep the formats with the fewest normalized boxes outside the image, within a margin."""
    lower_bound, upper_bound = -_OUT_OF_BOUNDS_TOLERANCE, 1 + _OUT_OF_BOUNDS_TOLERANCE
    outside_fractions = {
        box_format: ((boxes < lower_bound) | (boxes > upper_bound)).any(1).mean()
        for box_format, boxes in boxes_by_format.items()
    }
    max_fraction = min(outside_fractions.values()) + 0.02
    best_boxes = {
        f: boxes for f, boxes in boxes_by_format.items() if outside_fractions[f] <= max_fraction
    }
    if best_boxes.keys() == {BoxFormat.XYXY, BoxFormat.XYWH}:
        # xywh is also valid as xyxy (w > x, h > y) if objects are large and central. For other
        # objects, it is unlikely that every box has this order by chance.
        boxes = best_boxes[BoxFormat.XYWH]
        if len(boxes) >= _MIN_BOXES_TO_PREFER_XYXY and (boxes[:, :2] + boxes[:, 2:] < 0.9).all():
            del best_boxes[BoxFormat.XYWH]
    return best_boxes
