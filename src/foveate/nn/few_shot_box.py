"""Scoring boxes for a class that is known from a few examples.

A linear classifier gives each patch the probability that it shows the class. A box fits an object
if that probability is high inside it, and falls beyond each of its four edges:

    score = inside * geometric_mean(1 - outside_edge / inside)^1.5 * objectness^0.2

benchmarks/detect_enroll.py names the classes on which the constants were selected.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.ops.boxes import get_box_sizes
from foveate.ops.roi_align import align_regions

_MARGIN_FRACTION, _MARGIN_PIXELS = 0.3, 8
_MIN_CONTRAST = 0.02  # An object that touches another of its class has no contrast at that edge.
_CONTRAST_EXPONENT, _OBJECTNESS_EXPONENT = 1.5, 0.2
_SAMPLING_RATIO = 4
_POSITIVE_WEIGHT = 0.15  # The negative patches have a total weight of 1.
_LABEL_NOISE = 0.1  # The probability that an unlabeled patch shows the class.
_WEIGHT_DECAY = 3e-4
_ITERATION_COUNT = 30


class FewShotBoxScorer(nn.Module):
    """Scores boxes for E classes, independently of each other.

    Args:
        weights: The patch classifiers, [E, D], with their `biases` [E].
        exponents: Each class's scores are raised to its exponent, [E], to calibrate them.
        edge_offsets: The shifts [E, 4] from a top-scoring box to its object, in box sizes.
    """

    def __init__(
        self, weights: Tensor, biases: Tensor, exponents: Tensor, edge_offsets: Tensor
    ) -> None:
        super().__init__()
        self.weights, self.biases = nn.Buffer(weights), nn.Buffer(biases)
        self.exponents, self.edge_offsets = nn.Buffer(exponents), nn.Buffer(edge_offsets)

    def forward(self, patches: Tensor, stride: int, boxes: Tensor, objectness: Tensor) -> Tensor:
        """Return scores [B, R, E] for unit-length `patches` [B, h, w, D] and `boxes` [B, R, 4]."""
        probabilities = (patches @ self.weights.T + self.biases).sigmoid().permute(0, 3, 1, 2)
        inside, *outside = (
            align_regions(probabilities, regions, 1, stride, _SAMPLING_RATIO)
            for regions in (boxes, *_list_margins(boxes))
        )
        contrasts = (1 - torch.stack(outside) / (inside + 1e-6)).relu() + _MIN_CONTRAST
        contrast = (contrasts / (1 + _MIN_CONTRAST)).log().mean(0).exp()
        objectness = objectness.unsqueeze(2) ** _OBJECTNESS_EXPONENT
        return (inside * contrast**_CONTRAST_EXPONENT * objectness) ** self.exponents


def fit_patch_classifier(
    positives: Tensor, negatives: Tensor, unlabeled: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the weights [D] and the bias of a logistic regression on unit-length patches [N, D].

    Most of the `unlabeled` patches lack the class. They and `negatives` may be empty.
    """
    weights, bias = parameters = [
        positives.new_zeros(shape, requires_grad=True) for shape in (positives.shape[1:], ())
    ]
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=_ITERATION_COUNT, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        likelihoods = 1 - (1 - _LABEL_NOISE) * (unlabeled @ weights + bias).sigmoid()
        groups = functional.softplus(negatives @ weights + bias), -likelihoods.log()
        group_losses = [losses.mean() for losses in groups if len(losses)]
        loss = _POSITIVE_WEIGHT * functional.softplus(-(positives @ weights + bias)).mean()
        loss = loss + sum(group_losses) / max(len(group_losses), 1)
        loss = loss + _WEIGHT_DECAY * weights.square().sum()
        weights.grad, bias.grad = torch.autograd.grad(loss, parameters)
        return loss.detach()

    optimizer.step(compute_loss)
    return weights.detach(), bias.detach()


def _list_margins(boxes: Tensor) -> list[Tensor]:
    """Return the strips beyond the left, top, right and bottom edges of `boxes` [..., 4]."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    dx, dy = (_MARGIN_FRACTION * get_box_sizes(boxes) + _MARGIN_PIXELS).unbind(-1)
    strips = [x1 - dx, y1, x1, y2], [x1, y1 - dy, x2, y1], [x2, y1, x2 + dx, y2]
    return [torch.stack(edges, -1) for edges in (*strips, [x1, y2, x2, y2 + dy])]
