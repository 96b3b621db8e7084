"""Ranking points by the uncertainty that they cover: uncertainty herding (Bae et al., 2025).

    coverage(S) = sum over x of uncertainty(x) * max over s in S of kernel(x, s)

Coverage is submodular, so the greedy order is near the optimum at every length. Unlike the paper,
the kernel has a fixed temperature.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_TEMPERATURE = 0.3  # The kernel is exp((cosine - 1) / temperature).
_MIN_UNCERTAINTY = 1e-6  # Points without any uncertainty are still ranked, by diversity.
_CANDIDATES_PER_SELECTION = 8


class RankedPoint(NamedTuple):
    """The point at `row`. Its `gain` is a fraction of its round's uncertainty, and never rises."""

    row: int
    gain: float


def rank_by_coverage(
    embeddings: Tensor, uncertainties: Tensor, is_labeled: Tensor, max_candidate_count: int = 6000
) -> Iterator[RankedPoint]:
    """Yield the unlabeled rows of `embeddings` [N, D] lazily, by descending gain in coverage.

    S starts as the rows where `is_labeled` [N]. The kernel matrix is quadratic, so each
    round ranks a part of `max_candidate_count` rows, sampled in proportion to `uncertainties` [N].
    """
    weights = uncertainties.float().clamp(min=_MIN_UNCERTAINTY)
    chunks = embeddings.split(4096)  # A float32 copy of all rows would double the peak memory.
    center = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(embeddings)
    generator = torch.Generator().manual_seed(0)
    sampling_keys = weights / torch.empty_like(weights).exponential_(generator=generator)
    is_selected, gain = is_labeled.clone(), 1.0

    def get_directions(rows: Tensor) -> Tensor:
        return functional.normalize(embeddings[rows].float() - center)

    while remaining_count := int((~is_selected).sum()):
        count = min(remaining_count, max_candidate_count)
        rows = sampling_keys.masked_fill(is_selected, -1).topk(count).indices.sort().values
        points, coverage = get_directions(rows), torch.zeros(count)
        for selected_rows in is_selected.nonzero().split(max_candidate_count):
            kernel = _compute_kernel(points, get_directions(selected_rows[:, 0]))
            coverage = torch.column_stack([coverage, kernel]).amax(1)
        ranking = _rank_candidates(points, weights[rows] / weights[rows].sum(), coverage)
        if count < remaining_count:
            ranking = islice(ranking, math.ceil(count / _CANDIDATES_PER_SELECTION))
        for index, candidate_gain in ranking:
            is_selected[rows[index]], gain = True, min(gain, candidate_gain)
            yield RankedPoint(int(rows[index]), gain)


def _rank_candidates(points: Tensor, weights: Tensor, coverage: Tensor) -> Iterator[RankedPoint]:
    """Yield all of `points` [M, D] greedily. `coverage` [M] is that by earlier selections."""
    # margins[x, s] is the rise in the coverage of x if s is selected.
    margins = _compute_kernel(points, points).sub_(coverage[:, None]).relu_()
    gains = weights @ margins
    for _ in range(len(points)):
        gain, index = gains.max(0)
        yield RankedPoint(int(index), max(float(gain), 0.0))
        for rows in margins[:, index].nonzero()[:, 0].split(512):  # The others do not change.
            decrements = margins[rows].minimum(margins[rows, index, None])
            margins[rows] -= decrements
            gains -= weights[rows] @ decrements
        gains[index] = -torch.inf


def _compute_kernel(first: Tensor, second: Tensor) -> Tensor:
    return (first @ second.T).sub_(1).div_(_TEMPERATURE).exp_()
