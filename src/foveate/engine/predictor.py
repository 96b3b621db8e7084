"""The Predictor: image sources -> DataLoader -> a task's batched forward pass -> results.

Prediction, evaluation and validation all use it, so the evaluated code is the deployed code.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from foveate import distributed
from foveate.console import track_progress
from foveate.data.image import ImageSource, get_source_path
from foveate.data.inputs import ImageInputs, is_single_image, iterate_images
from foveate.data.parallel import map_in_threads
from foveate.data.video.frames import VideoFrame, expand_videos, format_frame_position
from foveate.engine.feature_extractor import ImageInput
from foveate.errors import UnreadableImageError
from foveate.visualization.image_result import attach_frame


@dataclass(frozen=True)
class PredictionFailure:
    """Replaces the result of an unreadable image in a stream of results."""

    image: str | None
    error: str
    frame_index: int | None = None
    timestamp: float | None = None

    def to_json(self) -> dict[str, Any]:
        position = format_frame_position(self.frame_index, self.timestamp)
        return {"image": self.image, **position, "error": self.error}

    def summary(self) -> str:
        return f"error: {self.error}"


@dataclass(frozen=True)
class Predictor[Output: tuple[Tensor, ...]]:
    """Runs `forward` on batches without gradients.

    Attributes:
        load_image: Loads one source, such as `FeatureExtractor.load_image`. It is called on the
            decoder threads.
        forward: Returns a NamedTuple of tensors, each with a row for each image.
    """

    load_image: Callable[[Any], ImageInput]
    forward: Callable[[Sequence[ImageInput]], Output]
    batch_size: int

    def predict[Result](
        self,
        inputs: ImageInputs,
        build_result: Callable[[ImageInput, Output], Result],
    ) -> Result | Iterator[Result | PredictionFailure]:
        """Return the result of a single image, or for several images a lazy iterator in order.

        Args:
            build_result: Takes an image, and its row of each output tensor on the CPU.
        """
        sources = expand_videos(iterate_images(inputs))
        if is_single_image(inputs):
            return next(self._build_results([self.load_image(next(sources))], build_result))
        return self.iterate_results(sources, build_result)

    def iterate_results[Result](
        self, sources: Iterable[Any], build_result: Callable[[ImageInput, Output], Result]
    ) -> Iterator[Any]:
        """Yield a result for each of `sources`, lazily and in order.

        A loaded item that is not an `ImageInput`, such as a failure, is yielded unchanged.
        """
        batches = create_data_loader(self._try_load_image, sources, self.batch_size)
        return (result for batch in batches for result in self._build_results(batch, build_result))

    def iterate_outputs(self, sources: Sequence[Any]) -> Iterator[Output]:
        """Yield the output of each batch, on the CPU. Several processes divide the batches."""

        def run_batches(batches: Sequence[Sequence[Any]]) -> Iterator[Output]:
            data_loader = create_data_loader(self.load_image, chain(*batches), self.batch_size)
            return map(self.run_batch, data_loader)

        return distributed.map_across_ranks(run_batches, list(batched(sources, self.batch_size)))

    def compute_outputs(
        self,
        sources: Sequence[Any],
        title: str | None = None,
        deadline: float = math.inf,
        min_count: int = 0,
    ) -> Output:
        """Return the concatenated outputs. Stop at `deadline` once there are `min_count` rows."""
        tensors: list[Tensor] = []
        row_count = 0
        with track_progress(title, len(sources), deadline) as advance:
            for output in self.iterate_outputs(sources):
                # Keeping many small tensors among large batch tensors would fragment the heap.
                tensors = tensors or [x.new_empty(len(sources), *x.shape[1:]) for x in output]
                for tensor, rows in zip(tensors, output, strict=True):
                    tensor[row_count : row_count + len(rows)] = rows
                row_count += len(output[0])
                advance(len(output[0]))
                if row_count >= min_count and distributed.is_past_deadline(deadline):
                    break
        return _rebuild_output(output, (tensor[:row_count] for tensor in tensors))

    @torch.no_grad()
    def run_batch(self, images: Sequence[ImageInput]) -> Output:
        output = self.forward(images)
        return _rebuild_output(output, (tensor.cpu() for tensor in output))

    def _try_load_image(self, source: ImageSource) -> ImageInput | PredictionFailure:
        try:
            return self.load_image(source)
        except UnreadableImageError as error:
            position = (source.index, source.timestamp) if isinstance(source, VideoFrame) else ()
            return PredictionFailure(get_source_path(source), str(error), *position)

    def _build_results[Result](
        self, batch: Sequence[Any], build_result: Callable[[ImageInput, Output], Result]
    ) -> Iterator[Any]:
        results: Iterator[Result] = iter(())
        if images := [item for item in batch if isinstance(item, ImageInput)]:
            output = self.run_batch(images)
            rows = map(partial(_rebuild_output, output), zip(*output, strict=True))
            results = map(attach_frame, map(build_result, images, rows), (x.source for x in images))
        return (next(results) if isinstance(item, ImageInput) else item for item in batch)


def create_data_loader[Item](
    load_item: Callable[[Any], Item], sources: Iterable[Any], batch_size: int
) -> Iterable[list[Item]]:
    """Return batches of loaded items, which threads decode ahead of the consumer.

    Worker processes are not used. Each would import torch and timm again, which takes seconds, and
    the caller's script would need a `__main__` guard.
    """
    dataset = _IteratorDataset(map_in_threads(load_item, sources, batch_size))
    # Without a generator of its own, a DataLoader advances the caller's random state.
    return DataLoader(dataset, batch_size, collate_fn=list, generator=torch.Generator())


class _IteratorDataset[Item](IterableDataset[Item]):
    def __init__(self, items: Iterator[Item]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Item]:
        return self.items


def _rebuild_output[Output](template: Output, tensors: Iterable[Tensor]) -> Output:
    return type(template)(*tensors)
