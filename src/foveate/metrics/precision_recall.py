"""The precision-recall curve, from which thresholds, average precisions and plots are derived."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

type Scores = NDArray[np.floating]


class PrecisionRecallCurve(NamedTuple):
    """The precision and recall at each threshold: the distinct scores, in descending order."""

    thresholds: NDArray[np.float64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]

    @classmethod
    def from_scores(
        cls, scores: Scores, is_positive: NDArray[np.bool_], positive_count: int | None = None
    ) -> Self:
        """Return the curve of `scores`, which is empty if `is_positive` is all false.

        Args:
            positive_count: The denominator of recall, if some positives have no score.
        """
        if not is_positive.any():
            return cls(*np.empty((3, 0)))
        order = np.argsort(-scores, kind="stable")
        sorted_scores = scores[order].astype(np.float64)
        tie_end_indices = np.flatnonzero(np.diff(sorted_scores, append=-np.inf))
        true_positives = is_positive[order].cumsum()[tie_end_indices]
        recall = true_positives / (positive_count or is_positive.sum())
        return cls(sorted_scores[tie_end_indices], true_positives / (tie_end_indices + 1), recall)

    def compute_ap(self, *, interpolate: bool = False) -> float:
        """Return the all-point AP: scikit-learn's, or Pascal VOC's with `interpolate`."""
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float(
            np.diff(self.recall, prepend=0) @ (envelope if interpolate else self.precision)
        )

    def compute_11_point_ap(self) -> float:
        """Return VOC 2007's AP: the mean of the best precision at recall >= 0, 0.1, ... 1."""
        masks = (self.recall + 1e-9 >= tenths / 10 for tenths in range(11))
        return float(np.mean([self.precision[mask].max(initial=0) for mask in masks]))

    def to_points(self) -> NDArray[np.float64]:
        """Return (recall, precision) pairs [N, 2] that start at recall 0."""
        start = 0, self.precision[0] if len(self.precision) else 0
        return np.vstack([start, np.column_stack([self.recall, self.precision])])


def compute_f1[T: (float, NDArray[np.float64])](precision: T, recall: T) -> T:
    return 2 * precision * recall / (precision + recall + (precision + recall == 0))
