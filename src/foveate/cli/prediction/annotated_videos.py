"""The annotated videos of `predict --draw`, written one after another as their frames arrive."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path

from foveate.cli.prediction.annotated_images import AnnotatedImageWriter
from foveate.visualization.annotated_video import open_annotated_video
from foveate.visualization.overlay import Overlay

_FrameConsumer = Generator[None, tuple[int, Overlay] | None]
"""Is sent each frame's index and overlay, and then None. After a failure, it ends early."""


class AnnotatedVideoWriter:
    def __init__(self, input_paths: Sequence[Path], image_writer: AnnotatedImageWriter) -> None:
        self._input_paths, self._image_writer = input_paths, image_writer
        self._input_index: int | None = None
        self._consumer: _FrameConsumer | None = None

    def select_input(self, input_index: int) -> None:
        """Finish the current video, unless it is that of `input_index`."""
        if input_index != self._input_index:
            self.finish_video()
            self._input_index = input_index

    def add_frame(self, input_index: int, frame_index: int, overlay: Overlay) -> None:
        self.select_input(input_index)
        if self._consumer is None:
            self._consumer = self._write_video(self._input_paths[input_index])
            self._send_frame(None)  # Starts the generator.
        self._send_frame((frame_index, overlay))

    def finish_video(self) -> None:
        self._send_frame(None)
        self._consumer = None

    def close(self) -> None:
        """Delete the current video if it is unfinished."""
        if self._consumer:
            self._consumer.close()

    def _send_frame(self, frame: tuple[int, Overlay] | None) -> None:
        if self._consumer:
            with suppress(StopIteration):
                self._consumer.send(frame)

    def _write_video(self, path: Path) -> _FrameConsumer:
        with (
            self._image_writer.report_failure(path),
            self._image_writer.stage_output(path) as (output_path, comment),
            open_annotated_video(path, output_path, comment) as draw_frame,
        ):
            while frame := (yield):
                draw_frame(*frame)
