from types import SimpleNamespace

import pytest
import torch
from relation_reference import create_random_boxes
from torch.testing import assert_close
from torchvision.ops import generalized_box_iou_loss

from foveate.engine.settings import DEFAULT_BACKBONE
from foveate.models.backbone import Backbone
from foveate.models.detector.losses import TargetBatch, compute_giou_loss
from foveate.models.detector.necks import DetectorInput
from foveate.models.detector.proposers import Proposals
from foveate.models.detector.second_stage import Regions
from foveate.nn import Truth
from foveate.ops.boxes import flip_boxes
from foveate.tasks.detect import DETECT
from foveate.tasks.detect.network import create_network

NO_OBJECTS = Truth.plain(torch.zeros(0, 4), torch.zeros(0).long())
ONE_OBJECT = Truth.plain(torch.tensor([[20.0, 10, 70, 50]]), torch.tensor([1]))
PAPER_PARTS = {"head.scoring": "softmax", "removal.network": "paper"}
CPU = torch.device("cpu")


def create_small_network(overrides=None):
    torch.manual_seed(0)
    small = {"backbone.sizes": [96], "proposals.count": 16, "head.width": 32}
    extractor = SimpleNamespace(get_backbone=lambda: SimpleNamespace(channels=8))
    return create_network(DETECT.resolve_settings("default", small, overrides or {}), 2, extractor)


def create_inputs(batch_size=1, height=64, width=96, device=CPU):
    images = 255 * torch.rand(batch_size, height, width, 3)
    feature_map = torch.randn(batch_size, height // 16, width // 16, 8)
    return DetectorInput(images.to(device), feature_map.to(device))


def compute_losses(network, targets):
    inputs, device = create_inputs(len(targets), device=network.device), network.device
    counts = torch.tensor([16, 9][: len(targets)], device=device)
    return network.compute_losses(inputs, TargetBatch.collate_batch(targets, device), counts)


@pytest.mark.parametrize("scoring", ["quality", "softmax"])
def test_targets_and_auxiliary_boxes_do_not_affect_the_proposals(scoring):
    network, inputs = create_small_network({"head.scoring": scoring}).eval(), create_inputs()
    torch.nn.init.normal_(network.second_stage.head.output.weight)
    actual, expected = (
        network.second_stage(network.run_first_stage(inputs, targets, torch.tensor([16]))[0]).boxes
        for targets in (TargetBatch.collate_batch([ONE_OBJECT], CPU), None)
    )
    assert actual.shape[1] > expected.shape[1] == 16
    assert_close(actual[:, :16], expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("relations", [[0, 0], [1, 1]])
def test_only_relation_modules_let_one_proposal_affect_another(relations):
    stage = create_small_network({"head.relations": relations}).second_stage.eval()
    torch.nn.init.normal_(stage.head.output.weight, std=0.1)
    mask, features = torch.ones(1, 4, dtype=torch.bool), torch.randn(1, 4, 2720)
    proposals = Proposals(create_random_boxes(4)[None], torch.zeros(1, 4, 2), mask)
    changed = torch.cat([features[:, :3], torch.randn(1, 1, 2720)], 1)
    first, second = (stage(Regions(proposals, x, mask)).boxes[0, 0] for x in (features, changed))
    assert torch.equal(first, second) == (relations == [0, 0])


@pytest.mark.parametrize("overrides", [{}, PAPER_PARTS])
@pytest.mark.parametrize("targets", [[NO_OBJECTS, NO_OBJECTS], [ONE_OBJECT, NO_OBJECTS]])
def test_any_batch_has_finite_losses_and_gradients(overrides, targets, device):
    network = create_small_network(overrides).to(device)
    losses = compute_losses(network, targets)
    sum(losses.values()).backward()
    assert losses.keys() == {"proposals", "head", "removal"}
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)


def test_duplicate_removal_loss_reaches_the_head_and_the_neck():
    network = create_small_network(PAPER_PARTS)
    compute_losses(network, [ONE_OBJECT, ONE_OBJECT])["removal"].backward()
    assert network.second_stage.head.layers[1].weight.grad.any()
    assert network.neck.projection.weight.grad.any()


def test_crowd_is_not_background():
    whole_image = Truth.plain(torch.tensor([[-9.0, -9, 99, 99]] * 2), torch.arange(2))
    crowd = whole_image._replace(crowd=torch.ones(2, dtype=torch.bool))
    assert sum(compute_losses(create_small_network(), [NO_OBJECTS]).values()) > 0
    assert sum(compute_losses(create_small_network(), [crowd]).values()) == 0


def test_image_with_many_confident_points_gets_more_proposals():
    network = create_small_network().eval()
    assert network(create_inputs(1, 256, 256)).boxes.shape[1] == 16
    network.proposer.levels[0].class_head.bias.data += 10
    assert network(create_inputs(1, 256, 256)).boxes.shape[1] >= 500


@pytest.mark.parametrize("average_flips", [False, True])
def test_head_runs_once_and_padding_does_not_change_an_output(average_flips):
    network, inputs, calls = create_small_network().eval(), create_inputs(3), []
    torch.nn.init.normal_(network.second_stage.head.output.weight, std=0.01)
    torch.nn.init.constant_(network.proposer.levels[0].class_head.weight, 0.1)
    inputs.feature_map[1] *= 20  # More of its points are confident, so the others are padded.
    network.second_stage.head.register_forward_hook(lambda *_: calls.append(None))
    batch, counts = network(inputs, average_flips, return_attention=True), set()
    assert len(calls) == 1
    for index, candidates in enumerate(batch.list_candidates()):
        single = DetectorInput(inputs.images[index, None], inputs.feature_map[index, None])
        expected = network(single, average_flips, return_attention=True)
        counts.add(count := expected.boxes.shape[1])
        assert_close(candidates, expected.list_candidates()[0], atol=1e-4, rtol=1e-4)
        assert_close(batch.attention[index, :count, :count], expected.attention[0])
    assert len(counts) > 1


@pytest.mark.parametrize("scoring", ["quality", "softmax"])
def test_flipped_outputs_decode_to_flipped_boxes(scoring):
    stage = create_small_network({"head.scoring": scoring}).second_stage
    outputs = torch.randn(1, 5, stage.head.output.out_features)
    proposals, scoring = (
        Proposals(create_random_boxes(5)[None], torch.randn(1, 5, 2), None),
        stage.scoring,
    )
    flipped = proposals._replace(boxes=flip_boxes(proposals.boxes, 900))
    expected_scores, flipped_boxes = scoring.decode_outputs(outputs, flipped)
    scores, boxes = scoring.decode_outputs(scoring.flip_outputs(outputs), proposals)
    assert_close(boxes, flip_boxes(flipped_boxes, 900), atol=1e-3, rtol=1e-5)
    assert_close(scores, expected_scores)


def test_giou_loss_equals_torchvisions():
    boxes, targets, mask = create_random_boxes(50), create_random_boxes(50), torch.arange(50) < 40
    loss, _ = compute_giou_loss(boxes, targets, mask)
    assert_close(loss, generalized_box_iou_loss(boxes, targets) * mask)


@pytest.mark.parametrize("name", [DEFAULT_BACKBONE, "resnet18.a1_in1k"])
def test_feature_map_is_aligned_with_the_image_across_windows(name):
    backbone, image = Backbone(name, multi_layer=True), torch.full((1, 32, 1024, 3), 128).byte()
    marked = image.clone()
    marked[:, :, 800:816, 0] = 255
    change = (backbone(marked).feature_map - backbone(image).feature_map)[0].norm(dim=-1)
    assert change.shape == (2, 64)
    assert change.sum(0).argmax() == 50
