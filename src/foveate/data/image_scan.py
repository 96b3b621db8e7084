"""Decoding every image once before training, to find unreadable files and near-duplicates."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveate import distributed
from foveate.console import logger, track_progress
from foveate.data.dataset import Dataset, Sample
from foveate.data.groups import find_connected_components
from foveate.data.image import FileContents, ImageLoader
from foveate.data.image_io.decoding import ALPHA_MODES, decode_image, to_raster
from foveate.data.image_io.files import translate_decoding_errors
from foveate.data.near_duplicates import (
    THUMBNAIL_SIZE,
    IndexPairs,
    find_similar_pairs,
    make_thumbnail,
    select_mutual_neighbors,
)
from foveate.data.parallel import map_in_threads
from foveate.data.rasters.band_mapping import BandMapping
from foveate.data.rasters.fitting import describe_mapping, fit_band_mappings
from foveate.data.rasters.intensity_scaling import RasterStatistics, fit_per_image_mapping
from foveate.data.rasters.raster import Raster
from foveate.errors import UnreadableImageError

MIN_IMAGE_COUNT = 32
"""The minimum number of images that a run decodes, regardless of its time limit."""


@dataclass
class ImageScan:
    """The result of decoding a set of image files.

    Attributes:
        digests: The SHA-256 of each readable file.
        thumbnails: The thumbnail of each readable file, for near-duplicate search.
        decoding_errors: The error of each unreadable file.
        raster_statistics: The statistics of each image that has more than 8 bits, or extra bands.
        near_duplicates: Clusters of duplicates and near-duplicates, each sorted by path.
        mutual_neighbors: For two near-duplicates that are each other's nearest neighbor, maps
            the later path to the earlier one.
    """

    digests: dict[Path, str] = field(default_factory=dict)
    thumbnails: dict[Path, bytes] = field(default_factory=dict, repr=False)
    decoding_errors: dict[Path, UnreadableImageError] = field(default_factory=dict)
    raster_statistics: dict[Path, RasterStatistics] = field(default_factory=dict)
    near_duplicates: list[list[Path]] = field(default_factory=list)
    mutual_neighbors: dict[Path, Path] = field(default_factory=dict)
    _mapping_cache: dict[tuple[frozenset[Path], bool], tuple[BandMapping, ...]] = field(
        default_factory=dict, repr=False
    )

    def fit_image_loader(
        self, paths: Sequence[Path], samples: Sequence[Sample] = ()
    ) -> ImageLoader:
        """Return a loader fitted to the training images `paths`, whose labels are in `samples`."""
        readable_paths = {path for path in paths if path in self.digests}
        statistics = {
            path: self.raster_statistics[path]
            for path in readable_paths & self.raster_statistics.keys()
        }
        if not statistics:
            return ImageLoader()
        key = frozenset(readable_paths), bool(samples)
        if key not in self._mapping_cache:
            self._mapping_cache[key] = distributed.run_on_main_process(
                lambda: fit_band_mappings(statistics, len(readable_paths), samples)
            )
            for mapping in self._mapping_cache[key]:
                logger.info(describe_mapping(mapping))
        mappings = self._mapping_cache[key]
        gray_ranges = (
            mapping.curves[0].get_linear_range() for mapping in mappings if len(mapping.curves) == 1
        )
        return ImageLoader(levels=next(gray_ranges, None), band_rules=mappings)


class _ScannedImage(NamedTuple):
    digest: str
    statistics: RasterStatistics | None
    thumbnail: bytes


def scan_images(paths: Sequence[Path], deadline: float = math.inf, min_count: int = 0) -> ImageScan:
    """Decode `paths` in order, stopping at `deadline` once `min_count` images are readable."""
    scan = _decode_images(paths, deadline, min_count)
    thumbnails = scan.thumbnails
    sorted_paths = sorted(thumbnails, key=_get_natural_sort_key)
    pairs = distributed.run_on_main_process(
        lambda: find_similar_pairs([thumbnails[path] for path in sorted_paths])
    )
    if scan.raster_statistics:
        pairs = _drop_pairs_of_different_intensity(
            pairs, [scan.raster_statistics.get(path) for path in sorted_paths]
        )
    scan.near_duplicates = [
        [sorted_paths[i] for i in indices]
        for indices in find_connected_components(len(sorted_paths), pairs)
    ]
    scan.mutual_neighbors = {
        sorted_paths[max(pair)]: sorted_paths[min(pair)]
        for pair in select_mutual_neighbors(pairs).T
    }
    return scan


def _drop_pairs_of_different_intensity(
    pairs: IndexPairs, statistics: Sequence[RasterStatistics | None]
) -> IndexPairs:
    """Remove the `pairs` of rasters whose absolute intensity differs, which thumbnails omit."""
    statistics_pairs = ((statistics[first], statistics[second]) for first, second in pairs.T)
    is_different = [
        bool(first and second and first.differs_in_intensity(second))
        for first, second in statistics_pairs
    ]
    return pairs[:, ~np.array(is_different, bool)]


def _decode_images(
    paths: Sequence[Path], deadline: float = math.inf, min_count: int = 0
) -> ImageScan:
    """Return a scan without `near_duplicates` and `mutual_neighbors`."""
    scan = ImageScan()
    batches = list(batched(paths, MIN_IMAGE_COUNT))
    batch_results = distributed.map_across_ranks(partial(map_in_threads, _scan_batch), batches)
    with track_progress("Checking images", len(paths), deadline) as advance_progress:
        for batch, results in zip(batches, batch_results, strict=True):
            for path, result in zip(batch, results, strict=True):
                if isinstance(result, UnreadableImageError):
                    scan.decoding_errors[path] = result
                    continue
                scan.digests[path], scan.thumbnails[path] = result.digest, result.thumbnail
                if result.statistics:
                    scan.raster_statistics[path] = result.statistics
            advance_progress(len(batch))
            has_enough_images = len(scan.digests) >= max(min_count, MIN_IMAGE_COUNT)
            if has_enough_images and distributed.is_past_deadline(deadline):
                break
    return scan


def get_readable_digests(dataset: Dataset) -> Mapping[Path, str]:
    return scan_dataset(dataset)[1].digests if dataset.digests is None else dataset.digests


def scan_dataset(dataset: Dataset) -> tuple[Dataset, ImageScan]:
    """Return `dataset` with its `digests`, and a scan without near-duplicates."""
    scan = _decode_images(dataset.paths)
    for error in scan.decoding_errors.values():
        logger.warning(str(error))
    if scan.decoding_errors:
        logger.warning(
            f"Skipped {len(scan.decoding_errors)} of {len(dataset)} images as unreadable."
        )
    return replace(dataset, digests=scan.digests), scan


def _scan_batch(paths: Sequence[Path]) -> list[_ScannedImage | UnreadableImageError]:
    return list(map(_scan_image, paths))


def _scan_image(path: Path) -> _ScannedImage | UnreadableImageError:
    try:
        file_contents = FileContents.from_file(path)
        # A downscaled decode still reads the whole file, so it detects truncation.
        decoded_image, _ = decode_image(file_contents, min_size=4 * THUMBNAIL_SIZE)
        with translate_decoding_errors(path):
            image, statistics = _measure_image(decoded_image)
    except UnreadableImageError as error:
        return UnreadableImageError(*error.args)  # Drops the traceback, which references pixels.
    return _ScannedImage(file_contents.digest, statistics, make_thumbnail(image))


def _measure_image(
    decoded_image: Image.Image | Raster,
) -> tuple[Image.Image, RasterStatistics | None]:
    """Return an RGB image to which every band contributes, and the statistics of a raster."""
    if isinstance(decoded_image, Image.Image) and not (
        decoded_image.mode in ALPHA_MODES and to_raster(decoded_image).has_data_in_alpha()
    ):
        return ImageLoader().convert_to_rgb(decoded_image), None
    statistics = RasterStatistics.from_raster(to_raster(decoded_image))
    mapping = fit_per_image_mapping(statistics, selected_band_count=len(statistics.quantiles))
    return ImageLoader(band_rules=(mapping,)).convert_to_rgb(decoded_image), statistics


def _get_natural_sort_key(path: Path) -> str:
    """Return a sort key that orders frame9 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
