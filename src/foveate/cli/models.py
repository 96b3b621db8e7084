"""Loading the MODEL argument, and checking what it supports."""

from pathlib import Path
from typing import TYPE_CHECKING

from foveate.errors import FoveateError

if TYPE_CHECKING:
    from foveate.engine.model import Model
    from foveate.tasks.protocol import SupportsClassification, SupportsEnrollment


def load_model(
    directory: Path,
    device: str | None,
    threshold: float | None,
    target_recall: float | None,
    target_precision: float | None,
) -> "Model":
    """Load a model, and refit its thresholds if a target is given."""
    from foveate import api

    if target_recall is None and target_precision is None:
        return api.load(directory, device=device)
    if threshold is not None:
        cause = "cannot be combined with --target-recall or --target-precision"
        raise FoveateError("--threshold", cause, "Pass only one of these flags")
    model = api.load(directory, device=device)
    return model.with_thresholds(target_recall=target_recall, target_precision=target_precision)


def apply_tiling(model: "Model", directory: Path, tile_size: int | None) -> "Model":
    from foveate.tasks.protocol import SupportsTiling

    if tile_size is None:
        return model
    if not isinstance(model, SupportsTiling):
        raise FoveateError(directory, "does not support tiling", "Remove --tile")
    return model.tiled(tile_size)


def limit_glimpses(model: "Model", directory: Path, max_glimpses: int | None) -> "Model":
    from foveate.tasks.protocol import SupportsGlimpses

    if max_glimpses is None:
        return model
    if not isinstance(model, SupportsGlimpses):
        raise FoveateError(directory, "takes no glimpses", "Remove --max-glimpses")
    return model.with_max_glimpses(max_glimpses)


def require_classifier(
    model: "Model", directory: Path, required_by: str
) -> "SupportsClassification":
    """Return `model` if it is a classifier. `required_by` is the command or flag to report."""
    from foveate.tasks.protocol import SupportsClassification

    if not isinstance(model, SupportsClassification):
        cause = f"is not a classifier, which {required_by} requires"
        raise FoveateError(directory, cause, "Train a classifier with `foveate train classify`")
    return model


def require_enrollment(model: "Model", directory: Path, required_by: str) -> "SupportsEnrollment":
    """Return `model` if it can enroll. `required_by` is the command or flag to report."""
    from foveate.tasks.protocol import SupportsEnrollment

    if not isinstance(model, SupportsEnrollment):
        cause = f"is a {model.task} model and cannot enroll classes, which {required_by} requires"
        raise FoveateError(directory, cause, "Train it again on data with the new classes")
    return model
