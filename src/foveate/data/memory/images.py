"""Recognizing the Python objects that hold images. Neither torch nor pandas is imported."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeGuard

from PIL import Image

from foveate.data.file_search import is_image_file
from foveate.data.image import ImageSource
from foveate.data.image_io.arrays import ImageArray, is_array
from foveate.data.video.frames import VideoFrame
from foveate.errors import FoveateError

_TYPE_REMEDY = "Pass a path, bytes, a PIL image, an array, a tensor, or an iterable of them"


def is_in_memory_image(value: object) -> bool:
    """Return whether `value` has the type of an image or a batch. An open file counts."""
    image_types = bytes | bytearray | memoryview | Image.Image | ImageArray | VideoFrame
    return isinstance(value, image_types) or is_array(value) or _is_file(value)


def is_path(value: object) -> TypeGuard[str | PathLike[str]]:
    """Return whether `value` is a path. A `VideoFrame` is not, although it is `PathLike`."""
    return isinstance(value, str | PathLike) and not isinstance(value, VideoFrame)


def is_batch(value: object) -> bool:
    return (isinstance(value, ImageArray) or is_array(value)) and ImageArray.from_array(
        value
    ).is_batch


def is_data_frame(value: object) -> bool:
    return hasattr(value, "columns") and hasattr(value, "shape")


def is_labeled_pair(item: Any) -> bool:
    """Return whether `item` is (image, label), as opposed to two images or anything else."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    image, label = item
    if not (isinstance(image, str | PathLike) or is_in_memory_image(image)):
        return False
    if isinstance(label, str):
        return not is_image_file(Path(label))
    if is_array(label):
        return label.ndim <= 1 + is_batch(image)
    return not (isinstance(label, PathLike) or is_in_memory_image(label))


def iterate_items(items: Any) -> Iterator[Any]:
    """Iterate over an iterable, or over a map-style data set, which may not raise IndexError."""
    if isinstance(items, Iterable) and not isinstance(items, Mapping):
        return iter(items)
    if hasattr(items, "__len__") and hasattr(items, "__getitem__") and not hasattr(items, "keys"):
        return (items[index] for index in range(len(items)))
    raise FoveateError(type(items).__name__, "not an image or a sequence", _TYPE_REMEDY)


def copy_images(source: Any) -> Iterator[ImageSource]:
    """Yield a copy of the in-memory image `source`, or of each image of a batch.

    Images wait in a queue, and a video reader may meanwhile refill the same buffer.
    """
    if _is_file(source):
        source = _read_binary_file(source)
    if isinstance(source, bytes | bytearray | memoryview):
        yield bytes(source)
    elif isinstance(source, VideoFrame):
        yield source  # The decoder does not reuse its buffer.
    elif isinstance(source, Image.Image):
        # An image that cannot be copied cannot be decoded either, and the loader reports it.
        with suppress(OSError, ValueError):
            source = source.copy()
        yield source
    elif isinstance(source, ImageArray) or is_array(source):
        yield from ImageArray.from_array(source).copy_images()
    else:
        raise FoveateError(type(source).__name__, "not an image type", _TYPE_REMEDY)


def _is_file(value: object) -> bool:
    return hasattr(value, "read") and hasattr(value, "seek")


def _read_binary_file(file: Any) -> bytes:
    """Return the whole contents of `file`, and restore its position."""
    with suppress(OSError, ValueError), ExitStack() as stack:
        with suppress(OSError):  # A pipe or an HTTP response is not seekable.
            position = file.tell()
            file.seek(0)
            stack.callback(file.seek, position)
        if isinstance(contents := file.read(), bytes):
            return contents
    remedy = "Open the file in the mode 'rb', or pass its path"
    raise FoveateError(type(file).__name__, "not an open binary file", remedy)
