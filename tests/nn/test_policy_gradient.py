import pytest
import torch

from foveate.nn import GaussianPolicy, Outlook, reinforce_loss, returns_to_go
from foveate.tasks.tag.settings import PRESETS, TagSettings


def test_returns_discount_later_rewards():
    assert returns_to_go(torch.tensor([[1.0, 0, 4]]), 0.5).tolist() == [[2, 2, 4]]


@pytest.mark.parametrize("baseline", [0.0, 1.5])
def test_reinforce_is_unbiased_for_any_baseline(baseline):
    torch.manual_seed(0)
    logits, rewards = torch.tensor([0.3, -0.2, 0.5], requires_grad=True), torch.tensor([0.0, 1, 3])
    (expected,) = torch.autograd.grad(-logits.softmax(0) @ rewards, logits)
    policy = torch.distributions.Categorical(logits=logits)
    actions = policy.sample((100_000, 1))
    baselines = torch.full(actions.shape, baseline)
    reinforce_loss(policy.log_prob(actions), rewards[actions], baselines).backward()
    torch.testing.assert_close(logits.grad, expected, atol=0.015, rtol=0)


def test_gaussian_policy_gradient_is_unbiased():
    torch.manual_seed(0)
    policy, count = GaussianPolicy(1), 100_000
    torch.nn.init.zeros_(policy.mean_head.bias)
    action = policy(Outlook(torch.zeros(count, 1), None, torch.zeros(count, 0, 2)))
    rewards = action.location[:, :1]  # (tanh(bias) + noise + 1) / 2, with a derivative of 0.5.
    baselines = torch.full((count, 1), 0.5)
    reinforce_loss(action.log_probability[:, None], rewards, baselines).backward()
    assert policy.mean_head.bias.grad.tolist() == pytest.approx([-0.5, 0], abs=0.02)


@pytest.mark.parametrize(("rate_factor", "expects_drift"), [(1, False), (10, True)])
def test_paper_learning_rate_limits_drift_from_gradient_noise(rate_factor, expects_drift):
    """Rewards are independent of the locations, so the policy's weights follow a random walk."""
    torch.manual_seed(0)
    settings = TagSettings().with_overrides(PRESETS["paper"])
    width, batch_size = settings.attention.width, settings.training.batch_size
    policy = GaussianPolicy(width, settings.policy.spread)
    optimizer = torch.optim.Adam(policy.parameters(), rate_factor * settings.policy.learning_rate)
    # The magnitudes of the shared and the varying component are those of a trained LSTM's output.
    hidden_states = 0.3 * torch.randn(width) + 0.45 * torch.randn(batch_size, width)
    observation = Outlook(hidden_states, None, torch.zeros(batch_size, 0, 2))
    initial_locations = policy.eval()(observation).location
    policy.train()
    for _ in range(2000):  # About seven epochs of VOC 2007.
        advantages = 0.3 * torch.randn(batch_size)
        optimizer.zero_grad()
        (-policy(observation).log_probability * advantages).mean().backward()
        optimizer.step()
    drift = (policy.eval()(observation).location - initial_locations).abs().mean().item()
    assert (drift > 0.1) == expects_drift


def test_baseline_regresses_to_returns():
    baselines = torch.zeros(2, 1, requires_grad=True)
    reinforce_loss(torch.zeros(2, 1), torch.tensor([[1.0], [-1.0]]), baselines).backward()
    assert baselines.grad.flatten().tolist() == [-1, 1]
