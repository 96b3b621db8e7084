"""Training a classifier: the training stages, calibration, and enrollment of every example."""

from pathlib import Path

from torch import Tensor

from foveate.console import format_items, logger
from foveate.data.dataset import Dataset
from foveate.engine.class_checks import warn_of_validation_only_classes
from foveate.engine.flip_check import (
    Instance,
    decide_flip_augmentation,
    find_flip_sensitive_classes,
)
from foveate.engine.model_io import read_model
from foveate.engine.precision import resolve_precision
from foveate.engine.trainer import Trainer
from foveate.errors import FoveateError
from foveate.tasks.classify.enrollment import Enrollment
from foveate.tasks.classify.error_analysis import ClassifyErrorAnalysis
from foveate.tasks.classify.examples import Example, list_classes, list_examples
from foveate.tasks.classify.extractor import ClassifierExtractor
from foveate.tasks.classify.gallery import Gallery
from foveate.tasks.classify.glimpses import fit_glimpses
from foveate.tasks.classify.model import Classifier
from foveate.tasks.classify.network import create_network
from foveate.tasks.classify.plan import TrainingPlan, create_plan
from foveate.tasks.classify.settings import ClassifySettings
from foveate.tasks.classify.stages import ClassifierStages


def fit_classifier(
    training: Dataset, validation: Dataset | None, settings: ClassifySettings, trainer: Trainer
) -> tuple[Classifier, ClassifyErrorAnalysis | None]:
    examples = list_examples(training, trainer.image_scan.digests)
    digests = trainer.image_scan.digests
    validation_examples = list_examples(validation, digests) if validation else []
    validation_examples = _remove_training_duplicates(validation_examples, examples)
    classes = list_classes(examples, training.classes)
    all_classes = list_classes([*examples, *validation_examples], classes)
    if empty_classes := [name for name in training.classes if name not in all_classes]:
        classes_text = format_items(empty_classes)
        logger.warning(f"These classes have no training example, and are skipped: {classes_text}.")
    plan = _select_plan(examples, validation_examples, settings)
    if settings.backbone.tune and not plan:
        remedy = "Pass more images of each class, or leave the backbone frozen"
        raise FoveateError(training.source, "is too small to tune a backbone on", remedy)
    held_out = (
        plan.validation if plan else [x for x in validation_examples if x.class_name in classes]
    )
    if trainer.training_record.user_labeled_index and {*held_out}.isdisjoint(validation_examples):
        # Validation data with too few examples is replaced by model-labeled images.
        settings = settings.with_overrides({"teacher.measures_agreement": True})
    used_classes = {
        *classes,
        *(list_classes([*plan.reward_examples, *plan.validation]) if plan else ()),
    }
    warn_of_validation_only_classes(list_classes(validation_examples), [*used_classes])

    network = create_network(settings, len(classes)).to(trainer.device)
    image_loader = trainer.image_scan.fit_image_loader(training.paths, training.samples)
    extractor = ClassifierExtractor(network, settings, image_loader)
    if settings.start_from:
        _load_initial_weights(extractor, classes, Path(settings.start_from))
    labeled_examples = [(x, frozenset({x.class_name})) for x in validation_examples or examples]
    precision = resolve_precision(settings.backbone.precision, extractor, trainer, labeled_examples)
    allows_flips = settings.augmentation.mirror and _check_flips(extractor, examples, trainer)
    settings = extractor.settings = settings.with_overrides(
        {"backbone.precision": precision, "augmentation.mirror": allows_flips}
    )

    stages = ClassifierStages(extractor, all_classes, examples, trainer)
    if plan:
        logger.info(str(plan))
        calibration_set = stages.train_network(plan)
    else:
        logger.info(
            f"{len(examples)} examples of {len(classes)} classes are too few for episodic or plain "
            "training. The policy stays untrained, and each class is its whitened mean."
        )
        validation_examples = [x for x in validation_examples if x.class_name in used_classes]
        calibration_set = stages.whiten_metric(validation_examples)
    if result := fit_glimpses(stages, calibration_set, trainer):
        stages, calibration_set = result
        extractor, network = stages.extractor, stages.network
    empty_enrollment = Enrollment(Gallery.create_empty(network.embedding_dim, network.device))
    embedded_examples = stages.get_embedded_examples(examples)
    enrollment = empty_enrollment.add_examples(
        extractor, classes, *embedded_examples, calibration_set
    )
    predictions = calibration_set.list_predictions(enrollment.logit_scale)
    error_analysis = (
        ClassifyErrorAnalysis(extractor, enrollment.gallery, predictions) if predictions else None
    )
    return Classifier.from_enrollment(extractor, enrollment, settings.known_share), error_analysis


def _load_initial_weights(
    extractor: ClassifierExtractor, classes: tuple[str, ...], directory: Path
) -> None:
    (metadata, tensors), network = read_model(directory), extractor.network
    if (seed := metadata.settings["training"]["seed"]) != extractor.settings.training.seed:
        cause = "has another seed, so it may have trained on the images that this run holds out"
        raise FoveateError(directory, cause, f"Pass --seed {seed}")
    weights = dict(tensors.get("network", {}))
    if extractor.settings.learner == "linear" and metadata.classes != classes:
        weights |= network.learner.state_dict(prefix="learner.")
    try:
        network.trainable_modules.load_state_dict(weights)
    except RuntimeError as error:
        remedy = "Set start_from to a classifier with the same tuned backbone, size and learner"
        raise FoveateError(directory, "has another network", remedy) from error


def _check_flips(extractor: ClassifierExtractor, examples: list[Example], trainer: Trainer) -> bool:
    """Return whether flips preserve the labels. Only a tuned backbone is augmented."""
    backbone = extractor.network.backbone

    def embed_images(images: Tensor) -> Tensor:
        return backbone.back(backbone.front(images.permute(0, 3, 1, 2)))

    if not extractor.network.is_backbone_trainable:
        return True
    instances = [Instance(*example[:4]) for example in examples]
    image_loader = extractor.image_loader
    return decide_flip_augmentation(
        find_flip_sensitive_classes(instances, image_loader, trainer, embed_images, extractor.size)
    )


def _select_plan(
    examples: list[Example], validation_examples: list[Example], settings: ClassifySettings
) -> TrainingPlan | None:
    """Return a trainable plan, or None. `validation_examples` are ignored if they are too few."""
    if len(examples) < settings.policy.examples and not settings.backbone.tune:
        return None
    plans = (create_plan(examples, x, settings) for x in (validation_examples, []))
    return next((plan for plan in plans if plan.is_trainable(settings.episodes.shot)), None)


def _remove_training_duplicates(
    validation: list[Example], training: list[Example]
) -> list[Example]:
    digests = {example.digest for example in training}
    if names := [example.path.name for example in validation if example.digest in digests]:
        logger.warning(f"Copies of training images are not validated on: {format_items(names)}.")
    return [example for example in validation if example.digest not in digests]
