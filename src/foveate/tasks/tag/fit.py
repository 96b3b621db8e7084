"""Training a tagger, from labeled images to a model with thresholds."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from foveate.console import format_items, logger
from foveate.data.dataset import UNKNOWN_TAG, Dataset
from foveate.engine.class_checks import warn_of_validation_only_classes
from foveate.engine.feature_extractor import (
    FeatureExtractor,
    list_image_files,
    sample_files,
)
from foveate.engine.flip_check import (
    decide_flip_augmentation,
    find_flip_sensitive_classes,
    list_instances,
)
from foveate.engine.precision import confirm_precision, list_labeled_files, resolve_precision
from foveate.engine.time_budget import TimeFraction
from foveate.engine.trainer import Trainer
from foveate.engine.training_loop import Stage
from foveate.errors import FoveateError
from foveate.metrics.thresholds import ThresholdTarget
from foveate.tasks.tag.enrollment import BACKGROUND_IMAGE_COUNT, Enrollment
from foveate.tasks.tag.error_analysis import TagErrorAnalysis
from foveate.tasks.tag.glimpses import fit_glimpses
from foveate.tasks.tag.model import Tagger, ValidationScores
from foveate.tasks.tag.network import create_cluster_predictor, create_predictor, list_views
from foveate.tasks.tag.objective import TagObjective
from foveate.tasks.tag.probe import fit_probe
from foveate.tasks.tag.settings import TagSettings

_MIN_IMAGES_FOR_HIDDEN_LAYER = 1000  # With fewer images, EvidenceMap's hidden layer overfits.
_MAX_STORED_SCORES = 2_000_000  # A model stores validation scores to refit its thresholds.
_PRECISION_IMAGE_COUNT = 64
_MIN_BACKGROUND_IMAGE_COUNT = 8  # Under a time limit.


def fit_tagger(
    training: Dataset, validation: Dataset | None, settings: TagSettings, trainer: Trainer
) -> tuple[Tagger, TagErrorAnalysis | None]:
    _check_tags(training, validation)
    image_loader = trainer.image_scan.fit_image_loader(training.paths, training.samples)
    classes = training.classes
    extractor = FeatureExtractor.from_settings(settings.backbone, image_loader, trainer.device)
    is_precision_automatic = settings.backbone.precision == "auto"
    settings = _resolve_precision(settings, extractor, validation or training, trainer)
    settings = _resolve_flips(settings, extractor, training, trainer)
    extractor.views = list_views(settings)
    data = trainer.prepare_data(training, validation, extractor, settings.training)
    if len(data.refit or data.training) < _MIN_IMAGES_FOR_HIDDEN_LAYER:
        settings = settings.with_overrides({"attention.evidence_width": 0})

    objective = TagObjective(settings, extractor, data.training, data.validation)
    time_fraction = TimeFraction.FINAL_TRAINING / (2 if data.refit else 1)
    stage_state = trainer.run_stage(Stage("training", objective, settings.training, time_fraction))
    if is_precision_automatic and not trainer.time_budget.is_limited:
        settings = _confirm_precision(objective, data.validation)
    probe = fit_probe(data.training, extractor) if data.is_cached else None
    error_analysis, empty_scores = None, np.zeros((0, len(classes)))
    scores = ValidationScores(empty_scores, empty_scores.astype(np.int8))
    stride = 1 + len(data.validation) * len(classes) // _MAX_STORED_SCORES
    subset = data.validation.with_samples(data.validation.samples[::stride])
    if (subset.to_tag_matrix(classes) == 1).any():
        predictor = create_predictor(extractor, objective.network)
        outputs = predictor.compute_outputs(list_image_files(subset))
        error_analysis = TagErrorAnalysis(classes, subset, outputs, extractor, probe)
        scores = ValidationScores(outputs.scores.numpy(), error_analysis.targets)
    else:
        logger.warning("No validation image has a tag, so every threshold is 0.5.")

    if data.refit:
        objective = TagObjective(settings, extractor, data.refit)
        trainer.run_refit(objective, settings.training, len(data.refit), stage_state.best_epoch)
    model = Tagger(
        classes=classes,
        settings=settings,
        extractor=extractor,
        network=objective.network,
        class_thresholds=scores.fit_thresholds(classes, ThresholdTarget()),
        validation_scores=scores,
        probe=probe,
        enrollment=Enrollment(classes),
    )
    if error_analysis and (result := fit_glimpses(model, error_analysis, data, trainer)):
        model, error_analysis = result
    return _add_background(model, data.training, trainer), error_analysis


def _add_background(model: Tagger, training: Dataset, trainer: Trainer) -> Tagger:
    """Return `model` with the features of some training images, as negatives for `enroll`."""
    seed = model.settings.training.seed
    background = create_cluster_predictor(model.extractor, model.network).compute_outputs(
        sample_files(list_image_files(training), BACKGROUND_IMAGE_COUNT, seed),
        deadline=trainer.allocate_deadline(TimeFraction.AUXILIARY),
        min_count=_MIN_BACKGROUND_IMAGE_COUNT,
    )
    return replace(model, enrollment=Enrollment(model.classes, background))


def _resolve_precision(
    settings: TagSettings, extractor: FeatureExtractor, dataset: Dataset, trainer: Trainer
) -> TagSettings:
    sources = list_labeled_files(dataset, trainer)
    precision = resolve_precision(settings.backbone.precision, extractor, trainer, sources)
    return settings.with_overrides({"backbone.precision": precision})


def _confirm_precision(objective: TagObjective, validation: Dataset) -> TagSettings:
    settings, extractor = objective.settings, objective.extractor
    precision = extractor.get_backbone().precision
    if precision == "float" or not validation:
        return settings
    stride = math.ceil(len(validation) / _PRECISION_IMAGE_COUNT)
    subset = validation.with_samples(validation.samples[::stride])
    targets = torch.from_numpy(subset.to_tag_matrix(objective.classes))

    def find_errors() -> Tensor:
        predictor = create_predictor(extractor, objective.network)
        is_predicted = predictor.compute_outputs(list_image_files(subset)).scores >= 0.5
        return (is_predicted != targets) & (targets != UNKNOWN_TAG)

    precision = confirm_precision(precision, extractor, find_errors)
    return settings.with_overrides({"backbone.precision": precision})


def _resolve_flips(
    settings: TagSettings, extractor: FeatureExtractor, training: Dataset, trainer: Trainer
) -> TagSettings:
    if settings.views.mirror == "none":
        return settings
    size = min(extractor.resize_rules)

    def embed_images(images: Tensor) -> Tensor:
        feature_map, embedding, _ = extractor.get_backbone(size)(images)
        return torch.cat([embedding, feature_map.mean((1, 2))], dim=1)

    instances = list_instances(training, use_boxes=False)
    image_size = extractor.resize_rules[size].size
    sensitive_classes = find_flip_sensitive_classes(
        instances, extractor.image_loader, trainer, embed_images, image_size
    )
    return (
        settings
        if decide_flip_augmentation(sensitive_classes)
        else settings.with_overrides({"views.mirror": "none"})
    )


def _check_tags(training: Dataset, validation: Dataset | None) -> None:
    names, targets = np.array(training.classes), training.to_tag_matrix(training.classes)
    has_positives, has_negatives = (targets == 1).any(0), (targets == 0).any(0)
    if not has_positives.any():
        remedy = "Label some images, or pass the tag columns to --label-columns"
        raise FoveateError(training.source, "no training image has a tag", remedy)
    if not has_negatives[has_positives].any() and (targets == UNKNOWN_TAG).any():
        cause = "has no negative label for any tag, since an empty cell means unknown"
        raise FoveateError(training.source, cause, "Write 0 where an image does not have the tag")
    if constant_tags := format_items(names[has_positives & ~has_negatives].tolist()):
        logger.warning(
            f"No training image lacks these tags, so all will get them: {constant_tags}."
        )
    if absent_tags := format_items(names[~has_positives].tolist()):
        logger.warning(
            f"No training image has these tags, so they cannot be learned: {absent_tags}."
        )
    warn_of_validation_only_classes(validation.classes if validation else (), training.classes)
