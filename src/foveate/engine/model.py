"""The base class of every task's trained model."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TextIO

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from foveate.cache.feature_cache import FeatureCache
from foveate.data.dataset import ClassIdMap, Dataset
from foveate.data.image import ImageLoader
from foveate.data.inputs import (
    ImageInputs,
    StrPath,
    is_single_image,
    iterate_images,
    load_evaluation_split,
)
from foveate.data.read import LabeledData
from foveate.engine.checkpoint import CheckpointStore, TensorGroups, flatten_groups
from foveate.engine.error_analysis import ErrorAnalysis
from foveate.engine.evaluator import evaluate_with_subsets
from foveate.engine.feature_extractor import FeatureExtractor
from foveate.engine.image_summary import FileSummaries, ImageSummary, summarize_files
from foveate.engine.model_io import (
    ModelMetadata,
    SavedModel,
    check_output_directory,
    lock_directory,
    write_model,
)
from foveate.engine.predictor import Predictor, create_data_loader
from foveate.engine.settings import TaskSettings
from foveate.engine.training_record import TrainingRecord
from foveate.errors import FoveateError
from foveate.metrics.thresholds import ThresholdTarget
from foveate.tables import Evaluation, Metrics

PredictionWriter = Callable[[Iterable[Any], TextIO, Path], None]
"""Writes `to_json` records to an open file. The `Path` is the file's destination directory."""


class ModelState(NamedTuple):
    """The task-specific part of a saved model.

    `ModelMetadata` stores `validation_metrics` as `validation`, and `fitted_parameters` as
    `fitted`.
    """

    tensors: TensorGroups
    validation_metrics: Metrics
    fitted_parameters: Mapping[str, Any] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(ABC):
    """A trained model. It is immutable: methods such as `with_thresholds` return a copy.

    Attributes:
        extractor: The feature extractor. None for a model that reads no images.
        class_id_map: The class ids of another detector, if the model takes that detector's boxes.
    """

    task: ClassVar[str]
    requires_boxes: ClassVar[bool] = False

    classes: tuple[str, ...]
    settings: TaskSettings = field(repr=False)
    extractor: FeatureExtractor | None = field(repr=False)
    class_id_map: ClassIdMap | None = field(default=None, repr=False)
    training_record: TrainingRecord = field(default_factory=TrainingRecord, repr=False)

    @property
    @abstractmethod
    def thresholds(self) -> Mapping[str, float]:
        """The minimum score at which each class is reported, by class name."""

    @abstractmethod
    def predict(self, pictures: Any, *, threshold: float | None = None) -> Any:
        """Return the result of one image, or an iterator of results for a directory or iterable.

        An image is a path, bytes, a PIL image, an array or a tensor. A single unreadable image
        raises an error. In an iterator, an unreadable image yields a `PredictionFailure`.
        """

    @abstractmethod
    def evaluate_dataset(
        self, dataset: Dataset, threshold: float | None
    ) -> tuple[Evaluation, ErrorAnalysis | None]:
        """Return the evaluation of all of `dataset`, and an error analysis if the task has one."""

    @abstractmethod
    def evaluate_validation(self) -> Evaluation | None:
        """Return the evaluation on the validation images, or None if training had none."""

    @abstractmethod
    def refit_thresholds(self, target: ThresholdTarget) -> Self:
        """Return a copy whose thresholds are refitted on the stored validation scores."""

    @abstractmethod
    def get_state(self) -> ModelState: ...

    @classmethod
    @abstractmethod
    def from_state(cls, saved_model: SavedModel, device: torch.device) -> Self:
        """Rebuild the model from the `ModelState` that is stored in `saved_model`."""

    def get_writers(self, coco_path: Path | None = None) -> Mapping[str, PredictionWriter]:
        """Return the writer of each output file suffix other than .jsonl.

        `coco_path` is a COCO file that provides the image ids.
        """
        return {}

    def create_summary_predictor(self) -> Predictor[ImageSummary]:
        """Return the predictor of `embed` and `select`. It takes image sources and `ImageFile`s."""
        cause, remedy = "has no image embeddings", "Use a tag, classify or detect model"
        raise FoveateError(f"a {self.task} model", cause, remedy)

    @property
    def history(self) -> dict[str, list[Metrics]]:
        """The metrics of each epoch, by stage."""
        return self.training_record.history

    @property
    def image_loader(self) -> ImageLoader | None:
        return self.extractor.image_loader if self.extractor else None

    @property
    def backbone_hashes(self) -> tuple[str, ...]:
        """The weights hash of each frozen backbone. Frozen weights are not saved."""
        return self.extractor.compute_frozen_hashes() if self.extractor else ()

    def with_thresholds(
        self, *, target_recall: float | None = None, target_precision: float | None = None
    ) -> Self:
        """Return a copy with thresholds fitted to `target_recall` or `target_precision`.

        If both are None, the thresholds maximize F1.
        """
        return self.refit_thresholds(ThresholdTarget(target_recall, target_precision))

    def embed(self, images: ImageInputs) -> NDArray[np.float32]:
        """Return the unit embedding [D] of one image, or [N, D] in the order of several.

        An unreadable image raises an error, since skipping it would misalign the rows.
        """
        predictor = self.create_summary_predictor()
        batches = create_data_loader(
            predictor.load_image, iterate_images(images), predictor.batch_size
        )
        rows = [predictor.run_batch(batch).embeddings.numpy() for batch in batches]
        if not rows:
            raise FoveateError("images", "is empty", "Pass at least one image")
        return rows[0][0] if is_single_image(images) else np.concatenate(rows)

    def summarize_files(self, paths: Sequence[Path]) -> FileSummaries:
        """Return the embedding and uncertainty of each readable file, through the cache."""
        return summarize_files(self.create_summary_predictor(), self.compute_summary_key(), paths)

    def compute_summary_key(self) -> str:
        """The repr adds the options that are not saved, such as a tile size."""
        return f"{self.compute_hash()}{self!r}"

    def compute_hash(self) -> str:
        """Return the SHA-256 of everything that `save` writes."""
        metadata, tensors = self.to_saved_model()
        digest = hashlib.sha256(safetensors.torch.save(flatten_groups(tensors)))
        digest.update(metadata.model_dump_json().encode())
        return digest.hexdigest()

    def evaluate(self, data: LabeledData, **options: Any) -> Any:
        """Return the `Evaluation` of a split of `data`. See `evaluate_split` for the options."""
        return self.evaluate_split(data, **options)[0]

    def evaluate_split(
        self, data: LabeledData, *, threshold: float | None = None, **options: Any
    ) -> tuple[Evaluation, ErrorAnalysis | None, str]:
        """Return the evaluation, the error analysis, and the name of the data set and split.

        Args:
            options: `split` defaults to the test split, then the validation split, then all images.
                `group_by` defaults to the value used in training. `candidates`, `images`,
                `image_column`, `label_columns` and `separator` are the same as in `train`.
        """
        group_by = self.settings.training.group_by
        dataset, split_name = load_evaluation_split(
            data, self.class_id_map, group_by, image_loader=self.image_loader, **options
        )
        if self.extractor:  # The cache may have been moved or cleared since the model was loaded.
            self.extractor.cache = FeatureCache()
        evaluation, error_analysis = evaluate_with_subsets(
            dataset,
            lambda subset: self.evaluate_dataset(subset, threshold),
            self.training_record.image_index,
        )
        return evaluation, error_analysis, split_name

    def describe_undertraining(self) -> str | None:
        """Return a warning if a time limit ended this model's training early."""
        progress = self.training_record.progress
        if progress.is_complete:
            return None
        evaluation = self.evaluate_validation()
        return progress.describe_undertraining(dict(evaluation.headline()) if evaluation else {})

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        directory = Path(folder)
        with lock_directory(directory):
            check_output_directory(directory, overwrite)
            write_model(directory, self.to_saved_model())
            CheckpointStore(directory).delete_all()

    def to_saved_model(self) -> SavedModel:
        state, record = self.get_state(), self.training_record
        metadata = ModelMetadata(
            task=self.task,
            classes=self.classes,
            settings=self.settings.model_dump(),
            preprocessing=self.image_loader,
            backbone_hashes=self.backbone_hashes,
            thresholds=dict(self.thresholds),
            history=record.history,
            validation=state.validation_metrics,
            fitted=dict(state.fitted_parameters),
            progress=record.progress,
        )
        return SavedModel(metadata, state.tensors | record.get_tensors())

    @classmethod
    def from_saved_model(cls, saved_model: SavedModel, device: torch.device) -> Self:
        model, metadata = cls.from_state(saved_model, device), saved_model.metadata
        if model.backbone_hashes != metadata.backbone_hashes:
            cause = "the published weights are not those that this model was trained on"
            remedy = "Restore the earlier weights, or train again"
            raise FoveateError(metadata.settings["backbone"]["name"], cause, remedy)
        record = TrainingRecord.from_tensors(
            metadata.progress, metadata.history, saved_model.tensors
        )
        return replace(model, training_record=record)
