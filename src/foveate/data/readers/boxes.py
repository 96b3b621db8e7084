"""Box geometry and sample construction, shared by the readers of box formats."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from foveate.data.dataset import UNIT_SIZE, Box, BoxXYXY, Sample
from foveate.data.image import read_upright_size
from foveate.data.limits import MAX_COORDINATE
from foveate.errors import FoveateError, UnreadableImageError

Point = tuple[float, float]


def build_box_sample(
    path: Path,
    boxes: Sequence[Box],
    splits: frozenset[str],
    size: tuple[int, int] | None = None,
    id: int | str | None = None,
) -> Sample:
    """Return a sample whose tags are the class names of `boxes`.

    A class that has only `difficult` boxes becomes an unknown tag.
    """
    tags = frozenset(box.class_name for box in boxes if not box.difficult)
    unknown_tags = frozenset(box.class_name for box in boxes) - tags
    return Sample(path, tags, unknown_tags, tuple(boxes), splits, size, id)


def scale_boxes(boxes: Iterable[Box], x_scale: float, y_scale: float) -> list[Box]:
    return [
        replace(box, xyxy=(x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale))
        for box in boxes
        for x1, y1, x2, y2 in [box.xyxy]
    ]


def has_normalized_boxes(sample: Sample) -> bool:
    """Whether boxes that should be in pixels are all fractions of the image."""
    if not sample.boxes or sample.size == UNIT_SIZE:
        return False
    corners = [box.xyxy for box in sample.boxes]
    if any(max(x1, y1, x2 - x1, y2 - y1) > 1 for x1, y1, x2, y2 in corners):
        return False
    return any(value % 1 for values in corners for value in values)


def rotate_box(location: str | Path, corners: BoxXYXY, degrees: float) -> BoxXYXY:
    """Return the axis-aligned box enclosing `corners` rotated clockwise about the box center."""
    validate_coordinates(location, [degrees])
    x1, y1, x2, y2 = corners
    return compute_bounding_box(
        location, compute_rectangle_corners(corners, degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
    )


def parse_declared_size(width: float | None, height: float | None) -> tuple[int, int] | None:
    """Return (width, height), or None if invalid. Labeling tools write 0 for an unknown size."""
    if width and height and 1 <= width <= MAX_COORDINATE and 1 <= height <= MAX_COORDINATE:
        return round(width), round(height)
    return None


def validate_coordinates(location: str | Path, coordinates: Iterable[float]) -> None:
    for coordinate in coordinates:
        if not abs(coordinate) <= MAX_COORDINATE:
            cause = f"has the coordinate {coordinate:g}"
            raise FoveateError(location, cause, "Use a number of pixels, such as 48 or 48.5")


def compute_bounding_box(location: str | Path, points: Sequence[Point]) -> BoxXYXY:
    """Return the smallest axis-aligned box that contains `points`."""
    if not points:
        raise FoveateError(location, "has a shape with no points", "Redraw or delete the shape")
    xs, ys = zip(*points, strict=True)
    validate_coordinates(location, (*xs, *ys))
    return min(xs), min(ys), max(xs), max(ys)


def compute_rectangle_corners(corners: BoxXYXY, degrees: float, pivot: Point) -> list[Point]:
    """Return the four corners after a clockwise rotation about `pivot` (the y axis points down)."""
    x1, y1, x2, y2 = corners
    points = [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]
    if not degrees:
        return points
    (pivot_x, pivot_y), (cos, sin) = pivot, _compute_cos_sin(degrees)
    return [
        (
            pivot_x + (x - pivot_x) * cos - (y - pivot_y) * sin,
            pivot_y + (x - pivot_x) * sin + (y - pivot_y) * cos,
        )
        for x, y in points
    ]


def compute_ellipse_bounds(center: Point, radii: Point, degrees: float) -> list[Point]:
    """Return the top left and bottom right corners of a rotated ellipse's bounding box."""
    (x, y), (radius_x, radius_y), (cos, sin) = center, radii, _compute_cos_sin(degrees)
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return [(x - half_width, y - half_height), (x + half_width, y + half_height)]


def _compute_cos_sin(degrees: float) -> Point:
    angle = math.radians(degrees % 360)
    return math.cos(angle), math.sin(angle)


def read_image_size_or_unit_size(image_path: Path) -> tuple[int, int]:
    """Return the scale for normalized coordinates: the image size, or `UNIT_SIZE` if unreadable.

    An unreadable image is reported later, by the code that decodes it.
    """
    try:
        return read_upright_size(image_path)
    except UnreadableImageError:
        return UNIT_SIZE
