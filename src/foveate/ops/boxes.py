"""Box arithmetic. Boxes are x1, y1, x2, y2 in a consistent unit, with any leading dimensions.

Unlike those of `torchvision.ops`, these sizes and areas are always positive, so a degenerate box
causes no NaN in a quotient, a logarithm or a gradient.
"""

import torch
from torch import Tensor

_MIN_SIZE = 1e-6
_MAX_OUTWARD_SHIFT, _MAX_INWARD_SHIFT = 4.0, 0.49


def make_size_tensor(width: int, height: int) -> Tensor:
    """Return [width, height]. Unlike `torch.tensor`, this keeps both dynamic in a traced graph."""
    return torch.tensor([1.0, 0]) * width + torch.tensor([0.0, 1]) * height


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return widths and heights, [..., 2], clamped to at least 1e-6."""
    top_left, bottom_right = boxes.split(2, dim=-1)
    return (bottom_right - top_left).clamp(min=_MIN_SIZE)


def get_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = get_box_sizes(boxes)
    return boxes[..., :2].add(sizes, alpha=0.5), sizes


def compute_box_areas(boxes: Tensor) -> Tensor:
    return get_box_sizes(boxes).prod(-1)


def compute_intersections(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the pairwise intersection areas, [..., N, M], of [..., N, 4] and [..., M, 4]."""
    # M is the last, contiguous dimension, so the element-wise operations vectorize.
    min1, max1 = boxes1.unsqueeze(-1).split(2, dim=-2)
    min2, max2 = boxes2.transpose(-1, -2).contiguous().unsqueeze(-3).split(2, dim=-2)
    sizes = (max1.minimum(max2) - min1.maximum(min2)).relu_()  # [..., N, 2, M]
    return sizes[..., 0, :] * sizes[..., 1, :]


def compute_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the pairwise IoU, [..., N, M]. It is 0 for a box without area."""
    # torchvision's `box_iou` (0.29) returns NaN for two boxes without area, which padding has,
    # and is slower: 1.5 ms against 0.3 ms for 300 x 300 boxes on one AMD EPYC core.
    intersections = compute_intersections(boxes1, boxes2)
    areas1, areas2 = compute_box_areas(boxes1), compute_box_areas(boxes2)
    return intersections / (areas1.unsqueeze(-1) + areas2.unsqueeze(-2) - intersections)


def flip_boxes(boxes: Tensor, width: float) -> Tensor:
    """Flip `boxes` horizontally in an image of the given `width`."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], dim=-1)


def shift_box_edges(boxes: Tensor, offsets: Tensor) -> Tensor:
    """Shift each edge by its offset, in box widths or heights. No edge crosses the center."""
    sizes, inward_signs = get_box_sizes(boxes), offsets.new_tensor([1, 1, -1, -1])
    offsets = (offsets * inward_signs).clamp(-_MAX_OUTWARD_SHIFT, _MAX_INWARD_SHIFT) * inward_signs
    return boxes + offsets * torch.cat([sizes, sizes], dim=-1)
