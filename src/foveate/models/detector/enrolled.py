"""A trained detector's network, with candidates for classes that were enrolled afterwards."""

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.detector.losses import gather_rows
from foveate.models.detector.necks import DetectorInput, FeatureMaps, PixelFusionNeck
from foveate.models.detector.network import DetectorNetwork
from foveate.models.detector.proposers import PointProposer, clip_boxes
from foveate.models.detector.second_stage import DetectorOutput
from foveate.models.multi_layer import GRID_STRIDE
from foveate.nn.few_shot_box import FewShotBoxScorer
from foveate.ops.boxes import shift_box_edges

_CANDIDATES_PER_PROPOSAL = 2


class EnrolledNetwork(DetectorNetwork):
    """Shares the layers of `network`. The labels of `scorer` follow its own."""

    def __init__(self, network: DetectorNetwork, scorer: FewShotBoxScorer) -> None:
        layers = network.neck, network.proposer, network.second_stage
        super().__init__(*layers, network.proposal_count)
        self.scorer = scorer.to(network.device)

    def detect_in_maps(
        self, inputs: DetectorInput, maps: FeatureMaps, average_flips: bool, return_attention: bool
    ) -> DetectorOutput:
        output = super().detect_in_maps(inputs, maps, average_flips, return_attention)
        # The top proposals miss half of the objects of a new class, so every point's box is scored.
        assert isinstance(self.proposer, PointProposer) and inputs.feature_map is not None
        batch_size = inputs.images.shape[0]
        _, boxes, logits = self.proposer.decode_points([x[:batch_size] for x in maps.proposal_maps])
        boxes = torch.cat([output.boxes, clip_boxes(boxes, maps.image_size)], dim=1)
        objectness = torch.cat([output.objectness, logits.amax(2).sigmoid()], dim=1)
        patches = normalize_patches(self, inputs.feature_map, self.scorer.weights.shape[1])
        scores = self.scorer(patches, GRID_STRIDE, boxes, objectness)

        scores, indices = scores.sort(dim=1, descending=True, stable=True)
        ranks = torch.arange(scores.shape[1], device=scores.device)
        max_count = _CANDIDATES_PER_PROPOSAL * self.proposal_count
        top_ranks = (ranks < max_count).nonzero()[:, 0]
        torch.sym_constrain_range(top_ranks.shape[0], min=1, max=max_count)
        scores, indices = scores[:, top_ranks], indices[:, top_ranks]
        labels = (torch.ones_like(indices).cumsum(2) - 1).flatten(1)
        scores = scores * (scores > self.second_stage.min_score)
        boxes = gather_rows(boxes, indices.flatten(1))
        boxes = shift_box_edges(boxes, self.scorer.edge_offsets[labels])
        boxes = clip_boxes(boxes, maps.image_size)
        return _append_candidates(output, boxes, scores.flatten(1), self.class_count + labels)


def normalize_patches(network: DetectorNetwork, features: Tensor, channel_count: int) -> Tensor:
    """Return the last channels of the backbone's `features`, standardized and of unit length."""
    assert isinstance(network.neck, PixelFusionNeck)
    features = network.neck.standardizer(features.to(network.device).float())
    return functional.normalize(features[..., -channel_count:], dim=-1)


def _append_candidates(
    output: DetectorOutput, boxes: Tensor, scores: Tensor, labels: Tensor
) -> DetectorOutput:
    """Give each candidate a proposal of its own, which `attention` does not include."""
    count = boxes.shape[1]
    proposal_indices = output.boxes.shape[1] + torch.ones_like(labels).cumsum(1) - 1
    scores, order = torch.cat([output.scores, scores], 1).sort(dim=1, descending=True, stable=True)
    return DetectorOutput(
        torch.cat([output.boxes, boxes], 1),
        functional.pad(output.appearance, (0, 0, 0, count)),
        output.attention,
        scores,
        torch.cat([output.labels, labels], 1).gather(1, order),
        torch.cat([output.proposal_indices, proposal_indices], 1).gather(1, order),
        functional.pad(output.objectness, (0, count)),
    )
