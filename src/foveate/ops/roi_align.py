"""RoIAlign (He et al., 2017) for a batch, with a faster backward pass than torchvision."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision import ops


def align_regions(
    feature_map: Tensor, boxes: Tensor, bin_count: int, stride: int, sampling_ratio: int
) -> Tensor:
    """Pool `boxes` [B, R, 4] from `feature_map` [B, C, H, W], as [B, R, C * bin_count²]."""
    # In deterministic mode, torchvision would call `torch.compile` on a GPU.
    if feature_map.requires_grad or torch.are_deterministic_algorithms_enabled():
        return _sum_neighbors(feature_map, boxes / stride - 0.5, bin_count, sampling_ratio)
    image_indices = torch.ones_like(boxes[..., :1]).cumsum(0) - 1
    rois = torch.cat([image_indices, boxes], dim=-1).flatten(0, 1)
    regions = ops.roi_align(feature_map, rois, bin_count, 1 / stride, sampling_ratio, aligned=True)
    return regions.reshape(*boxes.shape[:2], feature_map.shape[1] * bin_count**2)


def _sum_neighbors(
    feature_map: Tensor, boxes: Tensor, bin_count: int, sampling_ratio: int
) -> Tensor:
    """Compute each bin as a weighted sum of feature vectors.

    torchvision's backward pass on a CPU recomputes the weights for every channel.
    """
    batch_size, channels, height, width = feature_map.shape
    columns, x_weights = _find_neighbors(boxes[..., 0::2], width, bin_count, sampling_ratio)
    rows, y_weights = _find_neighbors(boxes[..., 1::2], height, bin_count, sampling_ratio)
    rows = rows + height * torch.arange(batch_size, device=rows.device).view(-1, 1, 1, 1)
    indices = width * rows[..., None, :, None] + columns[:, :, None, :, None]
    weights = y_weights[..., None, :, None] * x_weights[:, :, None, :, None]
    bins = functional.embedding_bag(
        indices.flatten(4).flatten(0, 3),
        feature_map.movedim(1, 3).flatten(0, 2).float(),
        mode="sum",
        per_sample_weights=weights.flatten(4).flatten(0, 3),
    )
    return bins.view(*boxes.shape[:2], bin_count**2, channels).mT.flatten(2)


def _find_neighbors(
    edges: Tensor, length: int, bin_count: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Return indices and weights [B, R, bin_count, 2 * sampling_ratio] along one axis."""
    point_count = bin_count * sampling_ratio
    fractions = (torch.arange(point_count, device=edges.device) + 0.5) / point_count
    points = torch.lerp(edges[..., :1], edges[..., 1:], fractions).unflatten(2, (bin_count, -1))
    scales = ((points >= -1) & (points <= length)) / sampling_ratio  # A point outside counts as 0.
    points = points.clamp(0, length - 1)
    indices = torch.cat([points.floor(), points.ceil()], dim=3).long()
    return indices, torch.cat([scales * (1 - points.frac()), scales * points.frac()], dim=3)
