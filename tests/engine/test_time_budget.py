import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from foveate import FoveateError
from foveate.data.dataset import Dataset, Sample
from foveate.engine.time_budget import TimeBudget, TimeFraction, parse_duration

VALIDATION = Dataset(Path(), "table", (), tuple(Sample(Path(f"{i}.png")) for i in range(100)))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100)
    monkeypatch.setattr("foveate.distributed.get_main_process_time", lambda: clock.now)
    return clock


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 min", 90), (2.5, 2.5)],
)
def test_duration_is_parsed(duration, seconds):
    assert parse_duration(duration) == seconds


@pytest.mark.parametrize("duration", ["", "soon", "10 days", "30m1h", 0, -5])
def test_invalid_duration_is_rejected(duration):
    with pytest.raises(FoveateError) as raised:
        parse_duration(duration)
    assert raised.value.subject == f"--time-limit {duration}"


def test_phase_gets_a_fraction_of_the_remaining_time(clock):
    budget = TimeBudget.from_time_limit("1m")
    assert (budget.deadline, budget.is_limited) == (160, True)
    clock.now = 120
    phase = budget.allocate_time(0.25)
    assert (phase.deadline, phase.is_expired()) == (130, False)
    clock.now = 131
    assert (phase.is_expired(), budget.is_expired()) == (True, False)
    clock.now = 161
    assert budget.is_expired() and budget.allocate_time(0.5).is_expired()


def test_unlimited_budget_never_expires_or_subsamples():
    budget = TimeBudget.from_time_limit(None).allocate_time(0.1)
    assert (budget.deadline, budget.is_limited, budget.is_expired()) == (math.inf, False, False)
    assert budget.subsample_validation(VALIDATION, pytest.fail) is VALIDATION


@pytest.mark.parametrize(("pass_seconds", "stride"), [(1000, 1), (26, 4), (0, 13)])
def test_validation_is_subsampled_evenly_to_at_least_8_samples(clock, pass_seconds, stride):
    def predict_dataset(dataset):
        clock.now += len(dataset)  # Each sample takes a second.

    budget = TimeBudget(clock.now + 1 + pass_seconds / TimeFraction.VALIDATION_PASS)
    subset = budget.subsample_validation(VALIDATION, predict_dataset)
    assert subset.samples == VALIDATION.samples[::stride]
    assert len(subset) >= 8
