"""The training loop, which runs one stage of any task."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from foveate import distributed
from foveate.console import format_duration, logger, track_progress
from foveate.engine.checkpoint import RESTART_REMEDY, Checkpoint, CheckpointStore
from foveate.engine.determinism import run_deterministically
from foveate.engine.device import fork_seeded_rng
from foveate.engine.optimizer import create_optimizer, create_scheduler
from foveate.engine.settings import TaskSettings, TrainingSettings
from foveate.engine.time_budget import TimeBudget
from foveate.engine.tracking import LogMetrics
from foveate.errors import FoveateError
from foveate.models.device_memory import BatchSplitter
from foveate.tables import Metrics

_CHECKPOINT_INTERVAL_SECONDS = 60
_MAX_SCHEDULE_FRACTION = 0.97  # The cosine schedule's learning rate would be zero at 1.
_TIMED_STEP_COUNT, _TIMED_SECONDS = 8, 10
_RESTART_TIME_RATIO, _RESTART_MARGIN_SECONDS = 2, 10


class Objective(nn.Module, ABC):
    """The loss and the validation of one stage. Its submodules are trained and checkpointed.

    Args:
        example_ids: A path-independent id for each example. A checkpoint is resumed only if
            `example_ids` and `settings` are unchanged; a time limit may change either.

    Attributes:
        monitor: The validation metric that selects the best epoch. Higher is better.
        example_count: The number of indices in one pass over the training data.
    """

    monitor: str

    def __init__(self, settings: TaskSettings, example_ids: Sequence[str]) -> None:
        super().__init__()
        self.identity = f"{settings.model_dump_json()}{list(example_ids)}"
        self.example_count = len(example_ids)

    @abstractmethod
    def forward(self, indices: list[int]) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Return the loss on the examples at `indices`, and scalar tensors to log."""

    @abstractmethod
    def compute_validation_metrics(self) -> Metrics:
        """Return the validation metrics, which are empty if there is no validation data."""

    def get_learning_rates(self) -> dict[nn.Parameter, float]:
        """Return the learning rate of each parameter that overrides the default rate."""
        return {}


@dataclass(frozen=True)
class Stage:
    """One optimization of `objective`. Its checkpoint is saved under `name`.

    Attributes:
        time_fraction: The fraction of the remaining time that the stage may take; see
            `TimeFraction`.
        stop_epoch: Stop after this many epochs, without shortening the learning rate schedule.
    """

    name: str
    objective: Objective
    settings: TrainingSettings
    time_fraction: float
    stop_epoch: int | None = None

    @property
    def epoch_count(self) -> int:
        return self.stop_epoch or self.settings.epochs


class TrainingLoop:
    """Trains a stage, resuming from any checkpoint, until the last epoch or the deadline.

    Each step is seeded from the seed and the step's index, so a resumed run repeats an
    uninterrupted one exactly, with no random state to store. Several processes divide each batch.
    """

    def __init__(
        self,
        stage: Stage,
        fingerprint: str,
        checkpoints: CheckpointStore,
        budget: TimeBudget,
        log_metrics: LogMetrics,
    ) -> None:
        self.stage, self.objective, self.settings = stage, stage.objective, stage.settings
        self.checkpoints, self.log_metrics = checkpoints, log_metrics
        self.deadline = budget.deadline
        self.title, self.state = stage.name.capitalize(), Checkpoint(fingerprint, budget.is_limited)
        learning_rates = self.objective.get_learning_rates()
        self.optimizer = create_optimizer(self.objective, learning_rates, self.settings)
        self.set_learning_rates = create_scheduler(self.optimizer, self.settings)
        self.steps_per_pass = math.ceil(self.objective.example_count / self.settings.batch_size)
        self.passes_per_epoch = math.ceil(self.settings.min_epoch_steps / self.steps_per_pass)
        self.steps_per_epoch = self.passes_per_epoch * self.steps_per_pass
        self.start_time = self.last_save_time = distributed.get_main_process_time()
        self.step_end_times: list[float] | None = []

    @property
    def step_index(self) -> int:
        return len(self.state.history) * self.steps_per_epoch + len(self.state.step_metrics)

    def fit(self) -> float:
        """Train, load the best weights into the objective, and return the completed epoch count."""
        self._load_checkpoint()
        module, epoch_count = distributed.replicate_module(self.objective), self.stage.epoch_count
        step_count = self.step_index
        remaining_steps = epoch_count * self.steps_per_epoch - step_count
        with track_progress(self.title, remaining_steps, self.deadline) as advance:
            for epoch in range(len(self.state.history), epoch_count):
                metrics, step_count = self._train_epoch(module, epoch, advance), self.step_index
                is_last = epoch + 1 == epoch_count or distributed.is_past_deadline(self.deadline)
                distributed.broadcast_buffers(self.objective)
                if is_last or (epoch + 1) % self.settings.validate_every == 0:
                    metrics |= self._validate_epoch(epoch)
                self._finish_epoch(distributed.broadcast_value(metrics))
                if is_last:
                    break
        self.objective.eval().load_state_dict(self.state.tensors["best"])
        return step_count / self.steps_per_epoch

    def _train_epoch(
        self, module: nn.Module, epoch: int, advance: Callable[[int], None]
    ) -> Metrics:
        module.train()
        with fork_seeded_rng(self.settings.seed, epoch):
            count = self.objective.example_count
            orders = [torch.randperm(count) for _ in range(self.passes_per_epoch)]
        batches = [batch for order in orders for batch in order.tensor_split(self.steps_per_pass)]
        step_metrics, now = self.state.step_metrics, distributed.get_main_process_time()
        for batch in batches[len(step_metrics) :]:
            self._update_learning_rates(now)
            step_metrics.append(self._train_step(module, epoch, batch.tolist()))
            advance(1)
            now = distributed.get_main_process_time()
            self._forecast_epoch_count(now)
            if now > self.deadline:
                break
            if now - self.last_save_time > _CHECKPOINT_INTERVAL_SECONDS:
                self._save_checkpoint()
        names = dict.fromkeys(name for metrics in step_metrics for name in metrics)
        return {name: fmean(step[name] for step in step_metrics if name in step) for name in names}

    def _train_step(self, module: nn.Module, epoch: int, batch: list[int]) -> Metrics:
        compute_gradients = partial(self._compute_gradients, module, epoch, batch)
        if distributed.get_world_size() > 1:  # A process cannot repeat a step on its own.
            loss, metrics = compute_gradients(len(batch))
        else:
            splitter = BatchSplitter(self.state.max_chunk_size)
            loss, metrics = run_deterministically(
                lambda: splitter.run_in_chunks(compute_gradients, len(batch))
            )
            self.state.max_chunk_size = splitter.max_size
        norm = clip_grad_norm_(module.parameters(), self.settings.max_gradient_norm)
        # This is the step's only synchronization with the device.
        scalars = [loss + norm, *metrics.values()]
        loss_plus_norm, *values = torch.stack([x.detach().to(loss) for x in scalars]).tolist()
        if not math.isfinite(loss_plus_norm):
            remedy = "Lower training.learning_rate, and start again with --overwrite"
            raise FoveateError(self.checkpoints.directory, "the loss is not finite", remedy)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return dict(zip(metrics, values, strict=True))

    @torch.enable_grad()  # The caller may have disabled gradients.
    def _compute_gradients(
        self, module: nn.Module, epoch: int, batch: list[int], chunk_size: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Accumulate the gradients of this process's shard, and return its loss and metrics."""
        # With fewer examples than processes, an example is repeated with another augmentation.
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        shard = batch[rank % len(batch) :: world_size]
        self.optimizer.zero_grad()  # A failed attempt leaves gradients.
        losses: list[Tensor] = []
        metric_terms = defaultdict(list)
        with fork_seeded_rng(self.settings.seed, epoch, 1 + self.step_index, rank):
            for chunk in map(list, batched(shard, chunk_size)):
                loss, metrics = module(chunk)
                (loss * (len(chunk) * world_size / max(len(batch), world_size))).backward()
                losses.append(loss.detach())
                for name, value in metrics.items():
                    metric_terms[name].append(value.detach() * (len(chunk) / len(shard)))
        return torch.stack(losses).sum(), {k: torch.stack(v).sum() for k, v in metric_terms.items()}

    def _update_learning_rates(self, now: float) -> None:
        """Advance the schedule by steps or by time, whichever is further, to end at a low rate."""
        seconds = self.deadline - self.start_time
        time_fraction = (now - self.start_time) / seconds if seconds > 0 else 1.0
        step_fraction = (self.step_index + 0.5) / (self.settings.epochs * self.steps_per_epoch)
        self.set_learning_rates(min(max(step_fraction, time_fraction), _MAX_SCHEDULE_FRACTION))

    def _forecast_epoch_count(self, now: float) -> None:
        """Report once how far the time limit shortens the schedule. The first step is not timed."""
        if self.step_end_times is None:
            return
        self.step_end_times.append(now)
        timed_count, elapsed = len(self.step_end_times) - 1, now - self.step_end_times[0]
        if timed_count < _TIMED_STEP_COUNT and elapsed < _TIMED_SECONDS:
            return
        self.step_end_times, step_seconds = None, max(elapsed / timed_count, 1e-9)
        step_count = self.step_index + max(self.deadline - now, 0) / step_seconds
        if (epochs := step_count / self.steps_per_epoch) < self.stage.epoch_count:
            logger.info(
                f"{self.title}: at {step_seconds:.2g} s a step, the time limit allows about "
                f"{epochs:.1f} of {self.stage.epoch_count} epochs. The learning rate schedule is "
                "fitted to that."
            )

    def _validate_epoch(self, epoch: int) -> Metrics:
        with fork_seeded_rng(self.settings.seed, epoch), torch.no_grad():
            return self.objective.eval().compute_validation_metrics()

    def _finish_epoch(self, metrics: Metrics) -> None:
        state = self.state
        is_partial = len(state.step_metrics) < self.steps_per_epoch
        if is_partial:  # `--resume` continues within this epoch.
            self._save_checkpoint()
        state.history.append(metrics)
        state.step_metrics.clear()
        scores = [epoch.get(self.objective.monitor, -math.inf) for epoch in state.history]
        if scores[-1] >= scores[state.best_epoch - 1]:
            state.best_epoch = len(scores)
            state.tensors["best"] = {k: v.clone() for k, v in self.objective.state_dict().items()}
        if not is_partial:
            self._save_checkpoint()
        self.log_metrics({f"{self.stage.name}/{k}": v for k, v in metrics.items()}, len(scores))
        logger.info(f"Epoch {len(scores)}: {', '.join(f'{k} {v:.3f}' for k, v in metrics.items())}")

    def _save_checkpoint(self) -> None:
        tensors = {str(k): v for k, v in self.optimizer.state_dict()["state"].items()}
        tensors |= self.state.tensors | {"weights": self.objective.state_dict()}
        seconds = self.state.seconds + distributed.get_main_process_time() - self.start_time
        checkpoint = replace(self.state, tensors=tensors, seconds=seconds)
        distributed.run_on_main_process(lambda: self.checkpoints.save(self.stage.name, checkpoint))
        self.last_save_time = distributed.get_main_process_time()

    def _load_checkpoint(self) -> None:
        if not (checkpoint := self.checkpoints.load(self.stage.name)):
            return
        if checkpoint.fingerprint != self.state.fingerprint:
            self._check_restart_time(checkpoint.seconds)
            logger.info(
                f"{self.title}: restarts, since its examples or initial weights have changed."
            )
            return
        best_tensors = {"best": checkpoint.tensors.get("best", {})}
        is_time_limited = self.state.is_time_limited
        self.state = replace(checkpoint, tensors=best_tensors, is_time_limited=is_time_limited)
        if checkpoint.is_time_limited and 0 < len(checkpoint.history) < self.stage.epoch_count:
            # The best epoch may have been scored on fewer validation images than this run has.
            self.objective.load_state_dict(best_tensors["best"])
            metrics = self._validate_epoch(checkpoint.best_epoch - 1)
            checkpoint.history[checkpoint.best_epoch - 1] |= distributed.broadcast_value(metrics)
        self.objective.load_state_dict(checkpoint.tensors["weights"])
        optimizer_state = {int(key): x for key, x in checkpoint.tensors.items() if key.isdigit()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
        steps_text = f" and {len(checkpoint.step_metrics)} steps" if checkpoint.step_metrics else ""
        logger.info(f"{self.title}: resumed after epoch {len(checkpoint.history)}{steps_text}.")

    def _check_restart_time(self, trained_seconds: float) -> None:
        """Raise if the restarted stage would have much less time than `trained_seconds`."""
        seconds = max(self.deadline - self.start_time, 0)
        if trained_seconds > _RESTART_TIME_RATIO * seconds + _RESTART_MARGIN_SECONDS:
            cause = (
                f"the stage '{self.stage.name}' has to restart, and the time limit leaves it "
                f"{format_duration(seconds)}, where it had {format_duration(trained_seconds)}"
            )
            remedy = f"Resume with a longer --time-limit, or with none. {RESTART_REMEDY}"
            raise FoveateError(self.checkpoints.directory, cause, remedy)
