"""The image loader. It gives training, prediction and visualization the same RGB pixels."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveate.console import logger
from foveate.data.image_io.arrays import ImageArray
from foveate.data.image_io.decoding import (
    ALPHA_MODES,
    decode_image,
    read_exif,
    read_upright_size,
    to_raster,
)
from foveate.data.image_io.files import (
    FileContents,
    ImageSource,
    get_source_path,
    translate_decoding_errors,
)
from foveate.data.image_io.legacy_decoding import decode_legacy_image
from foveate.data.rasters.band_mapping import (
    BandMapping,
    ToneCurve,
    build_mixing_matrix,
    find_band_mapping,
)
from foveate.data.rasters.intensity_scaling import (
    COLOR_BAND_COUNT,
    RasterStatistics,
    fit_per_image_mapping,
    is_out_of_range,
)
from foveate.data.rasters.raster import Raster
from foveate.data.video.frames import VideoFrame

__all__ = [
    "FileContents",
    "ImageLoader",
    "ImageSource",
    "LoadedImage",
    "get_source_path",
    "read_exif",
    "read_upright_size",
]

_NO_BAND_MAPPING_WARNING = (
    "No training image had {} {} band(s), so each such image is scaled by its own values, and its "
    "brightness is not comparable with that of the training images."
)
_OUT_OF_RANGE_WARNING = (
    "The values of an image lie outside the range of the training images, so it is clipped to one "
    "color. Check that it has the same unit and bit depth."
)
_warn_once = cache(logger.warning)


@dataclass(frozen=True)
class LoadedImage:
    """An RGB `image` with its EXIF orientation applied.

    `width` and `height` are those of the source, which exceed those of a downscaled JPEG.
    """

    image: Image.Image
    width: int
    height: int


@dataclass(frozen=True)
class ImageLoader:
    """Decodes any image source to 8-bit RGB. The fields are saved with each model.

    Attributes:
        background: The color behind transparent pixels.
        levels: The values of a high-bit-depth grayscale image that map to black and white. A
            matching band mapping takes precedence, and `levels` then describes its linear segment.
        band_rules: The band mapping for each sample type and band count of the training images.
            A raster without a matching mapping is scaled by its own statistics.
        legacy_decoding: Whether to decode as model format 1 did.
    """

    background: tuple[int, int, int] = (255, 255, 255)
    levels: tuple[float, float] | None = None
    band_rules: tuple[BandMapping, ...] = ()
    legacy_decoding: bool = False

    def load(self, source: ImageSource, min_size: int | None = None) -> LoadedImage:
        """Decode `source`. A JPEG or a frame may be downscaled, with no side below `min_size`."""
        if isinstance(source, VideoFrame):
            image, size = source.to_image(min_size)
            return LoadedImage(image, *size)
        if isinstance(source, np.ndarray | ImageArray):
            source = self.convert_array(ImageArray.from_array(source))
        if self.legacy_decoding:
            decoded_image, size = decode_legacy_image(source, min_size, self.levels)
        else:
            decoded_image, size = decode_image(source, min_size)
        with translate_decoding_errors(source):
            return LoadedImage(self.convert_to_rgb(decoded_image), *size)

    def convert_array(self, image: ImageArray) -> NDArray[Any]:
        """Return [height, width, channels], as uint8 or in the unit of high-bit-depth files."""
        values = image.to_channels_last()
        is_native = image.value_range is None and self._has_scaling_rule(Raster(values))
        return values if is_native else image.scale_values(values)

    def _has_scaling_rule(self, raster: Raster) -> bool:
        if raster.values.dtype == bool:
            return False
        if raster.band_count == 1 and (self.levels or self.legacy_decoding):
            return True
        band_counts = raster.band_count, min(raster.band_count, COLOR_BAND_COUNT)
        return any(find_band_mapping(self.band_rules, raster, count) for count in band_counts)

    def convert_to_rgb(self, decoded_image: Image.Image | Raster) -> Image.Image:
        if isinstance(decoded_image, Raster):
            return self._render_raster(decoded_image)
        if self.band_rules and decoded_image.mode in ALPHA_MODES:
            raster = to_raster(decoded_image)
            if find_band_mapping(self.band_rules, raster, raster.band_count):
                return self._render_raster(raster)
        if not decoded_image.has_transparency_data:
            return decoded_image.convert("RGB")
        canvas = Image.new("RGBA", decoded_image.size, self.background)
        return Image.alpha_composite(canvas, decoded_image.convert("RGBA")).convert("RGB")

    def _render_raster(self, raster: Raster) -> Image.Image:
        mapping = find_band_mapping(self.band_rules, raster, raster.band_count)
        if mapping or raster.has_data_in_alpha():
            raster = raster.declare_alpha_as_data()
        return Image.fromarray(self._select_mapping(raster).render_rgb(raster, self.background))

    def _select_mapping(self, raster: Raster) -> BandMapping:
        band_count = len(raster.get_data_band_indices())
        for mapped_band_count in (band_count, min(band_count, COLOR_BAND_COUNT)):
            if mapping := find_band_mapping(self.band_rules, raster, mapped_band_count):
                if is_out_of_range(raster, mapping):
                    _warn_once(_OUT_OF_RANGE_WARNING)
                return mapping
        if raster.sample_type == "uint8" and band_count != 2:
            mapped_band_count = min(band_count, COLOR_BAND_COUNT)
            return _build_linear_mapping(raster, mapped_band_count, (0, 255))
        if self.levels and band_count == 1:
            return _build_linear_mapping(raster, 1, self.levels)
        if self.band_rules:
            _warn_once(_NO_BAND_MAPPING_WARNING.format(band_count, raster.sample_type))
        return fit_per_image_mapping(RasterStatistics.from_raster(raster), COLOR_BAND_COUNT)


def _build_linear_mapping(
    raster: Raster, band_count: int, input_range: tuple[float, float]
) -> BandMapping:
    curves = (ToneCurve(input_range, (0, 255)),) * band_count
    mixing_matrix = build_mixing_matrix(band_count, range(band_count))
    return BandMapping(raster.sample_type, curves, mixing_matrix)
