"""The split of an image with more than MAX_SET_SIZE candidates into neighborhoods."""

import pytest
import torch
from torchvision.ops import batched_nms

from foveate.ops.candidates import MAX_SET_SIZE, Candidates, CandidateSets
from foveate.ops.nms import Rule


def create_candidates(count, extent):
    """Return boxes of 50 to 70 px, whose top left corners are within `extent` px."""
    generator = torch.Generator().manual_seed(0)
    corners, sizes = torch.rand(2, count, 2, generator=generator)
    boxes = torch.cat([extent * corners, extent * corners + 50 + 20 * sizes], dim=1)
    scores = 0.01 + 0.99 * torch.randperm(count, generator=generator) / count
    return Candidates(boxes, scores, torch.zeros(count, dtype=torch.long))


def test_image_up_to_the_limit_is_one_set():
    candidate_sets = CandidateSets.from_images([create_candidates(MAX_SET_SIZE, 1000)])
    assert candidate_sets.output_mask.shape == (1, MAX_SET_SIZE)
    assert candidate_sets.output_mask.all()


@pytest.mark.parametrize("count", [MAX_SET_SIZE + 1, 2048, 5000])
@pytest.mark.parametrize("scale", [0, 0.001, 1])
def test_each_candidate_is_output_by_exactly_one_sorted_set(count, scale):
    candidates = create_candidates(count, 1000)
    sets = CandidateSets.from_images([candidates._replace(boxes=scale * candidates.boxes)])
    assert sets.indices[sets.output_mask].sort().values.tolist() == list(range(count))
    assert (sets.scores.diff() <= 0).all()


@pytest.mark.parametrize("extent", [20, 1000, 3000, 100_000])
def test_pair_count_is_linear_in_the_candidates_at_any_density(extent):
    for count in (2000, 20_000):
        set_sizes = CandidateSets.from_images([create_candidates(count, extent)]).valid_mask.sum(1)
        assert set_sizes.square().sum() < 600 * count


@pytest.mark.parametrize("extent", [1000, 5000])
def test_nms_in_neighborhoods_equals_torchvision(extent):
    candidates = create_candidates(5000, extent)
    [kept] = Rule(iou=0.6)([candidates])
    assert torch.equal(kept.indices, batched_nms(*candidates[:3], 0.6))


def test_large_duplicates_among_small_boxes_are_suppressed():
    small_boxes, scores, labels, _ = create_candidates(4000, 3000)
    shifts = 300 * torch.rand(20, 2, generator=torch.Generator().manual_seed(1)).tile(2)
    boxes = torch.cat([torch.tensor([0.0, 0, 2700, 2700]) + shifts, small_boxes[20:]])
    [kept] = Rule(iou=0.5)([Candidates(boxes, scores, labels)])
    assert kept.indices[kept.indices < 20].tolist() == [int(scores[:20].argmax())]


def test_identical_candidates_leave_the_first():
    boxes = torch.tensor([10.0, 10, 50, 50]).repeat(3000, 1)
    [kept] = Rule(iou=0.5)([Candidates(boxes, torch.full((3000,), 0.5), torch.zeros(3000).long())])
    assert kept.indices.tolist() == [0]
