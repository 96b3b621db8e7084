"""Checking that a directory's model or checkpoints came from the current data and settings."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from foveate import distributed
from foveate.data.checks.validation import shuffle_paths
from foveate.data.dataset import Dataset, Sample
from foveate.data.parallel import map_in_threads
from foveate.engine.checkpoint import RESTART_REMEDY, CheckpointStore
from foveate.engine.migrations import FORMAT_1_DEFAULTS
from foveate.engine.model_io import Manifest, contains_model, read_manifest
from foveate.engine.settings import TaskSettings
from foveate.errors import FoveateError
from foveate.files import hash_file

_FILES_PER_DEADLINE_CHECK = 32


@dataclass(frozen=True)
class RunFingerprint:
    """Identifies the inputs of a training run. No digest changes when the data is moved.

    Attributes:
        metadata_digest: Covers the settings, the labels, and the names and sizes of the files.
        paths: The training and validation images, in the order in which a run reads them.
    """

    metadata_digest: str
    paths: Sequence[Path]
    settings: TaskSettings
    splits: Sequence[Dataset]

    @classmethod
    def from_inputs(cls, settings: TaskSettings, *datasets: Dataset | None) -> Self:
        splits = list(filter(None, datasets))
        paths = shuffle_paths(splits).paths if settings.reads_images else []
        return cls(_hash_metadata(settings.model_dump(), splits), paths, settings, splits)

    def compute_serialized_digest(self, known_digests: Mapping[Path, str], deadline: float) -> str:
        """Return `metadata_digest:file_count:content_digest`, for the first `file_count` paths.

        The paths include all of `known_digests`. Further files are hashed until `deadline`.
        """
        remaining_known_count = len(known_digests.keys() & set(self.paths))
        digests: list[str | None] = []
        for batch in batched(self.paths, _FILES_PER_DEADLINE_CHECK):
            if not remaining_known_count and distributed.is_past_deadline(deadline):
                break
            digests += (known_digests.get(path) or hash_file(path) for path in batch)
            remaining_known_count -= sum(path in known_digests for path in batch)
        return f"{self.metadata_digest}:{len(digests)}:{_combine_digests(digests)}"

    def matches_serialized(self, serialized: str) -> bool:
        """Return whether `serialized` matches, after rehashing the files that it covers.

        A fingerprint of model format 1 covers no file contents.
        """
        metadata_digest, *content_fields = serialized.split(":")
        if metadata_digest != self.metadata_digest or not content_fields:
            return metadata_digest == self.metadata_digest
        file_count, content_digest = content_fields
        paths = self.paths[: int(file_count)]
        return content_digest == _combine_digests(map_in_threads(hash_file, paths))

    def matches_manifest(self, manifest: Manifest) -> bool:
        """Return whether the model of `manifest` was trained with this run's inputs.

        Format 1 hashed only the settings that existed then, so newer settings must have their
        default values. A setting at its default also matches the default of format 1.
        """
        if manifest.format_version > 1:
            return self.matches_serialized(manifest.run_fingerprint)
        defaults = type(self.settings)()
        earlier_defaults = {
            name: value
            for name, value in FORMAT_1_DEFAULTS.get(manifest.task, {}).items()
            if attrgetter(name)(self.settings) == attrgetter(name)(defaults)
        }
        for settings in (self.settings, self.settings.with_overrides(earlier_defaults)):
            values = _select_keys(settings.model_dump(), manifest.settings)
            has_same_digest = _hash_metadata(values, self.splits) == manifest.run_fingerprint
            if has_same_digest and settings.model_validate(values) == settings:
                return True
        return False


def prepare_resume(directory: Path, fingerprint: RunFingerprint, overwrite: bool) -> bool:
    """Return whether `--resume` has to train. Raise if the stored run had different inputs."""
    checkpoints, has_model = CheckpointStore(directory), contains_model(directory)
    if fingerprints := checkpoints.read_run_fingerprints():
        if all(map(fingerprint.matches_serialized, fingerprints)):
            return True
        if overwrite and has_model and read_manifest(directory).run_fingerprint in fingerprints:
            checkpoints.delete_all()  # Their undertrained model is being replaced.
            return True
        remedy = f"Resume with the inputs that it started with. {RESTART_REMEDY}"
        raise FoveateError(directory, "was started with other data or settings", remedy)
    if not has_model:
        return True
    try:
        manifest = read_manifest(directory)
        if not fingerprint.matches_manifest(manifest):
            remedy = "Choose another --out, or replace it with --overwrite"
            raise FoveateError(directory, "holds a model made with other data or settings", remedy)
    except FoveateError:
        if overwrite:
            return True
        raise
    return not manifest.progress.is_complete


def _hash_metadata(settings: Mapping[str, Any], splits: Sequence[Dataset]) -> str:
    digest = hashlib.sha256(TypeAdapter(Any).dump_json(settings))
    for split in splits:
        digest.update(ascii(split.classes).encode())
        for sample in split.samples:
            digest.update(_describe_sample(sample).encode())
            for array in sample.candidates or ():
                digest.update(array.tobytes())
    return digest.hexdigest()


def _select_keys(values: Any, template: Any) -> Any:
    """Return the nested dict `values` with only the keys of `template`, in that order."""
    if not (isinstance(values, dict) and isinstance(template, dict)):
        return values
    return {key: _select_keys(values[key], x) for key, x in template.items() if key in values}


def _combine_digests(digests: Iterable[str | None]) -> str:
    return hashlib.sha256(",".join(digest or "" for digest in digests).encode()).hexdigest()


def _describe_sample(sample: Sample) -> str:
    """Return the text that is hashed for `sample`.

    Saved models store that hash, so the text must not change when a field is renamed.
    """
    file_size = None
    with suppress(OSError):
        file_size = sample.path.stat().st_size
    labels = sorted(sample.tags), sorted(sample.unknown_tags), sample.boxes
    text = ascii((sample.path.name, file_size, *labels, sample.group))
    return text.replace("Box(class_name=", "Box(name=").replace(", xyxy=", ", corners=")
