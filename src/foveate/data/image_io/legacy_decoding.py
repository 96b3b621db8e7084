"""Decoding for models saved in format 1: Pillow only, with linear intensity scaling."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveate.data.image_io.decoding import (
    HIGH_DEPTH_MODES,
    DecodableImage,
    DecodedImage,
    decode_image,
    decode_with_pillow,
)
from foveate.data.image_io.files import (
    open_file,
    open_with_pillow,
    translate_decoding_errors,
)


def decode_legacy_image(
    source: DecodableImage, min_size: int | None, levels: tuple[float, float] | None
) -> DecodedImage:
    """Decode `source`, and scale high bit depths so that `levels` map to black and white."""
    with translate_decoding_errors(source):
        if isinstance(source, np.ndarray):
            if not (image := _convert_array(source)):
                return decode_image(source)
            size = image.size
        elif isinstance(source, Image.Image):
            image, size = decode_with_pillow(source)
        else:
            with open_file(source) as file, open_with_pillow(file) as stored_image:
                image, size = decode_with_pillow(stored_image, min_size)
        return DecodedImage(
            _scale_intensity(image, levels) if image.mode in HIGH_DEPTH_MODES else image, size
        )


def _convert_array(array: NDArray[Any]) -> Image.Image | None:
    """Return `array` as an image, or None if model format 1 did not scale such arrays."""
    is_deep_gray = array.dtype != np.uint8 and array.shape[2] == 1
    return Image.fromarray(array[..., 0].astype(np.float32)) if is_deep_gray else None


def _scale_intensity(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    """Map `levels` to 0..255. The default range is that of the smallest sufficient bit depth."""
    stored_values = np.asarray(image)
    values = np.nan_to_num(stored_values.astype(np.float32), nan=0, posinf=0, neginf=0)
    is_transparent = stored_values == image.info.get("transparency")
    values[is_transparent] = 0
    bit_count = math.ceil(math.log2(max(float(values.max()), 1) + 1))
    black, white = levels or (min(float(values.min()), 0.0), 2.0**bit_count - 1)
    gray = ((values - black) * (255 / (white - black))).round().clip(0, 255)
    return Image.fromarray(np.dstack([gray, 255 * ~is_transparent]).astype(np.uint8))
