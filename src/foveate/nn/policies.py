"""Location policies, which map an observation (`Outlook`) to an action (`Move`).

Policies sample in training mode and are deterministic in evaluation mode.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.nn import functional

from foveate.nn.evidence import Evidence
from foveate.nn.layers import create_zero_linear
from foveate.ops.regions import get_patch_centers

_VISITED_SIGMA = 0.1  # As a fraction of the image size.


class Outlook(NamedTuple):
    """The observation of a policy before step t.

    Attributes:
        hidden_state: The LSTM's output, [B, width], detached so that the policy does not train it.
        summary: The standardized global (pooled) features of the image, [B, D].
        visited_locations: The locations of the earlier steps, [B, t, 2].
    """

    hidden_state: Tensor
    summary: Tensor
    visited_locations: Tensor
    evidence: Evidence | None = None
    generator: torch.Generator | None = None


class Move(NamedTuple):
    """An action: a `location` [B, 2], its `log_probability` [B] and the policy's `entropy` [B]."""

    location: Tensor
    log_probability: Tensor
    entropy: Tensor


class GaussianPolicy(nn.Module):
    """RARL's policy: location ~ Normal(tanh(W hidden_state), std²), with a fixed `std`.

    The mean and `std` are in the paper's coordinates, where the image spans -1 to 1.
    """

    def __init__(self, width: int, std: float = 0.11) -> None:
        super().__init__()
        self.mean_head, self.std = nn.Linear(width, 2), std

    def forward(self, observation: Outlook) -> Move:
        mean = self.mean_head(observation.hidden_state).tanh()
        coordinates = mean.detach()
        if self.training:
            coordinates = torch.normal(coordinates, self.std, generator=observation.generator)
        distribution = Normal(mean, self.std, validate_args=False)
        location = (coordinates.clamp(-1, 1) + 1) / 2
        log_probability = distribution.log_prob(coordinates).sum(-1)
        return Move(location, log_probability, distribution.entropy().sum(-1))


class EvidencePolicy(nn.Module):
    """A categorical policy over patches, which the default tagger uses in place of RARL's.

    The distribution is a mixture of the classes' spatial softmaxes. A class has a high weight if it
    is probable, no glimpse has covered it, and `class_query` gives it a high logit. The reward
    trains `class_query`, `logit_scale`, and the penalties on visited classes and patches.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.class_query = create_zero_linear(width, classes)
        self.logit_scale = nn.Parameter(torch.tensor(1.0))
        self.visited_class_penalty = nn.Parameter(torch.tensor(1.0))
        self.visited_patch_penalty = nn.Parameter(torch.tensor(2.0))

    def forward(self, observation: Outlook) -> Move:
        evidence = observation.evidence
        if evidence is None:
            raise ValueError("EvidencePolicy requires an EvidenceMap, but evidence=None")
        class_coverage, patch_coverage = _compute_coverage(evidence, observation.visited_locations)
        class_logits = (
            functional.logsigmoid(evidence.whole.detach() + evidence.max_logits)
            - 5 * self.visited_class_penalty * class_coverage
            + self.class_query(observation.hidden_state)
        )
        mixture = class_logits.softmax(-1)[:, None] @ evidence.spatial_softmax.detach().mT
        logits = self.logit_scale * (mixture[:, 0] + 1e-12).log()  # [B, N]
        logits = logits - self.visited_patch_penalty * patch_coverage

        distribution = Categorical(logits=logits, validate_args=False)
        if self.training:
            # `multinomial` would raise on NaN. The NaN propagates to the loss check instead.
            probabilities = distribution.probs.nan_to_num(1)
            samples = torch.multinomial(probabilities, 1, generator=observation.generator)
            patch_indices = samples[:, 0]
        else:
            patch_indices = logits.argmax(-1)
        location = evidence.centres[patch_indices]
        return Move(location, distribution.log_prob(patch_indices), distribution.entropy())


class RandomPolicy(nn.Module):
    """A baseline policy that selects uniformly random locations."""

    def forward(self, observation: Outlook) -> Move:
        global_features, step = observation.summary.detach(), observation.visited_locations.shape[1]
        if self.training:
            location = global_features.new_empty(global_features.shape[0], 2)
            location = location.uniform_(generator=observation.generator)
        else:
            # The low digits of two features are pseudorandom, and independent of the batch.
            location = 10 * global_features.roll(-2 * step, dims=1)[:, :2] % 1
        return _make_constant_action(location)


class GridPolicy(nn.Module):
    """A baseline policy that selects the same evenly spaced locations for every image.

    The locations fill the largest square grid that `steps` allows, and the rest lie on a circle.
    Five steps are the four quadrants and the center.
    """

    locations: Tensor

    def __init__(self, steps: int) -> None:
        super().__init__()
        grid_size = math.isqrt(steps)
        remainder = steps - grid_size**2
        angles = torch.arange(remainder) * (2 * math.pi / max(remainder, 1))
        radius = 0.25 if remainder > 1 else 0
        circle_points = 0.5 + radius * torch.stack([angles.cos(), angles.sin()], dim=-1)
        grid_points = get_patch_centers(grid_size, grid_size)
        self.register_buffer("locations", torch.cat([grid_points, circle_points]), persistent=False)

    def forward(self, observation: Outlook) -> Move:
        batch_size, step, _ = observation.visited_locations.shape
        return _make_constant_action(self.locations[step].expand(batch_size, 2))


def _compute_coverage(
    evidence: Evidence, locations: Tensor
) -> tuple[Tensor | float, Tensor | float]:
    """Return how well `locations` [B, t, 2] cover each class [B, C] and patch [B, N], in 0..1."""
    if locations.shape[1] == 0:
        return 0.0, 0.0
    squared_distances = (locations[:, :, None] - evidence.centres).square().sum(-1)  # [B, t, N]
    nearest_patches = squared_distances.argmin(-1, keepdim=True)
    weights = evidence.relative_weights.detach()
    weights = weights.gather(1, nearest_patches.expand(-1, -1, weights.shape[2]))
    return weights.amax(1).sqrt(), (-squared_distances.amin(1) / (2 * _VISITED_SIGMA**2)).exp()


def _make_constant_action(location: Tensor) -> Move:
    """Return an action with zero log-probability and entropy, which has no policy gradient."""
    zeros = location.new_zeros(location.shape[0])
    return Move(location, zeros, zeros)
