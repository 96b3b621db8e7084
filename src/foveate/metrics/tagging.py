"""Multi-label metrics: average precision, precision and recall, and the pointing game."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveate.data.dataset import UNKNOWN_TAG, Sample
from foveate.metrics.precision_recall import PrecisionRecallCurve, Scores, compute_f1
from foveate.tables import PER_CLASS_TITLE, Evaluation, Metrics, Table

type TagMatrix = NDArray[np.int8]
"""Targets [images, classes], each 1 (present), 0 (absent) or `UNKNOWN_TAG`."""


@dataclass(frozen=True)
class ClassMetrics:
    """One class's metrics, as fractions. The metrics are None if the class has no positives.

    `positives` is the number of positive images, and `pointing` the pointing game accuracy.
    """

    positives: int
    threshold: float
    ap: float | None = None
    ap_11_point: float | None = None
    precision: float | None = None
    recall: float | None = None
    pointing: float | None = None


@dataclass(frozen=True)
class TagEvaluation(Evaluation):
    """A tagger's metrics, as fractions. Means exclude classes with no positives.

    Attributes:
        at_thresholds: CP, CR and CF1 (macro averages) and OP, OR and OF1 (micro averages).
        at_top_3: The same metrics when each image keeps at most its three highest-scoring classes.
    """

    image_count: int
    classes: dict[str, ClassMetrics]
    at_thresholds: Metrics
    at_top_3: Metrics

    @property
    def mean_ap(self) -> float | None:
        return _compute_mean(metrics.ap for metrics in self.classes.values())

    @property
    def mean_ap_11_point(self) -> float | None:
        return _compute_mean(metrics.ap_11_point for metrics in self.classes.values())

    @property
    def pointing(self) -> float | None:
        """The pointing game accuracy, or None if the labels have no boxes.

        It is the fraction of positives whose predicted point is in a box of the class.
        """
        return _compute_mean(metrics.pointing for metrics in self.classes.values())

    def headline(self) -> Metrics:
        names = "mAP", "mAP_11_point", "pointing"
        means = zip(names, (self.mean_ap, self.mean_ap_11_point, self.pointing), strict=True)
        return {name: value for name, value in means if value is not None}

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        return self.headline() | {"pictures": fields.pop("image_count")} | fields

    def tables(self) -> list[Table]:
        columns = ["positives", "threshold", "AP", "AP 11-point", "precision", "recall"]
        columns += ["pointing"] * (self.pointing is not None)
        rows: list[list[Any]] = [
            [name, row.positives, f"{row.threshold:.2f}", *astuple(row)[2 : len(columns)]]
            for name, row in self.classes.items()
        ]
        averages = {"at the thresholds": self.at_thresholds, "at top 3": self.at_top_3}
        return [
            Table(PER_CLASS_TITLE, ["class", *columns], rows),
            Table.from_records("Precision and recall", "tags kept", averages, self.at_thresholds),
            Table.from_record("Overall", {"images": self.image_count, **self.headline()}),
        ]


def evaluate_tags(
    classes: Sequence[str],
    scores: Scores,
    targets: TagMatrix,
    thresholds: Scores,
    pointing_hits: Scores | None = None,
) -> TagEvaluation:
    """Compute all metrics. `scores`, `targets` and `pointing_hits` are [images, classes]."""
    is_predicted = scores >= thresholds
    in_top_3 = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1) < 3
    precision, recall = _compute_precision_recall(is_predicted, targets, axis=0)
    class_metrics = {name: ClassMetrics(0, float(thresholds[i])) for i, name in enumerate(classes)}
    for index, curve in compute_tag_curves(scores, targets).items():
        is_positive = targets[:, index] == 1
        class_metrics[classes[index]] = ClassMetrics(
            int(is_positive.sum()),
            float(thresholds[index]),
            curve.compute_ap(),
            curve.compute_11_point_ap(),
            float(precision[index]),
            float(recall[index]),
            None if pointing_hits is None else float(pointing_hits[is_positive, index].mean()),
        )
    masks = is_predicted, is_predicted & in_top_3
    averages = (_compute_averages(mask, targets) for mask in masks)
    return TagEvaluation(len(scores), class_metrics, *averages)


def compute_tag_curves(scores: Scores, targets: TagMatrix) -> dict[int, PrecisionRecallCurve]:
    """Return the curve of each class that has positives, by index. Unknown tags are excluded."""
    return {
        index: PrecisionRecallCurve.from_scores(
            scores[is_known, index], targets[is_known, index] == 1
        )
        for index in np.flatnonzero((targets == 1).any(0)).tolist()
        for is_known in [targets[:, index] != UNKNOWN_TAG]
    }


def compute_mean_ap(scores: Scores, targets: TagMatrix) -> float | None:
    """Return the mean all-point AP of the classes that have positives."""
    return _compute_mean(c.compute_ap() for c in compute_tag_curves(scores, targets).values())


def compute_pointing_hits(
    classes: Sequence[str], samples: Sequence[Sample], points: Scores
) -> Scores:
    """Return 1 where a point is in a box of its class, and otherwise 0, [images, classes].

    `points` is [images, classes, 2], in pixels.
    """
    class_indices = {name: index for index, name in enumerate(classes)}
    hits = np.zeros(points.shape[:2])
    for row, sample in enumerate(samples):
        for box in sample.boxes or ():
            if (column := class_indices.get(box.class_name)) is not None:
                (x, y), (x1, y1, x2, y2) = points[row, column], box.xyxy
                if x1 <= x <= x2 and y1 <= y <= y2:
                    hits[row, column] = 1
    return hits


def _compute_precision_recall(
    is_predicted: NDArray[np.bool_], targets: TagMatrix, axis: int | None
) -> tuple[Scores, Scores]:
    true_positives = (is_predicted & (targets == 1)).sum(axis)
    predicted_count = (is_predicted & (targets != UNKNOWN_TAG)).sum(axis)
    precision = true_positives / np.maximum(predicted_count, 1)
    return precision, true_positives / np.maximum((targets == 1).sum(axis), 1)


def _compute_averages(is_predicted: NDArray[np.bool_], targets: TagMatrix) -> Metrics:
    has_positives = (targets == 1).any(0)
    class_metrics = _compute_precision_recall(is_predicted, targets, axis=0)
    macro = [_compute_mean(values[has_positives]) or 0.0 for values in class_metrics]
    micro = [float(value) for value in _compute_precision_recall(is_predicted, targets, axis=None)]
    metrics: Metrics = {}
    for prefix, (precision, recall) in (("C", macro), ("O", micro)):
        f1 = compute_f1(precision, recall)
        metrics |= {f"{prefix}P": precision, f"{prefix}R": recall, f"{prefix}F1": f1}
    return metrics


def _compute_mean(values: Iterable[float | None]) -> float | None:
    measured_values = [value for value in values if value is not None]
    return fmean(measured_values) if measured_values else None
