from copy import deepcopy

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from foveate.nn import (
    SMALL_BACKBONES,
    ConvolutionalHalves,
    CosineClassifier,
    Glance,
    Lesson,
    LinearClassifier,
    ProtoNet,
    ReinforcedAttention,
    Reweighting,
    SecondLook,
    TransformerHalves,
)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def create_small_transformer():
    options = {"patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2, "num_classes": 0}
    return timm.models.VisionTransformer(32, dynamic_img_size=True, reg_tokens=1, **options).eval()


def perturb_parameters(module, std=0.3):
    for parameter in module.parameters():
        parameter.data += std * torch.randn_like(parameter)
    return module


def compute_gradient(loss, module):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*module.parameters()])])


def make_glance(glimpses, embeddings):
    """Return two windows, the left and right half, with the embeddings `glimpses` [B, 2, D]."""
    windows = torch.tensor([[0, 0, 0.5, 1], [0.5, 0, 1, 1]]).expand(len(glimpses), 2, 4)
    saliency = torch.full((len(glimpses), 2, 2), 0.25)
    return Glance(embeddings, saliency, windows, lambda k: glimpses[torch.arange(len(k)), k])


def test_reinforce_is_unbiased_for_reweighting():
    policy = perturb_parameters(Reweighting(12, (2, 2), std=0.2), 0.1).eval()
    attention = ReinforcedAttention(ConvolutionalHalves(nn.Identity(), nn.Identity()), policy)
    learner = LinearClassifier(12, 2)
    lesson = Lesson(torch.randn(2, 3, 2, 2).repeat(20_000, 1, 1, 1), torch.arange(2).repeat(20_000))
    estimate = compute_gradient(attention.compute_policy_loss(learner, lesson), policy)

    means = attention.rollout(lesson.pictures).maps
    embeddings = (lesson.pictures * (means + 0.2 * torch.randn_like(means))).flatten(1)
    expected = compute_gradient(
        functional.cross_entropy(learner.linear(embeddings), lesson.labels), policy
    )
    assert expected.norm() > 1e-3
    assert (estimate - expected).norm() < 0.1 * expected.norm()


def test_reinforce_is_unbiased_for_window_choice():
    policy = perturb_parameters(SecondLook(3, (2, 2), window_radii=[1]), 0.1)
    policy.glance_share.data.zero_()
    attention, learner = ReinforcedAttention(nn.Identity(), policy), LinearClassifier(3, 2)
    glimpses, labels = torch.randn(2, 2, 3).repeat(20_000, 1, 1), torch.arange(2).repeat(20_000)
    glance = make_glance(glimpses, torch.randn(2, 3).repeat(20_000, 1))
    heads = nn.ModuleList([policy.saliency_head, policy.window_head])
    estimate = compute_gradient(
        attention.compute_policy_loss(learner, Lesson(glance, labels)), heads
    )

    probabilities = policy._score_windows(glance, glance.embeddings)[1].softmax(1)
    losses = [
        functional.cross_entropy(learner.linear(x), labels, reduction="none")
        for x in glimpses.unbind(1)
    ]
    expected = compute_gradient((probabilities * torch.stack(losses, 1)).sum(1).mean(), heads)
    assert expected.norm() > 1e-3
    assert (estimate - expected).norm() < 0.05 * expected.norm()


def test_reinforce_trains_policy_to_select_informative_window():
    labels, target_windows = torch.arange(64) % 4, torch.randint(2, (64,))
    glimpses = torch.randn(64, 2, 4)
    glimpses[torch.arange(64), target_windows] = 3 * functional.one_hot(labels).float()
    lesson = Lesson(
        make_glance(glimpses, functional.one_hot(target_windows, 4).float()), labels, support=8
    )
    attention = ReinforcedAttention(nn.Identity(), SecondLook(4, (2, 2), window_radii=[1]))
    optimizer = torch.optim.Adam(attention.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        attention.compute_policy_loss(CosineClassifier(), lesson).backward()
        optimizer.step()
    assert torch.equal(
        2 * attention.rollout(lesson.pictures).windows[:, 0, 0], target_windows.float()
    )


def test_held_out_images_train_backbone_only_with_backpropagated_loss():
    attention = ReinforcedAttention(SMALL_BACKBONES["Conv-4"](), Reweighting(256, (4, 4)), 3)
    lessons = [Lesson(torch.randn(6, 3, 32, 32), torch.arange(6) % 2, 2) for _ in range(2)]
    before, passes = deepcopy(attention.backbone.state_dict()), []
    attention.backbone.early.register_forward_hook(lambda *_: passes.append(1))
    attention.compute_policy_loss(ProtoNet(), lessons[1]).backward()
    assert len(passes) == 1
    assert all(parameter.grad is None for parameter in attention.backbone.parameters())
    assert attention.policy.mlp[-2].weight.grad.any()
    assert_close(attention.backbone.state_dict(), before)
    assert attention.backbone.training

    losses = attention.loss, attention.backpropagated_loss
    reinforce, backpropagated = (
        compute_gradient(f(ProtoNet(), *lessons), attention.backbone) for f in losses
    )
    training, held_out = (
        compute_gradient(attention.compute_task_loss(ProtoNet(), x), attention.backbone)
        for x in lessons
    )
    assert_close(reinforce, training)
    assert_close(backpropagated, training + 0.16 * held_out, atol=1e-3, rtol=1e-3)


def test_split_transformer_equals_original_and_weights_bias_attention():
    transformer, images = perturb_parameters(create_small_transformer()), torch.randn(2, 3, 32, 32)
    halves = TransformerHalves(transformer)
    features, weights = halves.front(images), torch.ones(2, 4, 4)
    assert_close(halves.back(features), transformer(images))
    assert_close(halves.back(features, weights), transformer(images))
    weights[:, 0, 0] = 2  # Equivalent to duplicating that token.
    duplicated = torch.cat([features, features[:, 2:3]], dim=1)
    assert_close(halves.back(features, weights), halves.back(duplicated))

    attention, attention_maps = transformer.blocks[-1].attn, []
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _, __, output: attention_maps.append(output))
    transformer(images)
    expected = functional.normalize(attention_maps[0][:, :, 0, 2:].mean(1), p=1)
    assert_close(halves.compute_saliency(features).flatten(1), expected)


@pytest.mark.parametrize("policy", [Reweighting(16, (4, 4)), SecondLook(16, (2, 2), 16, 32)])
def test_batched_output_equals_single_output(policy):
    halves = TransformerHalves(perturb_parameters(create_small_transformer()), split_index=1)
    attention, images = (
        ReinforcedAttention(halves, perturb_parameters(policy), 2).eval(),
        torch.randn(3, 3, 32, 32),
    )
    assert_close(attention(images)[1:2], attention(images[1:2]), atol=1e-4, rtol=1e-4)


def test_windows_are_squares_around_salient_region_and_never_repeat():
    image = torch.zeros(3, 200, 400)
    image[:, 50:100, 300:350] = 1
    halves = ConvolutionalHalves(nn.AvgPool2d(4), nn.AdaptiveAvgPool2d(1))
    attention = ReinforcedAttention(halves, SecondLook(3, (8, 8), 32, 32), steps=4)
    windows = attention.rollout([image]).windows[0] * torch.tensor([400, 200] * 2)
    x1, y1, x2, y2 = windows[0].tolist()
    assert ((x1 + x2) / 2, (y1 + y2) / 2) == pytest.approx((325, 75), abs=3)
    assert 50 < x2 - x1 < 130
    assert x2 - x1 == pytest.approx(y2 - y1, abs=1)
    assert len(windows.unique(dim=0)) == 4


@pytest.mark.parametrize("name", SMALL_BACKBONES)
def test_patch_weights_change_embedding_of_every_small_backbone(name):
    halves = SMALL_BACKBONES[name]().eval()
    features = halves.front(torch.randn(1, 3, 84, 84))
    weights = 0.5 + torch.rand_like(halves.compute_saliency(features))
    assert not torch.allclose(halves.back(features, weights), halves.back(features))
    if name == "Conv-4":
        assert (features.shape, halves.back(features).shape) == ((1, 64, 10, 10), (1, 1600))


def test_second_look_rejects_invalid_steps_and_backpropagation():
    glance = make_glance(torch.randn(2, 2, 3), torch.randn(2, 3))
    attention = ReinforcedAttention(nn.Identity(), SecondLook(3, (2, 2), window_radii=[1]), steps=3)
    with pytest.raises(ValueError, match="steps=3"):
        attention.rollout(glance)
    lesson = Lesson(glance, torch.arange(2))
    with pytest.raises(ValueError, match="policy=SecondLook"):
        attention.backpropagated_loss(LinearClassifier(3, 2), lesson, lesson)
