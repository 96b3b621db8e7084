"""Matching of scored boxes to ground truth, by the rule of Relation Networks and Pascal VOC."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveate.ops.boxes import compute_box_areas, compute_intersections
from foveate.ops.candidates import pad_batch


class Truth(NamedTuple):
    """An image's ground truth: `boxes` [M, 4], and `labels`, `difficult` and `crowd`, each [M]."""

    boxes: Tensor
    labels: Tensor
    difficult: Tensor
    crowd: Tensor

    @classmethod
    def plain(cls, boxes: Tensor, labels: Tensor) -> Self:
        """Return ground truth without difficult objects or crowds."""
        all_false = torch.zeros_like(labels, dtype=torch.bool)
        return cls(boxes, labels, all_false, all_false)

    @classmethod
    def collate_batch(cls, targets: Sequence[Self]) -> Self:
        """Return a batch. Its padding has no area, so no box matches it."""
        return cls(*map(pad_batch, zip(*targets, strict=True)))

    def to(self, device: torch.device) -> Self:
        return type(self)._make(field.to(device) for field in self)

    def select_rows(self, rows: Tensor) -> Self:
        return type(self)._make(field[rows] for field in self)

    @property
    def is_evaluated(self) -> Tensor:
        """True for the objects that count toward recall."""
        return ~(self.difficult | self.crowd)


class Matches(NamedTuple):
    """The match status of [B, N] boxes at each of T IoU thresholds.

    Attributes:
        iou: Each box's highest IoU with an evaluated object of its class, [B, N].
        true_positives: [B, N, T]. True for the top-scoring box that is assigned to an object.
        duplicates: [B, N, T]. True for the other boxes that are assigned to that object.
        ignored: [B, N, T]. True for a box on a difficult object or in a crowd, unless it is a
            true positive.
    """

    iou: Tensor
    true_positives: Tensor
    duplicates: Tensor
    ignored: Tensor


def match_boxes(
    boxes: Tensor, scores: Tensor, labels: Tensor, targets: Truth, thresholds: Tensor
) -> Matches:
    """Assign each of `boxes` [B, N, 4] to the object of its class with which its IoU is highest.

    Unlike in COCO matching, if a higher-scoring box is assigned to the same object, the box is a
    duplicate and is not reassigned to another object.
    """
    same_class = labels[..., None] == targets.labels[:, None]  # [B, N, M]
    intersections = compute_intersections(boxes, targets.boxes) * same_class
    areas = compute_box_areas(boxes).unsqueeze(-1)
    unions = areas + compute_box_areas(targets.boxes).unsqueeze(1) - intersections
    # As in COCO, overlap with a crowd is relative to the box's area. `box_iou` lacks that mode.
    overlaps = intersections / torch.where(targets.crowd.unsqueeze(1), areas, unions)
    is_evaluated = targets.is_evaluated.unsqueeze(1)
    iou, target_indices = (overlaps * is_evaluated).max(-1)

    is_assigned = iou.unsqueeze(-1) >= thresholds  # [B, N, T]
    ranks = scores.argsort(descending=True, stable=True).argsort()
    priorities = (scores.shape[1] - ranks).unsqueeze(-1) * is_assigned
    target_indices = target_indices.unsqueeze(-1).expand_as(priorities)
    max_priorities = priorities.new_zeros(*targets.labels.shape, len(thresholds))  # [B, M, T]
    max_priorities = max_priorities.scatter_reduce(1, target_indices, priorities, "amax")
    true_positives = is_assigned & (priorities == max_priorities.gather(1, target_indices))
    ignored = ~true_positives & ((overlaps * ~is_evaluated).amax(-1, keepdim=True) >= thresholds)
    return Matches(iou, true_positives, is_assigned & ~true_positives & ~ignored, ignored)
