"""Losses and rewards for multi-label classification.

`truth` holds the targets, [B, C]: 1 for a positive label, 0 for a negative, and -1 for ignored.
"""

import torch
from torch import Tensor
from torch.nn import functional


def sigmoid_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the binary cross-entropy, summed over classes and averaged over images."""
    return compute_sigmoid_losses(logits, truth).mean()


def compute_sigmoid_losses(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the binary cross-entropy of `logits` [..., C], summed over classes."""
    targets = (truth > 0).to(logits.dtype).expand_as(logits)
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (losses * (truth >= 0)).sum(-1)


def compute_class_frequencies(truth: Tensor) -> Tensor:
    """Return each class's smoothed fraction of positives among its known labels, [C]."""
    return ((truth > 0).sum(0) + 0.5) / ((truth >= 0).sum(0) + 1)


def softmax_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Return RARL's loss, |softmax(logits) - y / sum(y)|² for binary labels y.

    An image without a positive label has no target distribution, and contributes zero.
    """
    positive_counts = (truth > 0).sum(1, keepdim=True)
    target_distribution = (truth > 0) / positive_counts.clamp(min=1)
    errors = _mask_ignored_labels(logits, truth).softmax(1) - target_distribution
    return (errors.square() * (positive_counts > 0)).sum(1).mean()


def terminal_recall(running_logits: Tensor, truth: Tensor) -> Tensor:
    """Return RARL's reward, [B, T]: at the last step, the top-n recall of the n positive labels.

    `running_logits` is `Episode.running_logits`, [B, T + 1, C]. Earlier steps get zero.
    """
    step_count, positive_counts = running_logits.shape[1] - 1, (truth > 0).sum(1, keepdim=True)
    logits = _mask_ignored_labels(running_logits[:, -1], truth)
    ranks = logits.argsort(1, descending=True).argsort(1)
    true_positives = ((ranks < positive_counts) & (truth > 0)).sum(1, keepdim=True)
    return functional.pad(true_positives / positive_counts.clamp(min=1), (step_count - 1, 0))


def soft_recall_gains(running_logits: Tensor, truth: Tensor) -> Tensor:
    """Return each step's increase, [B, T], in the mean probability of the positive labels.

    Unlike RARL's reward, it assigns credit to steps, and does not saturate once the ranking is
    correct.
    """
    is_positive = (truth > 0)[:, None]
    recall = (running_logits.sigmoid() * is_positive).sum(-1) / is_positive.sum(-1).clamp(min=1)
    return recall.diff(dim=1)


def _mask_ignored_labels(logits: Tensor, truth: Tensor) -> Tensor:
    return logits.masked_fill(truth < 0, torch.finfo(logits.dtype).min)
