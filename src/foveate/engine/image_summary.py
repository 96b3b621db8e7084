"""Each image's embedding and uncertainty, which `embed` and `select` are computed from.

The summaries of a run are one cache entry, whose rows are keyed by the files' status. A
repeated run with the same model therefore reads no image and no features.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate.cache.artifact_cache import hash_source_files
from foveate.cache.feature_cache import CacheEntry, FeatureCache
from foveate.console import logger, track_progress
from foveate.data.image import FileContents
from foveate.data.image_hash_index import truncate_digest
from foveate.engine.feature_extractor import ImageFile, ImageInput
from foveate.engine.predictor import PredictionFailure, Predictor
from foveate.errors import FoveateError


class ImageSummary(NamedTuple):
    """A model's output for a batch of images, in the same form for every task.

    Attributes:
        embeddings: Unit vectors, [B, D].
        uncertainties: Non-negative, and comparable only between images of one model, [B].
        labels: The index of the class that contributes most to the uncertainty, [B].
    """

    embeddings: Tensor
    uncertainties: Tensor
    labels: Tensor


class FileSummaries(NamedTuple):
    """The readable `paths`, with a row of `summary` and a `truncate_digest` hash for each."""

    paths: list[Path]
    hashes: NDArray[np.int64]
    summary: ImageSummary


def compute_threshold_uncertainties(scores: Tensor, thresholds: Tensor) -> Tensor:
    """Return 4p(1 - p), where the odds of p are those of a score over those of its threshold."""
    score_odds, threshold_odds = scores * (1 - thresholds), thresholds * (1 - scores)
    return (4 * score_odds * threshold_odds / (score_odds + threshold_odds) ** 2).nan_to_num(0)


def summarize_files(
    predictor: Predictor[ImageSummary], model_hash: str, paths: Sequence[Path]
) -> FileSummaries:
    """Return the summaries of `paths`, with float16 embeddings. Unreadable files are skipped."""
    cache, file_ids = FeatureCache(), list(map(_hash_file_status, paths))
    first_directory = min({path.parent for path in paths}).absolute()
    namespace = cache.hash_description({"summaries": hash_source_files(Path(__file__).parents[1])})
    key = cache.get_key(namespace, cache.hash_description({model_hash: str(first_directory)}))

    table: CacheEntry = {}
    has_row = torch.zeros(len(paths), dtype=torch.bool)
    if entry := cache.get(key):
        row_by_id = {file_id: row for row, file_id in enumerate(entry["file_ids"].tolist())}
        rows = torch.tensor([row_by_id.get(file_id, -1) for file_id in file_ids])
        table, has_row = {name: column[rows] for name, column in entry.items()}, rows >= 0
    missing_indices = (~has_row).nonzero()[:, 0].tolist()
    results = _iterate_rows(predictor, [paths[index] for index in missing_indices])
    with track_progress("Embedding", len(missing_indices)) as advance:
        for index, row in zip(missing_indices, results, strict=True):
            advance(1)
            if isinstance(row, PredictionFailure):
                logger.warning(row.error)
                continue
            row["file_ids"], has_row[index] = torch.tensor(file_ids[index]), True
            table = table or {name: x.new_empty(len(paths), *x.shape) for name, x in row.items()}
            for name, value in row.items():
                table[name][index] = value

    if not has_row.any():
        raise FoveateError(first_directory, "has no readable image", "Check the files named above")
    if skipped_count := int((~has_row).sum()):
        logger.warning(f"Skipped {skipped_count} of {len(paths)} images as unreadable.")
        table = {name: column[has_row] for name, column in table.items()}
    if len(missing_indices) > skipped_count:
        cache.put({key: table})
    readable_paths = [path for path, flag in zip(paths, has_row.tolist(), strict=True) if flag]
    summary = ImageSummary._make(table[name] for name in ImageSummary._fields)
    return FileSummaries(readable_paths, table["hashes"].numpy(), summary)


def _iterate_rows(
    predictor: Predictor[ImageSummary], paths: Sequence[Path]
) -> Iterator[CacheEntry | PredictionFailure]:
    """Run `predictor` through the feature cache, so that a retrained model needs no backbone."""
    digests: dict[object, str] = {}

    def load_file(path: Path) -> ImageInput:
        digests[path] = FileContents.from_file(path).digest
        return predictor.load_image(ImageFile(path, digests[path]))

    def build_row(image: ImageInput, summary: ImageSummary) -> CacheEntry:
        file_hash = torch.tensor(truncate_digest(digests[image.source]))
        return summary._asdict() | {"embeddings": summary.embeddings.half(), "hashes": file_hash}

    return replace(predictor, load_image=load_file).iterate_results(paths, build_row)


def _hash_file_status(path: Path) -> int:
    """Return 64 bits that change when the file is replaced or written to, or 0 if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return 0
    fields = path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return truncate_digest(hashlib.sha256(ascii(fields).encode()).hexdigest())
