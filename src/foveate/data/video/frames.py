"""Video frames as image sources, which a model predicts on like any other."""

import math
import os
import struct
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image

from foveate.data.file_search import is_video_file
from foveate.data.image_io.files import FileContents
from foveate.data.parallel import prefetch_items
from foveate.data.video.decoding import decode_frames
from foveate.errors import FoveateError, UnreadableImageError, import_extra

FRAME_KEYS = "frame_index", "timestamp"
"""The keys that the JSON of a video frame's result has in addition to those of an image."""

_PREFETCH_COUNT = 16
_REDUCTION_FACTORS = 8, 4, 2  # Those of a JPEG decoder.
# Keyed by the signs of a, b, c and d of the display matrix, which maps (x, y) to (ax+cy, bx+dy).
_TRANSPOSITIONS = {
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_thread_state = threading.local()


@dataclass(frozen=True)
class VideoFrame(PathLike[str]):
    """A decoded frame, or the `error` that replaces it. As a path, it is that of its `video`.

    Attributes:
        index: Counts every frame of the video from 0. None if `error` is about the whole file.
        timestamp: Seconds since the first frame.
        pixels: An `av.VideoFrame`, in the codec's pixel format.
    """

    video: "VideoReader"
    index: int | None = None
    timestamp: float | None = None
    pixels: Any = field(default=None, repr=False)
    error: UnreadableImageError | None = None

    def __fspath__(self) -> str:
        return self.video.path

    __str__ = __fspath__

    def to_image(self, min_size: int | None = None) -> tuple[Image.Image, tuple[int, int]]:
        """Return the upright RGB image, and its size before it was reduced towards `min_size`."""
        if self.error:
            raise self.error
        width, height = size = self.pixels.width, self.pixels.height
        max_factor = min(size) // min_size if min_size else 1
        factor = next((x for x in _REDUCTION_FACTORS if x <= max_factor), 1)
        image = _convert_to_rgb(self.pixels, math.ceil(width / factor), math.ceil(height / factor))
        signs = self._get_display_signs()
        if signs in _TRANSPOSITIONS:
            image = image.transpose(_TRANSPOSITIONS[signs])
        return image, (height, width) if self.is_transposed else size

    @property
    def is_transposed(self) -> bool:
        """Whether the rotation metadata swaps the width and the height."""
        signs = self._get_display_signs()
        return signs in _TRANSPOSITIONS and not signs[0]

    def _get_display_signs(self) -> Any:
        if (matrix := self.pixels.side_data.get("DISPLAYMATRIX")) is None:
            return None
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        scale = max(map(abs, (a, b, c, d))) or 1
        return tuple(round(value / scale) for value in (a, b, c, d))


class VideoReader:
    """Reads the frames of the video file at `path`, in order or by index."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._absolute_path = Path(path).absolute()
        self._lock = threading.Lock()
        self._cursor: Iterator[tuple[int, float, Any]] = iter(())
        self._current: tuple[int, float, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._absolute_path,)

    def iterate_frames(self, frame_stride: int) -> Iterator[VideoFrame]:
        """Yield every `frame_stride`th frame, and then any error about the whole file."""
        try:
            for index, timestamp, pixels in _enumerate_frames(self._absolute_path):
                if index % frame_stride == 0:
                    yield self._create_frame(index, timestamp, pixels)
        except UnreadableImageError as error:
            yield VideoFrame(self, error=UnreadableImageError(self.path, error.cause, error.remedy))

    def read_frame(self, index: int) -> VideoFrame:
        """Decode forward from the previous call's frame, or from the start for an earlier one.

        Seeking would be faster, but cannot find an index in a video of variable frame rate.
        """
        with self._lock:
            if self._current is None or index < self._current[0]:
                self._cursor, self._current = _enumerate_frames(self._absolute_path), None
            if self._current is None or index > self._current[0]:
                self._current = None  # The cursor is unusable after an exception.
                self._current = next((x for x in self._cursor if x[0] == index), None)
            if self._current is None:
                remedy = "Predict again on the current file"
                raise UnreadableImageError(self.path, f"has no frame {index}", remedy)
            return self._create_frame(*self._current)

    def _create_frame(self, index: int, timestamp: float, pixels: Any) -> VideoFrame:
        if pixels is not None:
            return VideoFrame(self, index, timestamp, pixels)
        cause, remedy = f"frame {index} is damaged", "Replace the video with an intact copy"
        error = UnreadableImageError(self.path, cause, remedy)
        return VideoFrame(self, index, timestamp, error=error)


def read_video(path: str | PathLike[str], frame_stride: int = 1) -> Iterator[VideoFrame]:
    """Return every `frame_stride`th frame of a local video file, lazily, for `model.predict`."""
    if not isinstance(frame_stride, int) or frame_stride < 1:
        subject = f"frame_stride={frame_stride!r}"
        raise FoveateError(subject, "is not a positive integer", "Pass 1 or more")
    return prefetch_items(VideoReader(path).iterate_frames(frame_stride), _PREFETCH_COUNT)


def is_video(source: object) -> bool:
    """Return whether `source` is a path with the suffix of a video file."""
    is_path = isinstance(source, str | PathLike) and not isinstance(
        source, VideoFrame | FileContents
    )
    return is_path and is_video_file(Path(source))  # type: ignore[arg-type]


def expand_videos(sources: Iterable[Any]) -> Iterator[Any]:
    """Yield `sources`, with each video file replaced by its frames."""
    for source in sources:
        yield from read_video(source) if is_video(source) else [source]


def format_frame_position(frame_index: int | None, timestamp: float | None) -> dict[str, Any]:
    """Return the JSON fields of a frame, or none for an image."""
    values = frame_index, timestamp
    return {} if frame_index is None else dict(zip(FRAME_KEYS, values, strict=True))


def _enumerate_frames(path: Path) -> Iterator[tuple[int, float, Any]]:
    return ((index, *frame) for index, frame in enumerate(decode_frames(path)))


def _convert_to_rgb(pixels: Any, width: int, height: int) -> Image.Image:
    reformatter = import_extra("av.video.reformatter", "video")
    if not hasattr(_thread_state, "reformatter"):  # It caches its filter, and is not thread-safe.
        _thread_state.reformatter = reformatter.VideoReformatter()
    flags = reformatter.Interpolation
    [plane] = _thread_state.reformatter.reformat(
        pixels,
        width,
        height,
        "rgb24",
        interpolation=flags.AREA | flags.ACCURATE_RND | flags.FULL_CHR_H_INT,
        src_color_range=pixels.color_range,
        threads=1,
    ).planes
    return Image.frombuffer("RGB", (width, height), plane, "raw", "RGB", plane.line_size, 1)
