"""Decoding a local video file to frames in presentation order, with a marker for each lost one."""

import heapq
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from foveate.data.limits import MAX_FRAME_PIXEL_COUNT
from foveate.errors import FoveateError, UnreadableImageError, import_extra

# FFmpeg selects the demuxer by content. Those of playlists would open other files and URLs.
_CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,mxf",
    "protocol_whitelist": "none",
}
_DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXEL_COUNT)}
_FORMATS_WITH_DECLARED_DURATION = ("mov", "matroska", "avi")
_MAX_MISSING_SECONDS = 1.0
_REMEDY = "Replace it with an intact MP4, MOV, MKV, WebM, AVI or MPEG file"


class DecodedFrame(NamedTuple):
    """A `timestamp` in seconds since the first frame, and an `av.VideoFrame` unless damaged."""

    timestamp: float
    pixels: Any | None


@contextmanager
def open_video_stream(path: Path) -> Iterator[Any]:
    """Yield the main video stream of `path`. Errors in the block become `UnreadableImageError`."""
    try:
        av = import_extra("av", "video")
    except FoveateError as error:
        raise UnreadableImageError(
            path, "is a video, which needs an extra", error.remedy
        ) from error
    if not path.is_file():
        raise UnreadableImageError(path, "no such file", "Check the path")
    try:
        # FFmpeg would take a path such as http:/a.mp4 for a URL, so it gets an open file.
        with (
            path.open("rb") as file,
            av.open(file, options=_DECODER_OPTIONS, container_options=_CONTAINER_OPTIONS) as video,
        ):
            stream = video.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise UnreadableImageError(path, "has no video stream in a known codec", _REMEDY)
            if stream.codec_context.width * stream.codec_context.height > MAX_FRAME_PIXEL_COUNT:
                cause = f"has frames of more than {MAX_FRAME_PIXEL_COUNT // 10**6} megapixels"
                raise UnreadableImageError(path, f"{cause}, the limit for a video", "Downscale it")
            stream.codec_context.options = dict(_DECODER_OPTIONS)
            yield stream
    except (av.FFmpegError, OSError) as error:
        cause = f"cannot be read as a video ({error.strerror})"
        raise UnreadableImageError(path, cause, _REMEDY) from error


def estimate_frame_count(path: Path) -> int:
    """Return the frame count that the header implies, or 1 if the file cannot be opened."""
    try:
        with open_video_stream(path) as stream:
            estimate = _get_declared_seconds(stream) * float(stream.guessed_rate or 0)
            return max(1, stream.frames or round(estimate))
    except UnreadableImageError:
        return 1


def decode_frames(path: Path) -> Iterator[DecodedFrame]:
    """Yield every frame. If the file is truncated, raise after its last frame."""
    with open_video_stream(path) as stream:
        first_time = None
        for time, pixels in _decode_packets(stream, _read_packets(path, stream)):
            first_time = time if first_time is None else first_time
            yield DecodedFrame(round(float((time - first_time) * stream.time_base), 6), pixels)
        if first_time is None:
            raise UnreadableImageError(path, "has no frames", _REMEDY)


def _read_packets(path: Path, stream: Any) -> Iterator[Any]:
    """Yield the packets of `stream`, the last of which flushes the decoder."""
    container, end_seconds = stream.container, 0.0
    # Matroska declares only the duration of its longest stream, which may be the audio.
    for packet in container.demux(stream) if stream.duration else container.demux():
        if packet.pts is not None:
            packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
            end_seconds = max(end_seconds, float(packet_end))
        if packet.stream.index == stream.index:
            yield packet
    declared_seconds = _get_declared_seconds(stream)
    has_duration = container.format.name.startswith(_FORMATS_WITH_DECLARED_DURATION)
    if has_duration and end_seconds < declared_seconds - _MAX_MISSING_SECONDS:
        cause = f"is truncated at {end_seconds:.1f} of {declared_seconds:.1f} s"
        raise UnreadableImageError(path, cause, "Replace it with an intact copy")


def _decode_packets(stream: Any, packets: Iterator[Any]) -> Iterator[tuple[int, Any | None]]:
    """Yield each frame's time, in the stream's time base, and its pixels or None."""
    av = import_extra("av", "video")
    # AVI stores no presentation times, so FFmpeg's are in decoding order.
    has_frame_times = stream.container.format.name != "avi"
    frame_duration = round(1 / ((stream.guessed_rate or 25) * stream.time_base))
    # A damaged packet loses its key frame flag, but the file's index keeps it.
    get_key_frame_offsets = cache(lambda: {x.pos for x in stream.index_entries if x.is_keyframe})
    pending_times: list[int] = []
    # After an error, a decoder silently drops or delays frames until a later key frame.
    lost_times: set[int] = set()
    time, error_time = 0, -math.inf
    for packet in packets:
        if packet.size and packet.pts is not None and not packet.is_discard:
            heapq.heappush(pending_times, packet.pts)
        try:
            frames = packet.decode()
        except av.FFmpegError:
            if has_frame_times and packet.pts is not None:
                error_time = max(error_time, packet.pts)
            elif pending_times:
                yield heapq.heappop(pending_times), None
            frames = _reset_decoder(stream) if packet.pos in get_key_frame_offsets() else []
        for frame in frames:
            if has_frame_times and frame.pts is not None:
                time = frame.pts
            else:
                time = pending_times[0] if pending_times else time + frame_duration
            if time in lost_times:
                continue
            while pending_times and pending_times[0] <= time:
                if (lost_time := heapq.heappop(pending_times)) < time and error_time > -math.inf:
                    lost_times.add(lost_time)
                    yield lost_time, None
            if frame.key_frame and time > error_time:
                error_time = -math.inf
                lost_times.clear()
            yield time, None if frame.is_corrupt else frame
        if not packet.size and error_time > -math.inf:
            while pending_times:
                yield heapq.heappop(pending_times), None


def _reset_decoder(stream: Any) -> list[Any]:
    """Return the buffered frames, which the decoder would hold until the next key frame."""
    frames = []
    with suppress(import_extra("av", "video").FFmpegError):
        frames = stream.codec_context.decode(None)
    stream.codec_context.flush_buffers()
    return frames


def _get_declared_seconds(stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (stream.container.duration or 0) / 10**6
