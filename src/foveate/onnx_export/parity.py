"""Measuring how far an exported file's outputs are from the model's.

Rounding can resolve a near tie either way. The error of a discrete difference is therefore the
smallest change in the scores that would cause that difference.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

TOLERANCE = 0.01
"""The maximum absolute error of a score, or of a coordinate as a fraction of the image size."""

_TIE_MARGIN = 2e-3  # Two steps of float16, to which features are rounded.
_MAX_TIE_COUNT = 32


def compute_max_error(expected: ArrayLike, actual: ArrayLike) -> float:
    """Return the largest absolute difference, which is infinite for unequal sizes or NaN."""
    expected, actual = np.asarray(expected, float).ravel(), np.asarray(actual, float).ravel()
    if expected.size != actual.size:
        return np.inf
    return float(np.nan_to_num(abs(expected - actual), nan=np.inf).max(initial=0))


def compute_threshold_error(scores: ArrayLike, thresholds: ArrayLike, is_kept: ArrayLike) -> float:
    """Return the largest |score - threshold| where `is_kept` differs from score >= threshold."""
    margins = (np.asarray(scores) - np.asarray(thresholds)).ravel()
    return float(abs(margins[(margins >= 0) != np.ravel(is_kept)]).max(initial=0))


def compute_row_error(
    expected: NDArray[Any], actual: NDArray[Any], score_column: int, min_score: float = -np.inf
) -> float:
    """Return the largest distance from a row of either array to the nearest row of the other.

    Row order is ignored, since near ties may swap. A row's error is capped at its score minus
    `min_score`, so a row just above that cutoff may be missing from the other array.
    """
    distances = np.nan_to_num(abs(expected[:, None] - actual).max(2, initial=0), nan=np.inf)
    errors = (
        np.fmin(matrix.min(1, initial=np.inf), rows[:, score_column] - min_score).max(initial=0)
        for rows, matrix in ((expected, distances), (actual, distances.T))
    )
    return float(max(errors))


def minimize_over_ties(measure_error: Callable[[], float]) -> float:
    """Return the minimum of `measure_error()` over the ways to resolve one near tie in `argmax`.

    `measure_error` runs the model, so this includes choices on which later outputs depend, such as
    the position of a glimpse.
    """
    with _ArgmaxTieRecorder() as recorder:
        error = measure_error()
    for _, *override in sorted(recorder.ties)[:_MAX_TIE_COUNT]:
        if error <= TOLERANCE:
            break
        with _ArgmaxTieRecorder(override):
            error = min(error, measure_error())
    return error


class _ArgmaxTieRecorder(TorchFunctionMode):
    """Records each near tie in `argmax` as (margin, call index, row, runner-up column).

    `override` is a (call index, row, column) that replaces the result of one `argmax`.
    """

    def __init__(self, override: Sequence[int] = ()) -> None:
        super().__init__()
        self.override, self.call_count = override, 0
        self.ties: list[tuple[float, int, int, int]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.argmax, Tensor.argmax) and args[0].is_floating_point():
            self.call_count += 1
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            values = args[0].flatten() if dim is None else args[0].movedim(dim, -1)
            self.ties += self._find_ties(values.reshape(-1, values.shape[-1]), result.flatten())
            if self.override and self.override[0] == self.call_count:
                result.view(-1)[self.override[1]] = self.override[2]
        return result

    def _find_ties(
        self, values: Tensor, max_indices: Tensor
    ) -> Iterator[tuple[float, int, int, int]]:
        max_values = values.gather(1, max_indices[:, None])
        margins = (max_values - values) / max_values.abs().clamp(min=1)
        margins = margins.scatter(1, max_indices[:, None], np.inf)
        for row, column in (margins <= _TIE_MARGIN).nonzero().tolist():
            yield margins[row, column].item(), self.call_count, row, column
