"""The objectives that follow the detector's own training: its policy, and the merging of views."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.engine.feature_extractor import FeatureExtractor, ImageFile
from foveate.engine.training_loop import Objective
from foveate.models.detector.windows import WindowNetwork, sum_by_patch
from foveate.nn import Candidates, DuplicateRemoval, Truth
from foveate.tables import Metrics
from foveate.tasks.detect.settings import DetectSettings

_SALIENCY_RATE_FACTOR = 0.1  # It has a weight for every channel, and the other parameters are few.


class RewardSample(NamedTuple):
    """What one image's glance has found, and what its windows add. Boxes are in glance pixels.

    Attributes:
        proposals: The glance's proposals, [R, 4], with their `objectness` [R].
        boxes: The image's objects, [M, 4], with the `gains` [M] that the windows bring to each.
    """

    file: ImageFile
    proposals: Tensor
    objectness: Tensor
    boxes: Tensor
    gains: Tensor

    def load_policy_inputs(self, extractor: FeatureExtractor) -> list[Tensor]:
        [entry] = extractor.extract_features([extractor.load_image(self.file)], extractor.views[0])
        inputs = entry["feature_map"], self.proposals, self.objectness
        return [tensor.to(extractor.get_backbone().device) for tensor in inputs]


class MergeSample(NamedTuple):
    """The `candidates` of all views of one image, and its `targets` in the same pixels."""

    file: ImageFile
    candidates: Candidates
    targets: Truth


class _UnvalidatedObjective(Objective):
    """A stage that runs to its last epoch. Validation then calibrates or selects its result."""

    monitor = "validation_loss"

    def compute_validation_metrics(self) -> Metrics:
        return {}


class PolicyObjective(_UnvalidatedObjective):
    """Fits each patch's expected reward by Poisson regression.

    The boxes give the reward of every window, so no action has to be sampled, as REINFORCE would.
    """

    def __init__(
        self,
        settings: DetectSettings,
        extractor: FeatureExtractor,
        network: WindowNetwork,
        samples: Sequence[RewardSample],
    ) -> None:
        super().__init__(settings, [sample.file.digest for sample in samples])
        self.extractor, self.network, self.samples = extractor, network, samples
        self.saliency_rate = _SALIENCY_RATE_FACTOR * settings.policy.learning_rate

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        loss = torch.stack([self._compute_loss(self.samples[index]) for index in indices]).mean()
        return loss, {"loss": loss}

    def get_learning_rates(self) -> dict[nn.Parameter, float]:
        parameters = self.network.policy.saliency_head.parameters()
        return {x: self.saliency_rate for x in parameters if x.ndim > 1}

    def _compute_loss(self, sample: RewardSample) -> Tensor:
        inputs = sample.load_policy_inputs(self.extractor)
        _, values = self.network(*inputs)
        rewards = sum_by_patch(sample.boxes, sample.gains, *inputs[0].shape[:2])
        return functional.poisson_nll_loss(values, rewards.to(values), reduction="sum")


class MergeObjective(_UnvalidatedObjective):
    """Trains duplicate removal on the candidates of the glance and of the policy's windows."""

    def __init__(
        self, settings: DetectSettings, removal: DuplicateRemoval, samples: Sequence[MergeSample]
    ) -> None:
        super().__init__(settings, [sample.file.digest for sample in samples])
        self.removal, self.samples = removal, samples

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        batch, device = [self.samples[index] for index in indices], self.removal.thresholds.device
        candidates = [sample.candidates.to(device) for sample in batch]
        loss = self.removal.loss(candidates, [sample.targets.to(device) for sample in batch])
        return loss, {"loss": loss}
