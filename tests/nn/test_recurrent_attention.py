import math

import pytest
import torch

from foveate.nn import (
    Evidence,
    EvidenceMap,
    EvidencePolicy,
    GaussianPolicy,
    GridPolicy,
    RandomPolicy,
    RecurrentAttention,
    reinforce_loss,
    soft_recall_gains,
)
from foveate.ops.regions import compute_pooling_weights

POLICIES = {
    "evidence": lambda: EvidencePolicy(16, 3),
    "gaussian": lambda: GaussianPolicy(16),
    "random": RandomPolicy,
    "grid": lambda: GridPolicy(5),
}


def create_random_network(policy="evidence", evidence=True, **options):
    """Return a network in which no layer is zero-initialized."""
    torch.manual_seed(0)
    evidence = EvidenceMap(8, 3, hidden_width=4, dropout=0) if evidence else None
    network = RecurrentAttention(
        8, 3, policy=POLICIES[policy](), evidence=evidence, width=16, **options
    )
    for weights in network.parameters():
        if weights.ndim:
            torch.nn.init.normal_(weights, std=0.4)
    return network.eval()


def test_paper_network_equals_unrolled_reference():
    network, feature_map = (
        create_random_network("gaussian", evidence=False, bins=2),
        torch.randn(6, 7, 8),
    )

    def encode_region(box, state):
        pooled = compute_pooling_weights(box, 6, 7, 2) @ feature_map.flatten(0, 1)
        return network.lstm(network.region_projection(pooled.flatten()), state)

    episode, state, scores = (
        network(feature_map[None]),
        encode_region(torch.tensor([0.0, 0, 1, 1]), None),
        [],
    )
    for step in range(5):
        center = (network.policy.mean_head(state[0]).tanh() + 1) / 2
        torch.testing.assert_close(episode.locations[0, step], center)
        states = [encode_region(box, state) for box in episode.regions[0, step]]
        scores += [network.classifier(hidden) for hidden, _ in states]
        state = tuple(sum(part) / 9 for part in zip(*states, strict=True))
    assert len(scores) == 45
    torch.testing.assert_close(episode.logits[0], torch.stack(scores).amax(0))


@pytest.mark.parametrize("policy", POLICIES)
def test_batched_output_equals_single_output(policy):
    network, feature_map = create_random_network(policy), torch.randn(4, 7, 9, 8)
    batched, single = network(feature_map), network(feature_map[2:3])
    torch.testing.assert_close(batched.locations[2], single.locations[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(batched.logits[2], single.logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (19, 19)])
def test_points_lie_in_boxes_and_logits_are_finite_for_any_map_size(policy, shape):
    episode = create_random_network(policy, scales=(0.05, 0.3)).train()(
        20 * torch.randn(3, *shape, 8)
    )
    boxes, points = episode.locate()
    assert episode.logits.isfinite().all()
    assert ((boxes[..., :2] <= points) & (points <= boxes[..., 2:])).all()


@pytest.mark.parametrize("policy", ["evidence", "gaussian", "random"])
def test_generator_determines_sampled_locations(policy):
    network, feature_map = create_random_network(policy).train(), torch.randn(4, 7, 7, 8)
    a, b, c = (
        network(feature_map, None, torch.Generator().manual_seed(s)).locations for s in (1, 1, 2)
    )
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


@pytest.mark.parametrize("recurrent", [True, False])
def test_later_steps_depend_on_earlier_glimpses_only_through_lstm(recurrent):
    network = create_random_network("grid", evidence=False, scales=(0.2,), recurrent=recurrent)
    feature_map = torch.randn(1, 16, 16, 8)
    changed = feature_map.clone()
    changed[:, 3:5, 3:5] += 5  # Only the first glimpse covers these patches.
    second_steps = [network(x).region_logits[:, 1] for x in (feature_map, changed)]
    assert torch.equal(*second_steps) != recurrent


def test_region_pooling_equals_formula():
    logits = torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1)
    evidence = Evidence(torch.zeros(1, 1), logits, height=2, width=2)
    top_row = evidence.pool_regions(torch.tensor([[[0, 0, 1, 0.5]]]))
    assert top_row.item() == pytest.approx(math.log((math.e + math.e**2) / math.sqrt(2 * 4)))


def test_reinforce_trains_policy_to_locate_positive_patch():
    torch.manual_seed(0)
    network = RecurrentAttention(
        1, 1, policy=EvidencePolicy(64, 1), evidence=EvidenceMap(1, 1), steps=1, scales=(0.1,)
    )
    torch.nn.init.constant_(network.evidence.patch_classifier.weight, 4)
    torch.nn.init.constant_(network.policy.logit_scale, -0.2)  # It starts at low logits.
    target_patches = torch.arange(25)
    feature_map = torch.eye(25).view(25, 5, 5, 1)

    def compute_accuracy():
        x, y = (5 * network.eval()(feature_map).locations[:, 0]).long().T
        return (5 * y + x == target_patches).float().mean()

    assert compute_accuracy() == 0
    optimizer = torch.optim.Adam(network.policy.parameters(), 0.05)
    for _ in range(40):
        episode = network.train()(feature_map)
        rewards = soft_recall_gains(episode.running_logits, torch.ones(25, 1))
        optimizer.zero_grad()
        reinforce_loss(episode.log_probabilities, rewards, episode.baselines, True).backward()
        optimizer.step()
    assert compute_accuracy() == 1
