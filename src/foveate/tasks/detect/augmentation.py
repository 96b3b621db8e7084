"""Random crops of an image and its cached features, and their collation into a batch."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveate.data.resize import SIZE_DIVISOR
from foveate.models.detector.necks import DetectorInput
from foveate.models.multi_layer import GRID_STRIDE
from foveate.nn import Truth
from foveate.ops.boxes import compute_box_areas, flip_boxes, get_box_sizes, get_centers_and_sizes
from foveate.tasks.detect.settings import AugmentationSettings


class Crop(NamedTuple):
    """Float `pixels` [H, W, 3], a `feature_map` [H / 16, W / 16, D], and `targets` on the CPU."""

    pixels: Tensor
    feature_map: Tensor | None
    targets: Truth


def augment_sample(
    entry: Mapping[str, Tensor],
    targets: Truth,
    settings: AugmentationSettings,
    device: torch.device,
) -> Crop:
    """Crop, scale, flip and jitter a cache `entry`. Crops are aligned to the patch grid."""
    grid_size = [length // GRID_STRIDE for length in entry["pixels"].shape[1::-1]]
    # All random values come from one call on the CPU.
    zoom_random, log_zoom, flip_random, *position_randoms = torch.rand(7).tolist()
    is_zoomed = zoom_random < settings.zoom_probability
    zoom = math.exp(settings.zoom * (2 * log_zoom - 1)) if is_zoomed else 1.0
    max_length = settings.crop // GRID_STRIDE or math.inf
    crop_size = [max(1, round(min(length, max_length / zoom))) for length in grid_size]
    width, height = (GRID_STRIDE * max(2, int(min(max_length, x * zoom + 0.5))) for x in crop_size)
    left, top = _select_corner(grid_size, crop_size, targets, settings, position_randoms)
    is_flipped = settings.mirror and flip_random < 0.5

    def transform_map(values: Tensor, patch_size: int) -> Tensor:
        x, y, w, h = (patch_size * length for length in (left, top, *crop_size))
        values = values[y : y + h, x : x + w].to(device).float()
        size = height * patch_size // GRID_STRIDE, width * patch_size // GRID_STRIDE
        if (h, w) != size:
            values = functional.interpolate(values[None].movedim(3, 1), size, mode="bilinear")
            values = values[0].movedim(0, 2)
        return values.flip(1) if is_flipped else values

    scale = torch.tensor([width / crop_size[0], height / crop_size[1]] * 2)
    boxes = (targets.boxes / GRID_STRIDE - torch.tensor([left, top] * 2)) * scale
    clipped_boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
    min_areas = settings.min_visibility * compute_box_areas(boxes)
    is_truncated = compute_box_areas(clipped_boxes) < min_areas
    boxes = flip_boxes(clipped_boxes, width) if is_flipped else clipped_boxes
    targets = targets._replace(boxes=boxes, difficult=targets.difficult | is_truncated)
    return Crop(
        _jitter_colors(transform_map(entry["pixels"], GRID_STRIDE), settings.colour),
        transform_map(entry["feature_map"], 1) if "feature_map" in entry else None,
        targets.select_rows(get_box_sizes(clipped_boxes).amin(-1) > 1),
    )


def collate_crops(crops: Sequence[Crop]) -> DetectorInput:
    """Pad at the right and the bottom, to a multiple of `SIZE_DIVISOR`."""
    lengths = (max(crop.pixels.shape[axis] for crop in crops) for axis in (0, 1))
    height, width = (SIZE_DIVISOR * math.ceil(length / SIZE_DIVISOR) for length in lengths)

    def stack_padded(maps: Sequence[Tensor], stride: int = 1) -> Tensor:
        batch = maps[0].new_zeros(len(maps), height // stride, width // stride, maps[0].shape[2])
        for row, values in zip(batch, maps, strict=True):
            row[: values.shape[0], : values.shape[1]] = values
        return batch

    features = [crop.feature_map for crop in crops if crop.feature_map is not None]
    return DetectorInput(
        stack_padded([crop.pixels for crop in crops]),
        stack_padded(features, GRID_STRIDE) if features else None,
        stack_padded([torch.ones_like(crop.pixels[..., :1], dtype=torch.bool) for crop in crops]),
    )


def _select_corner(
    grid_size: list[int],
    crop_size: list[int],
    targets: Truth,
    settings: AugmentationSettings,
    random_values: list[float],
) -> list[int]:
    """Return the crop's top left patch, usually near an object, since most area is background."""
    (object_random, index_random, *offsets), size = random_values, torch.tensor(crop_size)
    limits = torch.tensor(grid_size) - size
    corner = torch.tensor(offsets) * (limits + 1)
    if len(targets.boxes) and object_random < settings.object_crop_probability:
        center, _ = get_centers_and_sizes(targets.boxes[int(index_random * len(targets.boxes))])
        corner = center / GRID_STRIDE - size * (0.15 + 0.7 * torch.tensor(offsets))
    return corner.clamp(min=0).minimum(limits).long().tolist()


def _jitter_colors(pixels: Tensor, std: float) -> Tensor:
    gain = (std * (torch.randn(1) + 0.4 * torch.randn(3))).exp()
    offset = 128 * (1 - gain) + 48 * std * torch.randn(3)
    # Whole rows are broadcast, since an innermost dimension of 3 does not vectorize.
    offset, gain = torch.stack([offset, gain]).to(pixels.device).repeat(1, pixels.shape[1])
    return torch.addcmul(offset, pixels.flatten(1), gain).view(pixels.shape)
