"""Checks that validation and evaluation data have the model's classes."""

from collections.abc import Sequence

from foveate.console import format_items, logger
from foveate.data.dataset import Dataset
from foveate.errors import FoveateError


def warn_of_validation_only_classes(
    validation_classes: Sequence[str], model_classes: Sequence[str]
) -> None:
    if names := format_items(sorted(set(validation_classes) - set(model_classes))):
        logger.warning(f"These classes are only in the validation data, and are ignored: {names}.")


def check_evaluated_classes(dataset: Dataset, model_classes: Sequence[str]) -> None:
    if not set(model_classes) & set(dataset.classes):
        cause = f"has none of the model's classes ({format_items(model_classes)})"
        raise FoveateError(dataset.source, cause, "Use labels with the same class names")
    if names := format_items(sorted(set(dataset.classes) - set(model_classes))):
        logger.warning(f"These classes are not in the model, so they are not evaluated: {names}.")
