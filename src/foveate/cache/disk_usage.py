"""The cache on disk: its location, size limit, permissions and eviction."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from foveate.errors import FoveateError
from foveate.files import TEMPORARY_FILE_GLOB

DIRECTORY_MODE, FILE_MODE = 0o700, 0o600  # Entries can contain the user's pixels.

_DEFAULT_MAX_GB = 100
_RESERVED_DISK_BYTES = 2**30  # Left free for models and for other programs.
_FRACTION_AFTER_EVICTION = 0.8
_BYTES_PER_COUNTER_BYTE = 4096
_ENTRY_DIRECTORY_GLOB = f"features/{'[0-9a-f]' * 32}/{'[0-9a-f]' * 2}"


class CacheFile(NamedTuple):
    last_used_time: float
    size: int
    path: str


def get_cache_root() -> Path:
    return Path(os.environ.get("FOVEATE_CACHE") or platformdirs.user_cache_dir("foveate"))


def get_max_bytes() -> float:
    gigabytes_text = os.environ.get("FOVEATE_CACHE_GB") or str(_DEFAULT_MAX_GB)
    with suppress(ValueError):
        if float(gigabytes_text) >= 0:
            return 1e9 * float(gigabytes_text)
    remedy = "Set it to a number of gigabytes, such as 20"
    raise FoveateError(f"FOVEATE_CACHE_GB={gigabytes_text}", "not a size", remedy)


def list_cache_files() -> list[CacheFile]:
    """List the cache entries and temporary files. Other files in FOVEATE_CACHE are ignored."""
    files = []
    for directory in get_cache_root().glob(_ENTRY_DIRECTORY_GLOB):
        for path in (*directory.glob("*.safetensors"), *directory.glob(TEMPORARY_FILE_GLOB)):
            with suppress(FileNotFoundError):  # Another process evicted or renamed the file.
                file_stat = path.stat()
                files.append(CacheFile(file_stat.st_mtime, file_stat.st_size, str(path)))
    return files


def restrict_permissions() -> None:
    """Remove group and other access from an existing cache, but not from its root directory."""
    counter_path = _get_counter_path()
    directory = counter_path.parent
    with suppress(OSError):  # The directory does not exist yet, or belongs to another user.
        if not directory.stat().st_mode & 0o077:
            return
        directory.chmod(DIRECTORY_MODE)
        if directory.stat().st_mode & 0o077:  # The file system has no mode bits.
            return
        for entry_directory in get_cache_root().glob(_ENTRY_DIRECTORY_GLOB):
            entry_directory.parent.chmod(DIRECTORY_MODE)
            entry_directory.chmod(DIRECTORY_MODE)
        for path in (*(Path(file.path) for file in list_cache_files()), counter_path):
            with suppress(FileNotFoundError):  # Another process evicted the file.
                path.chmod(FILE_MODE)


def reserve_bytes(byte_count: int, in_use_since: float) -> bool:
    """Add `byte_count` to the usage counter, and return False instead if there is no space.

    Entries that were last used before the time `in_use_since` are evicted if necessary.
    """
    counter_path = _get_counter_path()
    counter_path.parent.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
    counter_path.touch(FILE_MODE)
    if byte_count > _get_free_bytes():
        capacity = min(get_max_bytes(), _get_used_bytes() + _get_free_bytes())
        evict_entries(_FRACTION_AFTER_EVICTION * capacity - byte_count, in_use_since)
        if byte_count > _get_free_bytes():
            return False
    with counter_path.open("ab") as counter_file:
        counter_file.write(_encode_size(byte_count))
    return True


def evict_entries(max_bytes: float, in_use_since: float = math.inf) -> int:
    """Delete the least recently used entries, down to `max_bytes`. Return the bytes freed."""
    files, counter_path = sorted(list_cache_files()), _get_counter_path()
    remaining_bytes = total_bytes = sum(file.size for file in files)
    for file in files:
        if remaining_bytes < max_bytes or file.last_used_time >= in_use_since:
            break
        Path(file.path).unlink(missing_ok=True)
        remaining_bytes -= file.size
    if counter_path.parent.is_dir():
        counter_path.touch(FILE_MODE)
        counter_path.write_bytes(_encode_size(remaining_bytes))
    return total_bytes - remaining_bytes


def _get_free_bytes() -> float:
    disk_bytes = shutil.disk_usage(get_cache_root()).free - _RESERVED_DISK_BYTES
    return min(get_max_bytes() - _get_used_bytes(), disk_bytes)


def _get_counter_path() -> Path:
    """Return the file whose length encodes the cache size. Appending to it needs no lock."""
    return get_cache_root() / "features" / "foveate.tally"


def _get_used_bytes() -> int:
    path = _get_counter_path()
    return _BYTES_PER_COUNTER_BYTE * path.stat().st_size if path.exists() else 0


def _encode_size(byte_count: int) -> bytes:
    return bytes(math.ceil(byte_count / _BYTES_PER_COUNTER_BYTE))
