"""Computing the box of a COCO annotation from its bbox, rotation and segmentation."""

from collections.abc import Sequence

import msgspec

from foveate.data.dataset import BoxXYXY
from foveate.data.readers.boxes import compute_bounding_box, rotate_box, validate_coordinates
from foveate.errors import FoveateError


class Rle(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


Segmentation = Rle | list[float | list[float | tuple[float, float]]] | None
"""An RLE mask, a list of polygons, or one polygon without the enclosing list."""


def get_annotation_corners(
    location: str, bbox: Sequence[float] | None, rotation: float, segmentation: Segmentation
) -> BoxXYXY | None:
    """Return the xyxy box of an annotation, or None if it has no `bbox` and no `segmentation`."""
    if (
        segmentation
        and not any(bbox or ())
        and (corners := _compute_segmentation_box(location, segmentation))
    ):
        return corners
    if not bbox:
        return None
    if len(bbox) != 4:
        cause = f"has a bbox of {len(bbox)} numbers"
        raise FoveateError(location, cause, "Write [x, y, width, height]")
    validate_coordinates(location, bbox)
    x, y, width, height = bbox
    corners = x, y, x + width, y + height
    # CVAT exports a rotated rectangle unrotated, but a rotated ellipse as its final mask.
    if rotation and not isinstance(segmentation, Rle):
        is_polygon = segmentation and len(_flatten_coordinates(segmentation)) > 8
        return corners if is_polygon else rotate_box(location, corners, rotation)
    return corners


def _compute_segmentation_box(location: str, segmentation: Segmentation) -> BoxXYXY | None:
    if isinstance(segmentation, Rle):
        from hotcoco import mask

        try:
            x, y, width, height = mask.to_bbox(msgspec.to_builtins(segmentation)).tolist()
        except (ValueError, OverflowError) as error:
            cause = f"has an invalid RLE segmentation ({error})"
            raise FoveateError(location, cause, "Export the file again, or add a bbox") from error
        return x, y, x + width, y + height
    coordinates = _flatten_coordinates(segmentation or [])
    if len(coordinates) % 2:
        cause = f"has a segmentation of {len(coordinates)} numbers"
        raise FoveateError(location, cause, "Write x, y pairs, or add a bbox")
    points = list(zip(coordinates[::2], coordinates[1::2], strict=True))
    return compute_bounding_box(location, points) if points else None


def _flatten_coordinates(nested_coordinates: Sequence[object]) -> list[float]:
    coordinates: list[float] = []
    for item in nested_coordinates:
        if isinstance(item, list | tuple):
            coordinates += _flatten_coordinates(item)
        elif isinstance(item, int | float):
            coordinates.append(item)
    return coordinates
