"""Drawing the results of a video's frames into an H.264 video."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from foveate.data.image import ImageLoader
from foveate.data.video.decoding import open_video_stream
from foveate.data.video.frames import VideoFrame, VideoReader
from foveate.errors import FoveateError, import_extra
from foveate.files import check_replaceable, check_writable, replace_atomically
from foveate.visualization.image_result import ImageResult
from foveate.visualization.overlay import Overlay

_TIME_BASE = Fraction(1, 90_000)
# Without B-frames, an MP4's duration stays exact when the frame rate varies.
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}
_BT709 = 1


def draw_video(
    results: Iterable[Any], out: str | PathLike[str], *, overwrite: bool = False
) -> None:
    """Write the `results` of `model.predict` on one video to `out`, an MP4 file without audio."""
    output_path = Path(out)
    if output_path.suffix.lower() != ".mp4":
        raise FoveateError(output_path, "is not an MP4 file", "Use the extension .mp4")
    check_replaceable([output_path], overwrite)
    check_writable(output_path, output_path.parent, "out")
    frame_results = (result for result in results if isinstance(result, ImageResult))
    if (first_result := next(frame_results, None)) is None:
        raise FoveateError(output_path, "has no frame to hold", "Pass a readable video's results")
    video_path = Path(first_result.image or "")
    check_replaceable([output_path], overwrite, [video_path])
    with (
        replace_atomically(output_path) as temporary_path,
        open_annotated_video(video_path, temporary_path) as draw_frame,
    ):
        for result in chain([first_result], frame_results):
            if result.frame_index is None or result.image != first_result.image:
                cause = f"is not a frame of the video {video_path}"
                raise FoveateError(str(result.image), cause, "Pass the results of one video")
            draw_frame(result.frame_index, result.create_overlay())


@contextmanager
def open_annotated_video(
    video_path: Path, output_path: Path, comment: str = ""
) -> Iterator[Callable[[int, Overlay], None]]:
    """Yield a function that appends the frame of `video_path` at an index, with an overlay.

    Frames keep their timestamps, so the output plays in real time even if some are omitted.
    """
    av = import_extra("av", "video")
    with output_path.open("wb") as file, av.open(file, "w", "mp4") as container:
        container.metadata["comment"] = comment
        encoder = _FrameEncoder(container, video_path)
        yield encoder.add_frame
        encoder.flush_frames()


def read_video_comment(path: Path) -> str:
    with suppress(FoveateError), open_video_stream(path) as stream:
        return stream.container.metadata.get("comment", "")
    return ""


class _FrameEncoder:
    def __init__(self, container: Any, video_path: Path) -> None:
        self._av = import_extra("av", "video")
        self._container, self._reader = container, VideoReader(video_path)
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        self._stream: Any = None
        self._previous_time = -1

    def add_frame(self, index: int, overlay: Overlay) -> None:
        frame = self._reader.read_frame(index)
        image = overlay.render_image(ImageLoader().load(frame))
        self._stream = self._stream or self._add_stream(frame, image.size)
        size = self._stream.codec_context.width, self._stream.codec_context.height
        if 0 <= min(margins := (size[0] - image.width, size[1] - image.height)) <= max(margins) < 2:
            image = image.crop((0, 0, *size))
        else:  # A video's resolution may change.
            image = ImageOps.pad(image, size, Image.Resampling.BILINEAR)
        pixels = self._reformatter.reformat(
            self._av.VideoFrame.from_image(image),
            format="yuv420p",
            dst_colorspace="ITU709",
            dst_color_range="MPEG",
        )
        time = max(round((frame.timestamp or 0) / _TIME_BASE), self._previous_time + 1)
        pixels.time_base, pixels.pts, self._previous_time = _TIME_BASE, time, time
        self._container.mux(self._stream.encode(pixels))

    def flush_frames(self) -> None:
        if self._stream:
            self._container.mux(self._stream.encode())

    def _add_stream(self, frame: VideoFrame, size: tuple[int, int]) -> Any:
        with open_video_stream(Path(frame)) as source_stream:
            rate, aspect_ratio = source_stream.guessed_rate, source_stream.sample_aspect_ratio
        stream = self._container.add_stream("libx264", rate or 25, dict(_ENCODER_OPTIONS))
        context = stream.codec_context
        # Subsampled chroma needs even sizes.
        context.width, context.height = (length + length % 2 for length in size)
        context.pix_fmt, context.time_base, context.colorspace = "yuv420p", _TIME_BASE, _BT709
        if aspect_ratio:
            context.sample_aspect_ratio = 1 / aspect_ratio if frame.is_transposed else aspect_ratio
        return stream
