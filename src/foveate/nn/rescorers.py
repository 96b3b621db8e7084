"""The two rescorers of `DuplicateRemoval`: the paper's, and the more accurate default."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.nn.geometry import compute_frequencies, embed_sinusoidal
from foveate.nn.relation import Geometry, RelationModule
from foveate.ops.candidates import CandidateSets, pad_batch
from foveate.ops.loops import is_symbolic
from foveate.ops.nms import Rule

_MIN_PREFILTER_IOU = 0.8


class RescoringOutput(NamedTuple):
    """The selected candidates, their `scores` [B, K, T] per IoU threshold, and their `boxes`."""

    selected_sets: CandidateSets
    scores: Tensor
    boxes: Tensor


class PaperRescorer(nn.Module):
    """The duplicate removal network of Relation Networks (Hu et al., 2018):

        x     = W_r sinusoidal(rank) + W_f appearance
        score = detector score * sigmoid(W_s ReLU(relation(x, boxes)))

    As in the authors' code, the rank embedding has 1,024 channels, where the paper's has 128.
    """

    frequencies: Tensor

    def __init__(
        self, appearance_width: int, threshold_count: int, geometry: Geometry, use_rank: bool
    ) -> None:
        super().__init__()
        self.register_buffer("frequencies", compute_frequencies(512) * use_rank, persistent=False)
        self.rank_projection = nn.Linear(1024, 128)
        self.appearance_projection = nn.Linear(appearance_width, 128) if appearance_width else None
        self.relation = RelationModule(128, heads=16, key_width=64, geometry=geometry)
        self.score_head = nn.Linear(128, threshold_count)

    def forward(self, candidate_sets: CandidateSets) -> RescoringOutput:
        boxes, scores = candidate_sets.boxes, candidate_sets.scores
        ranks = torch.arange(scores.shape[1], device=scores.device).unsqueeze(-1)
        features = self.rank_projection(embed_sinusoidal(ranks, self.frequencies))
        features = features.expand(len(scores), -1, -1)
        if self.appearance_projection:
            features = features + self.appearance_projection(candidate_sets.appearance)
        features = self.relation(features, boxes, candidate_sets.valid_mask).relu()
        score_factors = self.score_head(features).float().sigmoid()
        return RescoringOutput(candidate_sets, scores.unsqueeze(-1) * score_factors, boxes)


class OverlapRescorer(nn.Module):
    """Selects candidates by NMS at a high IoU, and rescores them with a `RescoringNetwork`.

    The suppressed candidates still contribute to the overlap features. The selection reduces the
    compute of the relation modules to about a third.
    """

    def __init__(self, network: nn.Module, initial_rule: Rule) -> None:
        super().__init__()
        self.network = network
        self.prefilter_iou = max(_MIN_PREFILTER_IOU, initial_rule.iou or 0)

    def forward(self, candidate_sets: CandidateSets) -> RescoringOutput:
        positions = _select_by_nms(candidate_sets, self.prefilter_iou)
        selected_sets = candidate_sets.gather_positions(positions)
        boxes, scores, labels = candidate_sets.boxes, candidate_sets.scores, candidate_sets.labels
        outputs = self.network(boxes, scores, labels, positions, selected_sets.appearance)
        return RescoringOutput(selected_sets, *outputs)


def _select_by_nms(candidate_sets: CandidateSets, iou_threshold: float) -> Tensor:
    """Return the positions [B, K] that class-wise NMS keeps, ascending and padded with -1."""
    if is_symbolic(candidate_sets.boxes):
        # B = 1. ONNX's NMS operator is float32, which is too imprecise for the offsets below.
        unit_score_sets = candidate_sets._replace(scores=candidate_sets.valid_mask.float())
        kept_scores = Rule(iou_threshold).rescore_sets(unit_score_sets).scores
        return functional.pad((kept_scores[0] == 1).nonzero().T, (0, 1), value=-1)
    from torchvision.ops import nms

    set_sizes = candidate_sets.valid_mask.sum(1).cpu()
    # An offset separates the classes. `batched_nms` would require non-negative coordinates.
    boxes = candidate_sets.boxes.cpu().double()
    boxes = boxes + (4 * boxes.abs().max()) * candidate_sets.labels.cpu().unsqueeze(-1)
    priorities = torch.arange(boxes.shape[1], 0, -1, dtype=boxes.dtype)
    kept_positions = [
        nms(boxes[row, :size], priorities[:size], iou_threshold)
        for row, size in enumerate(set_sizes.clamp(min=1))
    ]
    positions = pad_batch(kept_positions, -1)
    return positions.where(positions < set_sizes.unsqueeze(1), -1).to(candidate_sets.boxes.device)
