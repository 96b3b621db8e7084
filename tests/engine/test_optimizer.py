import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from foveate.engine.optimizer import create_optimizer, create_scheduler, orthogonalize_matrix
from foveate.engine.settings import TrainingSettings


def get_group(optimizer, parameter):
    [group] = [x for x in optimizer.param_groups if any(p is parameter for p in x["params"])]
    return group


@pytest.mark.parametrize(
    ("schedule", "warmup_fraction", "compute_factor"),
    [
        ("cosine", 0, lambda t: (1 + math.cos(math.pi * t)) / 2),
        ("cosine", 0.2, lambda t: t / 0.2 if t < 0.2 else (1 + math.cos(math.pi * t)) / 2),
        ("step", 0.2, lambda t: 1 if t < 2 / 3 else 0.1),
        ("constant", 0.2, lambda t: 1),
    ],
)
def test_schedule_scales_every_group_by_its_formula(schedule, warmup_fraction, compute_factor):
    layer = nn.Linear(2, 2)
    settings = TrainingSettings(schedule=schedule, warmup_fraction=warmup_fraction, learning_rate=2)
    optimizer = create_optimizer(layer, {layer.bias: 5}, settings)
    update_learning_rates = create_scheduler(optimizer, settings)
    for fraction in (0.01, 0.1, 0.19, 0.2, 0.5, 0.66, 0.67, 0.97):
        update_learning_rates(fraction)
        rates = [get_group(optimizer, parameter)["lr"] for parameter in layer.parameters()]
        assert rates == pytest.approx([2 * compute_factor(fraction), 5 * compute_factor(fraction)])


def test_only_wide_matrices_use_muon_and_only_matrices_decay():
    wide, narrow, overridden, frozen = layers = [nn.Linear(32, n) for n in (32, 31, 32, 32)]
    frozen.requires_grad_(False)
    settings = TrainingSettings(optimizer="muon", weight_decay=0.5)
    optimizer = create_optimizer(nn.Sequential(*layers), {overridden.weight: 1}, settings)
    parameters = wide.weight, wide.bias, narrow.weight, overridden.weight
    groups = [get_group(optimizer, parameter) for parameter in parameters]
    assert [group["muon"] for group in groups] == [True, False, False, False]
    assert [group["weight_decay"] for group in groups] == [0.5, 0, 0.5, 0.5]
    assert sum(len(group["params"]) for group in optimizer.param_groups) == 6


@pytest.mark.parametrize("shape", [(32, 200), (200, 32)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape, device):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    update = orthogonalize_matrix((left * torch.logspace(0, 1.5, 32) @ right).to(device)).cpu()
    singular_values = left.T @ update @ right.T
    assert_close(singular_values, singular_values.diag().diag(), atol=0.01, rtol=0)
    assert 0.6 < singular_values.diag().min() <= singular_values.diag().max() < 1.25
