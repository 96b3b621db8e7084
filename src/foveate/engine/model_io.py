"""A model directory: one versioned JSON file and one safetensors file. Nothing is a pickle."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from pydantic import BaseModel, Field, ValidationError

from foveate.data.image import ImageLoader
from foveate.engine.checkpoint import (
    CheckpointStore,
    TensorGroups,
    flatten_groups,
    unflatten_groups,
)
from foveate.engine.migrations import FORMAT_VERSION, migrate_manifest, migrate_weights
from foveate.engine.training_record import TrainingProgress
from foveate.errors import FoveateError
from foveate.files import check_writable, hold_lock, replace_atomically
from foveate.tables import Metrics

_MANIFEST_FILENAME = "model.json"
_LOCK_FILENAME = ".foveate.lock"


class ModelMetadata(BaseModel, frozen=True):
    """All of a saved model except its tensors. The field names are keys in model.json.

    Attributes:
        preprocessing: The image loader, which converts images to RGB. None for a model that takes
            no images.
        backbone_hashes: The weights hash of each frozen backbone. Frozen weights are not saved.
        history: The metrics of each epoch, by stage.
        validation: The metrics on the validation images, which also selected the best epoch and the
            thresholds.
        fitted: The task's other fitted parameters, such as a logit scale.
    """

    task: str
    classes: tuple[str, ...]
    settings: dict[str, Any]
    preprocessing: ImageLoader | None = None
    backbone_hashes: tuple[str, ...] = ()
    thresholds: dict[str, float] = {}
    history: dict[str, list[Metrics]] = {}
    validation: Metrics = {}
    fitted: dict[str, Any] = {}
    progress: TrainingProgress = TrainingProgress()


class Manifest(ModelMetadata, frozen=True):
    """The content of model.json. `format_version` is that of the file, before any migration."""

    format_version: int
    run_fingerprint: str = ""
    weights_sha256: str = Field(pattern="^[0-9a-f]{64}$")


class SavedModel(NamedTuple):
    metadata: ModelMetadata
    tensors: TensorGroups


def contains_model(directory: Path) -> bool:
    return (directory / _MANIFEST_FILENAME).is_file()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other writers. If it is new and remains empty, remove it on exit."""
    check_writable(directory, directory, "--out")
    is_new = not directory.exists()
    try:
        with hold_lock(directory / _LOCK_FILENAME, directory):
            yield
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def check_output_directory(directory: Path, overwrite: bool = False, resume: bool = False) -> None:
    """Raise if `directory` holds a model or checkpoints, unless `overwrite` or `resume` is set."""
    if overwrite or resume:
        return
    has_checkpoints = bool(CheckpointStore(directory).paths)
    if contains_model(directory):
        remedy = "Choose another --out, or replace it with --overwrite"
        remedy += ", or continue its training with --resume" * has_checkpoints
        raise FoveateError(directory, "already holds a model", remedy)
    if has_checkpoints:
        remedy = "Continue with --resume, or start again with --overwrite"
        raise FoveateError(directory, "holds an unfinished run", remedy)


def write_model(directory: Path, model: SavedModel, run_fingerprint: str = "") -> None:
    """Write `model` to `directory` atomically.

    The weights file is named by its hash and the manifest is written last, so a manifest never
    refers to another model's weights.
    """
    weights = safetensors.torch.save(flatten_groups(model.tensors))
    digest = hashlib.sha256(weights).hexdigest()
    manifest = Manifest(
        **dict(model.metadata),
        format_version=FORMAT_VERSION,
        run_fingerprint=run_fingerprint,
        weights_sha256=digest,
    )
    with replace_atomically(_get_weights_path(directory, digest)) as temporary_path:
        temporary_path.write_bytes(weights)
    with replace_atomically(directory / _MANIFEST_FILENAME) as temporary_path:
        temporary_path.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    for path in directory.glob(f"weights-{'[0-9a-f]' * 12}.safetensors"):
        if path != _get_weights_path(directory, digest):
            path.unlink()


def read_model(directory: Path) -> SavedModel:
    manifest = read_manifest(directory)
    path = _get_weights_path(directory, manifest.weights_sha256)
    if not path.is_file():
        raise create_corrupt_model_error(path, "the file is missing")
    weights = path.read_bytes()
    if hashlib.sha256(weights).hexdigest() != manifest.weights_sha256:
        raise create_corrupt_model_error(path, "the weights are not those that were saved")
    tensors = safetensors.torch.load(weights)
    tensors = migrate_weights(tensors, manifest.task, manifest.format_version)
    fields = {name: getattr(manifest, name) for name in ModelMetadata.model_fields}
    return SavedModel(ModelMetadata(**fields), unflatten_groups(tensors))


def read_manifest(directory: Path) -> Manifest:
    if not contains_model(directory):
        raise _create_no_model_error(directory)
    path = directory / _MANIFEST_FILENAME
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) > FORMAT_VERSION:
            cause = f"has format version {version}, from a later Foveate"
            raise FoveateError(path, cause, "Upgrade Foveate")
        return Manifest.model_validate(migrate_manifest(fields) | {"format_version": version})
    except ValidationError as error:
        first_error = error.errors()[0]
        detail = f"{first_error['loc'][0]}: {first_error['msg']}"
        raise create_corrupt_model_error(path, detail) from error
    except (ValueError, KeyError, TypeError) as error:
        raise create_corrupt_model_error(path, f"not a model's JSON ({error})") from error


def create_corrupt_model_error(path: Path, detail: str) -> FoveateError:
    remedy = "Copy the whole model directory again, or retrain it"
    return FoveateError(path, f"the model is damaged: {detail}", remedy)


def _create_no_model_error(path: Path) -> FoveateError:
    remedy = "Pass the directory that `foveate train` wrote"
    if not path.exists():
        return FoveateError(path, "no such model directory", remedy)
    if path.is_file():
        return FoveateError(path, "a model is a directory, and pickles are never loaded", remedy)
    if CheckpointStore(path).paths:
        return FoveateError(path, "training has not finished", "Finish it with --resume")
    return FoveateError(path, f"not a model, as it has no {_MANIFEST_FILENAME}", remedy)


def _get_weights_path(directory: Path, digest: str) -> Path:
    return directory / f"weights-{digest[:12]}.safetensors"
