"""The candidate layouts for the sizes of a data set's images, and their saved form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import geometric_mean, median
from typing import Any

from pydantic import TypeAdapter

from foveate.models.glimpse import GlimpseLayout
from foveate.ops.boxes import get_box_sizes
from foveate.tasks.glimpses.settings import GlimpseSettings

_MIN_GLANCE_REDUCTION = 2  # A larger glance leaves few pixels for a glimpse to add.
_MAX_GLIMPSE_RATIO = 5 / 6  # Of the glance's size.
_MAX_ASPECT_RATIO = 8
_LAYOUT_KEY = "glimpse_layout"

type ImageSizes = Sequence[tuple[int, int]]
"""Widths and heights, in pixels."""


def list_layouts(
    settings: GlimpseSettings, image_sizes: ImageSizes, patch_size: int
) -> list[GlimpseLayout]:
    """Return a layout for each usable glance size. There is none if the images are too small."""
    image_size = median(math.sqrt(width * height) for width, height in image_sizes)
    aspect_ratio = geometric_mean(width / height for width, height in image_sizes)
    stretch = math.sqrt(min(max(aspect_ratio, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO))

    def round_to_patches(length: float) -> int:
        return patch_size * max(1, round(length / patch_size))

    layouts = []
    for size in sorted(set(settings.glance_sizes)):
        length = min(settings.size, _MAX_GLIMPSE_RATIO * size)
        glimpse_size, min_scale = round_to_patches(length), length / image_size
        scales = sorted({scale for scale in settings.scales if scale >= min_scale}, reverse=True)
        if scales and _MIN_GLANCE_REDUCTION * size <= image_size:
            glance_size = round_to_patches(size / stretch), round_to_patches(size * stretch)
            layout = GlimpseLayout(
                glance_size, glimpse_size, tuple(scales), settings.overlap, 0, settings.max_count
            )
            layouts.append(replace(layout, source_size=_compute_source_size(layout)))
    return layouts


def keep_scales(
    layout: GlimpseLayout, scales: Sequence[float], image_sizes: ImageSizes
) -> GlimpseLayout:
    """Return `layout` with only `scales`, and with a lower `source_size` if that saves decoding.

    Otherwise `source_size` is unchanged, since cached features depend on it.
    """
    layout = replace(layout, scales=tuple(scales))
    size, short_side = _compute_source_size(layout), median(map(min, image_sizes))
    saves_decoding = short_side // size > max(1, short_side // layout.source_size)
    return replace(layout, source_size=size) if saves_decoding else layout


def dump_layout(layout: GlimpseLayout | None) -> dict[str, Any]:
    """Return the entries of a model's fitted parameters."""
    return {_LAYOUT_KEY: asdict(layout)} if layout else {}


def parse_layout(fitted_parameters: Mapping[str, Any]) -> GlimpseLayout | None:
    values = fitted_parameters.get(_LAYOUT_KEY)
    return TypeAdapter(GlimpseLayout).validate_python(values) if values else None


def _compute_source_size(layout: GlimpseLayout) -> int:
    """Return the shorter side at which neither the glance nor a window is upscaled."""
    window_fraction = float(get_box_sizes(layout.make_window_grids()[-1]).max())
    return max(min(layout.glance_size), math.ceil(layout.glimpse_size / window_fraction))
