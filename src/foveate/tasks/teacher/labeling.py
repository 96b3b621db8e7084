"""Adding model-labeled images to a training set, before the task's usual training."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from foveate import distributed
from foveate.console import format_items, logger
from foveate.data.checks.validation import shuffle_paths
from foveate.data.dataset import UNKNOWN_TAG, Dataset, Sample
from foveate.data.image_hash_index import ImageHashIndex
from foveate.data.image_scan import ImageScan, scan_images
from foveate.data.inputs import TrainingSplits
from foveate.engine.feature_extractor import ImageFile
from foveate.engine.time_budget import TimeFraction
from foveate.engine.trainer import Trainer
from foveate.errors import FoveateError
from foveate.tasks.teacher.correction import correct_logits
from foveate.tasks.teacher.rule import LabelingRule
from foveate.tasks.teacher.scoring import Teacher, TeacherExtractor


def add_model_labels(
    splits: TrainingSplits, unlabeled: Dataset, rule: LabelingRule[Any], trainer: Trainer
) -> TrainingSplits:
    """Return `splits` with the images of `unlabeled` that the teacher labels with confidence.

    An image that the user has labeled, in any split, never gets a model's label.
    """
    rule.check_dataset(splits.training)
    training, settings = splits.training, rule.settings
    validation_samples = splits.validation.samples if splits.validation else ()
    user_samples = splits.dataset.samples + validation_samples
    paths = shuffle_paths([splits.dataset.with_samples(user_samples), unlabeled]).paths
    scan = scan_images(paths, trainer.allocate_deadline(TimeFraction.IMAGE_SCAN))
    samples = _list_new_samples(unlabeled, user_samples, scan)
    user_labeled_index = ImageHashIndex.from_samples([*training.samples, *validation_samples], scan)
    trainer.training_record = replace(
        trainer.training_record, user_labeled_index=user_labeled_index
    )

    image_loader = scan.fit_image_loader(training.paths + unlabeled.paths)
    extractor = TeacherExtractor(settings, image_loader, trainer.device)
    descriptions = {name.casefold(): text for name, text in dict(settings.classes).items()}
    texts = [descriptions.get(x.casefold()) or x.replace("_", " ") for x in training.classes]
    targets = _compute_targets(Teacher(extractor, rule, texts), samples, training, scan, trainer)
    omitted_paths = set(unlabeled.paths).difference(scan.digests, scan.decoding_errors)
    omitted_paths.update(sample.path for sample in samples[len(targets) :])
    if omitted_paths:
        trainer.report_omitted_images(len(targets), len(targets) + len(omitted_paths))

    labeled_samples = [
        _apply_targets(sample, row, training.classes)
        for sample, row in zip(samples, targets, strict=False)
        if (row != UNKNOWN_TAG).any()
    ]
    counts = zip(training.classes, (targets == 1).sum(0).tolist(), strict=True)
    logger.info(
        f"{settings.name} labeled {len(labeled_samples)} of {len(targets)} images with confidence: "
        f"{format_items([f'{name} {count}' for name, count in counts], 30)}."
    )
    if not (training or (targets == 1).any()):
        remedy = "Describe the classes in plain English, or lower teacher.min_probability"
        raise FoveateError(unlabeled.source, "the teacher finds none of the classes", remedy)
    # The trainer checks every image of `dataset`, and counts the others as omitted for time.
    omitted_paths.update(sample.path for sample in user_samples)
    new_samples = {x.path: x for x in (*unlabeled.samples, *labeled_samples)}.values()
    all_samples = [
        *splits.dataset.samples,
        *(x for x in new_samples if x.path not in omitted_paths),
    ]
    return splits._replace(
        dataset=splits.dataset.with_samples(all_samples),
        training=training.with_samples([*training.samples, *labeled_samples]),
    )


def _list_new_samples(
    unlabeled: Dataset, user_samples: Sequence[Sample], scan: ImageScan
) -> list[Sample]:
    """Return the readable samples that are no copies of `user_samples`, in the scan's order."""
    samples_by_path = {sample.path: sample for sample in unlabeled.samples}
    samples = [samples_by_path[path] for path in scan.digests if path in samples_by_path]
    is_copy = ImageHashIndex.from_samples(user_samples, scan).find_copies(samples, scan)
    if is_copy.any():
        logger.info(f"{is_copy.sum()} images already have your labels, and get no others.")
    if is_copy.all():
        remedy = "Pass a directory with images that DATA and --val do not label"
        raise FoveateError(unlabeled.source, "has no readable image without labels", remedy)
    return list(compress(samples, ~is_copy))


def _compute_targets(
    teacher: Teacher, samples: Sequence[Sample], labeled: Dataset, scan: ImageScan, trainer: Trainer
) -> Tensor:
    """Return the targets of as many of `samples` as the time limit allows."""
    rule, paths = teacher.rule, shuffle_paths([labeled]).paths
    files = [ImageFile(sample.path, scan.digests[sample.path]) for sample in samples]
    deadline = trainer.allocate_deadline(TimeFraction.SHORT_FEATURE_EXTRACTION)
    logits, embeddings = output = teacher.score_files(files, deadline)
    if files := [ImageFile(path, scan.digests[path]) for path in paths if path in scan.digests]:
        deadline = trainer.allocate_deadline(TimeFraction.AUXILIARY)
        labeled_output = teacher.score_files(files[: rule.settings.max_correction_images], deadline)
        samples_by_path = {sample.path: sample for sample in labeled.samples}
        scored_files = files[: len(labeled_output.logits)]
        labeled = labeled.with_samples(samples_by_path[file.path] for file in scored_files)
        targets = torch.from_numpy(labeled.to_tag_matrix(labeled.classes))
        logits = correct_logits(output, labeled_output, targets, rule)
    return distributed.broadcast_value(rule.assign_targets(logits, embeddings))


def _apply_targets(sample: Sample, targets: Tensor, classes: Sequence[str]) -> Sample:
    tags, unknown_tags = (
        frozenset(compress(classes, (targets == value).tolist())) for value in (1, UNKNOWN_TAG)
    )
    return replace(sample, tags=tags, unknown_tags=unknown_tags)
