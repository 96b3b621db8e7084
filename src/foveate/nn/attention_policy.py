"""The interface that `Reweighting` and `SecondLook` implement."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from foveate.nn.halves import Halves, Images


class Rollout(NamedTuple):
    """The outputs of T attention steps on B images.

    Attributes:
        embeddings: The image embeddings before the first step and after each step, [B, T + 1, D].
        maps: The attention map of each step, [B, T, H, W].
        windows: The normalized box that each step encoded, [B, T, 4].
        log_probabilities: The log-probability of each step's action, [B, T].
    """

    embeddings: Tensor
    maps: Tensor
    windows: Tensor
    log_probabilities: Tensor


class AttentionPolicy(nn.Module, ABC):
    """Predicts an attention map at each step, and applies the map to the backbone.

    Attributes:
        differentiable: Whether the embeddings have a gradient with respect to the action.
    """

    differentiable: bool

    @abstractmethod
    def precompute_state(self, backbone: Halves, images: Images) -> Any:
        """Return the action-independent state, which all rollouts on `images` share."""

    @abstractmethod
    def rollout(self, backbone: Halves, state: Any, steps: int, explore: bool) -> Rollout:
        """Run `steps` steps. Actions are sampled if `explore` is true, and greedy otherwise."""
