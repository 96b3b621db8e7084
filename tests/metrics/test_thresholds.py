import numpy as np
import pytest
from sklearn.metrics import f1_score, precision_score, recall_score

from foveate.errors import FoveateError
from foveate.metrics.thresholds import (
    ThresholdTarget,
    fit_threshold,
    fit_thresholds,
    is_near_threshold,
)


def create_noisy_scores(seed):
    generator = np.random.default_rng(seed)
    is_positive = generator.random(60) < 0.3
    return (0.3 * is_positive + 0.6 * generator.random(60)).round(2) + 0.01, is_positive


@pytest.mark.parametrize("seed", range(3))
def test_default_target_maximizes_f1(seed):
    scores, is_positive = create_noisy_scores(seed)
    fitted = f1_score(is_positive, scores >= fit_threshold(scores, is_positive, ThresholdTarget()))
    assert fitted == pytest.approx(
        max(f1_score(is_positive, scores >= cutoff) for cutoff in scores)
    )


@pytest.mark.parametrize("seed", range(3))
def test_target_is_met_with_the_best_other_metric(seed):
    scores, is_positive = create_noisy_scores(seed)
    predicted = scores >= fit_threshold(scores, is_positive, ThresholdTarget(recall=0.9))
    assert recall_score(is_positive, predicted) >= 0.9
    assert recall_score(is_positive, scores > scores[predicted].min()) < 0.9
    predicted = scores >= fit_threshold(scores, is_positive, ThresholdTarget(precision=0.8))
    precise_cutoffs = [
        cutoff for cutoff in scores if precision_score(is_positive, scores >= cutoff) >= 0.8
    ]
    assert precision_score(is_positive, predicted) >= 0.8
    assert recall_score(is_positive, predicted) == recall_score(
        is_positive, scores >= min(precise_cutoffs)
    )


def test_frequent_classes_get_separate_thresholds_and_rare_classes_a_shared_one():
    targets = np.zeros((40, 4), np.int8)
    targets[:12, 0], targets[12:, 1], targets[0, 2] = 1, 1, 1
    scores = np.where(targets, [0.3, 0.9, 0.95, 0], [0.05, 0.5, 0.01, 0.01])
    low, high, rare, absent = fit_thresholds(scores, targets, ThresholdTarget())
    assert (low, high) == pytest.approx((0.175, 0.7))
    assert rare == absent == fit_threshold(scores.ravel(), targets.ravel() == 1, ThresholdTarget())


def test_shared_threshold_meets_recall_target_of_rare_class():
    targets = np.zeros((200, 2), np.int8)
    targets[:150, 0], targets[:4, 1] = 1, 1
    scores = np.where(targets, [0.9, 0.2], 0.01)
    assert 0.01 < fit_thresholds(scores, targets, ThresholdTarget(recall=0.9))[1] <= 0.2


def test_unknown_tags_do_not_affect_threshold():
    scores, targets = np.array([[0.9], [0.8], [0.1]]), np.array([[1], [-1], [0]], np.int8)
    assert fit_thresholds(scores, targets, ThresholdTarget()) == pytest.approx([0.5])


def test_scores_on_both_sides_of_a_threshold_are_near_it():
    near = is_near_threshold(np.array([0.2, 0.3, 0.7, 0.8]), np.array(0.5))
    assert near.tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("arguments", "subject"),
    [
        ({"recall": 0}, "--target-recall 0"),
        ({"precision": 1.5}, "--target-precision 1.5"),
        ({"recall": 0.9, "precision": 0.9}, "--target-recall and --target-precision"),
    ],
)
def test_invalid_target_is_rejected(arguments, subject):
    with pytest.raises(FoveateError) as error:
        ThresholdTarget(**arguments)
    assert error.value.subject == subject
