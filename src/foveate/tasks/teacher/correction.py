"""Correcting the teacher's zero-shot logits from the user's labels."""

from typing import Any

import torch
from torch import Tensor

from foveate.tasks.teacher.rule import LabelingRule
from foveate.tasks.teacher.scoring import TeacherOutput

_MAX_ITERATIONS = 100


@torch.enable_grad()  # The caller may have disabled gradients.
def correct_logits(
    unlabeled: TeacherOutput, labeled: TeacherOutput, targets: Tensor, rule: LabelingRule[Any]
) -> Tensor:
    """Return the logits of `unlabeled`, from a logistic regression to the `targets` of `labeled`.

        logits = (1 + gain) * zero-shot logits + correction_std * weights @ embedding + bias

    The parameters have a standard normal prior, whose mode is the zero-shot model. The labels
    therefore win wherever they contradict a class name, and a class without any keeps its name.
    """
    class_count, center = targets.shape[1], unlabeled.embeddings.mean(0)
    gain, bias = (torch.zeros(class_count, requires_grad=True) for _ in range(2))
    weights = torch.zeros(len(center), class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [gain, bias, weights], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_logits(output: TeacherOutput) -> Tensor:
        corrections = rule.settings.correction_std * (output.embeddings - center) @ weights
        return (1 + gain) * output.logits + corrections + bias

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = sum(x.square().sum() for x in (gain, bias, weights)) / 2
        loss = rule.compute_loss(compute_logits(labeled), targets) + penalty
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    return compute_logits(unlabeled).detach()
