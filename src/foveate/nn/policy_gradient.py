"""REINFORCE (Williams, 1992) with a baseline b, for returns R:

loss = -sum_t log p(action_t) * (R_t - b_t) + mean_t (b_t - R_t)²
"""

from torch import Tensor
from torch.nn import functional


def returns_to_go(rewards: Tensor, discount: float = 1.0) -> Tensor:
    """Return the discounted sum of each step's reward and all later rewards, [B, T]."""
    returns = rewards.clone()
    for step in reversed(range(rewards.shape[1] - 1)):
        returns[:, step] += discount * returns[:, step + 1]
    return returns


def reinforce_loss(
    log_probabilities: Tensor, returns: Tensor, baselines: Tensor, normalize: bool = False
) -> Tensor:
    """Return the policy gradient's surrogate loss plus the baseline's mean squared error.

    Args:
        log_probabilities: The log-probability of each sampled action, [B, T]. The actions must be
            detached, or the gradient cancels.
        returns: The return of each action, [B, T].
        baselines: A prediction of `returns` that does not depend on the action, [B, T].
        normalize: Standardize the advantages over the batch. This adds a small bias, and keeps
            the policy learning when rewards have nearly saturated.
    """
    returns = returns.detach()
    advantages = returns - baselines.detach()
    if normalize:
        advantages = (advantages - advantages.mean(0)) / (advantages.std(correction=0) + 1e-6)
    policy_loss = -(log_probabilities * advantages).sum(1).mean()
    return policy_loss + functional.mse_loss(baselines, returns)
