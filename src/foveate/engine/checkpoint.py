"""The state of an unfinished run: one atomically replaced safetensors file for each stage."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from foveate import distributed
from foveate.errors import FoveateError
from foveate.files import TEMPORARY_FILE_GLOB, replace_atomically
from foveate.tables import Metrics

RESTART_REMEDY = "To start again, pass --overwrite without --resume"

TensorGroups = dict[str, dict[str, Tensor]]
"""State dicts by name. A safetensors file holds each tensor under `group/key`."""


def flatten_groups(groups: TensorGroups) -> dict[str, Tensor]:
    return {
        f"{group}/{key}": tensor.contiguous()
        for group, tensors in groups.items()
        for key, tensor in tensors.items()
    }


def unflatten_groups(tensors: Mapping[str, Tensor]) -> TensorGroups:
    groups: TensorGroups = {}
    for flat_key, tensor in tensors.items():
        group, _, key = flat_key.partition("/")
        groups.setdefault(group, {})[key] = tensor
    return groups


@dataclass
class Checkpoint:
    """The training state of one stage.

    Attributes:
        fingerprint: Identifies the stage's settings and examples, and the stages before it.
        is_time_limited: Whether the run had a time limit.
        tensors: The state dicts `weights` (latest) and `best`, and the optimizer's state by
            parameter index.
        history: The metrics of each finished epoch.
        step_metrics: The metrics of each step of the unfinished epoch.
        best_epoch: The 1-based number of the best epoch, or 0 before the first epoch ends. Among
            equal scores, the latest epoch is selected.
        seconds: The total training time, including that of earlier runs.
        max_chunk_size: The number of examples that fit in device memory, once a batch has not.
    """

    fingerprint: str
    is_time_limited: bool
    tensors: TensorGroups = field(default_factory=dict)
    history: list[Metrics] = field(default_factory=list)
    step_metrics: list[Metrics] = field(default_factory=list)
    best_epoch: int = 0
    seconds: float = 0.0
    max_chunk_size: int | None = None


@dataclass
class CheckpointStore:
    """The checkpoints that a model's `directory` holds until training is complete.

    Attributes:
        run_fingerprint: Identifies the data and settings that the run was given.
        decisions: The results of `get_or_store_decision`, which every checkpoint stores.
    """

    directory: Path
    run_fingerprint: str = ""
    decisions: dict[str, Any] = field(default_factory=dict)

    @property
    def paths(self) -> list[Path]:
        return [path for path in self.directory.glob("*.checkpoint") if path.is_file()]

    def read_run_fingerprints(self) -> set[str]:
        """Verify every checkpoint, and return the fingerprints of the runs that wrote them."""
        return {_read_verified_checkpoint(path)[0]["run_fingerprint"] for path in self.paths}

    def get_or_store_decision(self, key: str, decide: Callable[[], Any]) -> Any:
        """Return the JSON value that a checkpoint stores under `key`, or else call `decide`.

        A decision that depends on the clock could otherwise change, and restart every stage.
        """
        decisions = (_read_verified_checkpoint(path)[0]["decisions"] for path in self.paths)
        stored_decisions = distributed.run_on_main_process(lambda: list(decisions))
        values = [entries[key] for entries in stored_decisions if key in entries]
        self.decisions[key] = values[0] if values else decide()
        return self.decisions[key]

    def delete_all(self) -> None:
        for path in [*self.paths, *self.directory.glob(TEMPORARY_FILE_GLOB)]:
            path.unlink()

    def save(self, stage_name: str, checkpoint: Checkpoint) -> None:
        fields: dict[str, Any] = vars(checkpoint) | {"run_fingerprint": self.run_fingerprint}
        tensors = flatten_groups(fields.pop("tensors"))
        state_json = json.dumps(fields | {"decisions": self.decisions})
        metadata = {"state": state_json, "sha256": _compute_checksum(state_json, tensors)}
        with replace_atomically(self.directory / f"{stage_name}.checkpoint") as temporary_path:
            temporary_path.write_bytes(save(tensors, metadata))

    def load(self, stage_name: str) -> Checkpoint | None:
        path = self.directory / f"{stage_name}.checkpoint"
        if not path.exists():
            return None
        fields, tensors = _read_verified_checkpoint(path)
        del fields["run_fingerprint"], fields["decisions"]
        return Checkpoint(tensors=unflatten_groups(tensors), **fields)


def _read_verified_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    cause = "the checkpoint is damaged, or has no checksum"
    corruption_error = FoveateError(path, cause, RESTART_REMEDY)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        tensors = load(path.read_bytes())
    except SafetensorError as error:
        raise corruption_error from error
    if metadata.get("sha256") != _compute_checksum(metadata.get("state", ""), tensors):
        raise corruption_error
    return json.loads(metadata["state"]), tensors


def _compute_checksum(state_json: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(state_json.encode() + save(tensors)).hexdigest()
