"""Reading label files as bytes or text, with encoding detection and a size limit."""

import gzip
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from foveate.console import logger
from foveate.data.limits import MAX_LABEL_BYTES
from foveate.errors import FoveateError

# The encodings of editors and spreadsheets. Adding DOS and mainframe ones causes wrong guesses.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in range(1250, 1259)),
    *("cp874", "cp932", "shift_jis", "gb18030", "cp949", "big5hkscs"),
)
_NON_ASCII_EXCERPT_PATTERN = re.compile(r"[^\x00-\x7f][^\x00-\x1f,;|<\"]{0,20}")
_CHUNK_SIZE = 2**20


class EncodingGuess(NamedTuple):
    """A file's detected `encoding`, and a decoded `excerpt` with which the user can verify it."""

    encoding: str
    excerpt: str

    def format_diagnostic(self, file: str | Path) -> str:
        return (
            f"{file} is not UTF-8, and was read as {self.encoding}, which gives {self.excerpt!r}. "
            "If that is misspelled, save the file as UTF-8."
        )


def decode_text_file(path: Path) -> tuple[str, EncodingGuess | None]:
    """Return the text of `path`, and the guessed encoding unless it is UTF or ASCII.

    Line endings are preserved, and a .gz file is decompressed.
    """
    import chardet  # Prediction does not need it.

    raw_bytes = read_bytes(path)
    encoding = chardet.detect(
        raw_bytes, max_bytes=len(raw_bytes) + 1, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    remedy = "Save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')"
    if encoding is None:
        raise FoveateError(path, "is not text", remedy)
    try:
        text = raw_bytes.decode(encoding)
    except UnicodeError as error:
        raise FoveateError(path, f"is not valid {encoding} text", remedy) from error
    if encoding.startswith("utf") or text.isascii():
        return text, None
    return text, EncodingGuess(encoding, _find_non_ascii_excerpt(text))


def read_text(path: Path) -> str:
    """Return the text of `path`, with a warning if its encoding was guessed."""
    text, guess = decode_text_file(path)
    if guess:
        logger.warning(guess.format_diagnostic(path))
    return text


def read_bytes(path: Path) -> bytes:
    try:
        check_file_size(path, path.stat().st_size)
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as file:
            # Check the decompressed size first, so that a decompression bomb uses no memory.
            while file.read(_CHUNK_SIZE):
                check_file_size(path, file.tell())
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        remedy = "Check that it is complete and that you have read permission"
        raise FoveateError(path, f"cannot be read ({error})", remedy) from error


def check_file_size(path: Path, size: int) -> None:
    if size > MAX_LABEL_BYTES:
        cause = f"has more than {MAX_LABEL_BYTES // 2**30} GiB, the limit for one label file"
        raise FoveateError(path, cause, "Remove unused fields, or use one file per split")


def read_leading_bytes(path: Path) -> bytes:
    """Return the first bytes of `path` for format detection, or b"" if it is unreadable."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            return file.read(8192).replace(b"\0", b"")  # UTF-16 pads ASCII with zeros.
    except (OSError, EOFError, zlib.error):
        return b""


def _find_non_ascii_excerpt(text: str) -> str:
    match = _NON_ASCII_EXCERPT_PATTERN.search(text)
    assert match is not None
    prefix = re.split(r"[^A-Za-z]", text[max(match.start() - 20, 0) : match.start()])[-1]
    return prefix + match[0]
