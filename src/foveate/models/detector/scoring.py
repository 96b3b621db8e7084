"""Two ways to decode the head's outputs into scored boxes, each with its loss."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.detector.losses import (
    TargetBatch,
    compute_giou_loss,
    compute_quality_focal_loss,
    encode_one_hot,
    gather_rows,
)
from foveate.models.detector.proposers import Proposals
from foveate.ops.boxes import compute_iou, get_centers_and_sizes, shift_box_edges

_OFFSET_SCALE = 0.1
_CENTER_WEIGHT, _SIZE_WEIGHT, _MAX_LOG_SCALE = 10, 5, math.log(1000 / 16)  # Faster R-CNN's.


@dataclass(frozen=True)
class Scoring(ABC):
    """Decodes the head's `outputs` [B, R, D]: class logits, then four box offsets."""

    positive_iou: float

    @abstractmethod
    def decode_outputs(self, outputs: Tensor, proposals: Proposals) -> tuple[Tensor, Tensor]:
        """Return scores [B, R, C] in 0..1, and the refined boxes [B, R, 4]."""

    @abstractmethod
    def flip_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the `outputs` for a horizontally flipped image to outputs for the original."""

    @abstractmethod
    def sample_auxiliary_boxes(self, proposals: Proposals, targets: TargetBatch) -> Proposals:
        """Return more boxes to train on. They are queries of the relation modules, never keys."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, proposals: Proposals, targets: TargetBatch) -> Tensor:
        """Return the batch's mean loss."""

    def match_proposals(
        self, proposals: Proposals, targets: TargetBatch
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return whether each proposal is positive, and its nearest object's box and label."""
        iou, indices = compute_iou(proposals.boxes, targets.boxes).max(-1)
        is_positive = (iou >= self.positive_iou) & proposals.mask
        return is_positive, gather_rows(targets.boxes, indices), targets.labels.gather(1, indices)


@dataclass(frozen=True)
class QualityScoring(Scoring):
    """Scoring that corrects the proposer's logits to predict the IoU of the refined box."""

    box_jitter: float
    box_loss_weight: float

    def decode_outputs(self, outputs: Tensor, proposals: Proposals) -> tuple[Tensor, Tensor]:
        boxes = shift_box_edges(proposals.boxes, _OFFSET_SCALE * outputs[..., -4:])
        return (proposals.logits + outputs[..., :-4]).sigmoid(), boxes

    def flip_outputs(self, outputs: Tensor) -> Tensor:
        left, top, right, bottom = outputs[..., -4:].split(1, dim=-1)
        return torch.cat([outputs[..., :-4], -right, top, -left, bottom], dim=-1)

    def sample_auxiliary_boxes(self, proposals: Proposals, targets: TargetBatch) -> Proposals:
        boxes, logits, mask = proposals
        weights = (logits.amax(-1).sigmoid().square() + 1e-9) * mask
        indices = weights.multinomial(1 + mask.shape[1] // 2, replacement=True)
        boxes = gather_rows(boxes, indices)
        boxes = shift_box_edges(boxes, self.box_jitter * torch.randn_like(boxes))
        mask = torch.arange(indices.shape[1], device=mask.device) <= mask.sum(1, True) // 2
        return Proposals(boxes, gather_rows(logits, indices), mask)

    def compute_loss(self, outputs: Tensor, proposals: Proposals, targets: TargetBatch) -> Tensor:
        logits, class_count = proposals.logits + outputs[..., :-4], proposals.logits.shape[-1]
        is_positive, target_boxes, labels = self.match_proposals(proposals, targets)
        _, boxes = self.decode_outputs(outputs, proposals)
        box_losses, quality = compute_giou_loss(boxes, target_boxes, is_positive)
        target_scores = encode_one_hot(labels, class_count) * quality.unsqueeze(-1)
        is_ignored = targets.find_ignored(proposals.boxes, class_count) | ~proposals.mask[..., None]
        loss = compute_quality_focal_loss(logits, target_scores, is_ignored)
        loss = loss + self.box_loss_weight * (box_losses * quality).sum()
        return loss / (quality.sum() + len(quality))


@dataclass(frozen=True)
class SoftmaxScoring(Scoring):
    """A softmax with a background class, one box for all classes, and hard example mining."""

    hard_example_count: int

    def decode_outputs(self, outputs: Tensor, proposals: Proposals) -> tuple[Tensor, Tensor]:
        centers, sizes = get_centers_and_sizes(proposals.boxes)
        centers = centers + outputs[..., -4:-2] / _CENTER_WEIGHT * sizes
        half_sizes = (outputs[..., -2:] / _SIZE_WEIGHT).clamp(max=_MAX_LOG_SCALE).exp() * sizes / 2
        scores = outputs[..., :-4].softmax(-1)[..., :-1]
        return scores, torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)

    def flip_outputs(self, outputs: Tensor) -> Tensor:
        return torch.cat([outputs[..., :-4], -outputs[..., -4:-3], outputs[..., -3:]], dim=-1)

    def sample_auxiliary_boxes(self, proposals: Proposals, targets: TargetBatch) -> Proposals:
        boxes = targets.boxes.where(targets.mask.unsqueeze(-1), proposals.boxes[:, :1])
        logits = proposals.logits[:, :1].expand(-1, boxes.shape[1], -1)
        return Proposals(boxes, logits, targets.mask)

    def compute_loss(self, outputs: Tensor, proposals: Proposals, targets: TargetBatch) -> Tensor:
        class_count = proposals.logits.shape[-1]
        is_positive, target_boxes, labels = self.match_proposals(proposals, targets)
        is_negative = proposals.mask & ~targets.find_ignored(proposals.boxes, class_count).any(-1)
        centers, sizes = get_centers_and_sizes(proposals.boxes)
        target_centers, target_sizes = get_centers_and_sizes(target_boxes)
        shifts, log_scales = (target_centers - centers) / sizes, (target_sizes / sizes).log()
        offsets = torch.cat([_CENTER_WEIGHT * shifts, _SIZE_WEIGHT * log_scales], dim=-1)
        box_losses = functional.smooth_l1_loss(outputs[..., -4:], offsets, reduction="none").sum(-1)
        labels = labels.where(is_positive, class_count)
        losses = functional.cross_entropy(outputs[..., :-4].mT, labels, reduction="none")
        losses = losses * (is_positive | is_negative) + box_losses * is_positive
        count = min(self.hard_example_count, losses.shape[1])
        return losses.topk(count).values.sum() / proposals.mask.sum(1).clamp(max=count).sum()
