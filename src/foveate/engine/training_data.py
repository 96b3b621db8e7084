"""Splitting labeled files into training and validation sets, and caching their features."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

from foveate import distributed
from foveate.console import logger, track_progress
from foveate.data.dataset import Dataset
from foveate.data.duplicates import merge_duplicates, remove_training_duplicates
from foveate.data.image_scan import MIN_IMAGE_COUNT, get_readable_digests
from foveate.data.splits import split_off_validation
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile
from foveate.engine.predictor import create_data_loader
from foveate.engine.settings import TrainingSettings
from foveate.errors import FoveateError


class TrainingData(NamedTuple):
    """The data sets of a training run, each with its `digests` set.

    Attributes:
        validation: The validation set. Empty if there are too few images to hold out.
        refit: The training and validation samples together, or None if there is no refit stage.
        is_cached: False if some features are computed on every pass.
    """

    training: Dataset
    validation: Dataset
    refit: Dataset | None
    is_cached: bool


def split_training_data(
    training: Dataset,
    validation: Dataset | None,
    digests: Mapping[Path, str],
    settings: TrainingSettings,
    is_cached: bool,
) -> TrainingData:
    """Keep the images in `digests`, and split off a validation set if `validation` is empty."""
    training, refit_data = select_readable_samples(training, digests), None
    if validation:
        validation = merge_duplicates(replace(validation, digests=digests), digests)
        validation = remove_training_duplicates(training, validation, digests)
    if not validation:
        refit_data = training if is_cached and len(training) <= settings.small_set else None
        fraction = settings.validation_share * (2 if refit_data else 1)
        training, validation = split_off_validation(training, fraction, settings.seed)
    logger.info(f"Training on {len(training)} images, validating on {len(validation)}.")
    return TrainingData(training, validation, refit_data if validation else None, is_cached)


def select_readable_samples(dataset: Dataset, digests: Mapping[Path, str] | None = None) -> Dataset:
    """Return the samples that can be decoded, with their `digests`, and with copies merged."""
    digests = get_readable_digests(dataset) if digests is None else digests
    if not (readable_dataset := merge_duplicates(replace(dataset, digests=digests), digests)):
        remedy = "Replace the files named above with undamaged copies"
        raise FoveateError(dataset.source, "none of the images can be read", remedy)
    return readable_dataset


def fill_cache(
    extractor: FeatureExtractor, files: Sequence[ImageFile], deadline: float, seed: int
) -> tuple[set[str], bool]:
    """Cache the missing features, in random order, until the cache is full or time runs out.

    Returns the digests of the files skipped at `deadline`, and whether all other files are cached.
    """
    if not extractor.is_frozen:
        return set(), False
    files = list(files)
    random.Random(seed).shuffle(files)
    files = list({file.digest: file for file in files}.values())

    def is_missing(file: ImageFile) -> bool:
        keys = (extractor.get_cache_key(file.digest, view) for view in extractor.views)
        return any(extractor.cache.get(key) is None for key in keys)

    def cache_batches(batches: Sequence[Sequence[ImageFile]]) -> Iterator[bool]:
        for images in create_data_loader(extractor.load_image, chain(*batches), batch_size):
            for view in extractor.views:
                extractor.extract_features(images, view)
            yield extractor.cache.is_write_disabled

    missing_flags = distributed.map_across_ranks(lambda shard: map(is_missing, shard), files)
    missing_files = [file for file, flag in zip(files, missing_flags, strict=True) if flag]
    cached_count, computed_count = len(files) - len(missing_files), 0
    batch_size = extractor.batch_size
    logger.info(f"Features: {cached_count} images cached, {len(missing_files)} to compute.")
    batches = list(batched(missing_files, batch_size))
    with track_progress("Computing features", len(missing_files), deadline) as advance:
        write_disabled_flags = distributed.map_across_ranks(cache_batches, batches)
        for batch, is_write_disabled in zip(batches, write_disabled_flags, strict=True):
            if is_write_disabled:
                return set(), False
            computed_count += len(batch)
            advance(len(batch))
            has_min_image_count = cached_count + computed_count >= MIN_IMAGE_COUNT
            if has_min_image_count and distributed.is_past_deadline(deadline):
                break
    return {file.digest for file in missing_files[computed_count:]}, True
