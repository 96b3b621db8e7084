"""Unicode normalization of class names and file names."""

import re
import string
import unicodedata
from functools import lru_cache

_SURROGATE_ESCAPES = re.compile(r"[\udc80-\udcff]+")
# East Asian keyboards produce full-width letters and digits; fixed-width exports pad with NUL.
_REPLACEMENTS = {ord(c) + 0xFEE0: c for c in string.ascii_letters + string.digits}
_REPLACEMENTS |= dict.fromkeys(map(ord, "\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"), "")


@lru_cache(maxsize=2**16)
def normalize_class_name(text: str) -> str:
    """Normalize whitespace, full-width characters and Unicode composition (NFC)."""
    return unicodedata.normalize("NFC", " ".join(text.translate(_REPLACEMENTS).split()))


def decode_file_name(name: str) -> str:
    """Decode the surrogate escapes that Python leaves in a file name outside a UTF-8 locale."""
    return name if name.isascii() else _SURROGATE_ESCAPES.sub(_decode_surrogates, name)


def _decode_surrogates(match: re.Match[str]) -> str:
    return match[0].encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
