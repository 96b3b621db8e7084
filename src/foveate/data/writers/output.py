"""Replacing an output with rollback on failure, without modifying inputs or unrelated files."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path, PurePosixPath

import msgspec

from foveate.console import format_items, logger
from foveate.errors import FoveateError
from foveate.files import (
    JOURNAL_NAME,
    LOCK_NAME,
    TEMPORARY_FILE_GLOB,
    check_writable,
    replace_atomically,
)

MANIFEST_NAME = ".foveate-files.json"
"""Lists the files that Foveate wrote to a directory. Only listed files may be replaced."""

# Files that other tools derive from the output. Ultralytics would reuse a stale label cache.
_DERIVED_FILE_PATTERNS = ("labels.cache", "labels/*.cache", ".DS_Store")


def check_output_path(path: Path, is_directory: bool, overwrite: bool) -> None:
    """Raise unless the output `path` can be created or, with `overwrite`, replaced."""
    if os.path.lexists(path):
        _check_existing_output(path, is_directory, overwrite)
    check_writable(path, path if is_directory else path.parent, "--out")


def _check_existing_output(path: Path, is_directory: bool, overwrite: bool) -> None:
    if not (path.is_dir() if is_directory else path.is_file()):
        cause = f"exists and is not a {'directory' if is_directory else 'regular file'}"
        raise FoveateError(path, cause, "Choose another --out")
    if not overwrite and (not is_directory or _list_entries(path)):
        cause = "is not empty" if is_directory else "already exists"
        raise FoveateError(path, cause, "Choose another --out, or pass --overwrite")
    if is_directory:
        previous_files = _read_manifest(path)
        previous_entries = _get_top_level_names(previous_files) & _list_entries(path)
        _check_entries_replaceable(path, previous_entries, previous_files)


def check_inputs_outside_output(path: Path, inputs: Iterable[Path]) -> None:
    """Raise if the output `path` is or contains one of `inputs`, following symbolic links."""
    if not path.exists():
        return
    output_stat = path.stat()

    def is_output(location: Path) -> bool:
        # Inodes also identify a path that is spelled in another case or mounted twice.
        return location.exists() and os.path.samestat(location.stat(), output_stat)

    @cache
    def is_inside_output(directory: Path) -> bool:
        return any(map(is_output, {directory, *directory.resolve().parents}))

    for input_path in inputs:
        target = input_path.resolve() if input_path.is_symlink() else input_path
        if is_output(target) or any(map(is_inside_output, {input_path.parent, target.parent})):
            cause = f"is or contains the input {input_path}"
            raise FoveateError(path, cause, "Choose another --out")


def stage_file(path: Path) -> AbstractContextManager[Path]:
    """Yield a temporary path without symlinked directories, which replaces `path` on success."""
    return replace_atomically(path.parent.resolve() / path.name)


@contextmanager
def stage_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory whose entries replace the previous output in `path` on success.

    The staging directory is inside `path`, which may be a mount point or the working directory.
    """
    previous_files = _read_manifest(path)
    previous_entries = _get_top_level_names(previous_files)
    temporary_directory = path / f".{uuid.uuid4().hex}.partial"
    staging_directory = temporary_directory / "staged"
    backup_directory = temporary_directory / "replaced"
    with ExitStack() as rollback:
        if not path.exists():
            path.mkdir(parents=True)
            rollback.callback(path.rmdir)
        staging_directory.mkdir(parents=True)
        rollback.callback(shutil.rmtree, temporary_directory)
        backup_directory.mkdir()
        yield staging_directory

        staged_files = sorted(_list_files(staging_directory, _list_entries(staging_directory)))
        (staging_directory / MANIFEST_NAME).write_text(json.dumps(staged_files, indent=0))
        new_entries, existing_entries = _list_entries(staging_directory), _list_entries(path)
        replaced_entries = existing_entries & (previous_entries | new_entries)
        replaced_entries.update(filter(_is_derived_file, existing_entries))
        _check_entries_replaceable(path, replaced_entries, previous_files)
        renames = [(path / name, backup_directory / name) for name in sorted(replaced_entries)]
        renames += [(staging_directory / name, path / name) for name in sorted(new_entries)]
        for source, destination in renames:
            source.rename(destination)
            rollback.callback(destination.rename, source)
        rollback.pop_all()
    shutil.rmtree(temporary_directory)
    if unrelated_entries := sorted(existing_entries - replaced_entries):
        names_text = format_items(unrelated_entries)
        logger.warning(
            f"{path} also contains entries that are not part of the output: {names_text}."
        )


def _check_entries_replaceable(
    directory: Path, entries: set[str], previous_files: set[str]
) -> None:
    unlisted_files = set(_list_files(directory, entries)) - previous_files
    if unrelated_files := sorted(name for name in unlisted_files if not _is_derived_file(name)):
        names_text = format_items(unrelated_files)
        cause = f"contains files that are not part of an earlier output ({names_text})"
        raise FoveateError(directory, cause, "Move these files, or choose another --out")


def _read_manifest(directory: Path) -> set[str]:
    path = directory / MANIFEST_NAME
    if not path.is_file():
        return set()
    try:
        return {MANIFEST_NAME, *msgspec.json.decode(path.read_bytes(), type=list[str])}
    except msgspec.DecodeError as error:
        cause = f"is not a list of file names ({error})"
        raise FoveateError(path, cause, "Choose another --out") from error


def _get_top_level_names(files: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in files}


def _is_derived_file(name: str) -> bool:
    return any(PurePosixPath(name).match(pattern) for pattern in _DERIVED_FILE_PATTERNS)


def _list_entries(directory: Path) -> set[str]:
    entries = (entry for entry in directory.iterdir() if not entry.match(TEMPORARY_FILE_GLOB))
    return {entry.name for entry in entries} - {JOURNAL_NAME, LOCK_NAME}


def _list_files(directory: Path, entries: Iterable[str]) -> Iterator[str]:
    """Yield the relative path of every file and symbolic link in or below `entries`."""
    for entry in entries:
        path = directory / entry
        if path.is_symlink() or not path.is_dir():
            yield entry
            continue
        for parent, _, names in path.walk():
            prefix = parent.relative_to(directory).as_posix()
            yield from (f"{prefix}/{name}" for name in names)
