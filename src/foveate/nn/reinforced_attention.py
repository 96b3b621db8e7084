"""Reinforced Attention for Few-Shot Learning and Beyond (RAP; Hong et al., 2021).

    reward_t = -(task loss on held-out data, with the embeddings of step t)
    loss     = task loss on training data - weight * mean_t log p(action_t) * (reward_t - b_t)

The paper has no baseline b; here it is the reward of the greedy rollout. The paper's weight is
1e-4 and the default here is 1. docs/rap.md lists every difference from the paper.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.nn.attention_policy import AttentionPolicy, Rollout
from foveate.nn.halves import Halves, Images
from foveate.nn.learners import Learner, compute_class_means
from foveate.nn.policy_gradient import reinforce_loss
from foveate.nn.second_look import Glance

RewardFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps the queries' logits [Q, C] and labels [Q] to their rewards [Q]."""

REFERENCE_HELD_OUT_WEIGHT = 0.16
"""The effective weight of the held-out loss in the authors' code."""


class Lesson(NamedTuple):
    """A few-shot episode. The first `support` images are the support set, and the rest queries."""

    pictures: Images | Glance
    labels: Tensor
    support: int = 0

    def logits(self, learner: Learner, embeddings: Tensor) -> Tensor:
        """Return the queries' logits [Q, C], given the `embeddings` of all images."""
        support_count = self.support
        support, queries = embeddings[:support_count], embeddings[support_count:]
        return learner(support, self.labels[:support_count], queries)

    @property
    def query_labels(self) -> Tensor:
        return self.labels[self.support :]


def compute_loss_reward(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the paper's reward: the negative cross-entropy."""
    return -functional.cross_entropy(logits, labels, reduction="none")


class ReinforcedAttention(nn.Module):
    """Applies `steps` steps of attention to a backbone, and trains the policy on held-out data.

    Args:
        policy: `Reweighting`, as in the paper, or `SecondLook`.
    """

    def __init__(self, backbone: Halves, policy: AttentionPolicy, steps: int = 1) -> None:
        super().__init__()
        self.backbone, self.policy, self.steps = backbone, policy, steps

    def forward(self, images: Images | Glance) -> Tensor:
        """Return the embeddings [B, D] after the last step. Images are processed independently."""
        return self.rollout(images).embeddings[:, -1]

    def rollout(self, images: Images | Glance, explore: bool = False) -> Rollout:
        state = self._precompute_state(images)
        return self.policy.rollout(self.backbone, state, self.steps, explore)

    def compute_task_loss(self, learner: Learner, episode: Lesson) -> Tensor:
        """Return the learner's cross-entropy on the queries."""
        logits = episode.logits(learner, self(episode.pictures))
        return functional.cross_entropy(logits, episode.query_labels)

    def loss(
        self,
        learner: Learner,
        training: Lesson,
        held_out: Lesson,
        reward: RewardFunction = compute_loss_reward,
        weight: float = 1.0,
    ) -> Tensor:
        """Return the task loss on `training`, plus `weight` times the policy loss on `held_out`."""
        task_loss = self.compute_task_loss(learner, training)
        return task_loss + weight * self.compute_policy_loss(learner, held_out, reward)

    def compute_policy_loss(
        self,
        learner: Learner,
        held_out: Lesson,
        reward_function: RewardFunction = compute_loss_reward,
    ) -> Tensor:
        """Return the REINFORCE loss. It has no gradient with respect to the backbone.

        An action's return is the reward of its step alone.
        """
        with _use_eval_mode(self.backbone):  # Held-out images must not update batch statistics.
            with torch.no_grad():
                state = self._precompute_state(held_out.pictures)
                greedy_rollout = self.policy.rollout(
                    self.backbone, state, self.steps, explore=False
                )
            sampled_rollout = self.policy.rollout(self.backbone, state, self.steps, explore=True)
        rewards = _compute_rewards(learner, held_out, sampled_rollout, reward_function)
        baselines = _compute_rewards(learner, held_out, greedy_rollout, reward_function)
        return reinforce_loss(sampled_rollout.log_probabilities, rewards, baselines) / self.steps

    def backpropagated_loss(
        self,
        learner: Learner,
        training: Lesson,
        held_out: Lesson,
        weight: float = REFERENCE_HELD_OUT_WEIGHT,
    ) -> Tensor:
        """Return the authors' implemented loss, which backpropagates `held_out` to the backbone."""
        if not self.policy.differentiable:
            policy_name = type(self.policy).__name__
            raise ValueError(f"policy={policy_name} is not differentiable: use `loss` (REINFORCE)")
        task_loss = self.compute_task_loss(learner, training)
        return task_loss + weight * self.compute_task_loss(learner, held_out)

    def _precompute_state(self, images: Images | Glance) -> object:
        if isinstance(images, Glance):
            return images
        return self.policy.precompute_state(self.backbone, images)


@torch.no_grad()
def _compute_rewards(
    learner: Learner, episode: Lesson, rollout: Rollout, reward: RewardFunction
) -> Tensor:
    """Return the rewards [B, T]. A support image gets the mean reward of its class's queries."""
    step_logits = (episode.logits(learner, x) for x in rollout.embeddings[:, 1:].unbind(1))
    query_rewards = torch.stack([reward(x, episode.query_labels) for x in step_logits], dim=1)
    class_rewards = compute_class_means(query_rewards, episode.query_labels)
    class_rewards = functional.pad(class_rewards, (0, 0, 0, 1))  # For classes without a query.
    support_labels = episode.labels[: episode.support].clamp(max=len(class_rewards) - 1)
    return torch.cat([class_rewards[support_labels], query_rewards])


@contextmanager
def _use_eval_mode(module: nn.Module) -> Iterator[None]:
    training_flags = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, was_training in training_flags.items():
            submodule.training = was_training
