"""Reading TIFF files that have a high bit depth or extra bands."""

import logging
import math
import re
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL.Image import DecompressionBombError
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from foveate.data.limits import MAX_BAND_COUNT, MAX_PIXEL_COUNT, MAX_RASTER_BYTES
from foveate.data.rasters.raster import TRANSPOSED_ORIENTATIONS, Raster

_DIRECT_PHOTOMETRICS = PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB
_ALPHA_SAMPLES = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA

# A damaged file is reported once, by its exception.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff_size(file: BinaryIO) -> tuple[int, int]:
    """Read the width and height from the header, with the orientation tag applied."""
    with _open_tiff(file) as tiff:
        series = tiff.series[0]
        if _is_raster(series):
            page, axis_sizes = series.keyframe, _get_axis_sizes(series)
        else:
            page, axis_sizes = tiff.pages.first, _get_axis_sizes(tiff.pages.first)
        if _get_orientation(page) in TRANSPOSED_ORIENTATIONS:
            return axis_sizes["Y"], axis_sizes["X"]
        return axis_sizes["X"], axis_sizes["Y"]


def read_tiff_pixel_count(file: BinaryIO) -> int:
    """Read the pixel count from the header. A pixel counts once for every four samples."""
    with _open_tiff(file) as tiff:
        series = tiff.series[0]
        source = _select_source(series)[0] if _is_raster(series) else tiff.pages.first
        axis_sizes = _get_axis_sizes(source)
        return max(axis_sizes["Y"] * axis_sizes["X"], math.prod(source.shape) // 4)


def read_tiff(file: BinaryIO) -> Raster | None:
    """Read the first image of the file, or None if Pillow decodes it without loss."""
    with _open_tiff(file) as tiff:
        if not _is_raster(series := tiff.series[0]):
            return None
        page, axis_sizes = series.keyframe, _get_axis_sizes(series)
        if series.dtype.kind not in "iuf":
            raise ValueError(f"samples of type {series.dtype} are not supported")
        if (band_count := _count_bands(series)) > MAX_BAND_COUNT:
            raise ValueError(f"{band_count} bands exceed the limit of {MAX_BAND_COUNT}")
        source, axes = _select_source(series)
        if axis_sizes["Y"] * axis_sizes["X"] > MAX_PIXEL_COUNT or source.nbytes > MAX_RASTER_BYTES:
            raise DecompressionBombError
        # tifffile would fill a truncated strip with zeros.
        for tiff_page in [page] if source is page else filter(None, series.pages):
            segments = zip(tiff_page.dataoffsets, tiff_page.databytecounts, strict=True)
            end_offsets = map(sum, segments)
            if max(end_offsets) > tiff.filehandle.size:
                raise EOFError("the file is truncated")
        values = _to_height_width_bands(source.asarray(), axes)
        return _build_raster(values, page).apply_orientation(_get_orientation(page))


def _select_source(series: Any) -> tuple[Any, str]:
    """Return what to decode, and its axes. Of a depth or time series, that is the first page."""
    page, axes = series.keyframe, _get_axes(series)
    return (page, page.axes) if "C" not in axes and axes.endswith(page.axes) else (series, axes)


def _open_tiff(file: BinaryIO) -> tifffile.TiffFile:
    """Ignore metadata that would make tifffile assemble the image from other files."""
    tiff = tifffile.TiffFile(file, is_mmstack=False, is_ndtiff=False)
    if len(set(re.findall(r'FileName="([^"]*)"', tiff.ome_metadata or ""))) <= 1:
        return tiff
    tiff.close()
    file.seek(0)
    return tifffile.TiffFile(file, is_mmstack=False, is_ndtiff=False, is_ome=False)


def _is_raster(series: Any) -> bool:
    page = series.keyframe
    has_extra_bands = _count_bands(series) != (3 if page.photometric == PHOTOMETRIC.RGB else 1)
    is_high_depth = page.bitspersample > 8 or page.sampleformat != tifffile.SAMPLEFORMAT.UINT
    return page.photometric in _DIRECT_PHOTOMETRICS and (is_high_depth or has_extra_bands)


def _count_bands(series: Any) -> int:
    axis_sizes = _get_axis_sizes(series)
    return axis_sizes.get("C", 1) * axis_sizes.get("S", 1)


def _get_axis_sizes(series: Any) -> dict[str, int]:
    return dict(zip(_get_axes(series), series.shape, strict=True))


def _get_axes(series: Any) -> str:
    """Return tifffile's axis codes, inferring the band axis of a 3-D array stored as pages."""
    if series.axes == "QYX":
        return "YXC" if series.shape[2] < min(series.shape[:2]) else "CYX"
    return series.axes


def _get_orientation(page: Any) -> int:
    return page.tags.valueof("Orientation", 1)


def _to_height_width_bands(array: np.ndarray, axes: str) -> np.ndarray:
    array = array[tuple(slice(None) if axis in "YXCS" else 0 for axis in axes)]
    image_axes = [axis for axis in axes if axis in "YXCS"]
    array = np.moveaxis(array, [image_axes.index("Y"), image_axes.index("X")], [0, 1])
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def _build_raster(values: np.ndarray, page: Any) -> Raster:
    # page.nodata is 0 when the tag is absent or does not fit the sample type.
    declared_nodata = page.tags.valueof("GDAL_NODATA")
    nodata = float(declared_nodata.replace(",", ".")) if declared_nodata else None
    if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
        white = 2**page.bitspersample - 1
        values[..., 0] = white - values[..., 0]
        nodata = None if nodata is None else white - nodata
    for index, kind in enumerate(page.extrasamples, values.shape[2] - len(page.extrasamples)):
        if kind in _ALPHA_SAMPLES:
            return Raster(values, index, kind == EXTRASAMPLE.ASSOCALPHA, nodata)
    return Raster(values, nodata=nodata)
