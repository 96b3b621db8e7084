"""Regions of a feature map of H x W = N patches. Points and boxes are normalized to 0..1."""

import math

import torch
from torch import Tensor


def get_patch_centers(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """Return the (x, y) center of every patch in row-major order, [N, 2]."""
    ys, xs = _get_axis_centers(height, device), _get_axis_centers(width, device)
    ys, xs = torch.meshgrid(ys, xs, indexing="ij")
    return torch.stack([xs.flatten(), ys.flatten()], dim=1)


def compute_region_sizes(scales: tuple[float, ...], ratios: tuple[float, ...]) -> Tensor:
    """Return the width and height, [K, 2], of a region of area scale² for each scale and ratio."""
    return torch.tensor([[s * r**0.5, s / r**0.5] for s in scales for r in ratios])


def make_regions(centers: Tensor, sizes: Tensor) -> Tensor:
    """Return boxes [..., K, 4] of `sizes` [K, 2] at `centers` [..., 2], clipped to the image."""
    centers = centers.unsqueeze(-2)
    return torch.cat([centers - sizes / 2, centers + sizes / 2], dim=-1).clamp(0, 1)


def make_window_grid(scale: float, aspect_ratio: float, overlap: float) -> Tensor:
    """Return windows [K, 4] that cover the image, in row-major order.

    A window has `scale`² of the area, and is square in an image of `aspect_ratio` (width / height).
    Neighbors overlap by at least the fraction `overlap` of their size.
    """
    size = torch.tensor([scale / aspect_ratio**0.5, scale * aspect_ratio**0.5]).clamp(max=1)
    xs, ys = (
        torch.linspace(0, 1 - length, 1 + math.ceil((1 - length) / (length * (1 - overlap))))
        for length in size.tolist()
    )
    corners = torch.cartesian_prod(ys, xs).flip(1)
    return torch.cat([corners, corners + size], dim=1)


def make_pixel_windows(image_size: Tensor, window_size: int, overlap: float) -> Tensor:
    """Return squares [K, 4] in integer pixels that cover an image of `image_size` (width, height).

    Neighbors overlap by at least the fraction `overlap`. A window may exceed a smaller image.
    """
    ranges = (image_size - window_size).clamp(min=0)
    step_counts = (ranges / ((1 - overlap) * window_size)).ceil().long()
    window_count = (step_counts + 1).prod().item()
    torch._check(window_count > 0)
    indices = torch.arange(window_count, device=image_size.device)
    steps = torch.stack([indices // (step_counts[1] + 1), indices % (step_counts[1] + 1)], dim=1)
    corners = ranges * steps // step_counts.clamp(min=1)
    return torch.cat([corners, corners + window_size], dim=1)


def compute_patch_masks(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return whether each of `boxes` [..., 4] contains the center of each patch, [..., N]."""
    x1, y1, x2, y2 = boxes[..., None].unbind(-2)
    ys, xs = _get_axis_centers(height, boxes.device), _get_axis_centers(width, boxes.device)
    row_mask, column_mask = (y1 <= ys) & (ys <= y2), (x1 <= xs) & (xs <= x2)
    return (row_mask[..., :, None] & column_mask[..., None, :]).flatten(-2)


def flood_fill(seed: Tensor, mask: Tensor) -> Tensor:
    """Return the patches of `mask` that are 8-connected to the ones in `seed`, all [..., H, W].

    `seed` is dilated max(H, W) times, so a connected path of more patches is truncated.
    """
    height, width = seed.shape[-2:]
    row_adjacency, column_adjacency = (
        seed.new_ones(size, size).triu(-1).tril(1) for size in (height, width)
    )
    mask_values = mask.to(seed.dtype)
    for _ in range(max(height, width)):
        seed = torch.minimum(row_adjacency @ seed @ column_adjacency, mask_values)
    return seed > 0


def compute_bounding_boxes(masks: Tensor) -> Tensor:
    """Return the bounding box, [..., 4], of each of the non-empty `masks` [..., H, W]."""
    starts, ends = [], []
    for is_covered in (masks.bool().any(-2), masks.bool().any(-1)):  # Columns, and then rows.
        length = is_covered.shape[-1]
        indices = torch.arange(length, device=masks.device)
        starts.append(indices.where(is_covered, length).amin(-1) / length)
        ends.append((indices + 1).where(is_covered, 0).amax(-1) / length)
    return torch.stack([*starts, *ends], dim=-1)


def compute_pooling_weights(boxes: Tensor, height: int, width: int, bins: int = 1) -> Tensor:
    """Return the weight of each patch in each bin of `boxes` [..., 4], as [..., bins², N].

    The product of the weights and the flattened feature map is each bin's mean of the bilinearly
    interpolated map, which is the limit of RoIAlign for infinitely many samples.
    """
    # `torchvision.ops.roi_align` only approximates this mean, and is slower: 5.2 ms against 3.9 ms
    # for 9 regions on each of 32 maps of 18 x 18 x 384, on one AMD EPYC core.
    x1, y1, x2, y2 = boxes.unbind(-1)
    row_weights = _compute_axis_weights(y1, y2, height, bins)
    column_weights = _compute_axis_weights(x1, x2, width, bins)
    # [..., bins, bins, H, W]
    weights = row_weights[..., :, None, :, None] * column_weights[..., None, :, None, :]
    return weights.flatten(-2).flatten(-3, -2)


def _get_axis_centers(size: int, device: torch.device | None) -> Tensor:
    return (torch.arange(size, device=device) + 0.5) / size


def _compute_axis_weights(start: Tensor, end: Tensor, size: int, bins: int) -> Tensor:
    """Return the integral of each patch's triangular kernel over each bin, [..., bins, size]."""
    fractions = torch.linspace(0, 1, bins + 1, device=start.device)
    edges = size * (start[..., None] + (end - start)[..., None] * fractions)
    offsets = (edges[..., None] - torch.arange(size, device=start.device) - 0.5).clamp(-1, 1)
    integrals = offsets - offsets * offsets.abs() / 2
    weights = integrals[..., 1:, :] - integrals[..., :-1, :]
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-12)
