"""A trained tagger."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foveate.console import format_items, logger
from foveate.data.dataset import Dataset
from foveate.data.image import ImageLoader, read_upright_size
from foveate.data.inputs import ImageInputs
from foveate.data.read import LabeledData
from foveate.engine.class_checks import check_evaluated_classes
from foveate.engine.feature_extractor import FeatureExtractor, ImageInput, list_image_files
from foveate.engine.image_summary import ImageSummary
from foveate.engine.model import Model, ModelState, PredictionWriter
from foveate.engine.model_io import SavedModel
from foveate.engine.predictor import Predictor
from foveate.engine.training_data import select_readable_samples
from foveate.metrics.tagging import (
    TagEvaluation,
    TagMatrix,
    compute_mean_ap,
    compute_pointing_hits,
    evaluate_tags,
)
from foveate.metrics.thresholds import (
    ThresholdTarget,
    fit_thresholds,
    is_near_threshold,
    resolve_thresholds,
)
from foveate.models.glimpse import GlimpseNetwork, create_glimpse_network
from foveate.models.tagger import TaggerNetwork, TaggerOutput
from foveate.models.tagger_inference import TaggerInference
from foveate.tasks.enrollment import (
    check_remaining_classes,
    list_new_classes,
    list_removed_classes,
    read_enrollment_data,
)
from foveate.tasks.glimpses.evaluation import GlimpseEvaluation
from foveate.tasks.glimpses.extractor import WindowExtractor
from foveate.tasks.glimpses.layouts import dump_layout, parse_layout
from foveate.tasks.tag.enrolled_tag import DEFAULT_THRESHOLD
from foveate.tasks.tag.enrollment import Enrollment
from foveate.tasks.tag.error_analysis import TagErrorAnalysis
from foveate.tasks.tag.network import (
    create_cluster_predictor,
    create_network,
    create_predictor,
    create_summary_predictor,
    create_window_backbone,
    get_policy_kind,
    list_views,
)
from foveate.tasks.tag.result import Label, TagResult, write_review_table
from foveate.tasks.tag.settings import TagSettings


class ValidationScores(NamedTuple):
    """The scores and targets of the validation images, both [N, C]."""

    scores: NDArray[np.floating]
    targets: TagMatrix

    def fit_thresholds(self, classes: Sequence[str], target: ThresholdTarget) -> dict[str, float]:
        return dict(zip(classes, fit_thresholds(*self, target).tolist(), strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class Tagger(Model):
    """A multi-label classifier that returns an evidence region with each predicted tag.

    Attributes:
        classes: The trained classes, followed by the enrolled tags.
        validation_scores: Those of the trained classes. An enrolled tag has its own.
        probe: The weights of the report's linear probe baseline. None without cached features, or
            once a tag has been enrolled.
    """

    task = "tag"

    settings: TagSettings = field(repr=False)
    extractor: FeatureExtractor = field(repr=False)
    network: TaggerNetwork | GlimpseNetwork = field(repr=False)
    class_thresholds: Mapping[str, float]
    validation_scores: ValidationScores = field(repr=False)
    probe: Tensor | None = field(repr=False)
    enrollment: Enrollment = field(repr=False)

    @cached_property
    def inference(self) -> TaggerInference:
        return self.enrollment.create_inference(self.network, self.classes)

    @property
    def trained_classes(self) -> list[str]:
        return [name for name in self.classes if name not in self.enrollment.tags]

    @property
    def thresholds(self) -> Mapping[str, float]:
        return self.class_thresholds

    def predict(self, pictures: ImageInputs, *, threshold: float | None = None) -> Any:
        thresholds = resolve_thresholds(self.classes, self.thresholds, threshold)
        predictor = create_predictor(self.extractor, self.inference)
        return predictor.predict(pictures, partial(self._build_result, thresholds))

    def create_summary_predictor(self) -> Predictor[ImageSummary]:
        """Each tag's uncertainty is divided by its frequency, since rare tags need labels most."""
        thresholds = torch.from_numpy(resolve_thresholds(self.classes, self.thresholds))
        positive_counts = torch.from_numpy(self.validation_scores.targets == 1).sum(0)
        weights = 1 / (1 + functional.pad(positive_counts, (0, len(self.enrollment.tags))))
        return create_summary_predictor(self.extractor, self.inference, thresholds, weights)

    def enroll(
        self,
        data: LabeledData | None = None,
        *,
        replace: bool = False,
        remove: Iterable[str] = (),
        split: str | None = None,
        **read_options: Any,
    ) -> Self:
        """Return a copy with the new tags of `data`. The other tags' predictions do not change.

        Args:
            replace: Keep only the tags of `data`.
            remove: Tags to drop first. To replace one tag, remove it and pass it in `data`.
            read_options: `images`, `image_column`, `label_columns` and `separator`, as for `train`.
        """
        model = self._remove_tags(list_removed_classes(self.classes, remove, replace))
        if data is not None:
            dataset, record = read_enrollment_data(
                data, split, self.training_record, image_loader=self.image_loader, **read_options
            )
            model = dataclasses.replace(model._add_tags(dataset), training_record=record)
        check_remaining_classes(model.classes)
        return model

    def evaluate_dataset(
        self, dataset: Dataset, threshold: float | None
    ) -> tuple[GlimpseEvaluation, TagErrorAnalysis]:
        thresholds = resolve_thresholds(self.classes, self.thresholds, threshold)
        check_evaluated_classes(dataset, self.classes)
        dataset, pointing_hits = select_readable_samples(dataset), None
        predictor = create_predictor(self.extractor, self.inference)
        outputs = predictor.compute_outputs(list_image_files(dataset), "Evaluating")
        if all(sample.boxes is not None for sample in dataset.samples):
            sizes = np.array([read_upright_size(path) for path in dataset.paths])[:, None]
            points = outputs.points.numpy() * sizes
            pointing_hits = compute_pointing_hits(self.classes, dataset.samples, points)
        error_analysis = TagErrorAnalysis(
            self.classes, dataset, outputs, self.extractor, self.probe
        )
        scores, targets = outputs.scores.numpy(), error_analysis.targets
        evaluation = evaluate_tags(self.classes, scores, targets, thresholds, pointing_hits)
        mean_aps = [compute_mean_ap(x.numpy(), targets) for x in outputs.scores_by_budget.unbind(1)]
        return GlimpseEvaluation.from_windows(
            evaluation, outputs.windows, "mAP", mean_aps
        ), error_analysis

    def with_max_glimpses(self, count: int) -> Self:
        if not isinstance(self.network, GlimpseNetwork):
            return self
        return replace(self, network=self.network.with_max_count(count))

    def evaluate_validation(self) -> TagEvaluation | None:
        scores, targets = self.validation_scores
        if not scores.size:
            return None
        thresholds = resolve_thresholds(self.trained_classes, self.thresholds)
        evaluation = evaluate_tags(self.trained_classes, scores, targets, thresholds)
        return self.settings.teacher.rename_metrics(evaluation)

    def refit_thresholds(self, target: ThresholdTarget) -> Self:
        thresholds, unmet_tags = dict(self.thresholds), []
        if self.validation_scores.scores.size:
            thresholds |= self.validation_scores.fit_thresholds(self.trained_classes, target)
        elif self.trained_classes:
            logger.warning("The model has no validation scores, so its thresholds are unchanged.")
        if validation := replace(self, class_thresholds=thresholds).evaluate_validation():
            classes = validation.classes.items()
            unmet_tags = [name for name, x in classes if not target.is_met(x.recall, x.precision)]
        for name, tag in self.enrollment.tags.items():
            thresholds[name], is_met = tag.fit_threshold(target)
            unmet_tags += [] if is_met else [name]
        if unmet_tags:
            logger.warning(
                f"On validation, these tags do not reach the target: {format_items(unmet_tags)}."
            )
        return replace(self, class_thresholds=thresholds)

    def get_writers(self, coco_path: Path | None = None) -> Mapping[str, PredictionWriter]:
        return {".csv": partial(write_review_table, self.classes)}

    def get_state(self) -> ModelState:
        arrays, validation = self.validation_scores._asdict(), self.evaluate_validation()
        tensors = {
            "network": self.network.state_dict(),
            "probe": {} if self.probe is None else {"weights": self.probe},
            "backbones": {} if self.extractor.is_frozen else self.extractor.backbones.state_dict(),
            "validation": {name: torch.from_numpy(array) for name, array in arrays.items()},
        }
        metrics = validation.headline() | validation.at_thresholds if validation else {}
        layout = self.network.layout if isinstance(self.network, GlimpseNetwork) else None
        fitted_parameters, enrollment_tensors = self.enrollment.get_state()
        fitted_parameters |= dump_layout(layout)
        return ModelState(tensors | enrollment_tensors, metrics, fitted_parameters)

    @classmethod
    def from_state(cls, saved: SavedModel, device: torch.device) -> Self:
        metadata, tensors = saved
        settings = TagSettings(**metadata.settings)
        image_loader = metadata.preprocessing or ImageLoader()
        enrollment = Enrollment.from_state(saved)
        class_count = len(enrollment.network_classes)
        extractor: FeatureExtractor
        network: TaggerNetwork | GlimpseNetwork
        if layout := parse_layout(metadata.fitted):
            backbone = create_window_backbone(settings, device)
            extractor = WindowExtractor(image_loader, backbone, layout)
            network = create_glimpse_network(
                backbone,
                layout,
                class_count,
                settings.glimpses.fold_count,
                get_policy_kind(settings),
            )
        else:
            extractor = FeatureExtractor.from_settings(
                settings.backbone, image_loader, device, is_restoring=True
            )
            extractor.views = list_views(settings)
            if not extractor.is_frozen:
                extractor.backbones.load_state_dict(tensors["backbones"])
            network = create_network(settings, extractor, class_count)
        network.load_state_dict(tensors["network"])
        arrays = {name: tensor.numpy() for name, tensor in tensors["validation"].items()}
        return cls(
            classes=metadata.classes,
            settings=settings,
            extractor=extractor,
            network=network,
            class_thresholds={name: metadata.thresholds[name] for name in metadata.classes},
            validation_scores=ValidationScores(**arrays),
            probe=tensors.get("probe", {}).get("weights"),
            enrollment=enrollment,
        )

    def _remove_tags(self, names: Collection[str]) -> Self:
        classes = tuple(name for name in self.classes if name not in names)
        columns = [index for index, name in enumerate(self.trained_classes) if name not in names]
        scores, targets = self.validation_scores
        return replace(
            self,
            classes=classes,
            class_thresholds={name: self.thresholds[name] for name in classes},
            validation_scores=ValidationScores(scores[:, columns], targets[:, columns]),
            probe=None if self.probe is None else self.probe[:, columns],
            enrollment=self.enrollment.remove_tags(names),
        )

    def _add_tags(self, dataset: Dataset) -> Self:
        dataset = select_readable_samples(dataset, dataset.digests)
        names = list_new_classes(dataset, self.classes)
        predictor = create_cluster_predictor(self.extractor, self.network)
        clusters = predictor.compute_outputs(list_image_files(dataset), "Computing features")
        return replace(
            self,
            classes=(*self.classes, *names),
            class_thresholds={**self.thresholds, **dict.fromkeys(names, DEFAULT_THRESHOLD)},
            probe=None,
            enrollment=self.enrollment.add_tags(names, dataset.to_tag_matrix(names), clusters),
        )

    def _build_result(
        self, thresholds: NDArray[np.floating], image: ImageInput, output: TaggerOutput
    ) -> TagResult:
        scores, size = output.scores.numpy(), np.array(image.resized_image.original_size)
        boxes, points = output.boxes.numpy() * np.tile(size, 2), output.points.numpy() * size
        labels = [
            Label(self.classes[i], float(scores[i]), (*boxes[i].tolist(),), (*points[i].tolist(),))
            for i in np.argsort(-scores, kind="stable")
            if scores[i] >= thresholds[i]
        ]
        uncertain_indices = np.flatnonzero(is_near_threshold(scores, thresholds))
        glimpses, windows = (x.numpy() for x in output.list_glimpses())
        return TagResult(
            *self.extractor.describe_source(image),
            scores=dict(zip(self.classes, scores.tolist(), strict=True)),
            labels=labels,
            uncertain=[self.classes[index] for index in uncertain_indices],
            glimpses=[(x, y) for x, y in (glimpses * size).tolist()],
            windows=[*map(tuple, (windows * np.tile(size, 2)).tolist())],
        )
