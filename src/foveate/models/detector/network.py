"""The whole detection network."""

import torch
from torch import Tensor, nn

from foveate.models.detector.losses import TargetBatch
from foveate.models.detector.necks import DetectorInput, FeatureMaps, Neck
from foveate.models.detector.proposers import Proposals, clip_boxes
from foveate.models.detector.second_stage import DetectorOutput, Regions, SecondStage
from foveate.ops.boxes import flip_boxes


class DetectorNetwork(nn.Module):
    """The detector's trainable layers. `proposal_count` is the default count for an image."""

    def __init__(
        self, neck: Neck, proposer: nn.Module, second_stage: SecondStage, proposal_count: int
    ) -> None:
        super().__init__()
        self.neck, self.proposer, self.second_stage = neck, proposer, second_stage
        self.proposal_count = proposal_count

    @property
    def device(self) -> torch.device:
        return self.second_stage.head.output.weight.device

    @property
    def class_count(self) -> int:
        return self.second_stage.class_count

    def forward(
        self, inputs: DetectorInput, average_flips: bool = False, return_attention: bool = False
    ) -> DetectorOutput:
        """With `average_flips`, the head also scores the proposals on the flipped images."""
        pairs = (x if x is None else torch.cat([x, x.flip(2)]) for x in inputs)
        maps = self.neck(DetectorInput._make(pairs) if average_flips else inputs)
        return self.detect_in_maps(inputs, maps, average_flips, return_attention)

    def detect_in_maps(
        self, inputs: DetectorInput, maps: FeatureMaps, average_flips: bool, return_attention: bool
    ) -> DetectorOutput:
        """With `average_flips`, the batch of `maps` ends with the flipped copies of `inputs`."""
        batch_size = inputs.images.shape[0]
        counts = torch.full((batch_size, 1), self.proposal_count, device=self.device)
        unflipped_maps = maps._replace(proposal_maps=[x[:batch_size] for x in maps.proposal_maps])
        proposals, _ = self.proposer(unflipped_maps, counts)
        if average_flips:
            flipped_boxes = flip_boxes(proposals.boxes, maps.image_size[1])
            flipped_proposals = proposals._replace(boxes=flipped_boxes)
            proposals = Proposals(*map(torch.cat, zip(proposals, flipped_proposals, strict=True)))
        regions = Regions(proposals, self.neck.pool_regions(maps, proposals.boxes), proposals.mask)
        output: DetectorOutput = self.second_stage(regions, average_flips, return_attention)
        return output._replace(boxes=clip_boxes(output.boxes, maps.image_size))

    def compute_losses(
        self, inputs: DetectorInput, targets: TargetBatch, proposal_counts: Tensor
    ) -> dict[str, Tensor]:
        regions, loss = self.run_first_stage(inputs, targets, proposal_counts)
        return {"proposals": loss} | self.second_stage.compute_losses(regions, targets)

    def run_first_stage(
        self, inputs: DetectorInput, targets: TargetBatch | None, proposal_counts: Tensor
    ) -> tuple[Regions, Tensor]:
        """Return the regions and the proposal loss.

        With `targets`, auxiliary boxes are appended. They do not affect the proposals' outputs.
        """
        maps = self.neck(inputs)
        proposals, loss = self.proposer(maps, proposal_counts.unsqueeze(1), targets)
        key_mask = proposals.mask
        if targets:
            extra_proposals = self.second_stage.scoring.sample_auxiliary_boxes(proposals, targets)
            key_mask = torch.cat([key_mask, torch.zeros_like(extra_proposals.mask)], 1)
            proposals = Proposals(
                *(torch.cat(x, 1) for x in zip(proposals, extra_proposals, strict=True))
            )
        return Regions(proposals, self.neck.pool_regions(maps, proposals.boxes), key_mask), loss
