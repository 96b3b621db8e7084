"""Trying glimpses in place of a tagger's single pass."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from foveate import distributed
from foveate.data.dataset import Dataset
from foveate.engine.feature_extractor import list_image_files
from foveate.engine.trainer import Trainer
from foveate.engine.training_data import TrainingData
from foveate.metrics.tagging import compute_mean_ap
from foveate.metrics.thresholds import ThresholdTarget
from foveate.tasks.glimpses.objectives import LabeledImages
from foveate.tasks.glimpses.search import (
    Candidate,
    create_labeled_images,
    search_glimpses,
)
from foveate.tasks.glimpses.training import TrainingOptions
from foveate.tasks.tag.error_analysis import TagErrorAnalysis
from foveate.tasks.tag.model import Tagger, ValidationScores
from foveate.tasks.tag.network import create_predictor, create_window_backbone, get_policy_kind
from foveate.tasks.tag.probe import fit_probe


def fit_glimpses(
    model: Tagger, error_analysis: TagErrorAnalysis, data: TrainingData, trainer: Trainer
) -> tuple[Tagger, TagErrorAnalysis] | None:
    """Return a tagger with glimpses, if it beats `model` on the images of `error_analysis`."""
    settings, validation = model.settings, error_analysis.dataset
    mean_ap = _compute_mean_ap(
        error_analysis.outputs.scores, torch.from_numpy(error_analysis.targets)
    )
    mean_ap = distributed.broadcast_value(mean_ap)
    if not settings.glimpses.should_search(len(validation), data.is_cached, mean_ap):
        return None
    trains_policy = settings.policy.learning_rate > 0
    options = TrainingOptions(settings, settings.glimpses, get_policy_kind(settings), trains_policy)

    def label_images(dataset: Dataset) -> LabeledImages:
        targets = torch.from_numpy(dataset.to_tag_matrix(model.classes))
        groups = [sample.group or sample.path for sample in dataset.samples]
        return create_labeled_images(list_image_files(dataset), targets, groups, options)

    create_backbone = partial(create_window_backbone, settings, trainer.device)
    subsets, image_loader = (
        map(label_images, (data.training, validation)),
        model.extractor.image_loader,
    )
    search = search_glimpses(trainer, options, create_backbone, image_loader, *subsets)
    if not search:
        return None
    row_by_path = {path: row for row, path in enumerate(validation.paths)}
    rows = [row_by_path[file.path] for file in search.validation.files]
    validation = validation.with_samples(validation.samples[row] for row in rows)
    extractor, network = search.glimpse_trainer.extractor, search.glimpse_trainer.network
    outputs = create_predictor(extractor, network).compute_outputs(search.validation.files)
    pixel_count = sum(model.extractor.resize_rules[x.size].size ** 2 for x in model.extractor.views)
    single_pass = Candidate(error_analysis.outputs.scores[rows], pixel_count, "a single pass")
    name = settings.teacher.get_metric_name("mAP")
    if not search.compare_with_baseline(outputs.scores, single_pass, _compute_mean_ap, name):
        return None

    training_paths = {file.path for file in search.training.files}
    training = data.training.with_samples(
        x for x in data.training.samples if x.path in training_paths
    )
    probe = fit_probe(training, extractor)
    error_analysis = TagErrorAnalysis(model.classes, validation, outputs, extractor, probe)
    scores = ValidationScores(outputs.scores.numpy(), error_analysis.targets)
    if data.refit:
        search.refit_network()
    return replace(
        model,
        extractor=extractor,
        network=network,
        class_thresholds=scores.fit_thresholds(model.classes, ThresholdTarget()),
        validation_scores=scores,
        probe=probe,
    ), error_analysis


def _compute_mean_ap(scores: Tensor, targets: Tensor) -> float:
    return compute_mean_ap(scores.numpy(), targets.numpy()) or 0.0
