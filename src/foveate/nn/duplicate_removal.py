"""The learned replacement for NMS of Relation Networks for Object Detection (Hu et al., 2018).

With y = 1 for the top-scoring box that is assigned to an object, the loss of a score s is

    -w y log(s) - (1 - y) log(1 - s)

averaged over the IoU thresholds. The paper preset has w = 4, as the authors' code does. The
default has w = 1, ranks boxes by its own scores, and adds an IoU loss on the refined boxes.
docs/relation.md lists every difference from the paper.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from foveate.nn.relation import Geometry
from foveate.nn.rescorers import OverlapRescorer, PaperRescorer, RescoringOutput
from foveate.nn.rescoring_network import RescoringNetwork
from foveate.ops.candidates import Candidates, CandidateSets, Survivors
from foveate.ops.matching import Truth, match_boxes
from foveate.ops.nms import MIN_SCORE, Rule

Preset = Literal["default", "paper"]

PAPER_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)
COCO_THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95)

DEFAULT_RULE = Rule(sigma=0.4, voting_iou=0.75)
_EPSILON = 1e-8


class DuplicateRemoval(nn.Module):
    """Predicts the probability that each box is a true positive, averaged over IoU thresholds.

    Args:
        classes: The number of class embeddings. All labels >= `classes` share an extra embedding.
        appearance: The channel count of `Candidates.appearance`, or 0 without those features.
        preset: "paper" is the published network, which processes each class separately. "default"
            processes all classes together, starts from a classical rule and can refine boxes.
        thresholds: The IoU thresholds. Defaults to `COCO_THRESHOLDS` or `PAPER_THRESHOLDS`.
        geometry: The geometry encoding, as in `RelationModule`.
        rank: Paper only. Whether to use the rank embedding.
        per_class: Paper only. The number of top-scoring boxes of each class that are rescored.
        initial_rule: Default only. The rule that the untrained network approximates.
        refine: Default only. Whether to refine each box with the votes of its duplicates.
        layers: Default only. The number of relation modules.
        positive_weight: Paper only. The weight w of a true positive in the loss.
        box_loss_weight: Default only. The weight of the refined boxes' IoU loss.
        class_dropout: Default only. The probability that training masks an image's labels.
    """

    thresholds: Tensor

    def __init__(
        self,
        classes: int = 0,
        appearance: int = 0,
        preset: Preset = "default",
        *,
        thresholds: Sequence[float] | None = None,
        geometry: Geometry = "pairwise",
        rank: bool = True,
        per_class: int = 100,
        initial_rule: Rule = DEFAULT_RULE,
        refine: bool = True,
        layers: int = 2,
        positive_weight: float = 4.0,
        box_loss_weight: float = 2.0,
        class_dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if preset not in ("default", "paper"):
            raise ValueError(f"preset={preset!r} is unknown: use 'default' or 'paper'")
        self.is_paper_preset, self.appearance = preset == "paper", appearance
        self.positive_weight, self.box_loss_weight = positive_weight, box_loss_weight
        self.per_class = per_class if self.is_paper_preset else None
        thresholds = thresholds or (PAPER_THRESHOLDS if self.is_paper_preset else COCO_THRESHOLDS)
        self.register_buffer("thresholds", torch.tensor(thresholds), persistent=False)
        self.rescorer: nn.Module
        if self.is_paper_preset:
            self.rescorer = PaperRescorer(appearance, len(thresholds), geometry, rank)
        else:
            network_options = geometry, initial_rule, refine, layers, class_dropout
            network = RescoringNetwork(classes, appearance, len(thresholds), *network_options)
            self.rescorer = OverlapRescorer(network, initial_rule)

    def forward(self, images: Sequence[Candidates]) -> list[Survivors]:
        """Return the boxes of each image whose new score is above 0.001."""
        candidate_sets = CandidateSets.from_images(images, self.per_class)
        return candidate_sets.select_survivors(self.rescore_sets, MIN_SCORE)

    def loss(self, images: Sequence[Candidates], targets: Sequence[Truth]) -> Tensor:
        """Return the loss, summed over boxes and averaged over images.

        The gradient propagates to `appearance` and, in the paper preset, the candidates' scores.
        """
        candidate_sets = CandidateSets.from_images(images, self.per_class)
        all_targets = Truth.collate_batch(targets)
        losses = [
            self._compute_loss(self.rescorer(batch), all_targets.select_rows(batch.image_indices))
            for batch in candidate_sets.split_by_size()
        ]
        return torch.stack(losses).sum() / len(images)

    def rescore_sets(self, candidate_sets: CandidateSets) -> CandidateSets:
        """Return the selected candidates of `candidate_sets`, with their new scores and boxes."""
        selected_sets, scores, boxes = self.rescorer(candidate_sets)
        return selected_sets._replace(boxes=boxes, scores=scores.mean(-1))

    def _compute_loss(self, output: RescoringOutput, targets: Truth) -> Tensor:
        selected_sets, scores, boxes = output
        match_scores = (selected_sets.scores if self.is_paper_preset else scores.mean(-1)).detach()
        matches = match_boxes(boxes, match_scores, selected_sets.labels, targets, self.thresholds)
        positive_weight = self.positive_weight if self.is_paper_preset else 1.0
        log_likelihoods = torch.where(
            matches.true_positives,
            positive_weight * (scores + _EPSILON).log(),
            (1 - scores + _EPSILON).log(),
        )
        loss_mask = selected_sets.output_mask.unsqueeze(-1) & ~matches.ignored
        score_loss = -(log_likelihoods * loss_mask).mean(-1).sum()
        if self.per_class:
            return score_loss / self.per_class
        box_weights = matches.true_positives[..., 0] + match_scores
        box_weights = box_weights * (matches.iou > 0.5) * selected_sets.output_mask
        return score_loss + self.box_loss_weight * (box_weights * (1 - matches.iou)).sum()
