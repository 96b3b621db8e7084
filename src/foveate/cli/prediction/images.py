"""Predicting on images and videos, with results on stdout, in --out and in annotated copies."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path
from typing import Any, TextIO

import msgspec
import torch

from foveate import distributed
from foveate.cli.prediction.annotated_images import AnnotatedImageWriter
from foveate.cli.prediction.annotated_videos import AnnotatedVideoWriter
from foveate.cli.prediction.journal import Journal, JournalPosition
from foveate.cli.prediction.request import PredictRequest
from foveate.cli.prediction.stream import (
    Prediction,
    estimate_result_count,
    get_input_key,
    predict_boxes,
    predict_inputs,
)
from foveate.console import escape_control_characters, logger, track_progress
from foveate.data.prelabel import Prelabel
from foveate.engine.model import PredictionWriter
from foveate.engine.predictor import PredictionFailure
from foveate.errors import FoveateError
from foveate.tasks.protocol import SupportsClassification
from foveate.visualization.image_result import ImageResult
from foveate.visualization.overlay import Overlay

# An annotated video cannot be continued, so the journal holds what is needed to draw it again.
_OVERLAY_KEY = "frame_overlay"


def predict_images(request: PredictRequest, device: torch.device) -> None:
    """Predict on `request.image_paths`. Under torchrun, rank 0 prints and writes all results."""
    if request.video_paths and (request.boxes or request.writes_coco_results):
        cause = "is a video, whose frames have no image ids for --boxes or COCO results"
        remedy = "Write a .jsonl or .csv file, or use --format coco with a directory"
        raise FoveateError(request.video_paths[0], cause, remedy)
    with ExitStack() as exit_stack:
        writer = _PredictionWriter(request, exit_stack)
        if request.boxes:  # The other ranks have returned.
            position = writer.open_destinations()
            predictions = predict_boxes(request, position)
        else:
            position = distributed.run_on_main_process(writer.open_destinations)
            predictions = predict_inputs(request, position, device)
        remaining_count = max(estimate_result_count(request) - position.entry_count, 0)
        with track_progress("Predicting", remaining_count) as advance_progress:
            for prediction in predictions:
                if request.is_main_process:
                    writer.add_prediction(prediction)
                advance_progress(1)
        if request.is_main_process:
            writer.finish_run()


class _PredictionWriter:
    """Writes a request's results to stdout, --out and the --draw directory."""

    def __init__(self, request: PredictRequest, exit_stack: ExitStack) -> None:
        self._request, self._exit_stack = request, exit_stack
        self._prelabel_output = request.prelabel_output
        self._journal: Journal | None = None
        self._image_writer: AnnotatedImageWriter | None = None
        self._video_writer: AnnotatedVideoWriter | None = None
        self._write_records: PredictionWriter = _write_json_lines
        self._result_count = self._failure_count = 0

    def open_destinations(self) -> JournalPosition:
        """Validate every destination, and return the position after the completed results."""
        request, position = self._request, JournalPosition()
        if request.output_path:
            position = self._open_output(request.output_path)
        if request.annotated_image_directory:
            self._image_writer = AnnotatedImageWriter(request, request.annotated_image_directory)
            video_writer = AnnotatedVideoWriter(request.image_paths, self._image_writer)
            self._video_writer = self._exit_stack.enter_context(closing(video_writer))
            first_index = position.entry_count - position.last_input_entry_count
            for record in islice(self._read_entries(), first_index, None):
                if fields := record.get(_OVERLAY_KEY):
                    frame_index, overlay = msgspec.convert(fields, tuple[int, Overlay])
                    video_writer.add_frame(position.input_count - 1, frame_index, overlay)
        return position

    def add_prediction(self, prediction: Prediction) -> None:
        input_index, result, record, input_key = prediction
        self._result_count += 1
        self._failure_count += isinstance(result, PredictionFailure)
        # Drawing comes first, so that the annotated copy of every earlier input is complete.
        overlay_fields = self._draw_result(input_index, result)
        if self._journal and record and input_key:
            self._journal.append_entry(input_key, json.dumps(record | overlay_fields).encode())
        if self._request.as_json:
            print(json.dumps(result.to_json()))
        elif not self._journal:
            name = str(self._request.image_paths[input_index])
            if result.frame_index is not None:
                name += f" frame {result.frame_index} ({result.timestamp:.2f} s)"
            print(*map(escape_control_characters, (name, result.summary())), sep="\t")

    def finish_run(self) -> None:
        request, journal = self._request, self._journal
        if self._failure_count == self._result_count:
            if record := next(self._read_records(), None):
                logger.warning(record["error"])
            if journal:
                journal.delete_file()
            remedy = "Pass images or videos in a supported format"
            raise FoveateError(request.image_paths[0], "no image could be read", remedy)
        if self._failure_count:
            noun = "images and frames" if request.video_paths else "images"
            logger.warning(
                f"{self._failure_count} of {self._result_count} {noun} could not be read."
            )
        if self._video_writer:
            self._video_writer.finish_video()
        if self._image_writer and (failure_count := self._image_writer.failure_count):
            noun = "inputs" if request.video_paths else "images"
            logger.warning(
                f"{failure_count} of {len(request.image_paths)} {noun} could not be drawn."
            )
        if journal:
            self._write_output(journal)

    def _open_output(self, output_path: Path) -> JournalPosition:
        request, output = self._request, self._prelabel_output
        if output:
            is_resumed = request.resume and request.journal_path.exists()
            if is_resumed and output.format == "xmp" and not output.merge:
                # The interrupted run passed this check, and may have written some sidecars since.
                output = self._prelabel_output = replace(output, overwrite=True)
            output.check_destination(request.image_paths, request.model.classes)
        else:
            self._write_records = _select_writer(request, output_path)
        input_keys = starmap(get_input_key, enumerate(request.image_paths))
        self._journal = self._exit_stack.enter_context(request.open_journal(input_keys))
        self._result_count = self._journal.entry_count
        self._failure_count = sum("error" in record for record in self._read_records())
        return self._journal.restored_position

    def _draw_result(
        self, input_index: int, result: ImageResult | PredictionFailure
    ) -> dict[str, Any]:
        """Draw `result`, and return the fields that its journal entry needs for that."""
        if not (self._image_writer and self._video_writer):
            return {}
        self._video_writer.select_input(input_index)
        if isinstance(result, PredictionFailure):
            return {}
        if result.frame_index is None:
            self._image_writer.save(self._request.image_paths[input_index], result)
            return {}
        overlay = result.create_overlay()
        self._video_writer.add_frame(input_index, result.frame_index, overlay)
        return {_OVERLAY_KEY: msgspec.to_builtins((result.frame_index, overlay))}

    def _write_output(self, journal: Journal) -> None:
        if self._prelabel_output:
            records = self._read_records
            prelabels = (msgspec.convert(x, Prelabel) for x in records() if "error" not in x)
            failed_paths = [Path(x["image"]) for x in records() if "error" in x]
            self._prelabel_output.write_prelabels(prelabels, failed_paths)
            journal.delete_file()
            return
        with (
            journal.commit_output() as path,
            path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            self._write_records(self._read_records(), file, journal.output_path.parent)
        logger.info(f"Wrote {journal.output_path}.")

    def _read_entries(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._journal.read_results() if self._journal else ())

    def _read_records(self) -> Iterator[dict[str, Any]]:
        for record in self._read_entries():
            record.pop(_OVERLAY_KEY, None)
            yield record


def _select_writer(request: PredictRequest, output_path: Path) -> PredictionWriter:
    writers = {".jsonl": _write_json_lines, **request.model.get_writers(request.image_source)}
    if isinstance(request.model, SupportsClassification):
        # A classifier's .csv has one row per image, and its .json has one per box.
        del writers[".csv" if request.boxes else ".json"]
    if not (writer := writers.get(request.output_suffix)):
        remedy = f"Use the extension {' or '.join(writers)}, or pass --format"
        raise FoveateError(output_path, "this model cannot write that format", remedy)
    if request.writes_coco_results:  # A dry run without boxes validates the image ids.
        records = (PredictionFailure(str(path), "").to_json() for path in request.image_paths)
        writer(records, io.StringIO(), output_path.parent)
    return writer


def _write_json_lines(records: Iterable[dict[str, Any]], file: TextIO, _directory: Path) -> None:
    file.writelines(json.dumps(record) + "\n" for record in records)
