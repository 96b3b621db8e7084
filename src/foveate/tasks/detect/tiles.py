"""Dividing a very large image into tiles, and merging their detections."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice

import torch
from torch import Tensor

from foveate.ops.boxes import (
    compute_box_areas,
    compute_intersections,
    compute_iou,
    get_centers_and_sizes,
)
from foveate.ops.regions import make_pixel_windows
from foveate.tasks.detect.detections import Detections

Window = tuple[int, int, int, int]

_OVERLAP = 0.25
_MARGIN = 0.03  # The box of an object that a tile cuts may stop this far short of its edge.
_SAME_LEVEL_IOU = 0.5
_CROSS_LEVEL_IOU = 0.3  # A larger tile blurs a small object, and its box is loose.
_MIN_OVERSIZE_RATIO = 1.9
_MAX_PROBE_COUNT = 4
_MIN_FRAGMENT_OVERLAP, _MAX_FRAGMENT_AREA = 0.5, 0.25
_MERGE_CHUNK_SIZE = 256


@dataclass(frozen=True)
class AutoTiling:
    """Decides whether to tile an image that is far larger than the training images.

    It may show a larger scene, which needs tiles, or a usual scene in more pixels, whose objects
    no tile contains. So a few tiles are probed where the whole image has detections.

    Attributes:
        tile_size: The side of a square with the area of a large training image, in pixels.
        threshold: The score from which a detection counts.
        class_count: Only labels below this count, so that enrolled classes change no decision.
    """

    tile_size: int
    threshold: float
    class_count: int

    def is_oversized(self, image_size: tuple[int, int], max_tile_count: float) -> bool:
        if math.prod(image_size) < (_MIN_OVERSIZE_RATIO * self.tile_size) ** 2:
            return False
        return sum(map(len, list_tile_levels(image_size, self.tile_size)[:-1])) <= max_tile_count

    def select_probes(self, image_size: tuple[int, int], detections: Detections) -> list[Window]:
        """Return the tiles nearest to the top `detections` of the whole image."""
        tiles = list_tile_levels(image_size, self.tile_size)[0]
        boxes = self._select_confident(detections).boxes[:_MAX_PROBE_COUNT]
        centers, tile_centers = (
            get_centers_and_sizes(x)[0] for x in (boxes, torch.tensor(tiles).float())
        )
        indices = torch.cdist(centers, tile_centers).argmin(1).unique()
        return [tiles[index] for index in indices.tolist()]

    def prefers_tiles(
        self, detections: Detections, probes: Sequence[Window], tiles: Sequence[Detections]
    ) -> bool:
        """Return whether `tiles`, the detections in `probes`, outweigh the whole image's there."""
        detections, *tiles = map(self._select_confident, (detections, *tiles))
        overlap_counts = compute_intersections(detections.boxes, torch.tensor(probes)).gt(0).sum(1)
        tile_weight = sum(
            tile.scores[~_is_fragment(tile, probe, detections)].square().sum()
            for tile, probe in zip(tiles, probes, strict=True)
        )
        return bool(tile_weight > (overlap_counts * detections.scores.square()).sum())

    def _select_confident(self, detections: Detections) -> Detections:
        is_trained = detections.labels < self.class_count
        return detections.select_rows(is_trained & (detections.scores >= self.threshold))


def list_tile_levels(image_size: tuple[int, int], tile_size: int) -> list[list[Window]]:
    """Return the tile windows of each level. Tiles overlap by 25%, so small objects are not cut.

    The first level has `tile_size` pixels. Each further level doubles the size for larger objects,
    until one tile is the whole image.
    """
    size = torch.tensor(image_size)
    edges = make_pixel_windows(size, tile_size, _OVERLAP).minimum(size.repeat(2))
    windows = list(map(tuple, edges.tolist()))
    if tile_size >= max(image_size):
        return [windows]
    return [windows, *list_tile_levels(image_size, 2 * tile_size)]


def merge_tiles(
    image_size: tuple[int, int], tile_size: int, tiles: Iterable[Detections]
) -> Detections:
    """Merge `tiles`, the detections of each window of `list_tile_levels` in window pixels."""
    levels, finer_interiors, tiles = [], torch.zeros(0, 4), iter(tiles)
    for level, windows in enumerate(list_tile_levels(image_size, tile_size)):
        interiors = _compute_interiors(windows, image_size, _MARGIN * tile_size * 2**level)
        tile_detections = []
        for window, interior, tile in zip(
            windows, interiors, islice(tiles, len(windows)), strict=True
        ):
            boxes = tile.boxes + torch.tensor(window[:2] * 2)
            mask = _is_inside_any(boxes, interior[None]) & ~_is_inside_any(boxes, finer_interiors)
            tile_detections.append(tile._replace(boxes=boxes).select_rows(mask))
        levels.append(reduce(partial(_merge_pair, _SAME_LEVEL_IOU), tile_detections))
        finer_interiors = interiors
    merged_detections = reduce(partial(_merge_pair, _CROSS_LEVEL_IOU), levels)
    order = merged_detections.scores.argsort(descending=True, stable=True)
    return merged_detections.select_rows(order)


def _is_fragment(tile: Detections, window: Window, detections: Detections) -> Tensor:
    """Return whether each box of `tile` is a small part of a more confident one of `detections`."""
    boxes = tile.boxes + torch.tensor(window[:2] * 2)
    areas = compute_box_areas(boxes)[:, None]
    is_inside = compute_intersections(boxes, detections.boxes) > _MIN_FRAGMENT_OVERLAP * areas
    is_small = areas < _MAX_FRAGMENT_AREA * compute_box_areas(detections.boxes)
    return (is_inside & is_small & (tile.scores[:, None] < detections.scores)).any(1)


def _merge_pair(min_iou: float, first: Detections, second: Detections) -> Detections:
    """Concatenate `first` and `second`. Of a duplicate pair, keep the box with the higher score."""
    is_first_kept, is_second_kept = (torch.ones_like(x.scores).bool() for x in (first, second))
    # Consecutive boxes come from nearby tiles, so each chunk is compared with few others.
    for start in range(0, len(second.scores), _MERGE_CHUNK_SIZE):
        chunk = slice(start, start + _MERGE_CHUNK_SIZE)
        boxes = second.boxes[chunk]
        bounds = torch.cat([boxes[:, :2].amin(0), boxes[:, 2:].amax(0)])
        rows = compute_intersections(bounds[None], first.boxes)[0].nonzero()[:, 0]
        is_duplicate = compute_iou(first.boxes[rows], boxes) > min_iou
        is_duplicate &= first.labels[rows, None] == second.labels[chunk]
        is_higher = first.scores[rows, None] >= second.scores[chunk]
        is_first_kept[rows] &= ~(is_duplicate & ~is_higher).any(1)
        is_second_kept[chunk] = ~(is_duplicate & is_higher).any(0)
    return first.concatenate_rows(second).select_rows(torch.cat([is_first_kept, is_second_kept]))


def _compute_interiors(windows: Sequence[Window], size: tuple[int, int], margin: float) -> Tensor:
    """Return each window less a margin, except along the image's own edges."""
    edges = torch.tensor(windows)
    is_inner_edge = edges != torch.tensor([0, 0, *size])
    return edges + margin * torch.tensor([1, 1, -1, -1]) * torch.where(is_inner_edge, 1, -1)


def _is_inside_any(boxes: Tensor, regions: Tensor) -> Tensor:
    gaps = (boxes.unsqueeze(1) - regions) * torch.tensor([1, 1, -1, -1])
    return (gaps >= 0).all(-1).any(-1)
