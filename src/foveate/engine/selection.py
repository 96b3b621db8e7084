"""Selecting the images to label next: uncertain, diverse, and no copies of labeled images."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveate.console import logger, suppress_output
from foveate.data.dataset import Sample
from foveate.data.image_hash_index import MAX_COPY_COUNT, ImageHashIndex
from foveate.data.image_scan import scan_images
from foveate.engine.image_summary import FileSummaries, ImageSummary
from foveate.engine.model import Model
from foveate.errors import FoveateError
from foveate.ops.coverage import RankedPoint, rank_by_coverage

_DUPLICATE_COSINE = 0.95


@dataclass(frozen=True)
class SelectedImage:
    """An image to label.

    Attributes:
        priority: The fraction of the model's uncertainty over all images that this image covers,
            and no earlier one does.
    """

    image: str
    priority: float
    reason: str

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def select_images(model: Model, paths: Sequence[Path], count: int) -> list[SelectedImage]:
    """Return up to `count` of `paths`, by descending priority."""
    if count < 1:
        raise FoveateError(f"--count {count}", "is not positive", "Pass 1 or more")
    files, record = model.summarize_files(paths), model.training_record
    labeled_index = record.user_labeled_index or record.image_index
    if labeled_index is None:
        logger.warning("This model stores no hashes of its training images, so none is excluded.")
    files = _remove_exact_duplicates(files)
    is_labeled = torch.from_numpy(
        np.isin(files.hashes, labeled_index.hashes if labeled_index else [])
    )
    summary = files.summary
    ranking = rank_by_coverage(summary.embeddings, summary.uncertainties, is_labeled)
    # Finding near-duplicates decodes images, so only the top of the ranking is checked.
    candidates: list[RankedPoint] = []
    selection: list[RankedPoint] = []
    while len(selection) < count and len(candidates) < (~is_labeled).sum():
        candidates += islice(ranking, max(count + count // 4, len(candidates)))
        selection = _remove_near_duplicates(candidates, files, labeled_index)
    if len(selection) < count:
        logger.warning(
            f"Selected {len(selection)} images, not {count}. Any other readable image is a "
            "training image, or a near-duplicate of a training image or of a selected one."
        )
    return [
        SelectedImage(str(files.paths[row]), gain, _format_reason(summary, row, model.classes))
        for row, gain in selection[:count]
    ]


def _remove_exact_duplicates(files: FileSummaries) -> FileSummaries:
    rows = np.sort(np.unique(files.hashes, return_index=True)[1])
    summary = ImageSummary._make(column[torch.from_numpy(rows)] for column in files.summary)
    return FileSummaries([files.paths[row] for row in rows], files.hashes[rows], summary)


def _remove_near_duplicates(
    candidates: Sequence[RankedPoint], files: FileSummaries, labeled_index: ImageHashIndex | None
) -> list[RankedPoint]:
    """Return the `candidates` that resemble neither a labeled image nor an earlier candidate."""
    row_by_path = {files.paths[row]: row for row, _ in candidates}
    with suppress_output():
        scan = scan_images(list(row_by_path))
    excluded_rows: set[int] = set()
    if labeled_index:
        is_copy = labeled_index.find_copies(list(map(Sample, row_by_path)), scan)
        excluded_rows.update(compress(row_by_path.values(), is_copy))
    ranks = {row: rank for rank, (row, _) in enumerate(candidates)}
    for cluster in scan.near_duplicates:
        rows = sorted(map(row_by_path.__getitem__, cluster), key=ranks.__getitem__)
        is_duplicate = _find_duplicates_in_cluster(files.summary.embeddings[rows].float())
        excluded_rows.update(compress(rows, is_duplicate))
    return [candidate for candidate in candidates if candidate.row not in excluded_rows]


def _find_duplicates_in_cluster(embeddings: Tensor) -> list[bool]:
    """Return whether each image of a cluster of similar thumbnails repeats an earlier one.

    A large cluster is a static scene, such as a fixed camera's, whose subjects are too small to
    change a thumbnail. Its images are compared by their `embeddings`.
    """
    is_static_scene = len(embeddings) > MAX_COPY_COUNT
    kept_rows = [0]
    for row in range(1, len(embeddings)) if is_static_scene else ():
        if (embeddings[kept_rows] @ embeddings[row]).max() < _DUPLICATE_COSINE:
            kept_rows.append(row)
    return [row not in kept_rows for row in range(len(embeddings))]


def _format_reason(summary: ImageSummary, row: int, classes: Sequence[str]) -> str:
    fraction = float((summary.uncertainties < summary.uncertainties[row]).float().mean())
    if fraction < 0.5:
        return "represents a group of images unlike the labeled and selected ones"
    name = classes[int(summary.labels[row])]
    return f"more uncertain than {int(100 * fraction)}% of the images, most of all about {name}"
