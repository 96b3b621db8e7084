import pytest
import torch
from torchvision.ops import roi_align

from foveate.ops.regions import (
    compute_bounding_boxes,
    compute_patch_masks,
    compute_pooling_weights,
    compute_region_sizes,
    flood_fill,
    get_patch_centers,
    make_regions,
    make_window_grid,
)


@pytest.mark.parametrize("bins", [1, 3, 7])
def test_pooling_equals_densely_sampled_roi_align(bins):
    feature_map = torch.randn(9, 12, 5, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[0.1, 0.2, 0.6, 0.9], [0.45, 0.3, 0.5, 0.35]])
    pooled = compute_pooling_weights(boxes, 9, 12, bins) @ feature_map.flatten(0, 1)
    scaled_boxes = [boxes * torch.tensor([12, 9, 12, 9])]
    expected = roi_align(
        feature_map.permute(2, 0, 1)[None], scaled_boxes, bins, 1, 128, aligned=True
    )
    torch.testing.assert_close(pooled, expected.flatten(2).mT, atol=1e-3, rtol=0)


def test_pooling_weights_sum_to_one_at_the_border():
    weights = compute_pooling_weights(torch.tensor([0.0, 0.0, 0.02, 1.0]), 4, 4, bins=2)
    torch.testing.assert_close(weights.sum(-1), torch.ones(4))


def test_regions_have_paper_areas_and_ratios():
    sizes = 448 * compute_region_sizes((80 / 448, 160 / 448, 320 / 448), (0.5, 1, 2))
    assert sizes.prod(1).sqrt().tolist() == pytest.approx([80] * 3 + [160] * 3 + [320] * 3)
    assert (sizes[:, 0] / sizes[:, 1]).tolist() == pytest.approx([0.5, 1, 2] * 3)


def test_regions_are_clipped_to_the_image():
    boxes = make_regions(torch.tensor([0.1, 0.5]), torch.tensor([[0.4, 0.2]]))
    assert boxes[0].tolist() == pytest.approx([0, 0.4, 0.3, 0.6])


def test_flood_fill_selects_one_connected_component():
    mask = torch.tensor([[0, 1, 1, 0, 1], [0, 0, 1, 0, 1], [0, 0, 0, 0, 1], [1, 0, 0, 0, 0]]) > 0
    seed = torch.zeros(4, 5)
    seed[0, 1] = 1
    assert compute_bounding_boxes(flood_fill(seed, mask)).tolist() == pytest.approx(
        [0.2, 0, 0.6, 0.5]
    )


def test_patches_are_in_row_major_order_with_x_first():
    mask = compute_patch_masks(torch.tensor([0.5, 0.0, 1.0, 0.5]), 2, 4)
    assert get_patch_centers(2, 4)[mask].tolist() == [[0.625, 0.25], [0.875, 0.25]]


@pytest.mark.parametrize("aspect_ratio", [0.3, 1.0, 1.7, 8.0])
@pytest.mark.parametrize("scale", [0.125, 0.5, 1.0])
def test_window_grid_contains_every_box_up_to_the_overlap(scale, aspect_ratio):
    windows = make_window_grid(scale, aspect_ratio, overlap=0.25)
    assert windows.min() == 0 and windows.max() == pytest.approx(1)
    size = 0.249 * (windows[0, 2:] - windows[0, :2])
    starts = torch.rand(500, 1, 2, generator=torch.Generator().manual_seed(0)) * (1 - size)
    is_inside = (windows[:, :2] <= starts) & (starts + size <= windows[:, 2:])
    assert is_inside.all(2).any(1).all()
