"""Optimizers and learning rate schedules."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from foveate.engine.settings import TrainingSettings

_MUON_MIN_WIDTH = 32
_MIN_ENTRY = 1e-7
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315


def create_optimizer(
    module: nn.Module, learning_rates: Mapping[nn.Parameter, float], settings: TrainingSettings
) -> torch.optim.Optimizer:
    """Return the optimizer that `settings` selects, for the trainable parameters of `module`.

    A parameter in `learning_rates` uses that rate instead of `settings.learning_rate`, and never
    uses Muon.
    """
    parameters_by_options = defaultdict(list)
    for parameter in module.parameters():
        if parameter.requires_grad:
            is_matrix = parameter.ndim > 1
            is_wide = is_matrix and min(parameter.flatten(1).shape) >= _MUON_MIN_WIDTH
            use_muon = settings.optimizer == "muon" and is_wide and parameter not in learning_rates
            rate = learning_rates.get(parameter, settings.learning_rate)
            decay = settings.weight_decay if is_matrix else 0.0
            parameters_by_options[rate, decay, use_muon].append(parameter)
    momentum = settings.momentum
    groups = [
        {"params": group, "lr": rate, "weight_decay": decay, "momentum": momentum, "muon": use_muon}
        for (rate, decay, use_muon), group in parameters_by_options.items()
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups)
    return _AdamWWithMuon(groups, fused=True)


def create_scheduler(
    optimizer: torch.optim.Optimizer, settings: TrainingSettings
) -> Callable[[float], None]:
    """Return a function that sets the learning rates from the fraction of training completed."""
    from timm.scheduler import CosineLRScheduler, StepLRScheduler

    schedule_length = 100  # timm warns of a cosine schedule of length 1.
    if settings.schedule == "cosine":
        warmup_length = schedule_length * settings.warmup_fraction
        scheduler = CosineLRScheduler(optimizer, schedule_length, warmup_t=warmup_length)
    else:
        decay_rate = 0.1 if settings.schedule == "step" else 1.0
        scheduler = StepLRScheduler(optimizer, schedule_length * 2 / 3, decay_rate)
    return lambda fraction: scheduler.step(schedule_length * fraction)


class _AdamWWithMuon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the groups marked `muon`, and AdamW for the others.

    torch.optim.Muon takes no convolutions, and both it and timm.optim.Muon orthogonalize in
    bfloat16. An AVX2 core emulates it: 870 ms for a 256 x 1536 matrix, against 16 ms here.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"] if group["muon"] else ():
                if parameter.grad is not None:
                    update = self._compute_update(parameter, parameter.grad, group["momentum"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(update, alpha=group["lr"])
                    parameter.grad = None  # AdamW skips a parameter without a gradient.
        return super().step(closure)

    def _compute_update(self, parameter: Tensor, gradient: Tensor, momentum: float) -> Tensor:
        state = self.state[parameter]
        if not state:  # AdamW.load_state_dict expects a step in every state.
            state |= {"step": torch.zeros(()), "momentum": gradient.new_zeros(gradient.shape)}
        direction = gradient.lerp(state["momentum"].lerp_(gradient, 1 - momentum), momentum)
        matrix = orthogonalize_matrix(direction.flatten(1))
        # The scale matches the RMS of an AdamW update, so that the two share a learning rate.
        return (0.2 * max(matrix.shape) ** 0.5 * matrix).reshape(parameter.shape)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all but its smallest singular values near 1, by Newton-Schulz."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    # Products of tiny entries would be subnormal, which makes an Intel CPU many times slower.
    matrix = nn.functional.hardshrink(matrix / (matrix.norm() + 1e-9), _MIN_ENTRY)
    # Iterating on the small Gram matrix leaves only two products with the wide matrix.
    gram, (a, b, c) = matrix @ matrix.T, _NEWTON_SCHULZ_COEFFICIENTS
    product = identity = torch.eye(len(gram), device=gram.device)
    for _ in range(5):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c) + a * identity
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix
