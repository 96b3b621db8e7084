import math

import pytest
import torch
from box_clusters import make_box_clusters, scatter_scores
from relation_reference import compute_reference_relation, create_random_boxes
from torch.testing import assert_close
from torchvision.ops import box_iou

from foveate.nn import Candidates, DuplicateRemoval, Rule, Truth

PRESETS = ["default", "paper"]
NO_CANDIDATES = Candidates(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.long))


def create_perturbed_network(preset, **options):
    torch.manual_seed(0)
    network = DuplicateRemoval(2, preset=preset, **options).eval()
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return network


def test_one_of_identical_boxes_with_equal_scores_is_kept():
    candidates = Candidates(
        create_random_boxes(1).repeat(5, 1), torch.ones(5), torch.zeros(5).long()
    )
    for remover in (Rule(iou=0.5), DuplicateRemoval()):
        assert remover([candidates])[0].indices.tolist() == [0]


def test_paper_preset_equals_reference_formulas():
    network, (candidates, targets) = (
        create_perturbed_network("paper", appearance=5),
        make_box_clusters(),
    )
    candidates = candidates._replace(appearance=torch.randn(24, 5))
    rescorer, expected, loss = network.rescorer, torch.zeros(24), 0
    for label in (0, 1):
        rows = [
            r for r in candidates.scores.argsort(descending=True) if candidates.labels[r] == label
        ]
        boxes, s0, _, appearance = candidates.select_rows(torch.stack(rows))
        angles = torch.arange(12)[:, None] / 1000 ** (torch.arange(512) / 512)
        x = rescorer.rank_projection(
            torch.cat([angles.sin(), angles.cos()], 1)
        ) + rescorer.appearance_projection(appearance)
        s = (
            s0[:, None]
            * rescorer.score_head(
                compute_reference_relation(rescorer.relation, x, boxes).relu()
            ).sigmoid()
        )
        expected[torch.stack(rows)] = s.mean(1)
        iou, target_indices = box_iou(boxes, targets.boxes[targets.labels == label]).max(1)
        for column, eta in enumerate([0.5, 0.6, 0.7, 0.8, 0.9]):
            matched = set()
            for rank in range(12):
                is_positive = iou[rank] > eta and int(target_indices[rank]) not in matched
                matched |= {int(target_indices[rank])} if is_positive else set()
                probability = s[rank, column].item()
                loss -= (
                    4 * math.log(probability) if is_positive else math.log(1 - probability)
                ) / (100 * 5)
    assert_close(scatter_scores(network([candidates])[0], 24), expected, atol=1e-4, rtol=1e-3)
    assert network.loss([candidates], [targets]).item() == pytest.approx(loss, rel=1e-3)


def test_paper_preset_has_published_parameter_count():
    network = DuplicateRemoval(appearance=1024, preset="paper")
    assert sum(parameter.numel() for parameter in network.parameters()) == 544_789


@pytest.mark.parametrize("rule", [Rule(iou=0.5), Rule(sigma=0.3, voting_iou=0.7)])
def test_untrained_network_equals_initial_rule(rule):
    candidates, _ = make_box_clusters(3, classes=3)
    actual, expected = (
        f([candidates])[0].above(0.3) for f in (DuplicateRemoval(initial_rule=rule), rule)
    )
    assert len(actual.scores) == 3
    assert_close(tuple(actual), tuple(expected))


@pytest.mark.parametrize("preset", PRESETS)
def test_output_is_independent_of_batch_and_order(preset):
    network, images = (
        create_perturbed_network(preset),
        [make_box_clusters(n, seed=n)[0] for n in (1, 40, 5)] + [NO_CANDIDATES],
    )
    for image, batched in zip(images, network(images), strict=True):
        order, count = torch.randperm(len(image.scores)), len(image.scores)
        [single] = network([image.select_rows(order)])
        assert_close(
            scatter_scores(single, count), scatter_scores(batched, count)[order], atol=1e-4, rtol=0
        )


def test_default_preset_is_invariant_to_coordinate_scale():
    network, (candidates, _) = create_perturbed_network("default"), make_box_clusters()
    size = torch.tensor([640, 480, 640, 480])
    [pixels], [normalized] = (
        network([candidates]),
        network([candidates._replace(boxes=candidates.boxes / size)]),
    )
    assert_close(normalized.scores, pixels.scores, atol=1e-4, rtol=0)
    assert_close(normalized.boxes * size, pixels.boxes, atol=0.01, rtol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_empty_and_degenerate_boxes_give_finite_loss_and_gradient(preset):
    candidates, targets = make_box_clusters()
    degenerate = Candidates(
        torch.tensor([[5.0, 5, 5, 5], [5, 5, 5, 9]]), torch.tensor([1.0, 0]), torch.zeros(2).long()
    )
    no_targets = Truth.plain(NO_CANDIDATES.boxes, NO_CANDIDATES.labels)
    degenerate_targets = Truth.plain(degenerate.boxes, degenerate.labels)
    network = create_perturbed_network(preset).train()
    loss = network.loss(
        [NO_CANDIDATES, candidates, degenerate, NO_CANDIDATES],
        [targets, no_targets, degenerate_targets, no_targets],
    )
    loss.backward()
    assert loss > 0
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)


@pytest.mark.parametrize("preset", PRESETS)
def test_boxes_in_a_crowd_are_ignored(preset):
    candidates, _ = make_box_clusters(classes=1)
    covering_target = Truth.plain(torch.tensor([[-50, -50, 900, 900.0]]), torch.tensor([0]))
    network = create_perturbed_network(preset)
    assert network.loss([candidates], [covering_target]) > 0
    assert network.loss([candidates], [covering_target._replace(crowd=torch.tensor([True]))]) == 0


@pytest.mark.parametrize("remover", [Rule(iou=0.5), DuplicateRemoval()])
def test_dense_image_keeps_exactly_one_box_per_object(remover):
    corners = 30.0 * torch.cartesian_prod(torch.arange(25), torch.arange(24))
    boxes = torch.cat([corners, corners + 20], 1).repeat(4, 1)
    torch.manual_seed(0)
    scores = 0.6 + 0.4 * torch.rand(2400)
    candidates = Candidates(boxes + torch.rand(2400, 4), scores, torch.zeros(2400).long())
    kept = remover([candidates])[0].above(0.5)
    assert sorted((kept.indices % 600).tolist()) == list(range(600))
