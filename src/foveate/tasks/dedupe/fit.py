"""Training a deduper: tune the classical rules, train the network, and select the best method."""

from collections import defaultdict

from foveate.console import logger
from foveate.data.dataset import Dataset
from foveate.data.image import ImageLoader
from foveate.data.splits import select_holdout_indices
from foveate.engine.flip_check import (
    decide_flip_augmentation,
    find_common_sign,
    find_position_dependent_classes,
)
from foveate.engine.time_budget import TimeFraction
from foveate.engine.trainer import Trainer
from foveate.engine.training_loop import Stage
from foveate.errors import FoveateError
from foveate.nn import DuplicateRemoval
from foveate.ops.boxes import compute_iou
from foveate.tasks.boxes.error_analysis import BoxErrorAnalysis
from foveate.tasks.boxes.nms_comparison import NmsComparison
from foveate.tasks.boxes.nms_tuning import tune_nms_rules
from foveate.tasks.boxes.postprocessing import suppress_duplicates
from foveate.tasks.dedupe.checks import check_against_targets
from foveate.tasks.dedupe.dataset import CandidateDataset
from foveate.tasks.dedupe.model import Deduper
from foveate.tasks.dedupe.objective import DedupeObjective
from foveate.tasks.dedupe.settings import DedupeSettings

_MIN_IMAGE_COUNT = 3
_MAX_FLIP_CHECK_IMAGES, _MIN_DUPLICATE_IOU = 1000, 0.3


def fit_deduper(
    training: Dataset, validation: Dataset | None, settings: DedupeSettings, trainer: Trainer
) -> tuple[Deduper, BoxErrorAnalysis]:
    classes = tuple(dict.fromkeys(training.classes + (validation.classes if validation else ())))
    if settings.backbone.tune:
        raise FoveateError("setting backbone.tune", "dedupe only reads features", "Set it to false")
    extractor = settings.create_extractor(ImageLoader(), trainer.device)
    if not extractor and training.paths[0].is_file():
        logger.info("The images are not used. Add --set appearance=true to use their features too.")
    dataset = CandidateDataset.from_dataset(training, classes, extractor)
    check_against_targets(dataset, training.source)
    if len(dataset) < _MIN_IMAGE_COUNT:
        cause = f"has {len(dataset)} training images, which leaves none to compare the methods on"
        raise FoveateError(training.source, cause, "Pass a few dozen or more")
    if validation and (held_out_dataset := _load_validation(validation, dataset)):
        folds = [(dataset, held_out_dataset)]
    else:
        folds, held_out_dataset = _split_into_folds(dataset, training, settings)
    is_cross_validated = len(folds) > 1
    final_dataset = dataset if is_cross_validated else folds[0][0]

    logger.info("Tuning NMS, Soft-NMS and box voting.")
    rules, initial_rule = tune_nms_rules(
        final_dataset.candidates, final_dataset.targets, len(classes)
    )
    if settings.jitter and settings.flip_probability:
        asymmetric_classes = find_position_dependent_classes(training)
        asymmetric_classes += _find_one_sided_classes(dataset)
        if not decide_flip_augmentation(asymmetric_classes):
            settings = settings.with_overrides({"flip_probability": 0.0})

    def train_network(
        name: str, subset: CandidateDataset, validation: CandidateDataset | None, stage_count: int
    ) -> DuplicateRemoval:
        logger.info(f"{name.capitalize()} on {len(subset)} images.")
        objective = DedupeObjective(settings, initial_rule, subset, validation).to(trainer.device)
        time_fraction = TimeFraction.TRAINING / stage_count
        trainer.run_stage(Stage(name, objective, settings.training, time_fraction))
        return objective.network

    survivors_by_method = {
        name: suppress_duplicates(rule, held_out_dataset.candidates) for name, rule in rules.items()
    }
    network = None
    for index, (subset, fold) in enumerate(folds):
        if settings.removal.method not in ("best", "network"):
            break
        if is_cross_validated:  # Selecting an epoch on so few images would bias the comparison.
            network = train_network(f"trial {index + 1}", subset, None, len(folds) - index + 1)
        else:
            network = train_network("training", subset, fold, 1)
        inputs = fold.load_inputs(trainer.device)
        survivors_by_method.setdefault("network", []).extend(suppress_duplicates(network, inputs))
    comparison = NmsComparison.select_method(
        rules, survivors_by_method, held_out_dataset.targets, len(classes), settings.removal
    )
    if comparison.selected.rule:
        network = extractor = None
    elif is_cross_validated:
        network = train_network("training", dataset, None, 1)
    assert training.class_id_map
    model = Deduper(
        classes=classes,
        class_id_map=training.class_id_map,
        settings=settings,
        extractor=extractor,
        nms_comparison=comparison,
        initial_rule=initial_rule,
        network=network,
    )
    survivors = survivors_by_method[comparison.selected_method]
    return model, held_out_dataset.create_error_analysis(survivors, comparison)


def _load_validation(validation: Dataset, training: CandidateDataset) -> CandidateDataset | None:
    dataset = CandidateDataset.from_dataset(validation, training.classes, training.extractor)
    if not (dataset.has_candidates and dataset.has_targets):
        logger.info(
            "The validation images lack candidates or boxes, so training images are held out."
        )
        return None
    check_against_targets(dataset, validation.source)
    return dataset


def _split_into_folds(
    dataset: CandidateDataset, source_dataset: Dataset, settings: DedupeSettings
) -> tuple[list[tuple[CandidateDataset, CandidateDataset]], CandidateDataset]:
    """Return the (training, held-out) pair of each fold, and the union of the held-out images."""
    group_by_path = {sample.path: sample.group for sample in source_dataset.samples}
    is_small = len(dataset) <= settings.training.small_set
    fractions = [max(settings.training.validation_share, 1 / len(dataset))]
    if is_small:  # A fold takes a fraction of the remaining images, and the last takes the rest.
        fractions = [1 / n for n in range(min(settings.fold_count, len(dataset)), 1, -1)]
    folds, remaining_indices = [], list(range(len(dataset)))
    for fraction in fractions:
        groups = [group_by_path[dataset.files[index].path] for index in remaining_indices]
        rows = select_holdout_indices([()] * len(groups), groups, fraction, settings.training.seed)
        if rows:
            folds.append([remaining_indices[row] for row in sorted(rows)])
            remaining_indices = [x for row, x in enumerate(remaining_indices) if row not in rows]
    if not folds:
        cause, remedy = "has no group that can be held out", "Group by something finer"
        raise FoveateError(source_dataset.source, cause, remedy)
    folds += [remaining_indices] * is_small
    select_images, all_indices = dataset.select_images, set(range(len(dataset)))
    pairs = [(select_images(sorted(all_indices - {*fold})), select_images(fold)) for fold in folds]
    return pairs, select_images([index for fold in folds for index in fold])


def _find_one_sided_classes(dataset: CandidateDataset) -> list[str]:
    """Return the classes whose duplicates lie on one side of the ground truth."""
    offsets = defaultdict(list)
    for candidates, targets in zip(
        dataset.candidates[:_MAX_FLIP_CHECK_IMAGES], dataset.targets, strict=False
    ):
        is_near = compute_iou(targets.boxes, candidates.boxes) > _MIN_DUPLICATE_IOU
        is_near &= targets.labels[:, None] == candidates.labels
        shifts = candidates.boxes[:, ::2].mean(1) - targets.boxes[:, ::2].mean(1, keepdim=True)
        totals = (shifts * is_near).sum(1).tolist()
        for label, total in zip(targets.labels.tolist(), totals, strict=True):
            offsets[dataset.classes[label]].append(total)
    return [name for name, values in offsets.items() if find_common_sign(values)]
