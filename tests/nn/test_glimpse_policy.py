import pytest
import torch

from foveate.nn import EvidenceFusion, EvidenceHead, GlimpsePolicy, GlimpseState
from foveate.nn.glimpse_policy import compute_stop_loss
from foveate.ops.regions import compute_patch_masks, make_window_grid

WINDOWS = make_window_grid(0.5, 1.0, 0.0)  # The four quadrants.
MASKS = compute_patch_masks(WINDOWS, 2, 2).float()


def create_state(glance_logits, evidence):
    """Return the initial state of one image of 2 x 2 patches. `evidence` is [C, 4]."""
    logits, evidence = torch.tensor([glance_logits]), torch.tensor([evidence]).mT
    zeros = torch.zeros(1, 4)
    return GlimpseState(logits, evidence, zeros, 0 * logits, zeros + 1, zeros.bool())


def select_window(policy, state):
    return int(policy(state, state.glance_logits, WINDOWS, MASKS)[0].argmax())


def test_untrained_policy_visits_the_unseen_evidence_of_the_uncertain_class():
    state = create_state([9.0, 0.0], [[1.0, 0, 0, 0], [0, 0.3, 0, 0.7]])
    assert select_window(GlimpsePolicy(1), state) == 3
    state = state.add_glimpse(torch.tensor([3]), torch.zeros(1, 2), MASKS)
    assert select_window(GlimpsePolicy(1), state) == 1
    assert state.unseen_evidence[0].tolist() == pytest.approx([1, 0.3])


def test_grid_policy_ignores_the_evidence():
    states = (create_state([0.0], [row]) for row in torch.eye(4).tolist())
    assert len({select_window(GlimpsePolicy(1, "grid"), state) for state in states}) == 1


def test_state_keeps_the_highest_logit_of_any_glimpse_even_if_negative():
    state = create_state([2.0, 2.0], [[0.25] * 4] * 2)
    assert EvidenceFusion()(state).tolist() == [[2, 2]]
    for index, logits in enumerate([[-4.0, 6.0], [-6.0, -2.0]]):
        state = state.add_glimpse(torch.tensor([index]), torch.tensor([logits]), MASKS)
    assert state.window_logits.tolist() == [[-4, 6]]
    assert EvidenceFusion()(state).tolist() == [[-1, 4]]


@pytest.mark.parametrize(
    ("price", "expected"), [(0.05, [True, True]), (0.15, [False, True]), (0.3, [False, False])]
)
def test_stop_continues_where_the_expected_return_exceeds_the_price(price, expected):
    """The first step gains nothing, and the second gains 1 in a fifth of the episodes."""
    rewards, logits = torch.zeros(5, 2), torch.zeros(2, requires_grad=True)
    rewards[0, 1] = 1
    optimizer = torch.optim.SGD([logits], lr=10)
    for _ in range(50):
        optimizer.zero_grad()
        compute_stop_loss(logits.expand(5, 2), rewards, price).backward()
        optimizer.step()
    assert (logits > 0).tolist() == expected


def test_cross_fitted_head_uses_one_fold_for_a_training_image_and_the_mean_for_others():
    torch.manual_seed(0)
    head, features = (
        EvidenceHead(3, 2, fold_count=4).eval(),
        (torch.randn(2, 2, 2, 3), torch.randn(2, 3)),
    )
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    cells = head.classify_by_fold(*features).cells.unflatten(-1, (4, 2))
    torch.testing.assert_close(head(*features).cells, cells.mean(2))
    held_out_cells = head(*features, torch.tensor([3, 1])).cells
    torch.testing.assert_close(held_out_cells, torch.stack([cells[0, :, 3], cells[1, :, 1]]))
