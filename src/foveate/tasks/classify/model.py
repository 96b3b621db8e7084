"""A trained classifier."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from foveate.console import format_items, logger
from foveate.data.dataset import Dataset
from foveate.data.image import ImageLoader
from foveate.data.image_scan import scan_dataset
from foveate.data.inputs import ImageInputs, StrPath, iterate_images, load_evaluation_split
from foveate.data.read import LabeledData
from foveate.engine.evaluator import exclude_training_copies
from foveate.engine.feature_extractor import ImageInput
from foveate.engine.image_summary import ImageSummary
from foveate.engine.model import Model, ModelState, PredictionWriter
from foveate.engine.model_io import SavedModel
from foveate.engine.predictor import PredictionFailure, Predictor
from foveate.errors import FoveateError
from foveate.metrics.classification import ClassifyEvaluation
from foveate.metrics.thresholds import ThresholdTarget, resolve_thresholds
from foveate.models.classifier import ClassifierInference, ClassifierNetwork, ClassifierOutput
from foveate.models.glimpse import create_glimpse_network, get_taken_mask
from foveate.models.glimpse_attention import GlimpseAttention
from foveate.tasks.classify.boxes import BoxesResult, classify_boxes, read_detections, write_coco
from foveate.tasks.classify.calibration import cross_validate
from foveate.tasks.classify.enrollment import Enrollment
from foveate.tasks.classify.episodes import (
    EpisodeEvaluation,
    compute_accuracies,
    sample_evaluation_episodes,
)
from foveate.tasks.classify.error_analysis import ClassifyErrorAnalysis
from foveate.tasks.classify.examples import list_classes, read_examples
from foveate.tasks.classify.extractor import ClassifierExtractor, create_extractor
from foveate.tasks.classify.network import create_glimpse_classifier, create_network
from foveate.tasks.classify.result import ClassifyResult, ClassPrediction, write_csv
from foveate.tasks.classify.settings import ClassifySettings
from foveate.tasks.enrollment import (
    check_remaining_classes,
    list_removed_classes,
    read_enrollment_data,
)
from foveate.tasks.glimpses.evaluation import GlimpseEvaluation
from foveate.tasks.glimpses.layouts import dump_layout, parse_layout

_EVALUATION_BATCH_SIZE = 1024
_HALF_RELIABLE_EXAMPLE_COUNT = 20


@dataclass(frozen=True, eq=False, kw_only=True)
class Classifier(Model):
    """A single-label classifier that rejects unknown images, and enrolls classes without training.

    Attributes:
        target_recall: The fraction of known classes' images that the thresholds accept.
    """

    task = "classify"

    settings: ClassifySettings = field(repr=False)
    extractor: ClassifierExtractor = field(repr=False)
    enrollment: Enrollment = field(repr=False)
    target_recall: float

    @classmethod
    def from_enrollment(
        cls, extractor: ClassifierExtractor, enrollment: Enrollment, target_recall: float
    ) -> Self:
        return cls(
            classes=enrollment.gallery.classes,
            settings=extractor.settings,
            extractor=extractor,
            enrollment=enrollment,
            target_recall=target_recall,
        )

    @property
    def network(self) -> ClassifierNetwork:
        return self.extractor.network

    @cached_property
    def inference(self) -> ClassifierInference:
        enrollment, rule = self.enrollment, self.enrollment.rejection_rule
        prototypes, head = enrollment.gallery.prototypes, rule.create_head() if rule else None
        inference = ClassifierInference(self.network, prototypes, enrollment.logit_scale, head)
        return inference.to(self.network.device).eval()

    @cached_property
    def thresholds(self) -> Mapping[str, float]:
        """For each class, the minimum familiarity at which a prediction is accepted."""
        values = self.enrollment.compute_thresholds(self.target_recall)
        return dict(zip(self.classes, values, strict=True))

    def predict(self, pictures: ImageInputs, *, threshold: float | None = None) -> Any:
        predictor = self.extractor.create_predictor(self.inference, self.extractor.load_image)
        thresholds = self._resolve_thresholds(threshold)
        return predictor.predict(pictures, partial(self._build_result, thresholds))

    def create_summary_predictor(self) -> Predictor[ImageSummary]:
        """The uncertainty is 1 minus the margin between the two highest probabilities.

        The margin is discounted for a class with few examples, whose mean gains more from a
        typical image than from an ambiguous one.
        """
        counts = self.enrollment.gallery.counts
        reliabilities = counts / (counts + _HALF_RELIABLE_EXAMPLE_COUNT)

        def summarize_images(batch: Any) -> ImageSummary:
            embeddings = self.network.attention(batch)
            scores, labels, _ = self.inference.classify_embeddings(embeddings)
            first, second = functional.pad(scores, (0, 1)).topk(2).values.unbind(1)
            uncertainties = 1 - reliabilities[labels] * (first - second)
            return ImageSummary(functional.normalize(embeddings), uncertainties, labels)

        return self.extractor.create_predictor(summarize_images, self.extractor.load_image)

    def predict_boxes(
        self,
        pictures: StrPath | Iterable[StrPath],
        boxes: StrPath,
        images: StrPath | None = None,
        *,
        threshold: float | None = None,
    ) -> Iterator[BoxesResult | PredictionFailure]:
        """Classify or reject a detector's `boxes`: COCO results, or a directory of YOLO files.

        Args:
            images: A COCO file that gives the images' ids, if those are not their stems.
        """
        build_prediction = partial(ClassPrediction.from_output, self._resolve_thresholds(threshold))
        paths = [Path(str(source)) for source in iterate_images(pictures)]
        detections = read_detections(paths, Path(boxes), Path(images) if images else None)
        return classify_boxes(detections, self.extractor, self.inference, build_prediction)

    def enroll(
        self,
        data: LabeledData | None = None,
        *,
        replace: bool = False,
        remove: Iterable[str] = (),
        split: str | None = None,
        **read_options: Any,
    ) -> Self:
        """Return a copy that also has the examples of `data`, of new classes or existing ones.

        Args:
            replace: Keep only the classes of `data`.
            remove: Classes to drop first. To replace one class, remove it and pass it in `data`.
            read_options: `images`, `image_column`, `label_columns` and `separator`, as for `train`.
        """
        if self.settings.learner == "linear":
            remedy = "Train with another learner to enroll"
            raise FoveateError("this model", "has a linear learner, with fixed classes", remedy)
        removed_classes = list_removed_classes(self.classes, remove, replace)
        enrollment = self.enrollment.remove_classes(removed_classes)
        record, settings = self.training_record, self.settings
        if data is not None:
            dataset, record = read_enrollment_data(
                data, split, record, image_loader=self.image_loader, **read_options
            )
            if examples := enrollment.select_new_examples(read_examples(dataset)):
                classes = list_classes(examples, dataset.classes)
                embedded_examples = examples, self.extractor.embed_examples(examples)
                gallery = enrollment.gallery.add_classes(classes)
                calibration_set = cross_validate(self.network, gallery, *embedded_examples)
                logger.info(f"Enrolling {len(examples)} examples of {len(classes)} classes.")
                enrollment = enrollment.add_examples(
                    self.extractor, classes, *embedded_examples, calibration_set
                )
                settings = settings.with_overrides({"teacher.measures_agreement": False})
        check_remaining_classes(names := enrollment.gallery.classes)
        return dataclasses.replace(
            self, classes=names, settings=settings, enrollment=enrollment, training_record=record
        )

    @torch.no_grad()
    def evaluate_dataset(
        self, dataset: Dataset, threshold: float | None
    ) -> tuple[GlimpseEvaluation, ClassifyErrorAnalysis]:
        """Evaluate on `dataset`. Examples of unknown classes count only in the rejection rate."""
        thresholds, examples = self._resolve_thresholds(threshold), read_examples(dataset)
        if not any(example.class_name in thresholds for example in examples):
            cause = f"has none of the model's classes ({format_items(self.classes)})"
            remedy = "Enroll its classes, or evaluate episodes with --way and --shot"
            raise FoveateError(dataset.source, cause, remedy)
        if unknown_classes := [name for name in list_classes(examples) if name not in thresholds]:
            classes_text = format_items(unknown_classes)
            logger.info(f"The model lacks these classes, and should reject them: {classes_text}.")
        embeddings, windows = self.extractor.compute_steps(examples)
        rows_by_budget = list(map(self._classify_embeddings, embeddings.unbind(1)))
        accuracies = [
            fmean(
                example.class_name == self.classes[label]
                for example, (_, label, _) in zip(examples, rows, strict=True)
                if example.class_name in thresholds
            )
            for rows in rows_by_budget
        ]
        predictions, rejections = [], defaultdict(list)
        for example, (score, label, familiarity) in zip(examples, rows_by_budget[-1], strict=True):
            is_known, name = example.class_name in thresholds, self.classes[label]
            key = "known_refused" if is_known else "unknown_refused"
            rejections[key].append(familiarity < thresholds[name])
            if is_known:
                predictions.append((example, name, score))
        rates = {key: fmean(flags) for key, flags in sorted(rejections.items())}
        confusion = Counter((example.class_name, name) for example, name, _ in predictions)
        error_analysis = ClassifyErrorAnalysis(self.extractor, self.enrollment.gallery, predictions)
        evaluation = ClassifyEvaluation(self.classes, confusion, rates)
        return GlimpseEvaluation.from_windows(
            evaluation, windows, "accuracy", accuracies
        ), error_analysis

    def with_max_glimpses(self, count: int) -> Self:
        settings = self.settings
        if not self.network.glimpse_layout:  # Only the glimpse loop can exceed its trained budget.
            count = min(count, settings.attention.steps)
            settings = settings.with_overrides({"attention.steps": count})
        network, image_loader = self.network.with_steps(count), self.extractor.image_loader
        extractor = create_extractor(network, settings, image_loader)
        return dataclasses.replace(self, settings=settings, extractor=extractor)

    @torch.no_grad()
    def evaluate_episodes(
        self,
        data: LabeledData,
        *,
        way: int = 5,
        shot: int = 1,
        episodes: int = 600,
        seed: int = 0,
        against: Model | None = None,
        split: str | None = None,
        **read_options: Any,
    ) -> EpisodeEvaluation:
        """Return the accuracy on seeded episodes of the classes of `data`, enrolled or not.

        Args:
            against: Another classifier, to compare with on the same episodes.
        """
        for model in filter(None, (self, against)):
            if not isinstance(model, Classifier) or model.settings.learner == "linear":
                cause, remedy = "need classifiers that can learn new classes", "Omit --way"
                raise FoveateError("episodes", cause, remedy)
        read_options["image_loader"] = self.image_loader
        dataset, scan = scan_dataset(load_evaluation_split(data, split=split, **read_options)[0])
        examples = read_examples(dataset)
        sampled_episodes = sample_evaluation_episodes(
            examples, way, shot, episodes, seed, dataset.source
        )

        def evaluate_steps(model: Classifier) -> list[Tensor]:
            network = model.network
            step_embeddings = model.extractor.embed_steps(examples).unbind(1)
            return [
                compute_accuracies(network.learner, network.metric(x), sampled_episodes)
                for x in step_embeddings
            ]

        other_accuracies = evaluate_steps(against)[-1] if isinstance(against, Classifier) else None
        unseen_dataset = exclude_training_copies(dataset, scan, self.training_record.image_index)
        overlap_count = None if unseen_dataset is None else len(dataset) - len(unseen_dataset)
        return EpisodeEvaluation(way, shot, evaluate_steps(self), other_accuracies, overlap_count)

    def evaluate_validation(self) -> ClassifyEvaluation | None:
        return self.settings.teacher.rename_metrics(self.enrollment.validation)

    def refit_thresholds(self, target: ThresholdTarget) -> Self:
        target.reject_precision_target()
        return dataclasses.replace(self, target_recall=target.recall or self.settings.known_share)

    def get_writers(self, coco_path: Path | None = None) -> Mapping[str, PredictionWriter]:
        return {".csv": write_csv, ".json": write_coco}

    def get_state(self) -> ModelState:
        fitted_parameters, tensors = self.enrollment.get_state()
        if layout := self.network.glimpse_layout:
            policy = self.network.attention.policy
            assert isinstance(policy, GlimpseAttention)
            fitted_parameters |= dump_layout(layout) | {
                "glimpse_class_count": policy.network.class_count
            }
        validation = self.evaluate_validation()
        return ModelState(
            {"network": self.network.trainable_modules.state_dict(), "enrollment": tensors},
            validation.headline() if validation else {},
            fitted_parameters | {"target_recall": self.target_recall},
        )

    @classmethod
    def from_state(cls, saved: SavedModel, device: torch.device) -> Self:
        metadata, tensors = saved
        settings, classes = ClassifySettings(**metadata.settings), metadata.classes
        network = create_network(settings, len(classes), not settings.backbone.tune).to(device)
        if layout := parse_layout(metadata.fitted):
            class_count, backbone = metadata.fitted["glimpse_class_count"], network.backbone
            options = class_count, settings.glimpses.fold_count, settings.policy.kind
            glimpse_network = create_glimpse_network(backbone.backbone, layout, *options)
            network = create_glimpse_classifier(settings, backbone, glimpse_network)
        network.trainable_modules.load_state_dict(tensors["network"])
        extractor = create_extractor(network, settings, metadata.preprocessing or ImageLoader())
        enrollment = Enrollment.from_state(classes, metadata.fitted, tensors["enrollment"], device)
        return cls.from_enrollment(extractor, enrollment, metadata.fitted["target_recall"])

    def _classify_embeddings(self, embeddings: Tensor) -> list[tuple[float, int, float]]:
        """Return each embedding's top score, label and familiarity."""
        rows: list[tuple[float, int, float]] = []
        for batch in embeddings.to(self.network.device).split(_EVALUATION_BATCH_SIZE):
            scores, labels, familiarities = self.inference.classify_embeddings(batch)
            rows += zip(*(x.tolist() for x in (scores.amax(1), labels, familiarities)), strict=True)
        return rows

    def _resolve_thresholds(self, threshold: float | None) -> dict[str, float]:
        values = resolve_thresholds(self.classes, self.thresholds, threshold).tolist()
        return dict(zip(self.classes, values, strict=True))

    def _build_result(
        self, thresholds: Mapping[str, float], image: ImageInput, output: ClassifierOutput
    ) -> ClassifyResult:
        width, height, _ = image.resized_image
        is_taken = get_taken_mask(output.windows)
        windows = output.windows[is_taken] * torch.tensor([width, height] * 2)
        return ClassifyResult(
            *self.extractor.describe_source(image),
            **vars(ClassPrediction.from_output(thresholds, output)),
            windows=[*map(tuple, windows.tolist())],
            maps=output.maps[is_taken].numpy(),
        )
