"""From proposals and their features to candidates: the relation head, and duplicate removal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveate.models.detector.losses import TargetBatch, gather_rows
from foveate.models.detector.proposers import Proposals
from foveate.models.detector.scoring import Scoring, SoftmaxScoring
from foveate.nn import Candidates, DuplicateRemoval, RelationModule
from foveate.nn.layers import create_zero_linear
from foveate.ops.boxes import get_box_sizes

_CANDIDATES_PER_PROPOSAL = 4


class Regions(NamedTuple):
    """The head's input: `features` [B, R, D], and `key_mask` [B, R], false for auxiliary boxes."""

    proposals: Proposals
    features: Tensor
    key_mask: Tensor


class DetectorOutput(NamedTuple):
    """R refined proposals, and K candidates: pairs of a proposal and a class, by descending score.

    Attributes:
        boxes: [B, R, 4].
        appearance: The head's last features, [B, R, D].
        attention: The mean over relation modules and heads, [B, R, R]. Zero unless requested.
        scores: [B, K], zero for padding.
        labels: [B, K].
        proposal_indices: [B, K].
        objectness: Each proposal's highest class score, however low, [B, R]; zero for padding.
    """

    boxes: Tensor
    appearance: Tensor
    attention: Tensor
    scores: Tensor
    labels: Tensor
    proposal_indices: Tensor
    objectness: Tensor

    def list_candidates(self) -> list[Candidates]:
        """Return each image's candidates, without padding."""
        boxes, appearance = (gather_rows(x, self.proposal_indices) for x in self[:2])
        rows = zip(boxes, self.scores, self.labels, appearance, strict=True)
        counts = (self.scores > 0).sum(1).tolist()
        return [Candidates(*(x[:n] for x in row)) for row, n in zip(rows, counts, strict=True)]


class RelationHead(nn.Module):
    """Two linear layers, each followed by relation modules and then a ReLU, as in the paper."""

    def __init__(
        self,
        input_width: int,
        output_width: int,
        width: int,
        relation_counts: Sequence[int],
        is_paper: bool,
        **options: Any,
    ) -> None:
        super().__init__()

        def create_relation() -> RelationModule:
            key_width = 64 if is_paper else max(16, width // options["heads"])
            relation = RelationModule(width, key_width=key_width, **options)
            if relation.pairwise and not is_paper:
                # With the paper's initialization, the ReLU blocks half of the weights' gradients.
                nn.init.normal_(relation.pairwise.linear.weight, std=0.1)
                nn.init.constant_(relation.pairwise.linear.bias, 0.2)
            return relation

        first_layer = [nn.Linear(input_width, width), *([] if is_paper else [nn.LayerNorm(width)])]
        self.layers = nn.ModuleList([nn.Sequential(*first_layer), nn.Linear(width, width)])
        self.relations: Any = nn.ModuleList(
            nn.ModuleList(create_relation() for _ in range(count)) for count in relation_counts
        )
        self.output = create_zero_linear(width, output_width)

    def forward(
        self, features: Tensor, boxes: Tensor, key_mask: Tensor, return_attention: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs, the last features, and the mean attention [B, R, R] or zeros."""
        attention = boxes.new_zeros(()).expand(*key_mask.shape, key_mask.shape[1])
        for layer, relations in zip(self.layers, self.relations, strict=True):
            features = layer(features)
            for relation in relations:
                if return_attention:
                    features, weights = relation.forward_with_attention(features, boxes, key_mask)
                    attention = attention + weights / sum(map(len, self.relations))
                else:
                    features = relation(features, boxes, key_mask)
            features = features.relu()
        return self.output(features).float(), features, attention


class SecondStage(nn.Module):
    """The relation head and duplicate removal.

    `head_options` are passed to `RelationHead`. A candidate must score above `min_score`.
    """

    def __init__(
        self,
        region_feature_dim: int,
        class_count: int,
        scoring: Scoring,
        removal: DuplicateRemoval | None,
        min_score: float,
        removal_loss_weight: float,
        **head_options: Any,
    ) -> None:
        super().__init__()
        self.scoring, self.is_paper = scoring, isinstance(scoring, SoftmaxScoring)
        self.class_count = class_count
        self.min_score, self.removal_loss_weight = min_score, removal_loss_weight
        input_width = region_feature_dim + (0 if self.is_paper else class_count + 2)
        output_width = class_count + self.is_paper + 4
        self.head = RelationHead(input_width, output_width, is_paper=self.is_paper, **head_options)
        self.removal = removal

    def forward(
        self, regions: Regions, has_flips: bool = False, return_attention: bool = False
    ) -> DetectorOutput:
        """Return the candidates. With `has_flips`, the batch ends with its flipped copies."""
        outputs, appearance, attention = self._run_head(regions, return_attention)
        if has_flips:
            count = outputs.shape[0] // 2
            outputs = (outputs[:count] + self.scoring.flip_outputs(outputs[count:])) / 2
            proposals = Proposals._make(x[:count] for x in regions.proposals)
            regions = Regions(proposals, regions.features[:count], regions.key_mask[:count])
            appearance, attention = appearance[:count], attention[:count]
        return self._select_candidates(regions, outputs, appearance, attention)

    def compute_losses(self, regions: Regions, targets: TargetBatch) -> dict[str, Tensor]:
        outputs, appearance, attention = self._run_head(regions, return_attention=False)
        losses = {"head": self.scoring.compute_loss(outputs, regions.proposals, targets)}
        if self.removal:
            output = self._select_candidates(regions, outputs, appearance, attention)
            loss = self.removal.loss(output.list_candidates(), targets.unpadded_targets)
            if not self.removal.is_paper_preset:
                object_count = (targets.mask.sum() / len(targets.mask)).clamp(min=1)
                loss = self.removal_loss_weight * loss / object_count
            losses["removal"] = loss
        return losses

    def _run_head(self, regions: Regions, return_attention: bool) -> tuple[Tensor, Tensor, Tensor]:
        (boxes, logits, _), features, key_mask = regions
        if not self.is_paper:
            log_sizes = get_box_sizes(boxes).clamp(min=1).log() - 4
            features = torch.cat([features, 3 * logits.sigmoid(), log_sizes], dim=-1)
        return self.head(features, boxes, key_mask, return_attention)

    def _select_candidates(
        self, regions: Regions, outputs: Tensor, appearance: Tensor, attention: Tensor
    ) -> DetectorOutput:
        scores, boxes = self.scoring.decode_outputs(outputs, regions.proposals)
        class_count, counts = scores.shape[-1], regions.key_mask.sum(1)
        factor = min(class_count, _CANDIDATES_PER_PROPOSAL)
        class_scores = scores * regions.key_mask.unsqueeze(-1)
        scores, indices = class_scores.flatten(1).topk(factor * boxes.shape[1])
        ranks = torch.arange(scores.shape[1], device=scores.device)
        scores = scores * ((scores > self.min_score) & (ranks < factor * counts.unsqueeze(1)))
        candidates = scores, indices % class_count, indices // class_count
        return DetectorOutput(
            boxes.detach(), appearance, attention, *candidates, class_scores.amax(2)
        )
