from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, precision_recall_fscore_support

from foveate.data.dataset import Box, Sample
from foveate.metrics.tagging import compute_pointing_hits, compute_tag_curves, evaluate_tags


@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_scikit_learn_with_tied_scores(seed):
    generator = np.random.default_rng(seed)
    targets = (generator.random((50, 5)) < 0.4).astype(np.int8)
    scores = (0.3 * targets + 0.7 * generator.random((50, 5))).round(1)
    evaluation = evaluate_tags("abcde", scores, targets, np.full(5, 0.5))
    assert evaluation.mean_ap == pytest.approx(average_precision_score(targets, scores))
    for prefix, average in (("C", "macro"), ("O", "micro")):
        precision, recall, *_ = precision_recall_fscore_support(
            targets, scores >= 0.5, average=average
        )
        actual = [evaluation.at_thresholds[prefix + name] for name in ("P", "R", "F1")]
        assert actual == pytest.approx(
            [precision, recall, 2 * precision * recall / (precision + recall)]
        )


def test_eleven_point_ap_equals_a_worked_example():
    scores, targets = np.array([0.9, 0.8, 0.7, 0.6]), np.array([1, -1, 0, 1])
    curve = compute_tag_curves(scores[:, None], targets[:, None])[0]
    assert (curve.compute_ap(), curve.compute_11_point_ap()) == pytest.approx(
        ((1 + 2 / 3) / 2, (6 + 10 / 3) / 11)
    )


def test_top_3_keeps_at_most_three_tags():
    scores, targets = np.array([[0.9, 0.8, 0.7, 0.6]]), np.ones((1, 4), np.int8)
    evaluation = evaluate_tags("abcd", scores, targets, np.full(4, 0.5))
    assert (evaluation.at_thresholds["OR"], evaluation.at_top_3["OR"]) == (1, 0.75)


def test_a_class_without_positives_has_no_ap_but_its_false_positives_count():
    evaluation = evaluate_tags("ab", np.ones((1, 2)), np.array([[1, 0]]), np.full(2, 0.5))
    assert (evaluation.classes["b"].ap, evaluation.mean_ap) == (None, 1)
    assert evaluation.at_thresholds["OP"] == 0.5


def test_pointing_hit_requires_a_box_of_the_same_class():
    sample = Sample(Path("x"), boxes=(Box("a", (0, 0, 10, 5)), Box("b", (20, 0, 30, 5))))
    assert compute_pointing_hits("ab", [sample], np.array([[[8, 2], [8, 2]]])).tolist() == [[1, 0]]
