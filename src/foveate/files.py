"""Atomic writes, locks and checks of output paths."""

import csv
import errno
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from foveate.errors import FoveateError

TEMPORARY_FILE_GLOB = f".{'[0-9a-f]' * 32}.partial"
"""Matches the temporary files that a killed process leaves behind."""
JOURNAL_NAME, LOCK_NAME = ".foveate-predict.partial", ".foveate-predict.lock"
"""The files of an unfinished prediction inside its output directory."""


def check_writable(path: Path, directory: Path, flag: str) -> None:
    """Raise unless `path` can be created in `directory`, which need not exist yet."""
    existing_ancestor = next(filter(Path.exists, (directory, *directory.absolute().parents)))
    try:
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        cause = f"cannot be written ({error.strerror})"
        raise FoveateError(path, cause, f"Choose another {flag}") from error


def check_replaceable(
    output_paths: Iterable[Path], overwrite: bool, input_paths: Iterable[Path] = ()
) -> None:
    """Raise if an output path is one of `input_paths`, or exists and `overwrite` is false."""
    existing_paths = [path for path in output_paths if os.path.lexists(path)]
    if not existing_paths:
        return
    input_ids = set(map(_get_file_id, input_paths)) - {None}
    for path in existing_paths:
        if _get_file_id(path) in input_ids:
            raise FoveateError(path, "is also an input", "Choose another output path")
    if not overwrite:
        other_count = len(existing_paths) - 1
        cause = "already exists" + (f", as do {other_count} more outputs" if other_count else "")
        remedy = "Choose another output path, or pass --overwrite (overwrite=True in Python)"
        raise FoveateError(existing_paths[0], cause, remedy)


@contextmanager
def hold_lock(lock_path: Path, output_path: Path) -> Iterator[None]:
    """Lock `output_path` against other writers. The OS releases the lock of a killed process."""
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        remedy = "Wait for it to finish, or choose another --out"
        cause = "is locked: another process is writing it"
        raise FoveateError(output_path, cause, remedy) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file; filelock does it there.
            lock_path.unlink()
        lock.release()


def hash_file(path: Path) -> str | None:
    """Return the SHA-256 of a regular file, or None if it cannot be read."""
    try:
        if not path.is_file():  # Reading a pipe here would consume it.
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def write_json_array(items: Iterable[object], file: TextIO) -> None:
    """Write `items` to `file` as a JSON array, in constant memory."""
    file.write("[")
    file.writelines(", " * bool(index) + json.dumps(item) for index, item in enumerate(items))
    file.write("]")


def create_csv_writer(file: TextIO) -> Any:
    file.write("\N{BYTE ORDER MARK}")  # Excel needs the BOM to read the file as UTF-8.
    return csv.writer(file)


@contextmanager
def replace_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds.

    Args:
        durable: Call fsync first, so that a power failure cannot leave an empty file.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with translate_disk_full(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            if durable:
                with temporary_path.open("ab") as file:
                    os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@contextmanager
def translate_disk_full(path: Path) -> Iterator[None]:
    """Raise `FoveateError` if writing `path` exceeds the disk, a quota or the file size limit."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        remedy = "Free disk space and run the command again; train and predict take --resume"
        raise FoveateError(path, f"cannot be written ({error.strerror})", remedy) from error


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode of `path`, following links, or None if it does not exist."""
    try:
        file_stat = path.stat()
    except OSError:
        return None
    return file_stat.st_dev, file_stat.st_ino
