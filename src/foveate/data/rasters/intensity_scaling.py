"""Measuring the intensity range of rasters, and fitting tone curves that are robust to outliers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from foveate.data.rasters.band_mapping import BandMapping, ToneCurve, build_mixing_matrix
from foveate.data.rasters.raster import PixelDtype, Raster

BandQuantiles = NDArray[np.float64]
"""[..., 4]: the minimum, the low and high quantile, and the maximum of a band. NaN if empty."""

COLOR_BAND_COUNT = 3
DEFAULT_TAIL_OUTPUT_WIDTHS = 0.0, 1 / 16
"""The output range of low and high outliers, as a multiple of that of the linear segment.

Low outliers are mostly undeclared nodata. High outliers stay brighter than any typical value.
"""

_NODATA_SENTINELS = -99999, -32768, -32767, -9999, -999
_PIXEL_QUANTILE, _IMAGE_QUANTILE, _TAIL_QUANTILE = 0.005, 0.05, 0.1
_LINEAR_MARGIN = 0.1
_MIN_PIXEL_COUNT, _MIN_DISTINCT_COUNT, _MAX_QUANTILE_SAMPLE_COUNT = 64, 4, 2**16
_MIN_RANGE_FRACTION = 0.25
"""A band whose span is below this fraction of a shared or full range is scaled independently."""
_SUBSAMPLING_SLICE = slice(None, None, 4)
_IDENTITY_CURVE = ToneCurve((0.0, 255.0), (0.0, 255.0))


@dataclass(frozen=True)
class RasterStatistics:
    """The statistics of one raster. `quantiles` has a row for each band other than alpha."""

    sample_type: PixelDtype
    quantiles: BandQuantiles
    nodata: float | None
    has_data_in_alpha: bool

    @classmethod
    def from_raster(cls, raster: Raster) -> Self:
        if has_data_in_alpha := raster.has_data_in_alpha():
            raster = raster.declare_alpha_as_data()
        quantiles = [
            _measure_quantiles(read_valid_band(raster, i)) for i in raster.get_data_band_indices()
        ]
        return cls(raster.sample_type, np.array(quantiles), raster.nodata, has_data_in_alpha)

    @property
    def pixel_format(self) -> tuple[PixelDtype, int]:
        return self.sample_type, len(self.quantiles)

    def differs_in_intensity(self, other: Self) -> bool:
        """Return whether a band's typical values differ too much for `other` to be a copy."""
        if self.pixel_format != other.pixel_format:
            return False
        first, second = self.quantiles[:, 1:3], other.quantiles[:, 1:3]
        tolerance = np.minimum(np.ptp(first, axis=1), np.ptp(second, axis=1)) / 4
        return bool((abs(first.mean(1) - second.mean(1)) > tolerance).any())


def read_valid_band(raster: Raster, index: int) -> NDArray[np.floating]:
    """Return one band, with NaN also for conventional nodata values that are not declared."""
    band = raster.read_band(index)
    if raster.values.dtype.kind != "u":
        band[np.isin(band, _NODATA_SENTINELS)] = np.nan
    return band


def measure_extremes(band: NDArray[np.floating]) -> tuple[float, float]:
    """Return the extremes that two adjacent pixels reach, which excludes hot and dead pixels."""
    pairs = [(band, band)]
    if band.size >= _MIN_PIXEL_COUNT:
        pairs = [(band[1:], band[:-1]), (band[:, 1:], band[:, :-1])]
    lows = [np.fmin.reduce(np.maximum(*pair), axis=None, initial=np.nan) for pair in pairs]
    highs = [np.fmax.reduce(np.minimum(*pair), axis=None, initial=np.nan) for pair in pairs]
    return float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs))


def _measure_quantiles(band: NDArray[np.floating]) -> list[float]:
    minimum, maximum = measure_extremes(band)
    if not minimum <= maximum:  # No two valid pixels are adjacent, or all neighbors alternate.
        minimum, maximum = (float(f.reduce(band, axis=None)) for f in (np.fmin, np.fmax))
    # A plateau at either extreme may be nodata or saturation, such as 0 or 65535.
    interior_values = band[(band > minimum) & (band < maximum)]
    subsample = interior_values[:: 1 + interior_values.size // _MAX_QUANTILE_SAMPLE_COUNT]
    if subsample.size < _MIN_PIXEL_COUNT or np.unique(subsample).size < _MIN_DISTINCT_COUNT:
        return [minimum, minimum, maximum, maximum]
    return [minimum, *np.quantile(subsample, [_PIXEL_QUANTILE, 1 - _PIXEL_QUANTILE]), maximum]


@dataclass(frozen=True)
class IntensityRange:
    """A band's typical values, `low` to `high`, and outlier limits, `minimum` and `maximum`."""

    minimum: float
    low: float
    high: float
    maximum: float

    @classmethod
    def fit(cls, quantiles: BandQuantiles) -> Self:
        """Return the range of one band, from its `quantiles` [images, 4] in many images."""
        quantiles = quantiles[~np.isnan(quantiles).any(1)]
        if not len(quantiles):
            return cls(0.0, 0.0, 0.0, 0.0)
        minima, lows, highs, maxima = quantiles.T
        low = np.quantile(lows, _IMAGE_QUANTILE, method="lower")
        high = np.quantile(highs, 1 - _IMAGE_QUANTILE, method="higher")
        margin = _LINEAR_MARGIN * (high - low) if high > low else math.inf
        low, minimum = _extend_limit(-low, -minima, margin)
        high, maximum = _extend_limit(high, maxima, margin)
        return cls(0 - minimum, 0 - low, high, maximum)

    @property
    def span(self) -> float:
        return self.high - self.low

    def build_curve(
        self, tail_output_widths: Sequence[float] = DEFAULT_TAIL_OUTPUT_WIDTHS
    ) -> ToneCurve:
        """Return a curve that is linear from `low` to `high`.

        The outliers are compressed to at most `tail_output_widths`, as fractions of `span`.
        """
        if not self.span:
            return ToneCurve((self.low, self.low + (abs(self.low) or 1) / 256), (0.0, 255.0))
        low_tail = min((self.low - self.minimum) / self.span, tail_output_widths[0])
        high_tail = min((self.maximum - self.high) / self.span, tail_output_widths[1])
        positions = np.cumsum([0, low_tail, 1, high_tail])
        inputs = self.minimum, self.low, self.high, self.maximum
        knots = dict(zip(inputs, (255 * positions / positions[-1]).tolist(), strict=True))
        return ToneCurve(tuple(knots), tuple(knots.values()))


def _extend_limit(limit: float, maxima: NDArray[np.float64], margin: float) -> tuple[float, float]:
    """Return the largest of `maxima` within `margin` of `limit`, and a quantile of larger ones."""
    is_near = maxima <= limit + margin
    limit = float(maxima[is_near].max(initial=limit))
    if is_near.all():
        return limit, limit
    return limit, float(np.quantile(maxima[~is_near], 1 - _TAIL_QUANTILE, method="lower"))


def fit_intensity_ranges(statistics: Sequence[RasterStatistics]) -> list[IntensityRange]:
    """Return each band's range. Similar color bands share one range, which preserves hues."""
    quantiles = np.stack([entry.quantiles for entry in statistics], axis=1)  # [bands, images, 4]
    ranges = [IntensityRange.fit(band_quantiles) for band_quantiles in quantiles]
    if len(ranges) >= COLOR_BAND_COUNT:
        shared_range = IntensityRange.fit(_merge_bands(quantiles[:COLOR_BAND_COUNT]))
        if statistics[0].sample_type == "uint8":
            ranges[:COLOR_BAND_COUNT] = [IntensityRange(0.0, 0.0, 255.0, 255.0)] * COLOR_BAND_COUNT
        elif all(
            x.span >= _MIN_RANGE_FRACTION * shared_range.span for x in ranges[:COLOR_BAND_COUNT]
        ):
            ranges[:COLOR_BAND_COUNT] = [shared_range] * COLOR_BAND_COUNT
    return ranges


def _merge_bands(quantiles: BandQuantiles) -> BandQuantiles:
    lows, highs = np.fmin.reduce(quantiles[..., :2]), np.fmax.reduce(quantiles[..., 2:])
    return np.concatenate([lows, highs], axis=-1)


def is_out_of_range(raster: Raster, mapping: BandMapping) -> bool:
    """Return whether `mapping` clips every subsampled pixel of all the bands that it uses."""
    subsampled_raster = raster.crop(_SUBSAMPLING_SLICE, _SUBSAMPLING_SLICE)
    band_indices = raster.get_data_band_indices()
    valid_count = 0
    for curve, weights, index in zip(mapping.curves, mapping.mixing, band_indices, strict=False):
        if any(weights):
            band = read_valid_band(subsampled_raster, index)
            if ((band >= curve.inputs[0]) & (band <= curve.inputs[-1])).any():
                return False
            valid_count += int(np.isfinite(band).sum())
    return valid_count >= _MIN_PIXEL_COUNT


def fit_per_image_mapping(statistics: RasterStatistics, selected_band_count: int) -> BandMapping:
    """Return a mapping of the first `selected_band_count` bands, from one raster's statistics."""
    band_count = len(statistics.quantiles)
    curves = [band_range.build_curve() for band_range in fit_intensity_ranges([statistics])]
    if curve := _find_full_scale_curve(statistics):
        curves[:COLOR_BAND_COUNT] = [curve] * min(band_count, COLOR_BAND_COUNT)
    mixing_matrix = build_mixing_matrix(band_count, range(min(band_count, selected_band_count)))
    return BandMapping(statistics.sample_type, tuple(curves), mixing_matrix)


def _find_full_scale_curve(statistics: RasterStatistics) -> ToneCurve | None:
    """Return a linear curve over 0..1 or 0..2ⁿ-1, or None if the color bands fill too little."""
    if statistics.sample_type == "uint8":
        return _IDENTITY_CURVE
    minimum, low, high, maximum = _merge_bands(statistics.quantiles[:COLOR_BAND_COUNT])
    if not low >= 0:
        return None
    if statistics.sample_type == "float" and maximum <= 1:
        full_scale, span = 1.0, maximum - max(minimum, 0)
    else:
        full_scale, span = 2.0 ** max(8, math.ceil(math.log2(high + 1))) - 1, high - low
    if 0 < span < _MIN_RANGE_FRACTION * full_scale:
        return None
    return ToneCurve((0.0, full_scale), (0.0, 255.0))
