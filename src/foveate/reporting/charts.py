"""The data of the report's SVG charts. Plot coordinates range from 0 to 100."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveate.engine.error_analysis import ConfusionMatrix, PrecisionRecallCurves
from foveate.tables import Metrics

_MAX_CURVES, _MAX_POINTS, _MAX_CLASSES = 60, 150, 50


class LinePlot(NamedTuple):
    """A line plot. `points` is the SVG polyline attribute, and each label pair is (min, max)."""

    title: str
    points: str
    x_labels: tuple[str, str]
    y_labels: tuple[str, str]


class ConfusionPlot(NamedTuple):
    """A confusion matrix plot. Each of `cells` is (row, column, count, fraction of the row)."""

    classes: list[str]
    cells: list[tuple[int, int, int, float]]
    omitted_class_count: int


def plot_training_history(history: Mapping[str, Sequence[Metrics]]) -> list[LinePlot]:
    plots = []
    for stage, epoch_metrics in history.items():
        for name in dict.fromkeys(name for metrics in epoch_metrics for name in metrics):
            points = np.array(
                [(epoch, row[name]) for epoch, row in enumerate(epoch_metrics, 1) if name in row]
            )
            minimums, maximums = points.min(0), points.max(0)
            polyline = _format_polyline((points - minimums) / np.maximum(maximums - minimums, 1e-9))
            x_labels = f"epoch {minimums[0]:g}", f"{maximums[0]:g}"
            y_labels = f"{minimums[1]:.3g}", f"{maximums[1]:.3g}"
            title = f"{stage}: {name.replace('_', ' ')}"
            plots.append(LinePlot(title, polyline, x_labels, y_labels))
    return plots


def plot_precision_recall(curves: PrecisionRecallCurves) -> list[LinePlot]:
    """Return a plot for each class, by ascending area under the curve."""
    points_by_class = {name: curve.to_points() for name, curve in curves.items()}
    class_names = sorted(
        points_by_class, key=lambda name: np.trapezoid(*points_by_class[name].T[::-1])
    )
    axis_labels = ("recall 0", "1"), ("0", "1")
    return [
        LinePlot(name, _format_polyline(points_by_class[name]), *axis_labels)
        for name in class_names[:_MAX_CURVES]
    ]


def plot_confusion_matrix(confusion: ConfusionMatrix) -> ConfusionPlot:
    """Return a plot of the `_MAX_CLASSES` most confused classes."""
    row_totals: Counter[str] = Counter()
    for (target, _), count in confusion.counts.items():
        row_totals[target] += count
    class_pairs = sorted(
        confusion.counts, key=lambda pair: (pair[0] == pair[1], -confusion.counts[pair])
    )
    class_names = [*dict.fromkeys(name for pair in class_pairs for name in pair)]
    class_indices = {name: index for index, name in enumerate(sorted(class_names[:_MAX_CLASSES]))}
    cells = [
        (class_indices[target], class_indices[prediction], count, count / row_totals[target])
        for (target, prediction), count in confusion.counts.items()
        if target in class_indices and prediction in class_indices
    ]
    return ConfusionPlot([*class_indices], cells, len(class_names) - len(class_indices))


def _format_polyline(points: NDArray[np.float64]) -> str:
    """Subsample `points` [N, 2] in 0..1 evenly by arc length.

    The first point is repeated, so that a single point is drawn as a dot.
    """
    arc_lengths = np.append(0, abs(np.diff(points, axis=0)).sum(1).cumsum())
    indices = np.unique(arc_lengths.searchsorted(np.linspace(0, arc_lengths[-1], _MAX_POINTS)))
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in points[[0, *indices]])
