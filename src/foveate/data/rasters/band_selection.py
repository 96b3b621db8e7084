"""Testing which bands and which outliers predict the labels, by stepwise discriminant analysis.

Without labels, a band or a hot spot that holds the signal is indistinguishable from one that
holds noise, and passing noise to the backbone reduces accuracy.
"""

import random
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveate.data.dataset import BoxXYXY, Sample
from foveate.data.rasters.intensity_scaling import (
    COLOR_BAND_COUNT,
    IntensityRange,
    measure_extremes,
    read_valid_band,
)
from foveate.data.rasters.raster import Raster

Matrix = NDArray[np.float64]

_MAX_BOX_COUNT, _BACKGROUND_ATTEMPT_COUNT = 2, 8
_PATCH_SIZE, _SCALE_COUNT = 64, 5
_MAX_OUTLIER_DISTANCE = 4.0
_MAX_STEP_COUNT, _MAX_EXTRA_BAND_COUNT = 8, 3
_SIGNIFICANCE, _LENIENT_SIGNIFICANCE = 0.01, 0.05
_MIN_CLASS_GAIN, _MIN_TOTAL_GAIN = 0.6, 0.5


def sample_regions(raster: Raster, sample: Sample) -> Iterator[tuple[Raster, frozenset[str]]]:
    """Yield the image with its tags, or some boxes, each with an equal-sized background crop."""
    if not sample.boxes:
        if sample.boxes is None or sample.tags:
            yield raster, sample.tags
        return
    generator, (width, height) = random.Random(sample.path.name), raster.size
    boxes_xyxy = np.array([box.xyxy for box in sample.boxes])
    for box in generator.sample(sample.boxes, min(len(sample.boxes), _MAX_BOX_COUNT)):
        region = _crop_box(raster, box.xyxy)
        if not region.values.size:
            continue
        yield region, frozenset({box.class_name})
        for _ in range(_BACKGROUND_ATTEMPT_COUNT):
            x, y = (generator.randint(0, n) for n in np.subtract((width, height), region.size))
            window = x, y, x + region.size[0], y + region.size[1]
            overlaps = (boxes_xyxy[:, :2] < window[2:]) & (boxes_xyxy[:, 2:] > window[:2])
            if not overlaps.all(1).any():
                yield _crop_box(raster, window), frozenset()
                break


def _crop_box(raster: Raster, xyxy: BoxXYXY) -> Raster:
    x1, y1, x2, y2 = (max(0, round(value)) for value in xyxy)
    return raster.crop(slice(y1, y2), slice(x1, x2))


def extract_features(region: Raster, intensity_ranges: Sequence[IntensityRange]) -> Matrix:
    """Return [bands, features]. The first two features measure the low and the high outliers."""
    rows = []
    for index, band_range in zip(region.get_data_band_indices(), intensity_ranges, strict=True):
        band = (read_valid_band(region, index) - band_range.low) / (band_range.span or 1)
        minimum, maximum = measure_extremes(band)
        outlier_distances = np.nan_to_num([-minimum, maximum - 1]).clip(0, _MAX_OUTLIER_DISTANCE)
        image = Image.fromarray(np.nan_to_num(band).clip(0, 1).astype(np.float32))
        patch = np.asarray(image.resize((_PATCH_SIZE, _PATCH_SIZE), Image.Resampling.BILINEAR))
        rows.append([*outlier_distances, *_compute_texture_features(patch)])
    return np.array(rows)


def _compute_texture_features(patch: NDArray[np.float32]) -> Iterator[float | np.floating]:
    yield from np.quantile(patch, [0, 0.05, 0.5, 0.95, 1])
    yield from (patch.mean(), patch.std())
    for _ in range(_SCALE_COUNT):
        gradients = [
            np.abs(patch[1:] - patch[:-1]),
            np.abs(patch[:, 1:] - patch[:, :-1]),
            np.abs(patch[1:, 1:] - patch[:-1, :-1]),
            np.abs(patch[1:, :-1] - patch[:-1, 1:]),
        ]
        energies = np.log([gradient.mean() + 1e-3 for gradient in gradients])
        peak_energy = np.log(max(gradient.max() for gradient in gradients) + 1e-3)
        yield from (energies.mean(), peak_energy - energies.mean(), energies.std())
        yield from (energies[0] - energies[1], energies[2] - energies[3])
        half_size = len(patch) // 2
        patch = patch.reshape(half_size, 2, half_size, 2).mean((1, 3))
    yield from (patch - patch.mean()).ravel()


def encode_targets(labels: Sequence[frozenset[str]]) -> Matrix:
    """Return [regions, classes], centered, for the classes that have two regions or more."""
    class_names = sorted(frozenset().union(*labels))
    targets = np.array(
        [[name in region_labels for name in class_names] for region_labels in labels], float
    )
    targets = targets[:, (targets.sum(0) >= 2) & (targets.sum(0) < len(labels))]
    return targets - targets.mean(0)


def predicts_targets(feature: Matrix, targets: Matrix) -> bool:
    """Return whether `feature` [regions] has two or more nonzero values and predicts `targets`."""
    return bool(np.count_nonzero(feature) >= 2 and _select_features(feature[:, None], targets).size)


def select_bands(features: Matrix, targets: Matrix) -> list[int]:
    """Return the bands to map to RGB, given `features` of shape [regions, bands, features].

    An extra band is selected if it explains substantial variance of `targets` that the color bands
    do not. The color bands are omitted only if they have no significant feature.
    """
    color_bands = list(range(COLOR_BAND_COUNT))
    color_features = features[:, color_bands].reshape(len(features), -1)
    selected_features = _select_features(
        color_features, targets, significance=_LENIENT_SIGNIFICANCE
    )
    predictive_color_bands = color_bands if selected_features.size else []
    band_significance = _SIGNIFICANCE / (features.shape[1] - COLOR_BAND_COUNT)
    extra_bands: list[int] = []
    while len(extra_bands) < _MAX_EXTRA_BAND_COUNT:
        errors = _compute_squared_errors(targets, selected_features)
        explained_variance = np.square(targets).sum() - errors.sum()
        candidates = []
        for band in sorted({*range(COLOR_BAND_COUNT, features.shape[1])} - {*extra_bands}):
            residuals = _regress_out_bands(
                features[:, band], features[:, color_bands + extra_bands]
            )
            added_features = _select_features(
                residuals, targets, selected_features, band_significance
            )
            predictors = np.hstack([selected_features, added_features])
            gains = errors - _compute_squared_errors(targets, predictors)
            is_large_gain = gains.sum() > _MIN_TOTAL_GAIN * explained_variance
            if added_features.size and (is_large_gain or (gains > _MIN_CLASS_GAIN * errors).any()):
                candidates.append((gains.sum(), band, added_features))
        if not candidates:
            break
        _, band, added_features = max(candidates, key=lambda candidate: candidate[0])
        extra_bands.append(band)
        selected_features = np.hstack([selected_features, added_features])
    return extra_bands + predictive_color_bands if extra_bands else color_bands


def _regress_out_bands(features: Matrix, other_bands: Matrix) -> Matrix:
    """Return each feature's residual, given the same feature of the other bands."""
    columns = range(features.shape[1])
    return np.hstack([_compute_residuals(features[:, [i]], other_bands[..., i]) for i in columns])


def _select_features(
    features: Matrix,
    targets: Matrix,
    covariates: Matrix | None = None,
    significance: float = _SIGNIFICANCE,
) -> Matrix:
    """Return the columns that forward selection adds, by a Bonferroni-corrected partial F-test."""
    from scipy.special import fdtrc

    covariates = features[:, :0] if covariates is None else covariates
    class_rank = int(np.linalg.matrix_rank(targets))
    columns: list[int] = []
    for _ in range(_MAX_STEP_COUNT):
        predictors = np.hstack([covariates, features[:, columns]])
        degrees_of_freedom = len(features) - 1 - class_rank - predictors.shape[1]
        if degrees_of_freedom < 1:
            break
        total_errors = _compute_squared_errors(features, predictors) + 1e-9
        full_predictors = np.hstack([predictors, targets])
        within_class_errors = _compute_squared_errors(features, full_predictors) + 1e-9
        f_values = (total_errors / within_class_errors - 1) * degrees_of_freedom / class_rank
        p_value = fdtrc(class_rank, degrees_of_freedom, max(f_values.max(), 0))
        if p_value > significance / features.shape[1]:
            break
        columns.append(int(f_values.argmax()))
    return features[:, columns]


def _compute_squared_errors(values: Matrix, predictors: Matrix) -> Matrix:
    return np.square(_compute_residuals(values, predictors)).sum(0)


def _compute_residuals(values: Matrix, predictors: Matrix) -> Matrix:
    design_matrix = np.hstack([np.ones((len(values), 1)), predictors])
    return values - design_matrix @ np.linalg.lstsq(design_matrix, values)[0]
