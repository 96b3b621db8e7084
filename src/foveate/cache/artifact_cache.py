"""Caching what is slow to derive from code and weights, such as ONNX models and timings."""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from foveate.cache.disk_usage import get_max_bytes
from foveate.cache.feature_cache import FeatureCache

_MAX_SIZE_FRACTION = 0.1  # Of the size limit. Recomputing features would cost more.


class ArtifactCache:
    """Byte strings in the feature cache, each under a `name` that is any JSON value.

    Args:
        description: Everything besides the name that determines the content. None stores nothing.
    """

    def __init__(self, description: Mapping[str, object] | None) -> None:
        self._namespace = FeatureCache.hash_description(description) if description else None

    def __contains__(self, name: object) -> bool:
        return bool(self._namespace) and self._get_key(name) in FeatureCache()

    def get_content(self, name: object) -> bytes | None:
        entry = FeatureCache().get(self._get_key(name)) if self._namespace else None
        return entry["content"].numpy().tobytes() if entry else None

    def get_or_compute(self, name: object, compute: Callable[[], bytes]) -> bytes:
        """Return the stored content, or compute it and store it if that evicts no entry."""
        if content := self.get_content(name):
            return content
        content = compute()
        if self._namespace and len(content) < _MAX_SIZE_FRACTION * get_max_bytes():
            entry = {"content": torch.frombuffer(bytearray(content), dtype=torch.uint8)}
            FeatureCache().try_put({self._get_key(name): entry}, in_use_since=0)
        return content

    def get_or_compute_json(self, name: object, compute: Callable[[], object]) -> Any:
        return json.loads(self.get_or_compute(name, lambda: json.dumps(compute()).encode()))

    def _get_key(self, name: object) -> str:
        digest = FeatureCache.hash_description({"name": name})
        return FeatureCache.get_key(self._namespace or "", digest)


@cache
def hash_source_files(directory: Path) -> str:
    """Return a SHA-256 of the Python files under `directory`.

    Modification times cannot be used, since reproducible builds give every version the same times.
    """
    paths = sorted(directory.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
