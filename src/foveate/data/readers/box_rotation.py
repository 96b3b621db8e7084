"""Reading the rotation angle column of a box table."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foveate.data.readers.tables.box_columns import BoxFormat
from foveate.data.readers.tables.box_formats import FloatArray
from foveate.data.readers.tables.placeholders import is_placeholder
from foveate.data.readers.tables.table import Table, normalize_column_name
from foveate.errors import FoveateError

_ANGLE_HEADER = re.compile(
    r"(?:b?box )?(?P<name>rotation|angle|theta)(?: angle)?(?: (?P<unit>deg|rad)(?:rees?|ians?)?)?"
)
_NUMBER = re.compile(r"[-+]?(\d{1,9}\.?\d*|\.\d+)([eE](-\d+|\+?0*\d))?")


class Rotation(NamedTuple):
    """The name of the angle `column`, and each row's angle in `radians`."""

    column: str
    radians: FloatArray


def read_rotation(
    table: Table, candidate_columns: Sequence[str], box_format: BoxFormat
) -> Rotation | None:
    """Return each row's rotation about the center of its box, or None if no box is rotated."""
    for column in candidate_columns if box_format is not BoxFormat.POLYGON else ():
        if not (match := _ANGLE_HEADER.fullmatch(normalize_column_name(column))):
            continue
        angles = _parse_angles(table, column)
        if angles is None or not angles.any():
            continue
        # CVAT's `rotation` rotates corners about their center. With a top left corner and a size,
        # Label Studio pivots on the corner, and CVAT and OpenCV on the center.
        is_cvat_box = box_format is BoxFormat.XYXY and match["name"] == "rotation"
        if not is_cvat_box and box_format is not BoxFormat.CXCYWH:
            cause = f"has boxes rotated by {column!r}, and their pivot is ambiguous"
            remedy = "Use x_center, y_center, width and height, or delete the angle column"
            raise FoveateError(table.file, cause, remedy)
        if not match["unit"] and np.abs(angles).max() <= math.tau and (angles % 1).any():
            cause = f"the angles in {column!r} could be degrees or radians"
            raise FoveateError(
                table.file, cause, f"Rename the column to {column}_deg or {column}_rad"
            )
        return Rotation(column, angles if match["unit"] == "rad" else np.radians(angles))
    return None


def enclose_rotated_boxes(xyxy_boxes: FloatArray, radians: FloatArray) -> FloatArray:
    """Return the axis-aligned [N, 4] boxes that enclose `corners` rotated about their centers."""
    centers, half_sizes = (
        (xyxy_boxes[:, :2] + xyxy_boxes[:, 2:]) / 2,
        (xyxy_boxes[:, 2:] - xyxy_boxes[:, :2]) / 2,
    )
    cos, sin = np.abs(np.cos(radians))[:, None], np.abs(np.sin(radians))[:, None]
    half_sizes = (half_sizes * cos + half_sizes[:, ::-1] * sin).round(9)
    return np.hstack([centers - half_sizes, centers + half_sizes])


def _parse_angles(table: Table, column: str) -> FloatArray | None:
    """Return each row's angle, or None for a text column (such as `front` or `side`)."""
    cells = [cell for cell in table.get_value_counts(column) if not is_placeholder(cell)]
    if not any(re.search(r"\d", cell) for cell in cells):
        return None
    angles_by_cell = {}
    for cell in cells:
        text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").removesuffix("\N{DEGREE SIGN}")
        if not _NUMBER.fullmatch(text):
            cause = f"has {cell!r} among the angles in {column!r}"
            raise FoveateError(table.file, cause, "Write plain numbers, such as -30 or 12.5")
        angles_by_cell[cell] = float(text)
    return np.array([angles_by_cell.get(cell, 0.0) for cell in table.get_column(column)])
