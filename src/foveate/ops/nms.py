"""Classical duplicate removal: NMS, Soft-NMS and box voting.

`torchvision.ops.nms` has neither Soft-NMS nor voting, and takes one image at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.ops.boxes import compute_iou
from foveate.ops.candidates import Candidates, CandidateSets, Survivors
from foveate.ops.loops import run_while_loop

MIN_SCORE = 1e-3
"""A box whose score falls to this value is removed."""

_HARD_SUPPRESSION_PENALTY = 50.0


@dataclass(frozen=True)
class Rule:
    """Class-wise NMS, Soft-NMS and box voting. The three options can be combined.

    Attributes:
        iou: NMS. A kept box removes the boxes whose IoU with it is above this threshold.
        sigma: Soft-NMS. A kept box multiplies the other scores by exp(-IoU² / sigma).
        voting_iou: Box voting. A kept box moves to the score-weighted mean of the boxes whose IoU
            with it is at least this threshold.
    """

    iou: float | None = None
    sigma: float | None = None
    voting_iou: float | None = None

    def __call__(self, images: Sequence[Candidates]) -> list[Survivors]:
        return CandidateSets.from_images(images).select_survivors(self.rescore_sets, MIN_SCORE)

    def __str__(self) -> str:
        options = {
            "NMS at": self.iou,
            "Soft-NMS at sigma": self.sigma,
            "box voting at": self.voting_iou,
        }
        return " with ".join(f"{prefix} {value}" for prefix, value in options.items() if value)

    def _compute_penalties(self, iou: Tensor) -> Tensor:
        """Return the log-score penalty that a kept box applies to a box that overlaps by `iou`."""
        penalties = iou.square() / self.sigma if self.sigma else torch.zeros_like(iou)
        if not self.iou:
            return penalties
        return penalties.masked_fill(iou > self.iou, _HARD_SUPPRESSION_PENALTY)

    def _apply_voting(self, candidate_sets: CandidateSets, iou: Tensor) -> Tensor:
        if not self.voting_iou:
            return candidate_sets.boxes
        weights = (iou >= self.voting_iou) * candidate_sets.scores.unsqueeze(1)
        total_weights = weights.sum(-1, keepdim=True)
        voted_boxes = weights @ candidate_sets.boxes / total_weights
        return torch.where(total_weights > 0, voted_boxes, candidate_sets.boxes)

    def rescore_sets(self, candidate_sets: CandidateSets) -> CandidateSets:
        """Return `candidate_sets` with the decayed scores and the voted boxes."""
        same_class = candidate_sets.labels.unsqueeze(2) == candidate_sets.labels.unsqueeze(1)
        iou = compute_iou(candidate_sets.boxes, candidate_sets.boxes) * same_class
        with torch.autocast(iou.device.type, enabled=False):  # Coordinates need float32.
            boxes = self._apply_voting(candidate_sets, iou)
            scores = _suppress_scores(candidate_sets.scores, self._compute_penalties(iou))
        return candidate_sets._replace(boxes=boxes, scores=scores)


def _suppress_scores(scores: Tensor, penalties: Tensor) -> Tensor:
    """Return the decayed scores [B, N]. If box i is kept, `penalties[:, i, j]` applies to box j.

    The sequential algorithm keeps the top-scoring box in each iteration. Keeping every box that
    outscores all its pending neighbors gives the same result in a few iterations.
    """
    positions = torch.arange(scores.shape[1], device=scores.device)
    penalties = penalties * (positions.unsqueeze(1) != positions).float()
    adjacency = penalties.sign()

    def keep_local_maxima(scores: Tensor, is_pending: Tensor) -> tuple[Tensor, Tensor]:
        # Ranks, unlike scores, have no ties.
        ranks = scores.argsort(stable=True, descending=True).argsort()
        priorities = (scores.shape[1] - ranks).float() * is_pending.float()
        is_kept = priorities > (adjacency * priorities.unsqueeze(1)).amax(-1)
        is_pending = is_pending & ~is_kept
        total_penalties = (is_kept.unsqueeze(1).to(penalties.dtype) @ penalties).squeeze(1)
        scores = scores * (-total_penalties * is_pending.float()).exp()
        return scores, is_pending & (scores > MIN_SCORE)

    is_pending = scores > MIN_SCORE
    return run_while_loop(lambda _, mask: mask.any(), keep_local_maxima, scores, is_pending)[0]
