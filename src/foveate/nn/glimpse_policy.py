"""Choosing windows of an image to encode after a low-resolution glance, and when to stop.

For patch j of the glance, with class probabilities p after the glimpses so far:

    value_j = saliency(features_j) + a log sum_c p_c (1 - p_c) evidence_jc + b log unseen_j
    score_k = log sum_j mask_kj exp(value_j) + prior(window_k)

Untrained, the policy follows one of two cues: the glance's evidence for the uncertain classes, or,
where the glance cannot tell the classes apart, each patch's contrast with the mean patch. As in
RARL and RAP, it is trained by REINFORCE, since cropping has no gradient. The fusion and the stop
are linear in a few features that all classes share, so a few hundred images can fit them.
"""

from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.nn.layers import create_zero_linear
from foveate.ops.boxes import compute_box_areas, get_centers_and_sizes

type PolicyKind = Literal["evidence", "random", "grid"]
type Cue = Literal["evidence", "contrast"]

_CONTRAST_SCALE = 2.0
_MIN_UNSEEN_FRACTION = 1e-3
_SCORE_SCALE = 0.2  # It brings the stop's features to similar ranges.


class GlimpseState(NamedTuple):
    """The evidence about B images after their glances and t glimpses.

    Attributes:
        glance_logits: [B, C].
        glance_evidence: Each class's distribution over the glance's patches, [B, N, C].
        saliency: The policy's logit for each patch, [B, N].
        window_logits: Each class's highest logit in any glimpse, [B, C]; 0 before the first.
        unseen: The fraction of each patch that no glimpse has covered, [B, N].
        is_visited: [B, K].
    """

    glance_logits: Tensor
    glance_evidence: Tensor
    saliency: Tensor
    window_logits: Tensor
    unseen: Tensor
    is_visited: Tensor

    @property
    def glimpse_counts(self) -> Tensor:
        """[B, 1]."""
        return self.is_visited.to(self.unseen.dtype).sum(1, keepdim=True)

    @property
    def unseen_evidence(self) -> Tensor:
        """The fraction of each class's glance evidence that no glimpse has covered, [B, C]."""
        return (self.unseen[:, None] @ self.glance_evidence)[:, 0]

    def add_glimpse(self, window_indices: Tensor, window_logits: Tensor, masks: Tensor) -> Self:
        """Return the state after a glimpse at `window_indices` [B] of the windows' `masks`."""
        all_indices = torch.arange(masks.shape[0], device=masks.device)
        max_logits = window_logits.maximum(self.window_logits)
        return self._replace(
            window_logits=max_logits.where(self.glimpse_counts > 0, window_logits),
            unseen=self.unseen * (1 - masks[window_indices]),
            is_visited=self.is_visited | (window_indices[:, None] == all_indices),
        )


class GlimpsePolicy(nn.Module):
    """Scores any set of candidate windows.

    Args:
        kind: `grid` and `random` are controls. `grid` learns only the prior, so it visits the same
            windows in every image.
    """

    def __init__(self, channels: int, kind: PolicyKind = "evidence") -> None:
        super().__init__()
        self.kind = kind
        self.saliency_head = create_zero_linear(channels, 1)
        self.evidence_weight = nn.Parameter(torch.tensor(1.0))
        self.contrast_weight = nn.Parameter(torch.tensor(0.0))
        self.unseen_weight = nn.Parameter(torch.tensor(1.0))
        # Of x, y, x², y² and log(area). At -0.5, neither large nor small windows always win.
        self.prior_weights = nn.Parameter(torch.tensor([0, 0, 0, 0, -0.5]))

    def reset_cue(self, cue: Cue) -> None:
        """Make an untrained policy follow `cue` alone."""
        nn.init.constant_(self.evidence_weight, float(cue == "evidence"))
        nn.init.constant_(self.contrast_weight, _CONTRAST_SCALE * (cue == "contrast"))

    def compute_saliency(self, patches: Tensor) -> Tensor:
        """Return a logit [B, N] for each of the glance's standardized `patches` [B, N, D]."""
        distances = torch.linalg.vector_norm(patches - patches.mean(1, keepdim=True), dim=2)
        contrast = functional.layer_norm(distances, distances.shape[1:])
        return self.saliency_head(patches)[..., 0] + self.contrast_weight * contrast

    def forward(
        self, state: GlimpseState, logits: Tensor, windows: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a score for each window, [B, K], and the value of each patch, [B, N].

        Args:
            logits: The class logits of `state`, [B, C].
            windows: [K, 4].
            masks: The fraction of each patch that each window covers, [K, N].
        """
        values = self.unseen_weight * state.unseen.clamp(min=_MIN_UNSEEN_FRACTION).log()
        if self.kind == "evidence":
            evidence = (state.glance_evidence @ _compute_variances(logits)[..., None])[..., 0]
            values = values + state.saliency + self.evidence_weight * (evidence + 1e-12).log()
        max_values = values.detach().amax(1, keepdim=True)
        scores = ((values - max_values).exp() @ masks.T + 1e-12).log() + max_values
        centers = 2 * get_centers_and_sizes(windows)[0] - 1
        log_areas = compute_box_areas(windows).log()[:, None]
        scores = scores + torch.cat([centers, centers**2, log_areas], 1) @ self.prior_weights
        if self.kind == "random":
            # The low digits of the evidence are pseudorandom, and independent of the batch.
            scores = 0 * scores + (1000 * state.glance_evidence[..., 0].sqrt() @ masks.T) % 1
        return scores, values


class EvidenceFusion(nn.Module):
    """Combines the glance's and the glimpses' logits, with weights that depend on the step.

    A glimpse that finds nothing refutes only the part of the glance's evidence that it covers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.glance_weights = nn.Parameter(torch.tensor([1.0, 0]))
        self.weights = nn.Parameter(torch.tensor([0.5, 0, 0.5, 0, 0, 0, 0]))
        self.first_step_weights = nn.Parameter(torch.zeros_like(self.weights))

    def forward(self, state: GlimpseState) -> Tensor:
        """Return class logits, [B, C]."""
        glance, window, unseen = state.glance_logits, state.window_logits, state.unseen_evidence
        ones, counts = torch.ones_like(glance), state.glimpse_counts
        terms = glance, ones, window, functional.softplus(window)
        features = torch.stack([*terms, *(unseen * term for term in terms[:3])], dim=-1)
        weights = self.weights + self.first_step_weights / counts.clamp(min=1)
        glance_only_logits = self.glance_weights[0] * glance + self.glance_weights[1]
        return (features * weights[:, None]).sum(-1).where(counts > 0, glance_only_logits)


class StopPolicy(nn.Module):
    """Predicts whether further glimpses are worth their price.

    Confidence alone is a poor stop, since a glance is sure that a subject too small for it is
    absent. So the best window's score, which includes the learned saliency, is an input too.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.tensor([0.0, 0, 0, 0, 0, 0, 1]))

    def forward(self, state: GlimpseState, logits: Tensor, best_scores: Tensor) -> Tensor:
        """Return a logit [B] that is positive to continue. `best_scores` is [B]."""
        variances, counts = _compute_variances(logits), state.glimpse_counts[:, 0]
        features = [
            (variances.sum(1) + 1e-4).log(),
            ((variances * state.unseen_evidence).sum(1) + 1e-4).log(),
            logits.amax(1).sigmoid(),
            _SCORE_SCALE * best_scores,
            counts.clamp(max=1),
            counts.log1p(),
            torch.ones_like(counts),
        ]
        return torch.stack(features, dim=1).detach() @ self.weights


def compute_stop_loss(continue_logits: Tensor, rewards: Tensor, price: float) -> Tensor:
    """Return a loss whose minimum continues where the expected net return is positive.

    The net return of a step is its reward minus `price`, plus that of the next step if the policy
    takes it. The loss is the cross-entropy with that return's sign, weighted by its magnitude.

    Args:
        continue_logits: The `StopPolicy`'s output before each step, [B, T].
        rewards: The reward of each step, [B, T].
    """
    returns = rewards.detach() - price
    for step in reversed(range(rewards.shape[1] - 1)):
        returns[:, step] += returns[:, step + 1] * (continue_logits[:, step + 1] > 0)
    targets = (returns > 0).to(returns.dtype)
    return functional.binary_cross_entropy_with_logits(continue_logits, targets, returns.abs())


def _compute_variances(logits: Tensor) -> Tensor:
    return logits.detach().sigmoid() * (-logits.detach()).sigmoid()
