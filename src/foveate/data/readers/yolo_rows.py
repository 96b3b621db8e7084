"""The rows of a YOLO label file: a class, then a box or a polygon in fractions of the image."""

import cmath
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from foveate.data.labels.source import LabelSource
from foveate.data.readers.yolo_layout import ClassList
from foveate.errors import FoveateError

_MAX_TRACK_ID_GAP = 10
# The fraction of the image by which a box may exceed the image, or a keypoint may exceed its box.
_BOUNDS_TOLERANCE = 0.02
_MIN_INLIER_FRACTION = 0.8


class LabelRow(NamedTuple):
    """A row of a label file: `location` is file:line, and `values` follow the class index."""

    location: str
    class_index: int
    values: tuple[float, ...]


def read_rows(source: LabelSource, file: Path, class_list: ClassList) -> Iterator[LabelRow]:
    """Yield the rows of `file`. A row may start with a name in `class_list` instead of an index."""
    for line_number, line in enumerate(source.read_text(file).splitlines(), 1):
        if cells := _split_cells(line.partition("#")[0]):
            location = f"{file}:{line_number}"
            try:
                class_index, *values = map(float, cells)
            except ValueError:
                class_index, *values = _parse_named_row(location, cells, class_list)
            if not class_index.is_integer() or not 0 <= class_index < 2**31:
                cause = f"{class_index:g} is not a class index"
                raise FoveateError(location, cause, "Use a non-negative integer")
            yield LabelRow(location, int(class_index), tuple(values))


def _split_cells(line: str) -> list[str]:
    """Split `line` into cells. Commas are decimal separators if five cells remain without them."""
    cells = line.replace(";", " ").split()
    if "," not in line:
        return cells
    cells = [stripped for cell in cells if (stripped := cell.strip(","))]
    if len(cells) >= 5:
        return [cell.replace(",", ".") for cell in cells]
    return re.findall(r"[^\s,;]+", line)


def _parse_named_row(location: str, cells: list[str], class_list: ClassList) -> list[float]:
    for index, name in class_list.names.items():
        name_tokens = name.split()
        if cells[: len(name_tokens)] == name_tokens:
            try:
                return [float(index), *map(float, cells[len(name_tokens) :])]
            except ValueError:
                continue
    remedy = "Write a class index or a declared class name, then a box: '0 0.5 0.5 0.2 0.1'"
    raise FoveateError(location, f"{' '.join(cells[:6])!r} is not all numbers", remedy)


def find_box_row_lengths(rows: Sequence[LabelRow]) -> set[int]:
    """Return the lengths of `LabelRow.values` that denote a box. Other lengths denote a polygon.

    A length can denote either shape, so it is classified from all `rows` with that length.
    """
    rows_by_length: dict[int, list[LabelRow]] = {}
    for row in rows:
        rows_by_length.setdefault(len(row.values), []).append(row)
    box_row_lengths = {4}
    for length, group in rows_by_length.items():
        if length == 5:
            is_box = all(0 <= row.values[4] <= 1 for row in group) or _has_track_ids(group)
            _reject_leading_confidence(group)
        elif length == 6:
            max_id = max(_get_max_id(group, 4), _get_max_id(group, 5))
            if _get_max_id(group, 5) == 1 == max_id and rows_by_length.keys() <= {5, 6}:
                cause = "could be a triangle, or a box with a confidence and track id 1"
                remedy = "For a box, remove the last two columns"
                raise FoveateError(group[0].location, cause, remedy)
            is_box = max_id > 1
        else:
            # Pose rows have x, y and a visibility of 0, 1 or 2 for each keypoint.
            visibilities = {visibility for row in group for visibility in row.values[6::3]}
            is_pose = length > 6 and length % 3 == 1 and visibilities <= {0, 1, 2}
            is_box = is_pose and (2 in visibilities or length % 2 == 1 or len(rows_by_length) == 1)
        if is_box or (rows_by_length.keys() - {4} == {length} and _has_keypoints(group)):
            box_row_lengths.add(length)
    return box_row_lengths


def _fits_image(box: Sequence[float]) -> bool:
    x, y, width, height = box
    return max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _BOUNDS_TOLERANCE


def _contains_point(box: Sequence[float], x: float, y: float) -> bool:
    return (
        abs(x - box[0]) <= box[2] / 2 + _BOUNDS_TOLERANCE
        and abs(y - box[1]) <= box[3] / 2 + _BOUNDS_TOLERANCE
    )


def _is_mostly_true(flags: Sequence[bool]) -> bool:
    return bool(flags) and sum(flags) >= _MIN_INLIER_FRACTION * len(flags)


def _reject_leading_confidence(rows: Sequence[LabelRow]) -> None:
    fits_image = [_fits_image(row.values[:4]) for row in rows]
    if not _is_mostly_true(fits_image) and all(_fits_image(row.values[1:]) for row in rows):
        cause = "has 5 numbers after the class, and the last 4 fit the image but the first 4 do not"
        remedy = "Move the confidence to the end of each row"
        raise FoveateError(rows[fits_image.index(False)].location, cause, remedy)


def _has_keypoints(rows: Sequence[LabelRow]) -> bool:
    """Whether rows of one length are boxes that contain their keypoints, instead of polygons."""
    value_count = len(rows[0].values) - 4
    if value_count < 2 or not _is_mostly_true([_fits_image(row.values[:4]) for row in rows]):
        return False
    for dimension in (2, 3):
        if value_count % dimension == 0 and _is_mostly_true(
            [
                _contains_point(row.values, x, y)
                for row in rows
                for x, y in zip(row.values[4::dimension], row.values[5::dimension], strict=True)
                if x or y  # An unlabeled keypoint is 0, 0.
            ]
        ):
            break
    else:
        return False
    if value_count % 2:
        return True
    if all(_is_convex(row.values) for row in rows):
        return False
    # A polygon near the image center passes these checks too, with its second vertex in the box.
    if not _is_mostly_true([_contains_point(row.values, *row.values[2:4]) for row in rows]):
        return True
    remedy = (
        f"In a data.yaml, set kpt_shape: [{value_count // dimension}, {dimension}] for keypoints, "
        "or kpt_shape: [] for polygons"
    )
    raise FoveateError(rows[0].location, "could be a polygon, or a box with keypoints", remedy)


def _is_convex(values: Sequence[float]) -> bool:
    vertices = [complex(x, y) for x, y in zip(values[::2], values[1::2], strict=True)]
    edges = [vertex - vertices[index - 1] for index, vertex in enumerate(vertices)]
    exterior_angles = (cmath.phase(edges[i - 1].conjugate() * edge) for i, edge in enumerate(edges))
    return sum(map(abs, exterior_angles)) <= math.tau + _BOUNDS_TOLERANCE


def _has_track_ids(rows: Sequence[LabelRow]) -> bool:
    """Whether `values[4]` is a track id and not an angle: a counter, unique within each image."""
    ids = {(row.location.rpartition(":")[0], row.class_index, row.values[4]) for row in rows}
    return len(ids) == len(rows) and 0 <= _get_max_id(rows, 4) <= len(rows) + _MAX_TRACK_ID_GAP


def _get_max_id(rows: Sequence[LabelRow], column_index: int) -> float:
    """Return the maximum at `column_index`, or -1 unless all values are non-negative integers."""
    values = [row.values[column_index] for row in rows]
    return max(values) if all(value >= 0 and value.is_integer() for value in values) else -1
