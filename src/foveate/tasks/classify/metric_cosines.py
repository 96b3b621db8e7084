"""The cosines of held-out examples with their class, and the thresholds that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SHOT_COUNTS = (1, 2, 4, 16)
"""The numbers of examples per class at which each cosine is measured."""

MIN_CALIBRATION_COUNT = 30
"""The number of held-out examples from which a cohort is calibrated on its own cosines only."""

_PRIOR_STD, _PRIOR_PSEUDOCOUNT = 0.15, 2


@dataclass(frozen=True)
class MetricCosines:
    """The cosines, in the fitted metric, of all examples that have been held out so far.

    Classes that were enrolled together form a cohort, and pool their cosines. Another cohort may
    be of another domain, so its cosines count only where a cohort has few of its own.

    Attributes:
        values: [N, len(SHOT_COUNTS)], with NaN where a class has no prototype of that shot count.
        cohorts: Each example's cohort, [N].
    """

    values: Tensor
    cohorts: Tensor

    @classmethod
    def create_empty(cls) -> Self:
        return cls(torch.zeros(0, len(SHOT_COUNTS)), torch.zeros(0, dtype=torch.long))

    def add_examples(self, values: Tensor, cohorts: Sequence[int]) -> Self:
        all_cohorts = torch.cat([self.cohorts, self.cohorts.new_tensor(cohorts)])
        return type(self)(torch.cat([self.values, values]), all_cohorts)

    def compute_thresholds(
        self, cohorts: Sequence[int], counts: Sequence[float], recall: float
    ) -> list[float]:
        """Return a threshold for each class, given its cohort and its count of examples."""
        values = self.values.double().numpy()
        _, pooled_quantiles = _estimate_quantiles(values, 1 - recall)
        quantiles_by_cohort = {}
        for cohort in set(cohorts):
            cohort_values = values[self.cohorts.numpy() == cohort]
            sample_sizes, cohort_quantiles = _estimate_quantiles(cohort_values, 1 - recall)
            weights = np.minimum(sample_sizes / MIN_CALIBRATION_COUNT, 1)
            offsets = (cohort_quantiles - pooled_quantiles) * weights
            quantiles_by_cohort[cohort] = pooled_quantiles + offsets
        return [
            float(np.interp(math.log(count), np.log(SHOT_COUNTS), quantiles_by_cohort[cohort]))
            for cohort, count in zip(cohorts, counts, strict=True)
        ]


def _estimate_quantiles(values: NDArray[np.float64], rate: float) -> NDArray[np.float64]:
    """Return each column's sample size and quantile at `rate`, [2, len(SHOT_COUNTS)]."""
    columns = (np.sort(column[~np.isnan(column)]) for column in values.T)
    return np.array([(len(column), _estimate_quantile(column, rate)) for column in columns]).T


def _estimate_quantile(sorted_values: NDArray[np.float64], rate: float) -> float:
    """Return the value that the fraction `rate` of new values will fall below.

    A new value is below the kth lowest of N with probability k / (N + 1). Below the lowest, the
    tail is exponential, scaled by the values' std. A prior regularizes that std for small N.
    """
    count = len(sorted_values)
    if not (count and rate):
        return 0.0
    if (rank := rate * (count + 1)) >= 1:
        return float(np.interp(rank, np.arange(1, count + 1), sorted_values))
    sum_of_squares = count * sorted_values.var() + _PRIOR_PSEUDOCOUNT * _PRIOR_STD**2
    std = math.sqrt(sum_of_squares / (count - 1 + _PRIOR_PSEUDOCOUNT))
    return max(0.0, float(sorted_values[0]) + std * math.log(rank))
