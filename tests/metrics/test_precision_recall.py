import numpy as np
import pytest

from foveate.metrics.precision_recall import PrecisionRecallCurve, compute_f1


@pytest.mark.parametrize("count", [0, 3])
def test_curve_without_true_positives_has_ap_zero(count):
    curve = PrecisionRecallCurve.from_scores(
        np.ones(count), np.zeros(count, bool), positive_count=2
    )
    assert curve.compute_ap() == curve.compute_ap(interpolate=True) == 0
    assert curve.compute_11_point_ap() == 0
    assert curve.to_points().tolist() == [[0, 0]]


def test_tied_scores_share_a_point_and_unscored_positives_lower_recall():
    scores, is_positive = np.array([0.5, 0.9, 0.5]), np.array([True, True, False])
    curve = PrecisionRecallCurve.from_scores(scores, is_positive, positive_count=4)
    assert curve.thresholds.tolist() == [0.9, 0.5]
    assert curve.to_points().tolist() == [[0, 1], [0.25, 1], [0.5, 2 / 3]]


def test_f1_is_zero_where_precision_and_recall_are():
    assert compute_f1(np.array([0.0, 0.5]), np.array([0.0, 1.0])).tolist() == [0, 2 / 3]
