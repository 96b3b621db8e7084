import pytest
import torch
from box_clusters import make_box_clusters, scatter_scores
from torch.testing import assert_close
from torchvision.ops import batched_nms, box_iou

from foveate.ops.candidates import Candidates
from foveate.ops.nms import Rule


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("iou", [0.3, 0.7])
def test_nms_equals_torchvision(seed, iou):
    candidates, _ = make_box_clusters(20, seed=seed)
    assert torch.equal(Rule(iou=iou)([candidates])[0].indices, batched_nms(*candidates[:3], iou))


@pytest.mark.parametrize("seed", range(5))
def test_soft_nms_equals_sequential_reference(seed):
    (boxes, scores, labels, _), _ = candidates, _ = make_box_clusters(20, seed=seed)
    current, pending, expected = scores.clone(), set(range(len(scores))), torch.zeros_like(scores)
    while pending and current[best := max(pending, key=current.__getitem__)] > 1e-3:
        pending.remove(best)
        expected[best] = current[best]
        iou = box_iou(boxes[best, None], boxes)[0] * (labels == labels[best])
        current *= (-(iou**2) / 0.5).exp()
    assert_close(scatter_scores(Rule(sigma=0.5)([candidates])[0], len(scores)), expected)


def test_voting_averages_overlapping_boxes_of_the_same_class():
    boxes = torch.tensor([[0, 0, 100, 100], [0, 0, 110, 100], [0, 0, 160, 100], [0, 0, 104, 100.0]])
    candidates = Candidates(boxes, torch.tensor([0.6, 0.2, 0.5, 0.1]), torch.tensor([0, 0, 0, 1]))
    [kept] = Rule(iou=0.5, voting_iou=0.8)([candidates])
    assert_close(kept.boxes, torch.tensor([[0, 0, 102.5, 100], [0, 0, 104, 100]]))
