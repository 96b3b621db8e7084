"""Training a detector, from labeled images to a model with postprocessing and a threshold."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from foveate import distributed
from foveate.console import format_items, logger
from foveate.data.checks.boxes import align_boxes_to_images
from foveate.data.dataset import Dataset
from foveate.data.image import ImageLoader
from foveate.data.resize import ResizeRule
from foveate.engine import flip_check
from foveate.engine.class_checks import warn_of_validation_only_classes
from foveate.engine.feature_extractor import FeatureExtractor, View, list_image_files, sample_files
from foveate.engine.precision import list_labeled_files, resolve_precision
from foveate.engine.time_budget import TimeFraction
from foveate.engine.trainer import Trainer
from foveate.engine.training_loop import Stage
from foveate.models.detector.necks import PixelFusionNeck
from foveate.nn import Candidates, Survivors
from foveate.nn.duplicate_removal import DEFAULT_RULE
from foveate.tasks.boxes.error_analysis import BoxErrorAnalysis
from foveate.tasks.boxes.nms_comparison import NmsComparison
from foveate.tasks.boxes.nms_tuning import tune_nms_rules
from foveate.tasks.boxes.postprocessing import Postprocessor, suppress_duplicates
from foveate.tasks.detect.candidates import CandidateGenerator
from foveate.tasks.detect.enrolled_class import ClassFitter
from foveate.tasks.detect.enrollment import BACKGROUND_PATCH_COUNT, Enrollment
from foveate.tasks.detect.evaluation import create_error_analysis, list_targets
from foveate.tasks.detect.extractor import create_extractor
from foveate.tasks.detect.glimpse_training import GlimpseStages
from foveate.tasks.detect.inference import DetectorInference
from foveate.tasks.detect.model import Detector
from foveate.tasks.detect.network import create_network, create_window_network, get_removal_network
from foveate.tasks.detect.objective import DetectObjective
from foveate.tasks.detect.planning import measure_image_size, resolve_sizes
from foveate.tasks.detect.settings import DetectSettings

_STANDARDIZER_IMAGE_COUNT = 32
_MIN_USEFUL_AP50 = 0.05
_PRECISION_CHECK_SIZE = 224
_LARGE_IMAGE_QUANTILE = 0.95


def fit_detector(
    training: Dataset, validation: Dataset | None, settings: DetectSettings, trainer: Trainer
) -> tuple[Detector, BoxErrorAnalysis]:
    training, classes = align_boxes_to_images(training), training.classes
    validation = validation and align_boxes_to_images(validation)
    _check_classes(training, validation)
    image_loader = trainer.image_scan.fit_image_loader(training.paths, training.samples)
    settings = _resolve_flips(resolve_sizes(settings, training), training, image_loader, trainer)
    extractor = create_extractor(settings, image_loader, trainer.device)
    settings = _resolve_precision(settings, extractor, training, trainer)
    network = create_network(settings, len(classes), extractor).to(trainer.device)
    window_network = create_window_network(settings, len(classes), extractor)
    time_fraction = TimeFraction.SHORT_FEATURE_EXTRACTION / (2 if window_network else 1)
    data = trainer.prepare_data(training, validation, extractor, settings.training, time_fraction)
    enrollment = Enrollment(classes)
    if isinstance(network.neck, PixelFusionNeck):
        features = _sample_features(data.training, extractor, settings.training.seed)
        network.neck.standardizer.fit(features)
        if window_network:
            window_network.standardizer.fit(features)
        fitter = ClassFitter(extractor, network)
        background = fitter.sample_patches(features, BACKGROUND_PATCH_COUNT)
        enrollment = Enrollment(classes, background.cpu().half())

    generator = training_generator = CandidateGenerator(extractor, network, window_network)
    if window_network:
        stages = GlimpseStages(trainer, settings, generator, classes)
        windows = stages.encode_training_windows(data.training, data.validation)
        training_generator = replace(generator, fixed_windows=windows)
    objective = DetectObjective(settings, training_generator, data.training)
    validation = trainer.time_budget.subsample_validation(
        data.validation, objective.evaluate_dataset
    )
    objective.validation, refit_dataset = validation, data.refit if settings.refit_epochs else None
    is_final = not (refit_dataset or window_network)
    time_fraction = TimeFraction.FINAL_TRAINING if is_final else TimeFraction.TRAINING
    trainer.run_stage(Stage("training", objective, settings.training, time_fraction))

    is_held_out = any(sample.tags for sample in validation.samples)
    if not is_held_out:
        logger.warning(
            "No validation image has an object, so the training images are used instead."
        )
        validation = data.training
    settings = _select_flip_averaging(objective, validation)
    generator = replace(generator, average_flips=settings.uses_flip_tta)
    if window_network:
        stages = GlimpseStages(trainer, settings, generator, classes)
        stages.fit_policy(data.training, validation)
        stages.fit_removal(data.training)
        detect_dataset = DetectorInference(generator, [DEFAULT_RULE]).detect_dataset
        validation = trainer.time_budget.subsample_validation(validation, detect_dataset)
    comparison, detections = _compare_postprocessors(generator, settings, validation, classes)

    if refit_dataset:
        learning_rate = settings.refit_rate_factor * settings.training.learning_rate
        overrides = {"epochs": settings.refit_epochs, "learning_rate": learning_rate}
        objective = DetectObjective(settings, training_generator, refit_dataset)
        refit_settings = settings.training.model_copy(update=overrides)
        trainer.run_refit(objective, refit_settings, len(refit_dataset))
    model = Detector(
        classes=classes,
        settings=settings,
        extractor=extractor,
        network=network,
        class_ids=dict(training.class_ids),
        enrollment=enrollment,
        window_network=window_network,
        training_image_size=measure_image_size(training, _LARGE_IMAGE_QUANTILE),
        nms_comparison=comparison,
    )
    error_analysis = create_error_analysis(
        validation, classes, detections, comparison, model.create_inference()
    )
    return model, replace(error_analysis, is_held_out=is_held_out)


def _check_classes(training: Dataset, validation: Dataset | None) -> None:
    present_classes = {tag for sample in training.samples for tag in sample.tags}
    if absent_classes := [name for name in training.classes if name not in present_classes]:
        classes_text = format_items(absent_classes)
        logger.warning(f"No training image has these classes, so none is learned: {classes_text}.")
    warn_of_validation_only_classes(validation.classes if validation else (), training.classes)


def _resolve_flips(
    settings: DetectSettings, training: Dataset, image_loader: ImageLoader, trainer: Trainer
) -> DetectSettings:
    if not settings.augmentation.mirror:
        return settings
    instances = flip_check.list_instances(training, use_boxes=True)
    sensitive_classes = flip_check.find_flip_sensitive_classes(instances, image_loader, trainer)
    sensitive_classes = [*sensitive_classes, *flip_check.find_position_dependent_classes(training)]
    return settings.with_overrides(
        {"augmentation.mirror": flip_check.decide_flip_augmentation(sensitive_classes)}
    )


def _sample_features(dataset: Dataset, extractor: FeatureExtractor, seed: int) -> torch.Tensor:
    files = sample_files(list_image_files(dataset), _STANDARDIZER_IMAGE_COUNT, seed)
    view = extractor.views[0]
    images = extractor.load_images(files, [view])
    maps = (entry["feature_map"][::3, ::3] for entry in extractor.extract_features(images, view))
    return torch.cat([x.flatten(0, 1).to(extractor.get_backbone().device) for x in maps]).float()


def _resolve_precision(
    settings: DetectSettings, extractor: FeatureExtractor, training: Dataset, trainer: Trainer
) -> DetectSettings:
    # Small squares keep the comparison short, and can be stacked.
    rules = {
        _PRECISION_CHECK_SIZE: ResizeRule("square", _PRECISION_CHECK_SIZE, _PRECISION_CHECK_SIZE)
    }
    backbones = [extractor.get_backbone()] if extractor.is_frozen else []
    squares = FeatureExtractor(extractor.image_loader, rules, backbones, [*map(View, rules)])
    sources = list_labeled_files(training, trainer)
    precision = resolve_precision(settings.backbone.precision, squares, trainer, sources)
    return settings.with_overrides({"backbone.precision": precision})


def _select_flip_averaging(objective: DetectObjective, validation: Dataset) -> DetectSettings:
    settings = objective.settings
    if not settings.uses_flip_tta:
        return settings
    plain_ap, averaged_ap = (
        objective.evaluate_dataset(validation, average_flips).get("AP", 0.0)
        for average_flips in (False, True)
    )
    gain = distributed.broadcast_value(averaged_ap - plain_ap)
    is_selected = gain >= settings.min_flip_gain
    logger.info(
        f"A second pass on the flipped image changes the validation AP by {100 * gain:+.1f} "
        f"points, so it is {'kept' if is_selected else 'omitted'}."
    )
    return settings.with_overrides({"both_ways": is_selected})


def _compare_postprocessors(
    generator: CandidateGenerator,
    settings: DetectSettings,
    dataset: Dataset,
    classes: Sequence[str],
) -> tuple[NmsComparison, list[Survivors]]:
    """Tune the NMS rules, compare all methods, and return the selected method's detections too."""

    def keep_candidates(candidates_by_image: Sequence[Candidates]) -> list[Survivors]:
        return [Survivors(*x[:3], torch.arange(len(x.scores))) for x in candidates_by_image]

    network = generator.network
    removal_network = get_removal_network(network, generator.window_network)
    postprocessors: list[Postprocessor] = [
        keep_candidates,
        *([removal_network] if removal_network else []),
    ]
    inference = DetectorInference(generator, postprocessors)
    (raw_detections, *rescored_detections), _ = inference.detect_dataset(dataset)
    targets = list_targets(dataset, classes)
    # The rules depend only on IoU, which scaling the boxes to the original image has not changed.
    candidates = [Candidates(*detections[:3]).to(network.device) for detections in raw_detections]
    rules, _ = tune_nms_rules(candidates, targets, len(classes))
    detections = {method: suppress_duplicates(rule, candidates) for method, rule in rules.items()}
    if rescored_detections:
        detections["network"] = rescored_detections[0]
    comparison = NmsComparison.select_method(
        rules, detections, targets, len(classes), settings.removal
    )
    if (ap50 := comparison.selected.average_precisions.get("AP50", 0)) < _MIN_USEFUL_AP50:
        logger.warning(f"Validation AP50 is only {ap50:.3f}. Train for longer, or check the boxes.")
    return comparison, detections[comparison.selected_method]
