"""Evaluating a data set, each of its groups, and the images in it that were not trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from foveate.console import format_items, logger, suppress_output, track_progress
from foveate.data.dataset import Dataset
from foveate.data.groups import get_group_indices
from foveate.data.image_hash_index import ImageHashIndex
from foveate.data.image_scan import ImageScan, scan_dataset
from foveate.engine.error_analysis import ErrorAnalysis
from foveate.errors import FoveateError
from foveate.tables import Evaluation, ExtendedEvaluation, Metrics, Table

_MAX_GROUPS = 200

type Evaluator = Callable[[Dataset], tuple[Evaluation, ErrorAnalysis | None]]


def evaluate_with_subsets(
    dataset: Dataset, evaluate: Evaluator, image_index: ImageHashIndex | None
) -> tuple[Evaluation, ErrorAnalysis | None]:
    """Return the evaluation of `dataset` and of its subsets, and the error analysis."""
    # A data set with a detector's boxes need not have images.
    dataset, scan = (dataset, ImageScan()) if dataset.class_id_map else scan_dataset(dataset)
    full_evaluation, error_analysis = evaluate(dataset)
    unseen_dataset = exclude_training_copies(dataset, scan, image_index)
    overlap_count = None if unseen_dataset is None else len(dataset) - len(unseen_dataset)
    without_overlap = None
    if overlap_count and unseen_dataset:
        without_overlap = _evaluate_subset(unseen_dataset, evaluate)
    readable_count = len(dataset) - len(scan.decoding_errors)
    evaluation = OverlapEvaluation(full_evaluation, readable_count, overlap_count, without_overlap)
    if any(sample.group is not None for sample in dataset.samples):
        return GroupedEvaluation.evaluate_groups(dataset, evaluation, evaluate), error_analysis
    return evaluation, error_analysis


@dataclass(frozen=True)
class GroupedEvaluation(ExtendedEvaluation):
    """An evaluation with the image count and headline metrics of each group, such as a camera."""

    groups: dict[str, Metrics]

    @classmethod
    def evaluate_groups(cls, dataset: Dataset, overall: Evaluation, evaluate: Evaluator) -> Self:
        group_names = [sample.group or "(none)" for sample in dataset.samples]
        index_groups = sorted(get_group_indices(group_names), key=len, reverse=True)
        if len(index_groups) > _MAX_GROUPS:
            logger.info(f"Evaluating the {_MAX_GROUPS} largest of {len(index_groups)} groups.")
        groups: dict[str, Metrics] = {}
        with track_progress("Evaluating groups", len(index_groups[:_MAX_GROUPS])) as advance:
            for indices in index_groups[:_MAX_GROUPS]:
                subset = dataset.with_samples(dataset.samples[index] for index in indices)
                metrics = _get_headline(_evaluate_subset(subset, evaluate))
                groups[group_names[indices[0]]] = {"pictures": len(subset), **metrics}
                advance(1)
        return cls(overall, dict(sorted(groups.items())))

    def to_json(self) -> dict[str, Any]:
        return self.overall.to_json() | {"groups": self.groups}

    def tables(self) -> list[Table]:
        rows = {name: row | {"images": row["pictures"]} for name, row in self.groups.items()}
        table = Table.from_records("By group", "group", rows, ["images", *self.headline()])
        return [*self.overall.tables(), table]


@dataclass(frozen=True)
class OverlapEvaluation(ExtendedEvaluation):
    """An evaluation with the number of images that are copies of training images.

    Attributes:
        train_overlap_count: None for a model that stores no hashes of its training images.
        without_train_overlap: The evaluation without those copies. None if there are no copies, or
            if the remaining images cannot be evaluated.
    """

    evaluated_count: int
    train_overlap_count: int | None
    without_train_overlap: Evaluation | None

    def to_json(self) -> dict[str, Any]:
        unseen_evaluation = self.without_train_overlap
        return self.overall.to_json() | {
            "train_overlap_count": self.train_overlap_count,
            "without_train_overlap": unseen_evaluation and unseen_evaluation.to_json(),
        }

    def tables(self) -> list[Table]:
        if not self.train_overlap_count:
            return self.overall.tables()
        unseen_count = self.evaluated_count - self.train_overlap_count
        unseen_row = {"images": unseen_count, **_get_headline(self.without_train_overlap)}
        overall_row = {"images": self.evaluated_count, **self.headline()}
        title = f"Copies of training images: {self.train_overlap_count}"
        rows = {"all": overall_row, "without the copies": unseen_row}
        return [*self.overall.tables(), Table.from_records(title, "", rows, overall_row)]


def exclude_training_copies(
    dataset: Dataset, scan: ImageScan, image_index: ImageHashIndex | None
) -> Dataset | None:
    """Return `dataset` without the copies of training images, and log a warning that names them.

    Returns None if `image_index`, the hashes of the training images, is None.
    """
    if image_index is None:
        logger.info(
            "This model stores no hashes of its training images, so copies are not detected."
        )
        return None
    rows = list(zip(dataset.samples, image_index.find_copies(dataset.samples, scan), strict=True))
    if names := [sample.path.name for sample, is_copy in rows if is_copy]:
        logger.warning(
            f"{len(names)} of {len(dataset) - len(scan.decoding_errors)} "
            "evaluated images are copies of "
            f"training images, so the overall metrics are optimistic: {format_items(names)}."
        )
    return dataset.with_samples(sample for sample, is_copy in rows if not is_copy)


def _evaluate_subset(subset: Dataset, evaluate: Evaluator) -> Evaluation | None:
    """Return the evaluation of `subset`, or None if it has no label that can be evaluated."""
    try:
        with suppress_output():
            return evaluate(subset)[0]
    except FoveateError:
        return None


def _get_headline(evaluation: Evaluation | None) -> Metrics:
    return dict(evaluation.headline()) if evaluation else {}
