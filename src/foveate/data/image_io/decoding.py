"""Decoding a source to a Pillow image, or to a raster where Pillow would lose bits or bands."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import PREFIXES as TIFF_PREFIXES

from foveate.data.image_io.arrays import COLOR_CHANNEL_COUNTS
from foveate.data.image_io.files import (
    EncodedImage,
    open_file,
    open_with_pillow,
    translate_decoding_errors,
)
from foveate.data.limits import MAX_PIXEL_COUNT
from foveate.data.rasters.raster import TRANSPOSED_ORIENTATIONS, Raster

HIGH_DEPTH_MODES = frozenset({"I", "F", "I;16", "I;16L", "I;16B", "I;16N"})
ALPHA_MODES = frozenset({"LA", "RGBA"})
_DOCUMENTED_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "JPEG2000", "PPM")
_HEADER_LENGTH = 32
_PNG_BIT_DEPTH_OFFSET = 24

DecodableImage = EncodedImage | Image.Image | NDArray[Any]
"""An image source whose array, if it is one, is [height, width, channels] in RGB order."""


class DecodedImage(NamedTuple):
    """An `image` with its EXIF orientation applied ("upright").

    `original_size` is the width and height of the source. It exceeds the size of `image` if a JPEG
    was downscaled during decoding.
    """

    image: Image.Image | Raster
    original_size: tuple[int, int]


def decode_image(source: DecodableImage, min_size: int | None = None) -> DecodedImage:
    """Decode `source`. A JPEG may be downscaled, with no side below `min_size`."""
    with translate_decoding_errors(source):
        if isinstance(source, np.ndarray):
            image = _convert_array(source)
            return DecodedImage(image, image.size)
        if isinstance(source, Image.Image):
            return _build_decoded_image(*decode_with_pillow(source))
        return _decode_file(source, min_size)


def _decode_file(source: EncodedImage, min_size: int | None) -> DecodedImage:
    with open_file(source) as file:
        header = _peek_header(file)
        if _is_tiff(header):
            from foveate.data.rasters.tiff import read_tiff

            if raster := read_tiff(file):
                return DecodedImage(raster, raster.size)
        with open_with_pillow(file) as image:
            if (array := _decode_full_depth(image, file, header)) is None:
                return _build_decoded_image(*decode_with_pillow(image, min_size))
            raster = Raster.from_array(array).apply_orientation(_get_orientation(image))
            return DecodedImage(raster, raster.size)


def decode_with_pillow(
    image: Image.Image, min_size: int | None = None
) -> tuple[Image.Image, tuple[int, int]]:
    """Return `image` with its EXIF orientation applied, and its size before any downscaling."""
    size = _get_upright_size(image)
    if min_size:
        image.draft(None, (min_size, min_size))
    return ImageOps.exif_transpose(image), size


def _build_decoded_image(image: Image.Image, size: tuple[int, int]) -> DecodedImage:
    return DecodedImage(to_raster(image) if image.mode in HIGH_DEPTH_MODES else image, size)


def to_raster(image: Image.Image | Raster) -> Raster:
    return image if isinstance(image, Raster) else Raster.from_array(np.asarray(image))


def _decode_full_depth(image: Image.Image, file: BinaryIO, header: bytes) -> NDArray[Any] | None:
    """Return the pixel array of a file that Pillow would reduce to 8 bits, or else None."""
    if image.format == "PNG" and header[_PNG_BIT_DEPTH_OFFSET] == 16:
        from imagecodecs import png_decode

        file.seek(0)
        return png_decode(file.read())
    if image.format == "JPEG2000" and image.mode in {"RGB", *ALPHA_MODES}:
        from imagecodecs import jpeg2k_decode

        file.seek(0)
        return jpeg2k_decode(file.read())
    if header.startswith(b"P6"):
        [(decoder_name, _, offset, arguments)] = image.tile  # type: ignore[attr-defined]
        if decoder_name == "ppm" and arguments[1] > 255:
            file.seek(offset)
            samples = np.frombuffer(file.read(), ">u2", 3 * image.width * image.height)
            return samples.reshape(image.height, image.width, 3)
    return None


def _convert_array(array: NDArray[Any]) -> Image.Image | Raster:
    channel_count = array.shape[2]
    if array.dtype == np.uint8 and channel_count in COLOR_CHANNEL_COUNTS:
        return Image.fromarray(array[..., 0] if channel_count == 1 else array)
    return Raster.from_array(array, alpha_band_counts=(4,))


def read_upright_size(path: Path) -> tuple[int, int]:
    """Read an image's width and height from its header, with its EXIF orientation applied."""
    with translate_decoding_errors(path), open_file(path) as file:
        if _is_tiff(_peek_header(file)):
            from foveate.data.rasters.tiff import read_tiff_size

            return read_tiff_size(file)
        with open_with_pillow(file) as image:
            return _get_upright_size(image)


def read_pixel_count(file: BinaryIO) -> int:
    """Read from an untrusted file's header how many pixels, of up to four bands, it decodes to.

    Only the documented formats are accepted. Of Pillow's others, ICO is decoded on opening, and
    EPS runs Ghostscript.
    """
    with translate_decoding_errors(header := _peek_header(file)):
        if _is_tiff(header):
            from foveate.data.rasters.tiff import read_tiff_pixel_count

            # If `file` has a `fileno`, tifffile opens other files that its metadata names.
            stream = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
            return read_tiff_pixel_count(cast(BinaryIO, stream))
        try:
            with open_with_pillow(file, _DOCUMENTED_FORMATS) as image:
                return image.width * image.height
        except Image.DecompressionBombError:
            return MAX_PIXEL_COUNT + 1


def read_exif(path: Path) -> dict[int, Any]:
    """Read an image's EXIF fields from its header, keyed by tag number."""
    with translate_decoding_errors(path), open_file(path) as file:
        if _is_tiff(_peek_header(file)):
            exif = Image.Exif()
            exif.load_from_fp(file)
        else:
            with open_with_pillow(file) as image:
                exif = image.getexif()
        return {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}


def read_xmp(path: Path) -> bytes:
    """Read an image's embedded XMP packet, which is empty if it has none."""
    with translate_decoding_errors(path), open_file(path) as file, open_with_pillow(file) as image:
        packet = image.info.get("xmp")
    return packet if isinstance(packet, bytes) else b""


def _peek_header(file: BinaryIO) -> bytes:
    header = file.read(_HEADER_LENGTH)
    file.seek(0)
    return header


def _is_tiff(header: bytes) -> bool:
    return header[:4] in TIFF_PREFIXES


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow has already applied the orientation to the size of a TIFF.
    is_transposed = _get_orientation(image) in TRANSPOSED_ORIENTATIONS and image.format != "TIFF"
    return (image.height, image.width) if is_transposed else image.size
