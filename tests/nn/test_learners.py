from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from foveate.nn import (
    MAML,
    CosineClassifier,
    LaplacianShot,
    ProtoNet,
)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def perturb_parameters(module, std=0.3):
    for parameter in module.parameters():
        parameter.data += std * torch.randn_like(parameter)
    return module


@pytest.mark.parametrize(
    "learner", [ProtoNet(), CosineClassifier(), LaplacianShot(), MAML(nn.Linear(8, 32))]
)
def test_every_learner_separates_clusters_and_passes_gradients(learner):
    labels = torch.arange(30) % 3
    embeddings = (3 * torch.eye(8)[labels] + 0.3 * torch.randn(30, 8)).requires_grad_()
    logits = learner(embeddings[:6], labels[:6], embeddings[6:])
    assert torch.equal(logits.argmax(1), labels[6:])
    assert torch.autograd.grad(logits.square().sum(), embeddings)[0].any(1).all()
    single = learner(embeddings[:6], labels[:6], embeddings[6:7])
    assert torch.allclose(single, logits[:1], atol=1e-4) != learner.transductive


def test_maml_is_gradient_descent_on_the_support():
    learner = perturb_parameters(
        MAML(nn.Sequential(nn.Linear(5, 4), nn.Tanh()), steps=3, learning_rate=0.1)
    )
    embeddings, labels = torch.randn(9, 5), torch.arange(6) % 3
    copy = nn.Sequential(deepcopy(learner.body), nn.Linear(4, 3, bias=False))
    nn.init.zeros_(copy[1].weight)
    optimizer = torch.optim.SGD(copy.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        functional.cross_entropy(copy(embeddings[:6]), labels).backward()
        optimizer.step()
    assert_close(learner(embeddings[:6], labels, embeddings[6:]), copy(embeddings[6:]))
    support = embeddings[:6].double().requires_grad_()
    learner = learner.double()
    assert torch.autograd.gradcheck(lambda x: learner(x, labels, embeddings[6:].double()), support)


def test_laplacianshot_assigns_ambiguous_query_to_class_of_neighbors():
    support, labels = torch.tensor([[1.0, 0], [-1, 0]]), torch.arange(2)
    queries = torch.tensor([[-0.05, 1], [0.3, 1], [0.4, 1], [-0.3, -1], [-0.35, -2]])
    assert ProtoNet()(support, labels, queries)[0].argmax() == 1
    assert LaplacianShot()(support, labels, queries)[0].argmax() == 0


def test_protonet_logits_are_negative_squared_distances_over_temperature():
    support, queries = torch.randn(3, 8), torch.randn(5, 8)
    logits = ProtoNet(temperature=4)(support, torch.arange(3), queries)
    torch.testing.assert_close(logits, -torch.cdist(queries, support).square() / 4)
