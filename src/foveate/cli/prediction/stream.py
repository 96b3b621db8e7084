"""The predictions of a request, in input order, from any position of an interrupted run."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, groupby, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import msgspec
import torch

from foveate import distributed
from foveate.cli.prediction.journal import JournalPosition
from foveate.cli.prediction.request import PredictRequest
from foveate.data.file_search import is_video_file
from foveate.data.video.decoding import estimate_frame_count
from foveate.data.video.frames import FRAME_KEYS, read_video
from foveate.engine.predictor import PredictionFailure
from foveate.files import hash_file
from foveate.tasks.protocol import SupportsClassification
from foveate.visualization.image_result import ImageResult

# Scores depend on batch composition in their last bits. A run with --out therefore restarts
# batching at fixed image indices, and a resumed run starts at the last such index.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 64, 512

_IndexedSource = tuple[int, Any]
"""The index of an input, and its path or one of its frames."""


@runtime_checkable
class _HasCocoRecord(Protocol):
    """A result whose COCO output needs fields that `to_json` omits."""

    def to_coco_record(self) -> dict[str, Any]: ...


class Prediction(NamedTuple):
    """One image's prediction. `result` is printed and drawn, and `record` is written to --out."""

    input_index: int
    result: ImageResult | PredictionFailure
    record: dict[str, Any] | None = None
    input_key: list[Any] | None = None


def get_input_key(input_index: int, path: Path) -> list[Any]:
    return [input_index, str(path), hash_file(path)]


def estimate_result_count(request: PredictRequest) -> int:
    return sum(
        len(range(0, estimate_frame_count(path), request.frame_stride))
        if is_video_file(path)
        else 1
        for path in request.image_paths
    )


def predict_inputs(
    request: PredictRequest, position: JournalPosition, device: torch.device
) -> Iterator[Prediction]:
    """Yield the predictions that follow `position`, on every rank."""
    size_per_rank = _CPU_CHUNK_SIZE if device.type == "cpu" else _GPU_CHUNK_SIZE
    chunk_size = (1 if request.tile else size_per_rank) * distributed.get_world_size()
    predict_chunk = partial(_predict_chunk, _PredictionBuilder(request))
    for sources, completed_count in _iterate_unfinished_groups(request, position):
        if not request.output_path:
            yield from predict_chunk(sources)
            continue
        repeated_count = completed_count % chunk_size
        sources = islice(sources, completed_count - repeated_count, None)
        # Chunks are lazy, since a chunk of decoded frames could take gigabytes.
        chunks = (chain([first], islice(sources, chunk_size - 1)) for first in sources)
        yield from islice(chain.from_iterable(map(predict_chunk, chunks)), repeated_count, None)


def predict_boxes(request: PredictRequest, position: JournalPosition) -> Iterator[Prediction]:
    """Yield the predictions of `request.boxes` in the images that follow `position`."""
    assert isinstance(request.model, SupportsClassification) and request.boxes
    paths, start_index = request.image_paths, position.input_count
    # Boxes are joined to all of the images. `results` is lazy, so the completed ones are skipped.
    results = request.model.predict_boxes(
        [*paths[start_index:], *paths[:start_index]],
        request.boxes,
        request.image_source,
        threshold=request.threshold,
    )
    builder = _PredictionBuilder(request)
    yield from map(builder.create_prediction, range(start_index, len(paths)), results)


def _iterate_unfinished_groups(
    request: PredictRequest, position: JournalPosition
) -> Iterator[tuple[Iterator[_IndexedSource], int]]:
    """Yield the sources of each video or run of images, and how many of them are completed."""
    paths = request.image_paths
    for is_video, group in groupby(enumerate(paths), lambda item: is_video_file(item[1])):
        inputs = list(group)
        if not is_video:
            completed_count = max(position.input_count - inputs[0][0], 0)
            if completed_count < len(inputs):
                yield iter(inputs), completed_count
            continue
        for index, path in inputs:
            if index + 1 >= position.input_count:
                is_started = index + 1 == position.input_count
                frames = zip(repeat(index), read_video(path, request.frame_stride))
                yield frames, position.last_input_entry_count if is_started else 0


def _predict_chunk(
    builder: "_PredictionBuilder", sources: Iterable[_IndexedSource]
) -> Iterator[Prediction]:
    shard = islice(sources, distributed.get_rank(), None, distributed.get_world_size())
    return distributed.gather_in_order(builder.predict_sources(shard))


class _PredictionBuilder:
    def __init__(self, request: PredictRequest) -> None:
        self._request = request
        self._get_input_key = lru_cache(1)(get_input_key)  # A video is hashed once.

    def predict_sources(self, sources: Iterable[_IndexedSource]) -> Iterator[Prediction]:
        request, input_indices = self._request, deque[int]()
        keeps_all_boxes = request.writes_coco_results and request.keeps_all_boxes
        displayed_results: Iterator[Any] = repeat(None)
        # Filtering the results would not do: an object's attention depends on the other objects.
        if keeps_all_boxes and (request.as_json or request.annotated_image_directory):
            sources = list(sources)
            displayed_results = request.model.predict([source for _, source in sources])

        def iterate_images() -> Iterator[Any]:
            for index, source in sources:
                input_indices.append(index)
                yield source

        threshold = 0 if keeps_all_boxes else request.threshold
        results = request.model.predict(iterate_images(), threshold=threshold)
        for result, displayed_result in zip(results, displayed_results, strict=False):
            prediction = self.create_prediction(input_indices.popleft(), result)
            yield prediction._replace(result=displayed_result or result)

    def create_prediction(
        self, input_index: int, result: ImageResult | PredictionFailure
    ) -> Prediction:
        if not self._request.output_path:
            return Prediction(input_index, result)
        input_key = self._get_input_key(input_index, self._request.image_paths[input_index])
        return Prediction(input_index, result, self._create_record(result), input_key)

    def _create_record(self, result: ImageResult | PredictionFailure) -> dict[str, Any]:
        request = self._request
        if request.prelabel_output and isinstance(result, ImageResult):
            return msgspec.to_builtins(result.to_prelabel())
        if request.writes_coco_results and isinstance(result, _HasCocoRecord):
            return result.to_coco_record()
        if request.video_paths and request.output_suffix == ".csv":  # All rows have all columns.
            return dict.fromkeys(FRAME_KEYS) | result.to_json()
        return result.to_json()
