"""Padded training targets, and the losses that both stages share."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from foveate.nn import Truth
from foveate.ops.boxes import compute_box_areas, compute_intersections

_EPSILON = 1e-7


class TargetBatch(NamedTuple):
    """The ground truth of a batch. Padding has no area.

    Attributes:
        boxes: The evaluated objects, [B, M, 4], with their `labels` and `mask` [B, M].
        ignored: The difficult and crowd boxes, padded.
        unpadded_targets: All boxes without padding, for the modules that take lists.
    """

    boxes: Tensor
    labels: Tensor
    mask: Tensor
    ignored: Truth
    unpadded_targets: Sequence[Truth]

    @classmethod
    def collate_batch(cls, targets: Sequence[Truth], device: torch.device) -> Self:
        """Pad `targets` into a batch on `device`.

        `targets` are on the CPU, where selecting rows needs no device synchronization.
        """
        objects = Truth.collate_batch([x.select_rows(x.is_evaluated) for x in targets]).to(device)
        ignored = Truth.collate_batch([x.select_rows(~x.is_evaluated) for x in targets]).to(device)
        mask = (objects.boxes[..., 2:] > objects.boxes[..., :2]).all(-1)
        return cls(objects.boxes, objects.labels, mask, ignored, [x.to(device) for x in targets])

    def find_ignored(self, boxes: Tensor, class_count: int) -> Tensor:
        """Return whether each box lies mostly on an ignored box of each class, [B, N, C]."""
        areas = compute_box_areas(boxes).unsqueeze(-1)
        is_inside = compute_intersections(boxes, self.ignored.boxes) > 0.5 * areas
        return is_inside.float() @ encode_one_hot(self.ignored.labels, class_count).float() > 0


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return [B, K, D] from `values` [B, N, D] and `indices` [B, K]."""
    return values.gather(1, indices.unsqueeze(-1).expand(-1, -1, values.shape[-1]))


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    return labels.unsqueeze(-1) == torch.arange(class_count, device=labels.device)


def compute_quality_focal_loss(logits: Tensor, targets: Tensor, is_ignored: Tensor) -> Tensor:
    """Return the quality focal loss (Li et al., 2020), summed except for ignored negatives."""
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    losses = cross_entropy * (logits.sigmoid() - targets).square()
    return (losses * ((targets > 0) | ~is_ignored)).sum()


def compute_giou_loss(boxes: Tensor, targets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the GIoU loss and the detached IoU of each pair, both zero outside `mask`.

    torchvision's `generalized_box_iou_loss` indexes by a mask, which synchronizes with the device.
    """
    low, high = boxes.where(mask.unsqueeze(-1), targets).split(2, dim=-1)
    target_low, target_high = targets.split(2, dim=-1)

    def compute_area(sizes: Tensor) -> Tensor:
        return sizes[..., 0] * sizes[..., 1]  # The gradient of `prod` synchronizes too.

    intersection = compute_area((high.minimum(target_high) - low.maximum(target_low)).relu())
    union = compute_area(high - low) + compute_area(target_high - target_low) - intersection
    enclosing_area = compute_area(high.maximum(target_high) - low.minimum(target_low))
    iou = intersection / (union + _EPSILON)
    losses = 1 - iou + (enclosing_area - union) / (enclosing_area + _EPSILON)
    return losses * mask, iou.detach() * mask
