import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foveate.models.detector.windows import WindowLayout, WindowNetwork, pad_to_multiple
from foveate.nn import Candidates

LAYOUT = WindowLayout(reduction=2, window_size=128, overlap=0.25)


@given(st.integers(2, 30), st.integers(2, 30))
def test_each_patch_lies_in_the_one_window_that_owns_it(height, width):
    grid = LAYOUT.make_grid(height, width)
    centers = 32 * torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) + 16
    windows = grid.windows[grid.owners]
    assert ((windows[:, :2] < centers) & (centers < windows[:, 2:])).all()
    assert (grid.masks.sum(0) == 1).all()


def test_glance_is_the_mean_of_each_block():
    source = torch.tensor([[0, 1, 9, 9], [2, 4, 9, 9]], dtype=torch.uint8)[..., None]
    assert LAYOUT.create_glance(source.expand(-1, -1, 3))[..., 0].tolist() == [[2, 9]]


def test_padding_repeats_the_last_row_and_column():
    source = torch.arange(6).view(2, 3, 1)
    assert pad_to_multiple(source, 2)[..., 0].tolist() == [[0, 1, 2, 2], [3, 4, 5, 5]]
    assert pad_to_multiple(source, 3)[..., 0].tolist() == [[0, 1, 2], [3, 4, 5], [3, 4, 5]]


def test_cut_boxes_and_the_glances_boxes_inside_a_window_lose_score():
    network, grid = WindowNetwork(LAYOUT, 4, "evidence", None), LAYOUT.make_grid(4, 7)
    assert grid.windows.tolist() == [[0, 0, 128, 128], [96, 0, 224, 128]]
    # At the image's edges, and at the first window's inner edge.
    boxes = torch.tensor([[0.0, 0, 20, 128], [110, 40, 128, 60]])
    candidates = Candidates(boxes, torch.ones(2), torch.zeros(2, dtype=torch.long))
    placed = network.place_window_candidates(candidates, grid, grid.windows[0])
    assert placed.scores.tolist() == pytest.approx([1, 0.1])
    glance_candidates = candidates._replace(boxes=boxes / 2)
    placed = network.place_glance_candidates(glance_candidates, grid, grid.windows[:1])
    assert placed.scores.tolist() == pytest.approx([0.1, 1])
    assert torch.equal(placed.boxes, boxes)
