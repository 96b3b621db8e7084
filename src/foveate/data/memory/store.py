"""Giving in-memory images paths, so that training reads and hashes them as it does files."""

import hashlib
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveate.console import logger
from foveate.data.image import ImageLoader
from foveate.data.image_io.arrays import ImageArray
from foveate.data.image_io.decoding import ALPHA_MODES, decode_image
from foveate.data.image_io.files import translate_decoding_errors
from foveate.data.rasters.raster import Raster
from foveate.data.video.frames import VideoFrame
from foveate.errors import FoveateError, UnreadableImageError
from foveate.files import translate_disk_full

_DIRECTORY_NAME = "memory"


class MemoryPath(Path):
    """The path of a read-only file that is not in the file system."""

    def __init__(self, path: str, read_contents: Callable[[], bytes]) -> None:
        super().__init__(path)
        self._read_contents = read_contents

    def with_segments(self, *segments: str | os.PathLike[str]) -> Any:
        return Path(*segments)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return True

    def open(self, *arguments: Any, **options: Any) -> Any:
        return io.BytesIO(self._read_contents())

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryPath, (str(self), partial(bytes, self._read_contents()))


def is_existing_file(path: Path) -> bool:
    # Path.is_file raises for a name that is too long.
    return isinstance(path, MemoryPath) or os.path.isfile(path)  # noqa: PTH113


class ImageStore:
    """Snapshots of images, which a data set may generate lazily and differently on each access.

    They are held in one unnamed temporary file. The operating system frees it when its last path
    is released, or when the process ends, even by a kill.

    Args:
        image_loader: Decides whether an array is in the unit of a model's high-bit-depth files.
    """

    def __init__(self, image_loader: ImageLoader) -> None:
        self._image_loader, self._lock = image_loader, threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._entries: dict[str, tuple[str, int, int]] = {}
        weakref.finalize(self, self._file.close)

    def add_image(self, image: Any, index: int) -> MemoryPath:
        """Store `image`, one that `copy_images` yields. Equal images share the first one's path."""
        try:
            contents = self._encode_image(image)
        except UnreadableImageError as error:
            logger.warning(f"Image {index}: {error}")
            contents = b""  # The image checks skip it, as they do a corrupt file.
        except FoveateError as error:
            subject = f"image {index}, {error.subject}"
            raise FoveateError(subject, error.cause, error.remedy) from error
        digest = hashlib.sha256(contents).hexdigest()
        if digest not in self._entries:
            with self._lock, translate_disk_full(Path(tempfile.gettempdir())):
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(contents)
                self._file.flush()
            path = f"{_DIRECTORY_NAME}/{index:06}-{digest[:12]}"
            self._entries[digest] = path, offset, len(contents)
        path, offset, length = self._entries[digest]
        return MemoryPath(path, partial(self._read_range, offset, length))

    def _read_range(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)

    def _encode_image(self, image: Any) -> bytes:
        """Return a lossless, uncompressed file that decodes to the same pixels as `image`."""
        if isinstance(image, bytes):
            return image
        if isinstance(image, VideoFrame):
            image, _ = image.to_image()
        elif isinstance(image, ImageArray):
            image = self._image_loader.convert_array(image)
        decoded_image, file = decode_image(image).image, io.BytesIO()
        with translate_decoding_errors(image):
            if isinstance(decoded_image, Raster):
                _write_tiff(decoded_image, file)
            else:
                self._write_png(decoded_image, file)
        return file.getvalue()

    def _write_png(self, image: Image.Image, file: io.BytesIO) -> None:
        if image.mode not in ALPHA_MODES:  # An alpha channel may hold data.
            image = self._image_loader.convert_to_rgb(image)
        image.save(file, "PNG", compress_level=0, icc_profile=None)


def _write_tiff(raster: Raster, file: io.BytesIO) -> None:
    import tifffile

    extra_samples = [
        "unassalpha" if index == raster.alpha_index else "unspecified"
        for index in range(1, raster.band_count)
    ]
    tifffile.imwrite(
        file,
        np.ascontiguousarray(raster.values if extra_samples else raster.values[..., 0]),
        photometric="minisblack",
        planarconfig="contig" if extra_samples else None,
        extrasamples=extra_samples,
        metadata=None,
    )
