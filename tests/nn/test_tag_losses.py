import math

import pytest
import torch

from foveate.nn import (
    sigmoid_loss,
    soft_recall_gains,
    softmax_loss,
    terminal_recall,
)


def test_softmax_loss_equals_formula_and_skips_images_without_labels():
    logits = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]).log()
    targets = torch.tensor([[1, 0, 1], [0, 0, 0]])
    assert softmax_loss(logits, targets).item() == pytest.approx((0 + 0.3**2 + 0.3**2) / 2)


def test_sigmoid_loss_equals_formula():
    loss = sigmoid_loss(torch.tensor([[0.8, 0.4]]).logit(), torch.tensor([[1, 0]]))
    assert loss.item() == pytest.approx(-math.log(0.8) - math.log(0.6))


@pytest.mark.parametrize("loss", [sigmoid_loss, softmax_loss])
def test_ignored_label_has_no_gradient(loss):
    logits = torch.tensor([[0.3, 2.0, -1.0]], requires_grad=True)
    loss(logits, torch.tensor([[1, -1, 0]])).backward()
    assert (logits.grad[0] != 0).tolist() == [True, False, True]


def test_terminal_recall_is_top_n_recall():
    running_logits = torch.zeros(2, 3, 4)
    running_logits[:, -1] = torch.tensor([4.0, 3, 2, 1])
    targets = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0]])
    assert terminal_recall(running_logits, targets).tolist() == [[0, 0.5], [0, 0]]


def test_soft_recall_credits_the_step_that_raises_a_positive_label():
    running_logits = torch.tensor([[[0.1, 0.1, 0.1], [0.1, 0.1, 0.9], [0.7, 0.1, 0.9]]]).logit()
    gains = soft_recall_gains(running_logits, torch.tensor([[1, 1, 0]]))
    assert gains[0].tolist() == pytest.approx([0, 0.3])
