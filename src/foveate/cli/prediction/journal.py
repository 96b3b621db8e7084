"""The append-only file that holds the finished results of `predict --out` until the run ends.

It is JSON Lines: a header with the run's options, then an entry for each image or frame, in order.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from foveate.console import logger
from foveate.errors import FoveateError
from foveate.files import (
    JOURNAL_NAME,
    LOCK_NAME,
    check_replaceable,
    check_writable,
    hold_lock,
    replace_atomically,
    translate_disk_full,
)

_HEADER_KEY = "foveate_predict"
# Quotes inside JSON strings are escaped, so the first occurrence in a line ends the input key.
_RESULT_SEPARATOR = b', "result": '
_RESTART_REMEDY = "or replace --resume with --overwrite to start again"


class JournalPosition(NamedTuple):
    """The numbers of entries, of inputs that have any, and of entries of the last such input."""

    entry_count: int = 0
    input_count: int = 0
    last_input_entry_count: int = 0


def get_journal_path(output_path: Path, is_directory: bool) -> Path:
    """Return a path beside a file, or inside a directory, whose parent may not be writable."""
    name = f"{output_path.name}.partial"
    return output_path / JOURNAL_NAME if is_directory else output_path.with_name(name)


class Journal:
    """A resumable log of results, returned by `open_journal`. The first entry creates its file."""

    def __init__(
        self, output_path: Path, path: Path, options: Mapping[str, Any], overwrite: bool
    ) -> None:
        self.output_path, self.path = output_path, path
        self.entry_count, self.restored_position = 0, JournalPosition()
        self._options, self._overwrite = options, overwrite
        self._valid_byte_count = 0
        self._file: BinaryIO | None = None

    def restore_entries(self, input_keys: Iterable[list[Any]]) -> None:
        """Load the entries before the first incomplete line, which must match `input_keys`."""
        expected_keys, key = iter(input_keys), None
        input_count = last_input_entry_count = 0
        with self.path.open("rb") as file:
            self._check_header(file.readline())
            self._valid_byte_count = file.tell()
            while entry := _parse_line(file.readline()):
                if key is None or entry.get("input") != key:  # A video's frames share its key.
                    input_count, last_input_entry_count = input_count + 1, 0
                    if entry.get("input") != (key := next(expected_keys, None)):
                        cause = f"input {input_count} is no longer {entry.get('input')}"
                        remedy = f"Restore the inputs, {_RESTART_REMEDY}"
                        raise FoveateError(self.path, cause, remedy)
                self.entry_count += 1
                last_input_entry_count += 1
                self._valid_byte_count = file.tell()
        counts = self.entry_count, input_count, last_input_entry_count
        self.restored_position = JournalPosition(*counts)
        logger.info(f"Resuming after {self.entry_count} finished images.")

    def append_entry(self, input_key: list[Any], result_json: bytes) -> None:
        entry_parts = b'{"input": ', json.dumps(input_key).encode(), _RESULT_SEPARATOR, result_json
        with translate_disk_full(self.path):
            file = self._file = self._file or self._open_for_appending()
            file.write(b"".join([*entry_parts, b"}\n"]))
            file.flush()
        self.entry_count += 1

    def read_results(self) -> Iterator[bytes]:
        """Yield each entry's result, as JSON."""
        if self.entry_count:
            with self.path.open("rb") as file:
                for line in islice(file, 1, self.entry_count + 1):
                    yield line.partition(_RESULT_SEPARATOR)[2].removesuffix(b"}\n")

    @contextmanager
    def commit_output(self) -> Iterator[Path]:
        """Yield a temporary path that becomes `output_path`. The journal is then deleted."""
        with replace_atomically(self.output_path) as temporary_path:
            yield temporary_path
            check_replaceable([self.output_path], self._overwrite)  # It may have appeared mid-run.
        self.delete_file()

    def delete_file(self) -> None:
        self.close()
        self.path.unlink(missing_ok=True)
        self.entry_count = 0

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # `close` retries a failed flush, which `append` has reported.
                self._file.close()

    def _check_header(self, line: bytes) -> None:
        saved_options = _parse_line(line).get(_HEADER_KEY)
        if not isinstance(saved_options, dict):
            cause = "is not the journal of an interrupted prediction"
            raise FoveateError(self.path, cause, f"Choose another --out, {_RESTART_REMEDY}")
        changed_options = [
            key for key, value in self._options.items() if saved_options.get(key) != value
        ]
        if changed_options:
            cause = f"was written with a different {', '.join(changed_options)}"
            raise FoveateError(self.path, cause, f"Repeat the original command, {_RESTART_REMEDY}")

    def _open_for_appending(self) -> BinaryIO:
        if not self._valid_byte_count:
            header = json.dumps({_HEADER_KEY: self._options}).encode() + b"\n"
            with replace_atomically(self.path) as temporary_path:
                self._valid_byte_count = temporary_path.write_bytes(header)
        file = self.path.open("ab")
        file.truncate(self._valid_byte_count)
        return file


@contextmanager
def open_journal(
    output_path: Path,
    options: Mapping[str, Any],
    input_paths: Sequence[Path],
    input_keys: Iterable[list[Any]],
    *,
    is_directory: bool,
    resume: bool,
    overwrite: bool,
) -> Iterator[Journal]:
    """Check and lock `output_path`, and restore the finished results if `resume` is true.

    Args:
        options: JSON values that a resumed run must repeat, keyed by their name in error messages.
        input_paths: Files that must not be replaced.
        input_keys: JSON values that identify each input. Only started inputs' keys are read.
        is_directory: Whether `output_path` is a directory, whose contents the caller checks.
    """
    journal = Journal(output_path, get_journal_path(output_path, is_directory), options, overwrite)
    file_paths = [journal.path] if is_directory else [output_path, journal.path]
    if directory := next(filter(Path.is_dir, file_paths), None):
        raise FoveateError(directory, "is a directory", "Pass a file path to --out, or --format")
    check_replaceable(file_paths[:-1], overwrite, input_paths)
    check_replaceable([journal.path], overwrite=True, input_paths=input_paths)
    check_writable(output_path, journal.path.parent, "--out")
    lock_name = LOCK_NAME if is_directory else f".{output_path.name}.lock"
    with hold_lock(journal.path.with_name(lock_name), output_path):
        if journal.path.exists() and resume:
            journal.restore_entries(input_keys)
        elif journal.path.exists() and not overwrite:
            remedy = "Continue with --resume, or start again with --overwrite"
            raise FoveateError(journal.path, "holds the results of an interrupted run", remedy)
        try:
            yield journal
        finally:
            journal.close()
            if journal.entry_count:
                logger.info(
                    f"{journal.path} holds {journal.entry_count} results. Continue with --resume."
                )


def _parse_line(line: bytes) -> dict[str, Any]:
    """Return the line's JSON object, or an empty one if the line is incomplete or corrupt."""
    try:
        parsed_value = json.loads(line)
    except ValueError:
        return {}
    return parsed_value if line.endswith(b"\n") and isinstance(parsed_value, dict) else {}
