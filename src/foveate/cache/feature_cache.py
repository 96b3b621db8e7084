"""The feature cache: one memory-mapped safetensors file for each image and namespace."""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import PIL
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from foveate.cache.disk_usage import (
    DIRECTORY_MODE,
    FILE_MODE,
    get_cache_root,
    get_max_bytes,
    reserve_bytes,
    restrict_permissions,
)
from foveate.console import logger
from foveate.errors import FoveateError
from foveate.files import replace_atomically

CacheEntry = dict[str, Tensor]

EXTRACTION_VERSION = 2
"""Must be incremented when a change to decoding, resizing or a backbone changes cached values."""

_MTIME_RESOLUTION_SECONDS = 0.05


class FeatureCache:
    """An on-disk store of one tensor dictionary per key. Any entry may be evicted at any time."""

    def __init__(self) -> None:
        self.root, self.is_write_disabled = get_cache_root() / "features", not get_max_bytes()
        self.opened_at = time.time() - _MTIME_RESOLUTION_SECONDS
        restrict_permissions()

    @staticmethod
    def hash_description(description: Mapping[str, object]) -> str:
        """Return a hash of `description` and the library versions that features depend on."""
        versions = [EXTRACTION_VERSION, PIL.__version__, _get_timm_version(), torch.__version__]
        text = json.dumps([versions, description], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @staticmethod
    def get_key(namespace: str, digest: str) -> str:
        return f"{namespace}/{digest[:2]}/{digest}.safetensors"

    def __contains__(self, key: str) -> bool:
        """Return whether the file of `key` exists. The file is not validated."""
        return os.path.isfile(self.root / key)  # noqa: PTH113

    def get(self, key: str) -> CacheEntry | None:
        """Return the entry of `key`, or None if it is missing, corrupt or of a partial batch."""
        try:
            with safe_open(self.root / key, "pt") as file:
                metadata = file.metadata() or {}
                entry = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, RuntimeError, SafetensorError):
            return None
        batch_last_key = metadata.get("batch_last_key", "")
        if metadata.get("checksum") != _compute_checksum(entry) or batch_last_key not in self:
            return None
        for used_key in (batch_last_key, key):
            with suppress(OSError):  # A read-only cache can still be used.
                os.utime(self.root / used_key)
        return entry

    def get_or_compute(
        self, keys: Sequence[str], compute: Callable[[list[int]], Sequence[CacheEntry]]
    ) -> list[CacheEntry]:
        """Return the entries on the CPU. `compute` takes the indices of the missing keys."""
        entries = {key: entry for key in keys if (entry := self.get(key))}
        if missing_indices := {key: index for index, key in enumerate(keys) if key not in entries}:
            outputs = compute(list(missing_indices.values()))
            computed_entries = {
                key: {name: tensor.cpu() for name, tensor in entry.items()}
                for key, entry in zip(missing_indices, outputs, strict=True)
            }
            self.put(computed_entries)
            entries |= computed_entries
        return [entries[key] for key in keys]

    def put(self, batch: Mapping[str, CacheEntry]) -> None:
        """Store entries that were computed together. Without space, warn and stop storing."""
        if self.is_write_disabled or self.try_put(batch, self.opened_at):
            return
        self.is_write_disabled = True
        logger.warning(
            f"The feature cache in {get_cache_root()} is full or cannot be written. Other "
            "features are computed whenever they are needed, which is much slower. Set "
            "FOVEATE_CACHE to a directory on a larger disk, or raise FOVEATE_CACHE_GB."
        )

    def try_put(self, batch: Mapping[str, CacheEntry], in_use_since: float) -> bool:
        """Return False if there is no space, even without the entries older than `in_use_since`.

        No entry of `batch` is valid until the last entry is written. Floating-point results depend
        on the batch, so a resumed run must recompute the whole batch to reach the same weights.
        """
        serialized_entries = {
            key: _serialize_entry(entry, [*batch][-1]) for key, entry in batch.items()
        }
        try:
            if not reserve_bytes(sum(map(len, serialized_entries.values())), in_use_since):
                return False
            for key, entry_bytes in serialized_entries.items():
                self._write_entry(key, entry_bytes)
        except FileNotFoundError:  # Another process has just cleared the cache.
            pass
        except (OSError, FoveateError):
            return False
        return True

    def _write_entry(self, key: str, entry_bytes: bytes) -> None:
        for directory in reversed(Path(key).parents):  # mkdir applies a mode to the leaf only.
            (self.root / directory).mkdir(DIRECTORY_MODE, exist_ok=True)
        with replace_atomically(self.root / key, durable=False) as temporary_path:
            temporary_path.touch(FILE_MODE)
            temporary_path.write_bytes(entry_bytes)


@cache
def _get_timm_version() -> str:
    return version("timm")  # Importing timm takes seconds.


def _serialize_entry(entry: CacheEntry, batch_last_key: str) -> bytes:
    entry = {name: tensor.cpu().contiguous() for name, tensor in entry.items()}
    return save(entry, {"checksum": _compute_checksum(entry), "batch_last_key": batch_last_key})


def _compute_checksum(entry: CacheEntry) -> str:
    crc = 0
    for name, tensor in sorted(entry.items()):
        crc = zlib.crc32(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return str(crc)
