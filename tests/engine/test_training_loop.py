import math

import pytest
import torch
from tiny_runs import read_weights

from foveate import FoveateError
from foveate.engine import training_loop
from foveate.engine.checkpoint import CheckpointStore
from foveate.engine.settings import TaskSettings, TrainingSettings
from foveate.engine.time_budget import TimeBudget
from foveate.engine.trainer import Trainer
from foveate.engine.training_loop import Objective, Stage, TrainingLoop


class LinearObjective(Objective):
    """Each Adam step adds the learning rate to `weight`. The validation score peaks at 2."""

    monitor = "score"

    def __init__(self, slope=1.0):
        super().__init__(TaskSettings(), ["example"])
        self.weight, self.slope = torch.nn.Parameter(torch.zeros(())), slope

    def forward(self, indices):
        return -self.slope * self.weight, {}

    def compute_validation_metrics(self):
        return {"score": -abs(self.weight.item() - 2), "weight": self.weight.item()}


class RegressionObjective(Objective):
    """Runs out of memory, after the backward pass has begun, on more than `capacity` examples."""

    monitor = "score"

    def __init__(self, capacity):
        super().__init__(TaskSettings(), list("abcdefghij"))
        self.weight, self.capacity = torch.nn.Parameter(torch.zeros(())), capacity
        self.chunk_sizes = []

    def forward(self, indices):
        self.chunk_sizes.append(len(indices))
        loss = (self.weight - torch.tensor(indices)).square().mean()
        if len(indices) > self.capacity:
            loss.backward()
            raise torch.OutOfMemoryError
        return loss, {"loss": loss}

    def compute_validation_metrics(self):
        return {"weight": self.weight.item()}


def run_stage(objective, directory, epochs=6, deadline=math.inf, stop_epoch=None):
    """Return the weight after each epoch."""
    settings = TrainingSettings(epochs=epochs, min_epoch_steps=1, learning_rate=1, schedule="step")
    trainer = Trainer(torch.device("cpu"), CheckpointStore(directory), TimeBudget(deadline))
    state = trainer.run_stage(Stage("linear", objective, settings, 1, stop_epoch))
    return [metrics["weight"] for metrics in state.history]


def test_weights_of_the_best_epoch_are_kept(tmp_path):
    objective = LinearObjective()
    assert run_stage(objective, tmp_path) == pytest.approx([1, 2, 3, 4, 4.1, 4.2])
    assert objective.weight.item() == pytest.approx(2)


def test_stop_epoch_does_not_shorten_the_schedule(tmp_path):
    assert run_stage(LinearObjective(), tmp_path, stop_epoch=4) == pytest.approx([1, 2, 3, 4])


def test_schedule_follows_the_clock_under_a_time_limit(tmp_path, monkeypatch):
    objective = LinearObjective()
    monkeypatch.setattr(
        "foveate.distributed.get_main_process_time", lambda: objective.weight.item()
    )
    weights = run_stage(objective, tmp_path, epochs=1000, deadline=4.15)
    assert weights == pytest.approx([1, 2, 3, *(3 + step / 10 for step in range(1, 13))], abs=1e-3)


def test_non_finite_loss_stops_training(tmp_path):
    with pytest.raises(FoveateError, match=r"training\.learning_rate") as raised:
        run_stage(LinearObjective(slope=torch.nan), tmp_path)
    assert raised.value.subject == tmp_path


def test_out_of_memory_splits_batches_without_changing_the_result(tmp_path):
    def train_in_memory(capacity, name, stop_epoch=None):
        objective = RegressionObjective(capacity)
        settings = TrainingSettings(
            epochs=3, min_epoch_steps=1, optimizer="sgd", learning_rate=0.1, max_gradient_norm=99
        )
        (tmp_path / name).mkdir(exist_ok=True)
        trainer = Trainer(torch.device("cpu"), CheckpointStore(tmp_path / name))
        state = trainer.run_stage(Stage("regression", objective, settings, 1, stop_epoch))
        return state.history, objective.chunk_sizes

    expected_history, _ = train_in_memory(10, "whole")
    assert train_in_memory(4, "split", stop_epoch=2)[1] == [10, 5, *2 * [3, 3, 3, 1]]
    history, resumed_chunk_sizes = train_in_memory(4, "split")
    assert resumed_chunk_sizes == [3, 3, 3, 1]
    assert history == [pytest.approx(metrics, rel=1e-5) for metrics in expected_history]
    with pytest.raises(torch.OutOfMemoryError):
        train_in_memory(0, "none")


def test_resume_within_an_epoch_repeats_no_step(train_tiny, tmp_path, monkeypatch):
    train_step, steps = TrainingLoop._train_step, []

    def record_step(*arguments):
        if len(steps) == interrupt_index:
            raise KeyboardInterrupt
        steps.append(train_step(*arguments))
        return steps[-1]

    monkeypatch.setattr(TrainingLoop, "_train_step", record_step)
    monkeypatch.setattr(training_loop, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    interrupt_index = None
    train_tiny(out="uninterrupted", device="cpu")
    expected_steps, interrupt_index = steps.copy(), 2
    steps.clear()
    with pytest.raises(KeyboardInterrupt):
        train_tiny(device="cpu")
    interrupt_index = None
    train_tiny(resume=True, device="cpu")
    assert steps == expected_steps
    assert read_weights(tmp_path / "model") == read_weights(tmp_path / "uninterrupted")
