import torch
from relation_reference import create_random_boxes
from torch.testing import assert_close
from torchvision.ops import box_iou

from foveate.ops.boxes import compute_iou, get_box_sizes, shift_box_edges


def test_batched_iou_equals_torchvision():
    boxes1, boxes2 = (
        create_random_boxes(14).view(2, 7, 4),
        create_random_boxes(10, seed=1).view(2, 5, 4),
    )
    expected = torch.stack([box_iou(*pair) for pair in zip(boxes1, boxes2, strict=True)])
    assert_close(compute_iou(boxes1, boxes2), expected)


def test_degenerate_boxes_have_zero_iou_and_finite_gradient():
    boxes = torch.tensor([[0.0, 0, 0, 0], [5, 5, 5, 9]], requires_grad=True)
    iou = compute_iou(boxes, boxes)
    iou.sum().backward()
    assert not iou.any()
    assert boxes.grad.isfinite().all()


def test_shifted_edges_do_not_cross():
    shifted = shift_box_edges(torch.tensor([0.0, 0, 100, 50]), torch.tensor([9.0, 9, -9, -9]))
    assert_close(get_box_sizes(shifted), torch.tensor([2.0, 1]))
