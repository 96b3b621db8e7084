"""The default duplicate removal network, which maps overlap features to new scores and boxes.

It differs from Relation Networks (Hu et al., 2018) in its inputs, which are overlap features
rather than ranks, in processing all classes together, and in its outputs:

    score = sigmoid(logit(detector score * decay of a classical rule) + score_head(features))
    box   = input box + a learned combination of its neighbors' votes
"""

import math

import torch
from torch import Tensor, nn

from foveate.nn.layers import create_zero_linear
from foveate.nn.overlap_features import (
    BOX_FEATURE_COUNT,
    PAIR_FEATURE_COUNT,
    VOTE_KERNEL_COUNT,
    compute_overlap_features,
)
from foveate.nn.relation import Geometry, RelationModule
from foveate.ops.boxes import shift_box_edges
from foveate.ops.candidates import Candidates
from foveate.ops.nms import Rule

_DEFAULT_VOTING_IOU = 0.8
_MIN_SCORE_DECAY = 0.02


class RescoringNetwork(nn.Module):
    """Predicts corrections to the scores and boxes of one pass of `initial_rule`.

    The rule and the class count are buffers, so an exported graph depends on `architecture` alone.
    """

    rule_parameters: Tensor
    unknown_label: Tensor

    def __init__(
        self,
        class_count: int,
        appearance_width: int,
        threshold_count: int,
        geometry: Geometry,
        initial_rule: Rule,
        refine_boxes: bool,
        depth: int,
        class_dropout: float,
        hidden_size: int = 64,
    ) -> None:
        super().__init__()
        name_parts = geometry, depth, "refine" * refine_boxes, "appearance" * bool(appearance_width)
        self.architecture = "-".join(str(part) for part in name_parts if part != "")
        self.class_dropout, rule = class_dropout, initial_rule
        suppression = rule.iou or math.inf, rule.sigma or math.inf
        voting = rule.voting_iou or _DEFAULT_VOTING_IOU, float(bool(rule.voting_iou))
        self.register_buffer("rule_parameters", torch.tensor([*suppression, *voting]), False)
        self.register_buffer("unknown_label", torch.tensor(class_count), persistent=False)
        self.overlap_projection = nn.Linear(BOX_FEATURE_COUNT, hidden_size)
        # The last row is for any class that the training data did not have.
        class_weights = torch.zeros(class_count + 1, hidden_size)
        self.class_embedding = nn.Embedding.from_pretrained(class_weights, freeze=False)
        self.appearance_projection = None
        if appearance_width:
            self.appearance_projection = nn.Sequential(
                nn.LayerNorm(appearance_width),
                nn.Dropout(0.2),
                create_zero_linear(appearance_width, hidden_size),
            )
        self.relations = nn.ModuleList(
            _create_relation(hidden_size, geometry) for _ in range(depth)
        )
        self.mlps = nn.ModuleList(_create_mlp(hidden_size) for _ in range(depth + 1))
        self.score_head = create_zero_linear(hidden_size, threshold_count)
        box_output_count = 4 * (VOTE_KERNEL_COUNT + 1)
        self.box_head = create_zero_linear(hidden_size, box_output_count) if refine_boxes else None

    def forward(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, positions: Tensor, appearance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the scores [B, K, T] and boxes [B, K, 4] of the selected candidates.

        Args:
            boxes: The boxes of all candidates, [B, N, 4]. `scores` and `labels` are [B, N].
            positions: The indices of the selected candidates, [B, K], padded with -1.
            appearance: The features of the selected candidates, [B, K, D].
        """
        candidates = Candidates(boxes, scores.detach(), labels)
        gather_indices = positions.clamp(min=0)
        selected_candidates = Candidates(
            boxes.gather(1, gather_indices.unsqueeze(-1).expand(-1, -1, 4)),
            candidates.scores.gather(1, gather_indices),
            labels.gather(1, gather_indices),
            appearance,
        )
        nms_iou, sigma, voting_iou, voting_weight = self.rule_parameters.unbind()
        overlaps = compute_overlap_features(
            selected_candidates, gather_indices, candidates, voting_iou
        )

        features = self._embed_candidates(selected_candidates, overlaps.box_features)
        features, valid_mask = features + self.mlps[0](features), positions >= 0
        for index, relation in enumerate(self.relations, 1):
            features = relation(
                features, selected_candidates.boxes, valid_mask, overlaps.pair_features
            )
            features = features + self.mlps[index](features)

        # A box that the rule suppresses keeps enough of its score for training to restore it.
        iou = overlaps.max_iou_with_higher_score
        decay = ((-iou.square() / sigma).exp() * (iou <= nms_iou)).clamp(min=_MIN_SCORE_DECAY)
        initial_logits = (selected_candidates.scores * decay).logit(1e-4).unsqueeze(-1)
        logits = initial_logits + self.score_head(features)
        if not self.box_head:
            return logits.sigmoid(), selected_candidates.boxes

        # For each edge: the weight of each kernel's vote, and then a free offset.
        box_outputs = self.box_head(features).view(*positions.shape, VOTE_KERNEL_COUNT + 1, 4)
        votes = overlaps.votes
        offsets = (box_outputs[:, :, :-1] * votes).sum(2).add(box_outputs[:, :, -1], alpha=0.1) / 2
        offsets = offsets + voting_weight * votes[:, :, 0]
        return logits.sigmoid(), shift_box_edges(selected_candidates.boxes, offsets)

    def _embed_candidates(self, selected_candidates: Candidates, box_features: Tensor) -> Tensor:
        labels = selected_candidates.labels.clamp(min=0).minimum(self.unknown_label)
        if self.training:
            drop_labels = torch.rand_like(selected_candidates.scores[:, :1]) < self.class_dropout
            labels = labels.where(~drop_labels, self.unknown_label)
        features = self.overlap_projection(box_features) + self.class_embedding(labels)
        if self.appearance_projection:
            features = features + self.appearance_projection(selected_candidates.appearance)
        return features


def _create_relation(hidden_size: int, geometry: Geometry) -> RelationModule:
    """Return a relation module. For pairwise geometry, it uses overlap features, not sinusoids."""
    if geometry == "pairwise":
        relation = RelationModule(hidden_size, 4, geometry="none", pair_features=PAIR_FEATURE_COUNT)
    else:
        relation = RelationModule(hidden_size, 4, geometry=geometry)
    nn.init.normal_(relation.value.weight, std=0.05)
    if relation.pair_projection:
        # Large weights break the symmetry between heads, and the bias prevents a dead ReLU.
        nn.init.normal_(relation.pair_projection.weight, std=0.5)
        nn.init.constant_(relation.pair_projection.bias, 0.2)
    return relation


def _create_mlp(hidden_size: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(hidden_size),
        nn.Linear(hidden_size, 2 * hidden_size),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(2 * hidden_size, hidden_size),
    )
