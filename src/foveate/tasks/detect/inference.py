"""From a batch of images to detections, for prediction, validation and evaluation alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor

from foveate.console import logger, track_progress
from foveate.data.dataset import Dataset
from foveate.data.image import read_upright_size
from foveate.engine.feature_extractor import ImageInput, list_image_files
from foveate.engine.predictor import Predictor
from foveate.models.glimpse import get_taken_mask
from foveate.nn import Survivors
from foveate.ops.candidates import pad_batch
from foveate.tasks.boxes.postprocessing import Postprocessor, suppress_batch
from foveate.tasks.detect.candidates import CandidateGenerator, ImageCandidates
from foveate.tasks.detect.detections import Detections
from foveate.tasks.detect.tiles import AutoTiling, Window, list_tile_levels, merge_tiles

_log_once = cache(logger.info)


class ImageDetections(NamedTuple):
    """An image's `detections` for each postprocessor, and the visited `windows` [T, 4]."""

    detections: list[Detections]
    windows: Tensor

    def scale_boxes(self, factors: Tensor) -> Self:
        """Multiply x and y by `factors` [2]."""
        factors = factors.repeat(2)
        detections = [x._replace(boxes=x.boxes * factors) for x in self.detections]
        return type(self)(detections, self.windows * factors)


class PaddedDetections(NamedTuple):
    """A batch of `ImageDetections` as fractions of each image: [B, postprocessors, N, ...]."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    attended: Tensor
    weights: Tensor
    windows: Tensor

    def to_pixels(self, width: int, height: int) -> ImageDetections:
        """Convert one image's row."""
        detections = [Detections(*row).remove_padding() for row in zip(*self[:-1], strict=True)]
        output = ImageDetections(detections, self.windows[get_taken_mask(self.windows)])
        return output.scale_boxes(torch.tensor([width, height]))


class DatasetDetections(NamedTuple):
    """For each postprocessor, the `survivors` of each image in its pixels."""

    survivors: list[list[Survivors]]
    mean_glimpse_count: float


@dataclass(frozen=True)
class DetectorInference:
    """Generates each image's candidates once, and runs each of `postprocessors` on them.

    Attributes:
        tile_size: If set, every image is processed in tiles of this many pixels.
        auto_tiling: Otherwise decides that for each image, from the first postprocessor's boxes.
        min_label: Lower labels are dropped. A class that enrollment has removed has the label -1.
    """

    generator: CandidateGenerator
    postprocessors: Sequence[Postprocessor]
    threshold: float = 0.0
    tile_size: int | None = None
    auto_tiling: AutoTiling | None = None
    min_label: int = 0

    def __call__(self, images: Sequence[ImageInput]) -> PaddedDetections:
        if self.tile_size:
            outputs = [self._detect_in_tiles(self._decode_image(x), self.tile_size) for x in images]
        elif self.auto_tiling:
            outputs = self._detect_at_best_scale(images, self.auto_tiling)
        else:
            outputs = self._detect_batch(images)
        rows = [x.select_rows(x.labels >= self.min_label) for row, _ in outputs for x in row]
        rows = [x._replace(boxes=x.boxes.clamp(0, 1)) for x in rows]
        fields = (x.unflatten(0, (len(images), -1)) for x in Detections.collate_batch(rows))
        return PaddedDetections._make((*fields, pad_batch([x.clamp(max=1) for _, x in outputs])))

    def create_predictor(self) -> Predictor[PaddedDetections]:
        extractor = self.generator.extractor
        load_image = partial(extractor.load_image, views=extractor.views[:1])
        return Predictor(load_image, self, 1 if self.tile_size else self.generator.batch_size)

    def detect_dataset(self, dataset: Dataset, title: str | None = None) -> DatasetDetections:
        batches = self.create_predictor().iterate_outputs(list_image_files(dataset))
        outputs = (PaddedDetections(*row) for batch in batches for row in zip(*batch, strict=True))
        rows, window_count = [], 0
        with track_progress(title, len(dataset)) as advance:
            for sample, output in zip(dataset.samples, outputs, strict=True):
                assert sample.size
                detections, windows = output.to_pixels(*sample.size)
                rows.append([x.to_survivors() for x in detections])
                window_count += len(windows)
                advance(1)
        columns = [list(column) for column in zip(*rows, strict=True)]
        return DatasetDetections(columns, window_count / len(dataset))

    def _detect_batch(self, images: Sequence[ImageInput]) -> list[ImageDetections]:
        batch = self.generator(images)
        candidates = [image.candidates for image in batch]
        columns = [
            map(self._build_detections, suppress_batch(postprocessor, candidates), batch)
            for postprocessor in self.postprocessors
        ]
        return [
            ImageDetections(row, image.windows).scale_boxes(1 / image.size)
            for image, *row in zip(batch, *columns, strict=True)
        ]

    def _build_detections(self, survivors: Survivors, image: ImageCandidates) -> Detections:
        survivors, output = survivors.above(self.threshold), image.output
        if not self.generator.return_attention:
            return Detections.without_attention(survivors)
        relations = output.proposal_indices, output.boxes, output.attention
        return Detections.with_attention(survivors, *(x[0].cpu() for x in relations))

    def _detect_at_best_scale(
        self, images: Sequence[ImageInput], tiling: AutoTiling
    ) -> list[ImageDetections]:
        inference = replace(self, threshold=min(self.threshold, tiling.threshold))
        outputs = inference._detect_batch(images)
        for index, image in enumerate(images):
            if inference._needs_tiles(image, outputs[index].detections[0], tiling):
                _log_once(
                    "An image is far larger than the training images, so it is processed in tiles "
                    f"of {tiling.tile_size} px. A --max-glimpses below their number prevents that."
                )
                outputs[index] = self._detect_in_tiles(self._decode_image(image), tiling.tile_size)
        return [
            ImageDetections([x.select_rows(x.scores >= self.threshold) for x in row], windows)
            for row, windows in outputs
        ]

    def _needs_tiles(self, image: ImageInput, detections: Detections, tiling: AutoTiling) -> bool:
        # An image with cached features has not been decoded.
        size = (
            read_upright_size(image.source)
            if isinstance(image.source, Path) and image.digest
            else image.resized_image.original_size
        )
        max_count = self.generator.max_glimpses
        if not tiling.is_oversized(size, math.inf if max_count is None else max_count):
            return False
        detections = detections._replace(boxes=detections.boxes * torch.tensor(size * 2))
        if not (probes := tiling.select_probes(size, detections)):
            return True
        outputs = self._detect_in_windows(self._decode_image(image), probes)
        return tiling.prefers_tiles(detections, probes, [row[0] for row, _ in outputs])

    def _detect_in_tiles(self, image: Image.Image, tile_size: int) -> ImageDetections:
        tiles = [tile for level in list_tile_levels(image.size, tile_size) for tile in level]
        generator = self.generator
        if generator.max_glimpses is not None:  # The tiles share what they leave of the budget.
            count = max(0, generator.max_glimpses - len(tiles) + 1) // len(tiles)
            generator = replace(generator, max_glimpses=count)
        outputs = replace(self, generator=generator)._detect_in_windows(image, tiles)
        rows, tile_windows = zip(*outputs, strict=True)
        detections = [merge_tiles(image.size, tile_size, x) for x in zip(*rows, strict=True)]
        offsets = torch.tensor(tiles).float()
        glimpses = (x + tile[:2].repeat(2) for x, tile in zip(tile_windows, offsets, strict=True))
        windows = torch.cat([offsets[:-1], *glimpses])  # The last tile is the whole image.
        return ImageDetections(detections, windows).scale_boxes(1 / torch.tensor(image.size))

    def _detect_in_windows(
        self, image: Image.Image, windows: Sequence[Window]
    ) -> list[ImageDetections]:
        """Process each of `windows` as an image of its own. Boxes are in its pixels."""
        predictor = replace(self, tile_size=None, auto_tiling=None, min_label=-1).create_predictor()

        def load_window(window: Window) -> ImageInput:
            resized_image = predictor.load_image(image.crop(window)).resized_image
            return ImageInput(image, None, lambda: resized_image)

        # Only resized windows are prefetched, since each level's crops are larger than the image.
        results = replace(predictor, load_image=lambda window: window).iterate_results(
            map(load_window, windows),
            lambda window, output: output.to_pixels(*window.resized_image.original_size),
        )
        return list(results)

    def _decode_image(self, image: ImageInput) -> Image.Image:
        return self.generator.extractor.image_loader.load(image.source).image
