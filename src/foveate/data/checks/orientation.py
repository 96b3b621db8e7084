"""Whether boxes refer to an image's stored pixels or to the image after its EXIF orientation."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, TiffImagePlugin

from foveate.data.dataset import Box, Sample
from foveate.data.image import read_exif, read_upright_size
from foveate.data.image_io.files import open_file, open_with_pillow, translate_decoding_errors

EDGE_TOLERANCE = 2
"""Pixels by which a box may exceed the image, as tools differ in their pixel conventions."""

# EXIF orientation: (transpose, then flip x, then flip y) makes the stored pixels upright.
_ORIENTATION_TRANSFORMS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class BoxFrame(Enum):
    """The coordinate frame of a sample's boxes."""

    UPRIGHT = auto()
    """The image with its EXIF orientation applied."""
    STORED = auto()
    """The pixels as stored in the file, without the EXIF orientation."""
    AMBIGUOUS = auto()
    """The labels declare the stored size, and the boxes fit both frames or neither."""
    UNDETERMINED = auto()
    """The sample gives no evidence: both frames have the same size, or the labels declare none."""


class ImageGeometry(NamedTuple):
    """An image's EXIF `orientation` (1 if absent or invalid), and its `size` with that applied."""

    size: tuple[int, int]
    orientation: int

    @classmethod
    def from_file(cls, path: Path) -> "ImageGeometry":
        with translate_decoding_errors(path), open_file(path) as file:
            # Pillow cannot open every TIFF, and reports the size of the others as upright.
            if file.read(4) in TiffImagePlugin.PREFIXES:
                orientation = read_exif(path).get(ExifTags.Base.Orientation)
                return cls(read_upright_size(path), _validate_orientation(orientation))
            with open_with_pillow(file) as image:
                orientation = _validate_orientation(image.getexif().get(ExifTags.Base.Orientation))
                return cls(image.size[::-1] if orientation > 4 else image.size, orientation)

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation > 4 else self.size


def _validate_orientation(value: object) -> int:
    return value if isinstance(value, int) and value in _ORIENTATION_TRANSFORMS else 1


def are_boxes_within(boxes: Iterable[Box], size: tuple[int, int]) -> bool:
    width, height = size[0] + EDGE_TOLERANCE, size[1] + EDGE_TOLERANCE
    return all(box.xyxy[2] <= width and box.xyxy[3] <= height for box in boxes)


def infer_sample_frame(sample: Sample, geometry: ImageGeometry) -> BoxFrame:
    """Infer the frame of a sample whose image has an orientation other than 1."""
    size, stored_size = geometry.size, geometry.stored_size
    if size == stored_size:
        return BoxFrame.UNDETERMINED
    if sample.size not in (None, stored_size):
        return BoxFrame.UPRIGHT
    # Some tools declare the stored size, but draw on what the browser shows.
    fits_upright = are_boxes_within(sample.boxes or (), size)
    fits_stored = are_boxes_within(sample.boxes or (), stored_size)
    if fits_upright != fits_stored:
        return BoxFrame.UPRIGHT if fits_upright else BoxFrame.STORED
    return BoxFrame.AMBIGUOUS if sample.size else BoxFrame.UNDETERMINED


def infer_dataset_frame(frames: set[BoxFrame]) -> BoxFrame:
    """Infer the annotation tool's coordinate frame from the `frames` of all samples."""
    definite_frames = frames & {BoxFrame.UPRIGHT, BoxFrame.STORED}
    if len(definite_frames) == 1:
        return definite_frames.pop()
    is_ambiguous = definite_frames or BoxFrame.AMBIGUOUS in frames
    return BoxFrame.AMBIGUOUS if is_ambiguous else BoxFrame.UNDETERMINED


def transform_to_upright(box: Box, geometry: ImageGeometry) -> Box:
    transpose, flip_x, flip_y = _ORIENTATION_TRANSFORMS[geometry.orientation]
    (width, height), (x1, y1, x2, y2) = geometry.size, box.xyxy
    if transpose:
        x1, y1, x2, y2 = y1, x1, y2, x2
    if flip_x:
        x1, x2 = width - x2, width - x1
    if flip_y:
        y1, y2 = height - y2, height - y1
    return replace(box, xyxy=(x1, y1, x2, y2))
