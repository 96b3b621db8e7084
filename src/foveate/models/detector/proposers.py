"""The first stage: proposals from every point of the feature maps, or from anchors."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RegionProposalNetwork, RPNHead
from torchvision.ops import Conv2dNormActivation, batched_nms, nms

from foveate.models.detector.losses import (
    TargetBatch,
    compute_giou_loss,
    compute_quality_focal_loss,
    encode_one_hot,
    gather_rows,
)
from foveate.models.detector.necks import FeatureMaps, Neck
from foveate.nn.layers import create_zero_linear
from foveate.ops.boxes import compute_iou, get_centers_and_sizes
from foveate.ops.candidates import pad_batch
from foveate.ops.regions import get_patch_centers

MAX_PROPOSALS = 3000

_HIDDEN_CHANNELS = 64
_POINT_PRIOR_LOGIT, _ANCHOR_PRIOR_LOGIT = -5.0, -4.0
_CONFIDENT_LOGIT = -1.4  # A score of 0.2.
_PRE_NMS_FACTOR = 10
_MIN_ASSIGNMENT_RADIUS = 8.0
_ANCHOR_RATIOS = (0.5, 1.0, 2.0)


class Proposals(NamedTuple):
    """`boxes` [B, R, 4] by descending score, initial class `logits` [B, R, C], `mask` [B, R]."""

    boxes: Tensor
    logits: Tensor
    mask: Tensor


class PointProposer(nn.Module):
    """An anchor-free detector with task-aligned assignment (Feng et al., 2021)."""

    def __init__(
        self, neck: Neck, class_count: int, nms_iou: float, top_k: int, box_loss_weight: float
    ) -> None:
        super().__init__()
        self.nms_iou, self.top_k, self.box_loss_weight = nms_iou, top_k, box_loss_weight
        self.levels = nn.ModuleList(
            _PointHead(channels, stride, class_count)
            for channels, stride in zip(neck.channels, neck.strides, strict=True)
        )

    def forward(
        self, maps: FeatureMaps, counts: Tensor, targets: TargetBatch | None = None
    ) -> tuple[Proposals, Tensor]:
        """Return the proposals and the loss.

        Each image has its top `counts` [B, 1] proposals, or all confident proposals if those are
        more.
        """
        points, boxes, logits = self.decode_points(maps.proposal_maps)
        clipped_boxes = clip_boxes(boxes.detach(), maps.image_size)
        proposals = self._select_proposals(clipped_boxes, logits.detach(), counts)
        if targets is None:
            return proposals, boxes.new_zeros(())
        return proposals, self._compute_loss(points, boxes, logits, targets)

    def decode_points(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return the points [P, 2] of all levels, their boxes [B, P, 4] and logits [B, P, C]."""
        outputs = [level(x) for level, x in zip(self.levels, feature_maps, strict=True)]
        return [torch.cat(part, dim=-2) for part in zip(*outputs, strict=True)]

    def _select_proposals(self, boxes: Tensor, logits: Tensor, counts: Tensor) -> Proposals:
        scores, order = logits.amax(-1).sort(descending=True, stable=True)  # [B, P]
        is_confident = scores > _CONFIDENT_LOGIT
        limits = is_confident.sum(1, keepdim=True).maximum(_PRE_NMS_FACTOR * counts)
        ranks = torch.arange(scores.shape[1], device=scores.device)
        rows, columns = (ranks < limits.clamp(max=_PRE_NMS_FACTOR * MAX_PROPOSALS)).nonzero().T
        top_boxes = boxes[rows, order[rows, columns]]
        if boxes.shape[0] == 1:
            keep = nms(top_boxes, -columns.float(), self.nms_iou)
        else:  # `batched_nms` offsets each image's boxes, which in float32 would change IoUs.
            top_boxes = top_boxes.cpu().double() if top_boxes.is_mps else top_boxes.double()
            priorities, groups = -columns.to(top_boxes), rows.to(top_boxes.device)
            keep = batched_nms(top_boxes, priorities, groups, self.nms_iou)
        is_kept = torch.zeros_like(order).index_put((rows[keep], columns[keep]), order.new_ones(()))
        counts = (is_kept * is_confident).sum(1, keepdim=True).maximum(counts)
        counts = counts.minimum(is_kept.sum(1, keepdim=True)).clamp(max=MAX_PROPOSALS)
        output_ranks = (ranks < counts.max()).nonzero()[:, 0]
        torch.sym_constrain_range(output_ranks.shape[0], min=1, max=MAX_PROPOSALS)
        indices = order.gather(1, is_kept.argsort(descending=True, stable=True)[:, output_ranks])
        mask = output_ranks < counts
        return Proposals(gather_rows(boxes, indices), gather_rows(logits, indices), mask)

    def _compute_loss(
        self, points: Tensor, boxes: Tensor, logits: Tensor, targets: TargetBatch
    ) -> Tensor:
        indices, quality = self._assign_points(points, boxes, logits, targets)
        box_losses, _ = compute_giou_loss(boxes, gather_rows(targets.boxes, indices), quality > 0)
        one_hot = encode_one_hot(targets.labels.gather(1, indices), logits.shape[-1])
        point_boxes = torch.cat([points - 1, points + 1], dim=-1)
        is_ignored = targets.find_ignored(point_boxes, logits.shape[-1])
        loss = compute_quality_focal_loss(logits, one_hot * quality.unsqueeze(-1), is_ignored)
        loss = loss + self.box_loss_weight * (box_losses * quality).sum()
        return loss / quality.sum().clamp(min=10)

    @torch.no_grad()
    def _assign_points(
        self, points: Tensor, boxes: Tensor, logits: Tensor, targets: TargetBatch
    ) -> tuple[Tensor, Tensor]:
        """Return each point's object index and target score, [B, P]. Background scores zero."""
        centers, sizes = (x.unsqueeze(-1) for x in get_centers_and_sizes(targets.boxes))
        is_near = (points.T - centers).abs() < (sizes / 2).clamp(min=_MIN_ASSIGNMENT_RADIUS)
        is_inside = is_near[:, :, 0] & is_near[:, :, 1] & targets.mask.unsqueeze(-1)  # [B, M, P]
        iou = compute_iou(targets.boxes, boxes) + 1e-3
        scores = gather_rows(logits.sigmoid().sqrt().mT, targets.labels)
        alignment = scores * (iou**3).square() * is_inside
        cutoff = alignment.topk(min(self.top_k, len(points))).values[..., -1:]
        is_assigned = is_inside & (alignment >= cutoff)
        indices = (iou * is_assigned).max(1).indices
        is_assigned &= encode_one_hot(indices, iou.shape[1]).mT
        alignment = alignment * is_assigned
        # The target of an object's best point is the highest IoU of any of its points.
        max_iou = (iou * is_assigned).amax(-1, True).clamp(max=1)
        return indices, (alignment / (alignment.amax(-1, True) + 1e-30) * max_iou).amax(1)


class _PointHead(nn.Module):
    def __init__(self, channels: int, stride: int, class_count: int) -> None:
        super().__init__()
        self.stride, self.hidden = stride, Conv2dNormActivation(channels, _HIDDEN_CHANNELS)
        self.distance_head = create_zero_linear(_HIDDEN_CHANNELS, 4)
        self.class_head = create_zero_linear(channels + _HIDDEN_CHANNELS, class_count)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the points [P, 2], and each point's box [B, P, 4] and class logits [B, P, C]."""
        (height, width), device = feature_map.shape[2:], feature_map.device
        size = self.stride * create_size_tensor((height, width), device)
        points = get_patch_centers(height, width, device) * size
        features, hidden = (x.flatten(2).mT for x in (feature_map, self.hidden(feature_map)))
        # A distance may be slightly negative, since a tiny object may contain no point.
        log_distances = self.distance_head(hidden).float().clamp(max=4)
        distances = self.stride * (2.5 * log_distances.exp() - 0.5)
        boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=-1)
        logits = self.class_head(torch.cat([features, hidden], dim=-1)).float()
        return points, boxes, logits + _POINT_PRIOR_LOGIT


class AnchorProposer(nn.Module):
    """torchvision's region proposal network at the paper's settings. It predicts no class."""

    def __init__(self, neck: Neck, class_count: int, proposal_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        scales = (4, 8, 16, 32) if len(neck.strides) == 1 else (8,)
        sizes = tuple(tuple(stride * scale for scale in scales) for stride in neck.strides)
        self.network = RegionProposalNetwork(
            AnchorGenerator(sizes, (_ANCHOR_RATIOS,) * len(sizes)),
            RPNHead(neck.channels[0], len(scales) * len(_ANCHOR_RATIOS)),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=256,
            positive_fraction=0.5,
            pre_nms_top_n=dict.fromkeys(("training", "testing"), 6000 // len(sizes)),
            post_nms_top_n=dict.fromkeys(("training", "testing"), proposal_count),
            nms_thresh=0.7,
        )

    def forward(
        self, maps: FeatureMaps, counts: Tensor, targets: TargetBatch | None = None
    ) -> tuple[Proposals, Tensor]:
        first_map, size = maps.proposal_maps[0], maps.image_size
        images = ImageList(first_map.new_empty(len(first_map), 0, *size), [size] * len(first_map))
        levels = {str(index): x for index, x in enumerate(maps.proposal_maps)}
        # A difficult object is proposed like any other. Only the head's loss ignores it.
        rpn_targets = (
            [{"boxes": x.boxes[~x.crowd]} for x in targets.unpadded_targets] if targets else []
        )
        boxes_per_image, losses = self.network(images, levels, rpn_targets)
        boxes = pad_batch(boxes_per_image, -1)
        ranks = torch.arange(boxes.shape[1], device=boxes.device)
        mask = (ranks < counts) & ((boxes[..., 0] >= 0) | (ranks == 0))
        logits = boxes.new_full((*mask.shape, self.class_count), _ANCHOR_PRIOR_LOGIT)
        loss = sum(losses.values(), boxes.new_zeros(()))
        return Proposals(clip_boxes(boxes, size), logits, mask), loss


def create_size_tensor(image_size: tuple[int, int], device: torch.device | None) -> Tensor:
    """Return [width, height]. Unlike `torch.tensor`, this keeps both dynamic in an export."""
    return torch.stack([torch.full((), x, device=device) for x in image_size[::-1]]).float()


def clip_boxes(boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    """Clip to an image of this height and width, leaving each box at least one pixel."""
    limit = create_size_tensor(image_size, boxes.device)
    low = boxes[..., :2].clamp(min=0).minimum(limit - 1)
    return torch.cat([low, boxes[..., 2:].minimum(limit).maximum(low + 1)], dim=-1)
