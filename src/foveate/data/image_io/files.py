"""Opening image sources, and reporting every decoding failure as one error type."""

import hashlib
import io
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, Self

from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from foveate.data.image_io.arrays import ImageArray
from foveate.data.limits import MAX_PIXEL_COUNT, MAX_RASTER_BYTES
from foveate.errors import UnreadableImageError, get_first_line

EncodedImage = str | PathLike[str] | bytes
"""The path or the contents of an image file."""
ImageSource = EncodedImage | Image.Image | NDArray[Any] | ImageArray

_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
# The exceptions that Pillow, tifffile and imagecodecs raise for a corrupt file.
_DECODING_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError),
    *(LookupError, ArithmeticError, AssertionError, MemoryError, struct.error),
)

# Pillow's limit is global, and warns about a 100-megapixel photo. MAX_PIXEL_COUNT replaces it.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXEL_COUNT)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class FileContents(PathLike[str]):
    """A file's bytes, read once, so that `digest` and the decoded pixels cannot disagree."""

    path: Path
    raw_bytes: bytes = field(repr=False)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        with translate_decoding_errors(path):
            return cls(path, path.read_bytes())

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.raw_bytes).hexdigest()

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def get_source_path(source: ImageSource) -> str | None:
    """Return the path of `source`, or None for an image in memory."""
    return str(source) if isinstance(source, str | PathLike) else None


def open_file(source: EncodedImage) -> BinaryIO:
    """Open `source` for binary reading.

    Pillow must get a file object: with a path, it memory-maps an uncompressed grayscale TIFF and
    misreads the pixels if the image is rotated.
    """
    if isinstance(source, FileContents):
        source = source.raw_bytes
    if isinstance(source, bytes):
        return io.BytesIO(source)
    return (source if isinstance(source, Path) else Path(source)).open("rb")


@contextmanager
def open_with_pillow(file: BinaryIO, formats: Sequence[str] = ()) -> Iterator[Image.Image]:
    """Open `file` as one of the installed `formats`, or by default as any format."""
    _register_heic_plugin()
    if formats:
        Image.init()
    with Image.open(file, formats=[x for x in formats if x in Image.OPEN] or None) as image:
        if image.width * image.height > MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def translate_decoding_errors(source: ImageSource) -> Iterator[None]:
    """Convert the exceptions of opening or decoding `source` to `UnreadableImageError`."""
    subject = get_source_path(source) or "image in memory"
    try:
        yield
    except FileNotFoundError as error:
        raise UnreadableImageError(subject, "no such file", "Check the path") from error
    except UnidentifiedImageError as error:
        cause, remedy = "not an image in a known format", "Save it as JPEG, PNG, TIFF or WebP"
        if (
            isinstance(source, str | PathLike | bytes)
            and _is_heic(source)
            and not _register_heic_plugin()
        ):
            cause, remedy = "is HEIC, which needs an extra", "Run: pip install 'foveate[heic]'"
        raise UnreadableImageError(subject, cause, remedy) from error
    except Image.DecompressionBombError as error:
        cause = (
            f"has more than {MAX_PIXEL_COUNT // 10**6} megapixels or "
            f"{MAX_RASTER_BYTES // 2**30} GiB of samples, the limits for an image"
        )
        raise UnreadableImageError(subject, cause, "Downscale it or split it into tiles") from error
    except _DECODING_ERRORS as error:
        cause = f"cannot be decoded ({get_first_line(error)})"
        raise UnreadableImageError(subject, cause, "Replace it with an intact copy") from error


@cache
def _register_heic_plugin() -> bool:
    """Register the HEIC plugin with Pillow, and return whether its extra is installed."""
    try:
        import pi_heif
    except ImportError:
        return False
    pi_heif.register_heif_opener()
    return True


def _is_heic(source: EncodedImage) -> bool:
    """Detect HEIC by its header, since phones and chat apps also name such files .jpg."""
    with open_file(source) as file:
        return file.read(12)[4:].startswith(_HEIC_BRANDS)
