"""The decoded pixel array of an image, at full bit depth and with all bands (channels)."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

PixelDtype = Literal["uint8", "integer", "float"]

TRANSPOSED_ORIENTATIONS = frozenset({5, 6, 7, 8})
_MAX_MAGNITUDE = 1e30  # Excludes the fill values of GDAL (-3.4e38) and NetCDF (9.97e36).


@dataclass(frozen=True)
class Raster:
    """A decoded image of any bit depth and band count, as `values` [height, width, bands].

    Attributes:
        alpha_index: The band that the source declares as alpha.
        premultiplied: Whether the other bands are multiplied by that alpha.
        nodata: The value that the source declares as missing.
    """

    values: NDArray[Any]
    alpha_index: int | None = None
    premultiplied: bool = False
    nodata: float | None = None

    @classmethod
    def from_array(cls, array: NDArray[Any], alpha_band_counts: tuple[int, ...] = (2, 4)) -> Self:
        """Wrap `array`. Its last band is alpha if the band count is in `alpha_band_counts`."""
        values = np.atleast_3d(array)
        band_count = values.shape[2]
        return cls(values, band_count - 1 if band_count in alpha_band_counts else None)

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]

    @property
    def band_count(self) -> int:
        return self.values.shape[2]

    @property
    def sample_type(self) -> PixelDtype:
        if self.values.dtype == np.uint8:
            return "uint8"
        return "float" if self.values.dtype.kind == "f" else "integer"

    def read_band(self, index: int) -> NDArray[np.floating]:
        """Return one band as a float copy, with NaN for missing and transparent samples."""
        stored_values = self.values[..., index]
        band = stored_values.astype(np.promote_types(stored_values.dtype, np.float32))
        is_missing = ~(np.abs(band) < _MAX_MAGNITUDE)
        if self.nodata is not None and abs(self.nodata) < _MAX_MAGNITUDE:
            is_missing |= band == self.nodata
        if self.alpha_index is not None:
            opacity = self.read_opacity()
            is_missing |= opacity == 0
            if self.premultiplied:
                np.divide(band, opacity, out=band, where=~is_missing)
        band[is_missing] = np.nan
        return band

    def read_opacity(self) -> NDArray[np.float32]:
        """Return the alpha band, in 0..1."""
        alpha = self.values[..., self.alpha_index] / self._get_opaque_value()
        return np.nan_to_num(alpha).clip(0, 1).astype(np.float32)

    def _get_opaque_value(self) -> int:
        return 1 if self.sample_type == "float" else np.iinfo(self.values.dtype).max

    def get_data_band_indices(self) -> list[int]:
        return [index for index in range(self.band_count) if index != self.alpha_index]

    def has_data_in_alpha(self) -> bool:
        """Whether most of the declared alpha is neither transparent nor opaque.

        GDAL, tifffile and Pillow by default declare a fourth band as alpha, whatever it holds.
        """
        if self.alpha_index is None:
            return False
        alpha = self.values[..., self.alpha_index]
        return bool(((alpha == 0) | (alpha == self._get_opaque_value())).mean() < 0.5)

    def declare_alpha_as_data(self) -> Self:
        return replace(self, alpha_index=None, premultiplied=False)

    def crop(self, rows: slice, columns: slice = slice(None)) -> Self:
        return replace(self, values=self.values[rows, columns])

    def apply_orientation(self, orientation: int) -> Self:
        """Return the raster rotated and flipped by the EXIF or TIFF `orientation`."""
        values = self.values
        if orientation in TRANSPOSED_ORIENTATIONS:
            values = values.swapaxes(0, 1)
        row_step = -1 if orientation in (3, 4, 7, 8) else 1
        column_step = -1 if orientation in (2, 3, 6, 7) else 1
        return replace(self, values=values[::row_step, ::column_step])
