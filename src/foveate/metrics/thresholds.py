"""Score thresholds, fitted on validation images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foveate.data.dataset import UNKNOWN_TAG
from foveate.errors import FoveateError
from foveate.metrics.precision_recall import PrecisionRecallCurve, Scores, compute_f1

MIN_POSITIVES = 10
"""A class with fewer positives would overfit its own threshold, so it uses a shared threshold."""

_DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class ThresholdTarget:
    """The minimum `recall` or `precision` of fitted thresholds. If both are None, maximize F1."""

    recall: float | None = None
    precision: float | None = None

    def __post_init__(self) -> None:
        if self.recall is not None and self.precision is not None:
            subject = "--target-recall and --target-precision"
            raise FoveateError(subject, "one threshold cannot fix both", "Pass only one of them")
        for name, value in (("recall", self.recall), ("precision", self.precision)):
            if value is not None and not 0 < value <= 1:
                remedy = "Pass a fraction above 0 and up to 1, such as 0.9"
                raise FoveateError(f"--target-{name} {value}", "out of range", remedy)

    def reject_precision_target(self) -> None:
        if self.precision is not None:
            remedy = "Pass --target-recall, the fraction of images of known classes to accept"
            raise FoveateError("--target-precision", "this task has no such target", remedy)

    def is_met(self, recall: float | None, precision: float | None) -> bool:
        """Return whether `recall` and `precision` meet the target. None counts as meeting it."""
        pairs = (recall, self.recall), (precision, self.precision)
        return all(value is None or value >= (minimum or 0) for value, minimum in pairs)


def resolve_threshold(fitted_threshold: float, override: float | None) -> float:
    """Return the user's `override`, or `fitted_threshold` if `override` is None."""
    if override is not None and not 0 <= override <= 1:
        raise FoveateError(f"--threshold {override}", "out of range", "Pass a score from 0 to 1")
    return fitted_threshold if override is None else override


def resolve_thresholds(
    classes: Sequence[str], fitted_thresholds: Mapping[str, float], override: float | None = None
) -> NDArray[np.float64]:
    thresholds = [resolve_threshold(fitted_thresholds[name], override) for name in classes]
    return np.array(thresholds, float)


def is_near_threshold(scores: Scores, thresholds: Scores) -> NDArray[np.bool_]:
    """Whether a score's odds are within a factor of three of its threshold's."""
    score_odds, threshold_odds = scores * (1 - thresholds), thresholds * (1 - scores)
    return (score_odds < 3 * threshold_odds) & (threshold_odds < 3 * score_odds)


def fit_thresholds(
    scores: Scores, targets: NDArray[np.int8], target: ThresholdTarget
) -> NDArray[np.float64]:
    """Return a threshold per class for `scores` in 0..1 and `targets`, both [images, classes].

    Classes with fewer than `MIN_POSITIVES` positives share a threshold, which is fitted on those
    rare classes together. If their total is also below `MIN_POSITIVES`, the shared threshold is
    fitted on all classes, and lowered if the rare classes would not reach `target.recall`.
    """

    def fit_columns(columns: NDArray[np.bool_] | list[int] | slice) -> float:
        is_known = targets[:, columns] != UNKNOWN_TAG
        is_positive = targets[:, columns][is_known] == 1
        return fit_threshold(scores[:, columns][is_known], is_positive, target)

    positive_counts = (targets == 1).sum(0)
    is_rare = positive_counts < MIN_POSITIVES
    has_enough_positives = positive_counts[is_rare].sum() >= MIN_POSITIVES
    shared_threshold = fit_columns(is_rare if has_enough_positives else slice(None))
    if target.recall is not None and positive_counts[is_rare].any():
        shared_threshold = min(shared_threshold, fit_columns(is_rare))
    labels = range(len(is_rare))
    return np.array([shared_threshold if is_rare[i] else fit_columns([i]) for i in labels])


def fit_threshold(
    scores: Scores,
    is_positive: NDArray[np.bool_],
    target: ThresholdTarget,
    positive_count: int | None = None,
) -> float:
    """Return the threshold that meets `target`, or comes nearest to it."""
    if not is_positive.any():
        return _DEFAULT_THRESHOLD
    cutoffs, precision, recall = PrecisionRecallCurve.from_scores(
        scores, is_positive, positive_count
    )
    if target.recall is not None:
        index = np.argmax(recall >= min(target.recall, recall[-1]))
    elif target.precision is not None:
        index = np.argmax(recall * (precision >= min(target.precision, precision.max())))
    else:
        index = np.argmax(compute_f1(precision, recall))
    # Halfway to the next lower score, so that new images have a margin on both sides.
    return float(cutoffs[index] + np.append(cutoffs, 0)[index + 1]) / 2
