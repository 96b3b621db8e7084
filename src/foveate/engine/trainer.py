"""The Trainer: locking, resuming, hold-out, refit, the time budget and saving, for every task."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from foveate import distributed
from foveate.console import logger
from foveate.data.checks.result import CheckResult
from foveate.data.checks.validation import validate_samples
from foveate.data.dataset import Dataset
from foveate.data.image_hash_index import ImageHashIndex
from foveate.data.image_scan import ImageScan
from foveate.data.inputs import TrainingSplits
from foveate.engine.checkpoint import Checkpoint, CheckpointStore
from foveate.engine.determinism import prefer_deterministic_kernels
from foveate.engine.device import select_device
from foveate.engine.error_analysis import ErrorAnalysis
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile, list_image_files
from foveate.engine.fingerprint import RunFingerprint, prepare_resume
from foveate.engine.model import Model
from foveate.engine.model_io import (
    check_output_directory,
    lock_directory,
    read_manifest,
    write_model,
)
from foveate.engine.settings import TaskSettings, TrainingSettings
from foveate.engine.time_budget import TimeBudget, TimeFraction
from foveate.engine.tracking import LogMetrics, discard_metrics, open_tracker
from foveate.engine.training_data import TrainingData, fill_cache, split_training_data
from foveate.engine.training_loop import Objective, Stage, TrainingLoop
from foveate.engine.training_record import EpochCount, TrainingRecord
from foveate.metrics.thresholds import ThresholdTarget

type FitFunction[Settings] = Callable[
    [Dataset, Dataset | None, Settings, "Trainer"], tuple[Model, ErrorAnalysis | None]
]
"""Trains a task's model. It returns the model, and the error analysis of the validation images."""


@dataclass
class Trainer:
    """One training run. A task's `FitFunction` calls it to prepare data and to run each `Stage`.

    Attributes:
        image_scan: The digests and statistics of the run's images.
        previous_stages_key: Identifies the inputs and epoch counts of the stages run so far.
    """

    device: torch.device
    checkpoints: CheckpointStore
    time_budget: TimeBudget = field(default_factory=TimeBudget)
    resume: bool = False
    overwrite: bool = False
    image_scan: ImageScan = field(default_factory=ImageScan)
    training_record: TrainingRecord = field(default_factory=TrainingRecord)
    log_metrics: LogMetrics = discard_metrics
    previous_stages_key: str = ""

    @classmethod
    @contextmanager
    def open_directory(
        cls,
        directory: Path,
        device: str | torch.device | None,
        time_limit: str | float | None,
        resume: bool,
        overwrite: bool,
    ) -> Iterator[Self]:
        """Join the process group, start the time budget, lock `directory`, and yield a trainer."""
        on_cpu = select_device(device).type == "cpu"
        with distributed.join_process_group(on_cpu), ExitStack() as stack:
            budget = TimeBudget.from_time_limit(time_limit)
            distributed.run_on_main_process(lambda: stack.enter_context(lock_directory(directory)))
            distributed.run_on_main_process(
                lambda: check_output_directory(directory, overwrite, resume)
            )
            # Only in the process group does "cuda" mean this process's GPU.
            yield cls(select_device(device), CheckpointStore(directory), budget, resume, overwrite)

    def is_finished(self, fingerprint: RunFingerprint) -> bool:
        """Return whether `resume` finds a complete model. Raise if `fingerprint` differs."""
        directory = self.checkpoints.directory
        if not self.resume or distributed.run_on_main_process(
            lambda: prepare_resume(directory, fingerprint, self.overwrite)
        ):
            return False
        manifest = read_manifest(directory)
        self.checkpoints.run_fingerprint = (  # New thresholds are saved in the current format.
            manifest.run_fingerprint if manifest.format_version > 1 else fingerprint.metadata_digest
        )
        return True

    def fit[Settings: TaskSettings](
        self,
        fit_task: FitFunction[Settings],
        splits: TrainingSplits,
        settings: Settings,
        fingerprint: RunFingerprint,
        tracker: Any = None,
    ) -> tuple[Model, ErrorAnalysis | None]:
        """Check the images, call `fit_task`, and return the model and its error analysis."""
        with open_tracker(tracker, self.checkpoints.directory) as self.log_metrics:
            training, deadline = splits.training, self.allocate_deadline(TimeFraction.IMAGE_SCAN)
            if training.class_id_map:  # A data set of a detector's boxes need not have images.
                CheckResult.from_scan(splits.dataset, self.image_scan).print_summary()
            else:
                fraction = settings.training.validation_share
                training, self.image_scan = validate_samples(*splits, fraction, deadline)
                scanned_paths = {*self.image_scan.digests, *self.image_scan.decoding_errors}
                is_scan_complete = scanned_paths.issuperset(fingerprint.paths)
                self.training_record.progress.images_omitted = not is_scan_complete
            digests = self.image_scan.digests
            self.checkpoints.run_fingerprint = fingerprint.compute_serialized_digest(
                digests, deadline
            )
            image_index = ImageHashIndex.from_samples(training.samples, self.image_scan)
            labeled_index = self.training_record.user_labeled_index
            if splits.validation and not labeled_index:
                samples = training.samples + splits.validation.samples
                labeled_index = ImageHashIndex.from_samples(samples, self.image_scan)
            self.image_scan.thumbnails.clear()
            if not self.resume:
                distributed.run_on_main_process(self.checkpoints.delete_all)
            with prefer_deterministic_kernels(self.device):
                model, error_analysis = fit_task(training, splits.validation, settings, self)
        record = replace(
            self.training_record, image_index=image_index, user_labeled_index=labeled_index
        )
        return replace(model, training_record=record), error_analysis

    def allocate_deadline(self, time_fraction: float) -> float:
        return self.time_budget.allocate_time(time_fraction).deadline

    def prepare_data(
        self,
        training: Dataset,
        validation: Dataset | None,
        extractor: FeatureExtractor,
        settings: TrainingSettings,
        time_fraction: float = TimeFraction.FEATURE_EXTRACTION,
    ) -> TrainingData:
        """Cache features for up to `time_fraction` of the time, and hold out validation images."""
        paths = dict.fromkeys(training.paths + (validation.paths if validation else []))
        scan_digests = self.image_scan.digests
        files = [ImageFile(path, scan_digests[path]) for path in paths if path in scan_digests]
        deadline = self.allocate_deadline(time_fraction)
        skipped_digests, is_cached = fill_cache(extractor, files, deadline, settings.seed)
        digests = {path: digest for path, digest in files if digest not in skipped_digests}
        if skipped_digests:
            self.report_omitted_images(len(digests), len(paths))
        data = split_training_data(training, validation, digests, settings, is_cached)
        if not is_cached:

            def extract_subset_features(subset: Dataset) -> object:
                images = extractor.load_images(list_image_files(subset))
                return [extractor.extract_features(images, view) for view in extractor.views]

            validation = self.time_budget.subsample_validation(
                data.validation, extract_subset_features
            )
            data = data._replace(validation=validation)
        return data

    def report_omitted_images(self, used_count: int, total_count: int) -> None:
        self.training_record.progress.images_omitted = True
        logger.warning(
            f"The time limit allows {used_count} of {total_count} images. The rest are left out."
        )

    def run_refit(
        self,
        objective: Objective,
        settings: TrainingSettings,
        sample_count: int,
        stop_epoch: int | None = None,
    ) -> None:
        """Train on the training and validation samples together, as the last stage."""
        logger.info(f"Refitting on all {sample_count} samples.")
        self.run_stage(Stage("refit", objective, settings, TimeFraction.FINAL_TRAINING, stop_epoch))

    def run_stage(self, stage: Stage) -> Checkpoint:
        """Train `stage`, load the best weights into its objective, and return its checkpoint."""
        # A checkpoint is stale once an earlier stage has trained further.
        stage_key = self.previous_stages_key + stage.objective.identity
        fingerprint = hashlib.sha256(stage_key.encode()).hexdigest()
        budget = self.time_budget.allocate_time(stage.time_fraction)
        loop = TrainingLoop(stage, fingerprint, self.checkpoints, budget, self.log_metrics)
        completed_epochs = loop.fit()
        epoch_count = EpochCount(completed_epochs, stage.epoch_count)
        self.training_record.progress.stages[stage.name] = epoch_count
        self.training_record.history[stage.name] = loop.state.history
        self.previous_stages_key = f"{fingerprint}{completed_epochs}"
        return loop.state

    def run_stage_if_it_improves(self, stage: Stage) -> int:
        """Train `stage`, and return its best epoch.

        If the validation metric does not improve, restore the initial weights and return 0.
        """
        objective = stage.objective
        with torch.no_grad():
            baseline = distributed.broadcast_value(objective.eval().compute_validation_metrics())
        initial_weights = deepcopy(objective.state_dict())
        checkpoint = self.run_stage(stage)
        best_metrics = checkpoint.history[checkpoint.best_epoch - 1]
        if best_metrics[objective.monitor] > baseline[objective.monitor]:
            return checkpoint.best_epoch
        objective.load_state_dict(initial_weights)
        return 0

    def select_candidate[Value](
        self, candidates: Sequence[Value], compute_loss: Callable[[Value], float]
    ) -> Value:
        """Return the candidate with the lowest loss, among those evaluated before the deadline."""
        losses = [compute_loss(candidates[0])]
        while len(losses) < len(candidates) and not self.time_budget.is_expired():
            losses.append(compute_loss(candidates[len(losses)]))
        self.training_record.progress.search_truncated |= len(losses) < len(candidates)
        return candidates[distributed.broadcast_value(losses.index(min(losses)))]

    def save(self, model: Model, target: ThresholdTarget) -> Model:
        """Save and return `model`, with thresholds fitted to `target`.

        The checkpoints are deleted unless the model is undertrained.
        """
        if target != ThresholdTarget():
            model = model.refit_thresholds(target)
        directory, saved_model = self.checkpoints.directory, model.to_saved_model()
        fingerprint = self.checkpoints.run_fingerprint
        distributed.run_on_main_process(lambda: write_model(directory, saved_model, fingerprint))
        logger.info(f"Saved {directory}.")
        if warning := model.describe_undertraining():
            logger.warning(warning)
        else:
            distributed.run_on_main_process(self.checkpoints.delete_all)
        return model
