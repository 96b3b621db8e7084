import pytest
import torch
from torchvision import ops

from foveate.ops.roi_align import align_regions


@pytest.mark.parametrize(("bin_count", "sampling_ratio"), [(7, 2), (3, 1)])
def test_values_and_gradients_equal_torchvision(bin_count, sampling_ratio):
    torch.manual_seed(0)
    feature_map = torch.randn(2, 5, 9, 12, requires_grad=True)
    corners = 60 * torch.rand(2, 30, 2) - 15  # Some boxes extend beyond the map.
    boxes = torch.cat([corners, corners + 1 + 30 * torch.rand(2, 30, 2)], dim=2)
    expected = ops.roi_align(feature_map, list(boxes), bin_count, 1 / 4, sampling_ratio, True)
    expected = expected.view(2, 30, -1)

    actual = align_regions(feature_map, boxes, bin_count, 4, sampling_ratio)
    torch.testing.assert_close(actual, expected)
    assert align_regions(feature_map.detach(), boxes, bin_count, 4, sampling_ratio).equal(expected)
    weights = torch.randn_like(expected)
    gradients = (torch.autograd.grad(x, feature_map, weights) for x in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
