import numpy as np
import pytest
import torch

from foveate.onnx_export.parity import (
    compute_max_error,
    compute_row_error,
    compute_threshold_error,
    minimize_over_ties,
)


@pytest.mark.parametrize(("actual", "expected"), [([1, 2.5], 0.5), ([1], 1e9), ([1, np.nan], 1e9)])
def test_max_error(actual, expected):
    assert min(compute_max_error([1, 2], actual), 1e9) == expected


@pytest.mark.parametrize(("kept", "expected"), [([1, 1], 0), ([0, 1], 0.001), ([1, 0], 0.4)])
def test_threshold_error_is_the_margin_of_a_wrong_decision(kept, expected):
    assert compute_threshold_error([0.501, 0.9], 0.5, kept) == pytest.approx(expected)


def test_row_error_ignores_order_and_rows_at_the_cutoff():
    rows = np.array([[0.1, 0.9], [0.7, 0.8], [0.4, 0.501]])
    assert compute_row_error(rows, rows[::-1], 1) == compute_row_error(rows[:0], rows[:0], 1) == 0
    assert compute_row_error(rows, rows[:2], 1, min_score=0.5) == pytest.approx(0.001)
    assert compute_row_error(rows[1:], rows, 1, min_score=0.5) > 0.3
    assert compute_row_error(rows, rows * [1, np.nan], 1, min_score=0.5) > 0.3


@pytest.mark.parametrize(("file_choice", "expected"), [(0, 0), (1, 0), (2, 1)])
def test_only_a_near_tie_may_be_decided_differently(file_choice, expected):
    logits = torch.tensor([[0.0, 9, 0], [3, 2.9999, 2.9]])
    assert minimize_over_ties(lambda: float(logits.argmax(1)[1] != file_choice)) == expected
