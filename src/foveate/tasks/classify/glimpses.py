"""Trying glimpses at several windows in place of a classifier's one salient window."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from foveate import distributed
from foveate.engine.feature_extractor import ImageFile
from foveate.engine.trainer import Trainer
from foveate.tasks.classify.calibration import CalibrationSet
from foveate.tasks.classify.examples import Example, encode_labels, list_classes
from foveate.tasks.classify.extractor import create_extractor
from foveate.tasks.classify.network import create_glimpse_classifier
from foveate.tasks.classify.plan import hold_out_images, is_episodic
from foveate.tasks.classify.stages import ClassifierStages
from foveate.tasks.glimpses.objectives import LabeledImages
from foveate.tasks.glimpses.search import Candidate, create_labeled_images, search_glimpses
from foveate.tasks.glimpses.training import TrainingOptions


def fit_glimpses(
    baseline: ClassifierStages, calibration_set: CalibrationSet, trainer: Trainer
) -> tuple[ClassifierStages, CalibrationSet] | None:
    """Return a classifier with glimpses, if it beats `baseline` on that one's held-out examples.

    Boxes are cropped already, and many small classes have too little evidence to train a policy.
    """
    settings, examples = baseline.settings, baseline.examples
    validation = list(calibration_set.examples)
    if 2 * len({*validation} & {*examples}) > len(examples):  # They were cross-validated.
        fraction, generator = settings.training.validation_share, Random(settings.training.seed)
        _, validation = hold_out_images(validation, fraction, generator)
    held_out_groups = {example.group for example in {*validation} & {*examples}}
    training = [example for example in examples if example.group not in held_out_groups]
    classes = list_classes(training, baseline.classes)
    validation = [example for example in validation if example.class_name in classes]
    is_few_shot = is_episodic(examples, settings) and settings.glimpses.mode != "always"
    is_supported = baseline.extractor.is_frozen and len(classes) > 1 and not is_few_shot
    is_supported &= not any(example.box for example in examples)
    is_correct = [x.class_name == name for x, name, _ in calibration_set.list_predictions(1.0)]
    accuracy = distributed.broadcast_value(sum(is_correct) / max(len(is_correct), 1))
    if not settings.glimpses.should_search(len(validation), is_supported, accuracy):
        return None
    policy = settings.policy
    options = TrainingOptions(settings, settings.glimpses, policy.kind, policy.learning_rate > 0)

    def label_images(subset: Sequence[Example]) -> LabeledImages:
        files = [ImageFile(example.path, example.file_digest) for example in subset]
        targets = torch.eye(len(classes), dtype=torch.int8)[encode_labels(subset, classes)]
        return create_labeled_images(files, targets, [x.group for x in subset], options)

    def get_scores(predictions: CalibrationSet) -> Tensor:
        names = {example.path: name for example, name, _ in predictions.list_predictions(1.0)}
        return torch.tensor([[names.get(x.path) == name for name in classes] for x in files])

    split_backbone, image_loader = baseline.network.backbone, baseline.extractor.image_loader
    subsets = map(label_images, (training, validation))
    search = search_glimpses(
        trainer, options, lambda: split_backbone.backbone, image_loader, *subsets
    )
    if not search:
        return None
    network = create_glimpse_classifier(settings, split_backbone, search.glimpse_trainer.network)
    extractor, files = create_extractor(network, settings, image_loader), search.validation.files
    # The metric is selected on a sample. Only a selected classifier embeds every example.
    paths = {file.path for file in (*search.training.files, *files)}
    training, validation = (
        [x for x in subset if x.path in paths] for subset in (training, validation)
    )
    stages = ClassifierStages(extractor, baseline.classes, training, trainer)
    predictions = stages.whiten_metric(validation)
    if len(stages.row_by_example) < len({*training, *validation}):
        return None  # The time limit has expired, and the baseline is complete.
    attention, [size] = settings.attention, settings.backbone.sizes
    pixel_count = attention.glance_size**2 + attention.steps * size**2
    baseline_candidate = Candidate(get_scores(calibration_set), pixel_count, "the salient window")
    if not search.compare_with_baseline(
        get_scores(predictions),
        baseline_candidate,
        _compute_accuracy,
        settings.teacher.get_metric_name("accuracy"),
    ):
        return None
    stages = ClassifierStages(extractor, baseline.classes, examples, trainer)
    stages.embed_examples([])
    is_complete = len(stages.row_by_example) == len({*examples})
    return (stages, predictions) if is_complete else None


def _compute_accuracy(scores: Tensor, targets: Tensor) -> float:
    """A row of zero `scores` has no prediction, and counts as an error."""
    is_correct = (scores.float().argmax(1) == targets.argmax(1)) & scores.any(1)
    return float(is_correct.float().mean())
