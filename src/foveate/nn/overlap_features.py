"""Statistics of each box's neighbors, such as their count, which softmax attention cannot compute.

Relation Networks has no such input. Every feature is invariant to translation of the image and to
scaling of either axis. The features are computed in a few large operations, because on one image
the dispatch overhead of an operation exceeds its compute time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.boxes import (
    compute_box_areas,
    compute_intersections,
    get_box_sizes,
    get_centers_and_sizes,
)
from foveate.ops.candidates import Candidates

VOTE_KERNEL_COUNT = 6
"""The first pair features are kernels: functions of the IoU that weight the neighbors' edges."""
PAIR_FEATURE_COUNT = 11
BOX_FEATURE_COUNT = 16 + 4 * PAIR_FEATURE_COUNT + 8 * VOTE_KERNEL_COUNT

_EPSILON = 1e-12


class OverlapFeatures(NamedTuple):
    """The features of K selected candidates in each of B sets.

    Attributes:
        box_features: Per-box features of about unit scale, [B, K, BOX_FEATURE_COUNT].
        pair_features: The overlap with each selected candidate, [B, K, PAIR_FEATURE_COUNT, K].
        votes: Each kernel's weighted mean of the neighbors' edges, as offsets in box sizes,
            [B, K, VOTE_KERNEL_COUNT, 4]. The first kernel is that of classical box voting.
    """

    box_features: Tensor
    pair_features: Tensor
    votes: Tensor

    @property
    def max_iou_with_higher_score(self) -> Tensor:
        """The highest IoU with a higher-scoring selected candidate of the same class, [B, K]."""
        return self.pair_features[:, :, VOTE_KERNEL_COUNT].amax(-1)


@torch.no_grad()
def compute_overlap_features(
    selected_candidates: Candidates,
    selected_indices: Tensor,
    candidates: Candidates,
    voting_iou: Tensor,
) -> OverlapFeatures:
    """Return the features of `selected_candidates`, at `selected_indices` [B, K].

    `selected_candidates` and `candidates` are batched and padded as in `CandidateSets`.
    """
    pair_features = _compute_pair_features(
        selected_candidates, selected_indices, candidates, voting_iou
    )
    with torch.autocast(pair_features.device.type, enabled=False):  # Coordinates need float32.
        sums, weighted_sums, votes = _aggregate_neighbors(
            pair_features, selected_candidates.boxes, candidates
        )
    scores, flat_votes = selected_candidates.scores.unsqueeze(-1), 8 * votes.flatten(2)
    top_scores = candidates.scores[:, None, :1].expand_as(scores)
    weighted_pair_features = pair_features * candidates.scores[:, None, None]
    edge_distances = _sum_edge_distances(
        pair_features[:, :, 2], selected_candidates.boxes, candidates
    )
    linear_features = [pair_features.amax(-1), weighted_pair_features.amax(-1), scores, top_scores]
    log_inputs = [
        sums + 1,
        (weighted_sums + 0.01) / (scores + 0.01),
        scores,
        1 - scores,
        20 * edge_distances / weighted_sums[..., 2:3].clamp(min=_EPSILON),
    ]
    features = [
        *linear_features,
        (torch.cat(log_inputs, dim=-1) + 0.01).log() / 2,
        *(flat_votes, flat_votes.abs()),
        *_compute_position_features(selected_candidates.boxes, candidates),
    ]
    gather_indices = selected_indices[:, None, None].expand(*pair_features.shape[:3], -1)
    selected_pair_features = pair_features.gather(-1, gather_indices)
    return OverlapFeatures(torch.cat(features, dim=-1).clamp(-8, 8), selected_pair_features, votes)


def _compute_pair_features(
    selected_candidates: Candidates,
    selected_indices: Tensor,
    candidates: Candidates,
    voting_iou: Tensor,
) -> Tensor:
    """Return [B, K, PAIR_FEATURE_COUNT, N]. A higher power of the IoU is a narrower kernel."""
    intersections = compute_intersections(selected_candidates.boxes, candidates.boxes)
    areas = compute_box_areas(selected_candidates.boxes).unsqueeze(-1)
    iou = intersections / (areas + compute_box_areas(candidates.boxes).unsqueeze(1) - intersections)
    coverage = intersections / areas
    selected_labels = selected_candidates.labels.unsqueeze(2)
    same_class_mask = (selected_labels == candidates.labels.unsqueeze(1)).float()
    candidate_indices = torch.arange(same_class_mask.shape[-1], device=same_class_mask.device)
    higher_score_mask = same_class_mask * (selected_indices.unsqueeze(-1) > candidate_indices)

    same_class_iou = iou * same_class_mask
    other_class_iou = iou - same_class_iou
    iou_power_2 = same_class_iou.square()
    iou_power_4 = iou_power_2.square()
    iou_power_8 = iou_power_4.square()
    vote_kernels = [
        (same_class_iou >= voting_iou).float(),
        iou_power_2 * same_class_iou,
        iou_power_4 * same_class_iou,
        iou_power_8,
        iou_power_8.square(),
        other_class_iou.square().square() + iou_power_8,
    ]
    suppression_features = [
        iou * higher_score_mask,
        coverage * higher_score_mask,
        higher_score_mask,
        other_class_iou,
        coverage - coverage * same_class_mask,
    ]
    return torch.stack(vote_kernels + suppression_features, dim=2)


def _aggregate_neighbors(
    pair_features: Tensor, boxes: Tensor, candidates: Candidates
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pair feature's sum and score-weighted sum, and each kernel's vote."""
    scores, valid_mask = candidates.scores.unsqueeze(-1), (candidates.labels >= 0).unsqueeze(-1)
    neighbor_values = torch.cat([valid_mask.float(), scores, scores * candidates.boxes], dim=-1)
    sums = (pair_features.flatten(1, 2) @ neighbor_values).view(*pair_features.shape[:3], 6)
    total_weights, edge_sums = sums[:, :, :VOTE_KERNEL_COUNT, 1:].split([1, 4], dim=-1)
    sizes = get_box_sizes(boxes).repeat(1, 1, 2).unsqueeze(2)
    votes = (edge_sums / total_weights - boxes.unsqueeze(2)) / sizes
    # A box without area overlaps no box, not even itself.
    return sums[..., 0], sums[..., 1], votes.where(total_weights > _EPSILON, 0)


def _sum_edge_distances(weights: Tensor, boxes: Tensor, candidates: Candidates) -> Tensor:
    """Return each edge's distances to its neighbors, summed by `weights` and score, [B, K, 4]."""
    distances = (candidates.boxes.transpose(1, 2).unsqueeze(1) - boxes.unsqueeze(-1)).abs()
    weighted_distances = distances * (weights * candidates.scores.unsqueeze(1)).unsqueeze(2)
    return weighted_distances.sum(-1) / get_box_sizes(boxes).repeat(1, 1, 2)


def _compute_position_features(
    boxes: Tensor, candidates: Candidates
) -> tuple[Tensor, Tensor, Tensor]:
    """Return 8 features of size and position, relative to the box that bounds all candidates."""
    valid_mask = (candidates.labels >= 0).unsqueeze(-1)
    valid_boxes = candidates.boxes.where(valid_mask, candidates.boxes[:, :1])
    corners = valid_boxes[..., :2].amin(1, True), valid_boxes[..., 2:].amax(1, True)
    bounds = torch.cat(corners, dim=-1)
    centers, sizes = get_centers_and_sizes(boxes)
    bounds_center, bounds_size = get_centers_and_sizes(bounds)
    margins = (10 * (boxes - bounds).abs() / sizes.repeat(1, 1, 2)).clamp(max=1)
    return (sizes / bounds_size).log(), 2 * (centers - bounds_center).abs() / bounds_size, margins
