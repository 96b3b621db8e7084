"""Fitting band mappings to the training images."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from foveate.data.dataset import Sample
from foveate.data.image_io.decoding import decode_image, to_raster
from foveate.data.parallel import map_in_threads
from foveate.data.rasters.band_mapping import BandMapping, build_mixing_matrix
from foveate.data.rasters.band_selection import (
    Matrix,
    encode_targets,
    extract_features,
    predicts_targets,
    sample_regions,
    select_bands,
)
from foveate.data.rasters.intensity_scaling import (
    COLOR_BAND_COUNT,
    DEFAULT_TAIL_OUTPUT_WIDTHS,
    IntensityRange,
    RasterStatistics,
    fit_intensity_ranges,
)
from foveate.data.rasters.raster import PixelDtype

_MIN_ALPHA_DATA_FRACTION = 0.25
_TARGET_SAMPLE_COUNT, _MIN_SAMPLES_PER_CLASS = 256, 8
_PREDICTIVE_TAIL_OUTPUT_WIDTH = 2.0
_MIN_TAIL_TO_SPAN_RATIO = 0.25


def fit_band_mappings(
    statistics: Mapping[Path, RasterStatistics], image_count: int, samples: Sequence[Sample]
) -> tuple[BandMapping, ...]:
    """Return one mapping for each sample type and band count in `statistics`.

    Args:
        image_count: The number of training images, including 8-bit grayscale and RGB images.
        samples: The training samples. Their labels determine which extra bands and outliers
            are predictive.
    """
    alpha_data_count = sum(entry.has_data_in_alpha for entry in statistics.values())
    alpha_is_data = alpha_data_count >= _MIN_ALPHA_DATA_FRACTION * image_count
    groups: dict[tuple[PixelDtype, int], dict[Path, RasterStatistics]] = defaultdict(dict)
    for path, entry in sorted(statistics.items()):
        sample_type, band_count = entry.pixel_format
        is_8_bit_gray_or_rgb = sample_type == "uint8" and band_count in (1, COLOR_BAND_COUNT)
        if not is_8_bit_gray_or_rgb and (alpha_is_data or not entry.has_data_in_alpha):
            groups[entry.pixel_format][path] = entry
    return tuple(
        _fit_mapping(list(group.values()), [sample for sample in samples if sample.path in group])
        for _, group in sorted(groups.items())
    )


def _fit_mapping(statistics: Sequence[RasterStatistics], samples: Sequence[Sample]) -> BandMapping:
    intensity_ranges = fit_intensity_ranges(statistics)
    selected_bands = list(range(min(len(intensity_ranges), COLOR_BAND_COUNT)))
    tail_lengths = np.array([(x.low - x.minimum, x.maximum - x.high) for x in intensity_ranges])
    has_long_tail = tail_lengths > [[_MIN_TAIL_TO_SPAN_RATIO * x.span] for x in intensity_ranges]
    tail_output_widths = np.full(tail_lengths.shape, DEFAULT_TAIL_OUTPUT_WIDTHS)
    has_extra_bands = len(intensity_ranges) > COLOR_BAND_COUNT
    if (has_extra_bands or has_long_tail.any()) and (
        features_and_targets := _build_features_and_targets(samples, intensity_ranges)
    ):
        features, targets = features_and_targets
        for band, tail_index in np.argwhere(has_long_tail):
            if predicts_targets(features[:, band, tail_index], targets):
                shares_range = [x == intensity_ranges[band] for x in intensity_ranges]
                tail_output_widths[shares_range, tail_index] = _PREDICTIVE_TAIL_OUTPUT_WIDTH
        if has_extra_bands:
            selected_bands = select_bands(features, targets)
    curves = (
        x.build_curve(widths)
        for x, widths in zip(intensity_ranges, tail_output_widths, strict=True)
    )
    [(nodata, _)] = Counter(entry.nodata for entry in statistics).most_common(1)
    return BandMapping(
        statistics[0].sample_type,
        tuple(curves),
        build_mixing_matrix(len(intensity_ranges), selected_bands),
        nodata if nodata is not None and math.isfinite(nodata) else None,
    )


def _build_features_and_targets(
    samples: Sequence[Sample], intensity_ranges: Sequence[IntensityRange]
) -> tuple[Matrix, Matrix] | None:
    """Return features and targets of some regions, or None if no class varies among them."""
    regions_by_sample = map_in_threads(
        partial(_extract_region_features, intensity_ranges), _select_samples(samples)
    )
    regions = [region for sample_regions in regions_by_sample for region in sample_regions]
    if not regions or not (targets := encode_targets([labels for _, labels in regions])).size:
        return None
    return np.array([features for features, _ in regions]), targets


def _select_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return a random subset in which rare classes are represented."""
    shuffled_samples = sorted(samples, key=lambda sample: sample.path)
    random.Random(0).shuffle(shuffled_samples)
    tag_counts = Counter[str]()
    priority_samples: list[Sample] = []
    other_samples: list[Sample] = []
    for sample in shuffled_samples:
        is_needed = any(tag_counts[tag] < _MIN_SAMPLES_PER_CLASS for tag in sample.tags)
        (priority_samples if is_needed else other_samples).append(sample)
        tag_counts.update(sample.tags)
    return (
        priority_samples[: 4 * _TARGET_SAMPLE_COUNT]
        + other_samples[: max(0, _TARGET_SAMPLE_COUNT - len(priority_samples))]
    )


def _extract_region_features(
    intensity_ranges: Sequence[IntensityRange], sample: Sample
) -> list[tuple[Matrix, frozenset[str]]]:
    raster = to_raster(decode_image(sample.path).image)
    if raster.band_count == len(intensity_ranges):
        raster = raster.declare_alpha_as_data()
    regions = sample_regions(raster, sample)
    return [(extract_features(region, intensity_ranges), labels) for region, labels in regions]


def describe_mapping(mapping: BandMapping) -> str:
    """Return a line for the training log. Bands are numbered from 1."""
    band_descriptions = [
        "band {} from {:.6g} to {:.6g}".format(index + 1, *curve.get_linear_range())
        for index, curve in enumerate(mapping.curves)
        if any(mapping.mixing[index])
    ]
    bands_text = ", ".join(band_descriptions)
    line = f"Images with {len(mapping.curves)} {mapping.sample_type} band(s): using {bands_text}."
    if len(band_descriptions) < len(mapping.curves):
        line += " The other bands are not used, as the labels show no additional signal in them."
    return line
