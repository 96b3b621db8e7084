"""The mapping of a raster's bands to 8-bit RGB, which is saved with a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from foveate.data.rasters.raster import PixelDtype, Raster

MixingMatrix = tuple[tuple[float, float, float], ...]
"""For each band, its weights in red, green and blue."""

_CHUNK_PIXEL_COUNT = 2**20


@dataclass(frozen=True)
class ToneCurve:
    """A piecewise linear map from sample values to 0..255, constant beyond its ends."""

    inputs: tuple[float, ...]
    outputs: tuple[float, ...]

    def map_values(self, band: NDArray[np.floating]) -> NDArray[np.float64]:
        """Return `band` mapped to 0..255. Missing values (NaN) become 0."""
        return np.nan_to_num(np.interp(band, self.inputs, self.outputs), copy=False)

    def get_linear_range(self) -> tuple[float, float]:
        """Return the values that the steepest segment, if extended, maps to 0 and 255."""
        slopes = np.diff(self.outputs) / np.diff(self.inputs)
        index = slopes.argmax()
        black = self.inputs[index] - self.outputs[index] / slopes[index]
        return float(black), float(black + 255 / slopes[index])


@dataclass(frozen=True)
class BandMapping:
    """A conversion to RGB for rasters of one `sample_type` and band count.

    Attributes:
        curves: The tone curve of each band.
        mixing: The [bands, 3] matrix that maps the scaled bands to red, green and blue.
        nodata: The missing value of sources that declare none, such as arrays.
    """

    sample_type: PixelDtype
    curves: tuple[ToneCurve, ...]
    mixing: MixingMatrix
    nodata: float | None = None

    def render_rgb(self, raster: Raster, background: tuple[int, int, int]) -> NDArray[np.uint8]:
        """Return RGB pixels [height, width, 3]. Bands beyond the last curve are ignored."""
        if raster.nodata is None:
            raster = replace(raster, nodata=self.nodata)
        width, height = raster.size
        pixels = np.empty((height, width, 3), np.uint8)
        row_count = max(1, _CHUNK_PIXEL_COUNT // width)
        for start in range(0, height, row_count):
            rows = slice(start, start + row_count)
            pixels[rows] = self._render_chunk(raster.crop(rows), background).round()
        return pixels

    def _render_chunk(
        self, raster: Raster, background: tuple[int, int, int]
    ) -> NDArray[np.float64]:
        used_bands = np.flatnonzero(np.any(self.mixing, axis=1))
        band_indices = raster.get_data_band_indices()
        bands = [self.curves[i].map_values(raster.read_band(band_indices[i])) for i in used_bands]
        rgb = np.dstack(bands) @ np.array(self.mixing)[used_bands]
        if raster.alpha_index is None:
            return rgb
        opacity = raster.read_opacity()[..., None]
        return opacity * rgb + (1 - opacity) * background


def build_mixing_matrix(band_count: int, selected_bands: Sequence[int]) -> MixingMatrix:
    """Return weights that distribute `selected_bands` evenly over RGB. One band gives gray."""
    weights = np.zeros((band_count, 3))
    overlaps = np.eye(len(selected_bands)).repeat(3, axis=1).reshape(len(selected_bands), 3, -1)
    weights[list(selected_bands)] = overlaps.mean(2)
    return tuple((red, green, blue) for red, green, blue in weights.tolist())


def find_band_mapping(
    mappings: Sequence[BandMapping], raster: Raster, band_count: int
) -> BandMapping | None:
    """Return the mapping for `band_count` bands and the sample type of `raster`, or None.

    The integer and float types can substitute for each other, but not for uint8.
    """
    is_8_bit = raster.sample_type == "uint8"
    candidates = [
        mapping
        for mapping in mappings
        if len(mapping.curves) == band_count and (mapping.sample_type == "uint8") == is_8_bit
    ]
    return max(candidates, key=lambda x: x.sample_type == raster.sample_type, default=None)
