"""The arguments of `enroll`, which have the same meaning for every task."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from foveate.console import format_items, logger
from foveate.data.dataset import Dataset
from foveate.data.image_hash_index import ImageHashIndex
from foveate.data.image_scan import scan_dataset
from foveate.data.read import LabeledData, open_dataset
from foveate.data.splits import select_enrollment_split
from foveate.engine.training_record import TrainingRecord
from foveate.errors import FoveateError


def list_removed_classes(classes: Sequence[str], remove: Iterable[str], replace: bool) -> list[str]:
    """Return the names in `remove`, or all of the model's `classes` if `replace` is set."""
    names = [remove] if isinstance(remove, str) else list(remove)
    if unknown_classes := [name for name in names if name not in classes]:
        cause = f"not among the model's classes ({format_items(classes)})"
        raise FoveateError(format_items(unknown_classes), cause, "Check the spelling")
    return list(classes) if replace else names


def read_enrollment_data(
    data: LabeledData, split: str | None, record: TrainingRecord, **read_options: Any
) -> tuple[Dataset, TrainingRecord]:
    """Return the samples with their `digests`, and `record` with the hashes of their images."""
    dataset = select_enrollment_split(open_dataset(data, **read_options), split)
    dataset, scan = scan_dataset(dataset)
    return dataset, record.with_image_index(ImageHashIndex.from_samples(dataset.samples, scan))


def check_remaining_classes(classes: Sequence[str]) -> None:
    if not classes:
        raise FoveateError("enrollment", "would leave no class", "Pass images of some classes")


def list_new_classes(dataset: Dataset, model_classes: Collection[str]) -> list[str]:
    """Return the classes that some image of `dataset` has, except `model_classes`."""
    present_classes = {name for sample in dataset.samples for name in sample.tags}
    known_classes = [name for name in dataset.classes if name in present_classes & {*model_classes}]
    other_classes = [name for name in dataset.classes if name not in model_classes]
    if not (new_classes := [name for name in other_classes if name in present_classes]):
        if not known_classes:
            raise FoveateError(dataset.source, "no image has a label", "Label some images")
        cause = f"has only classes that the model has already ({format_items(known_classes)})"
        remedy = "Use another name, or replace a class by passing it to `enroll --remove` too"
        raise FoveateError(dataset.source, cause, remedy)
    if known_classes:
        logger.warning(
            "The model has these classes already, and they are unchanged: "
            f"{format_items(known_classes)}. To replace one, pass it to --remove too."
        )
    if absent_classes := [name for name in other_classes if name not in present_classes]:
        classes_text = format_items(absent_classes)
        logger.warning(f"No image has these classes, which are skipped: {classes_text}.")
    return new_classes
