"""Applying a rule or a network to any number of images, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import partial

import torch

from foveate.console import logger
from foveate.data.parallel import map_in_threads
from foveate.models.rescoring import OnnxRescoringNetwork
from foveate.nn import Candidates, DuplicateRemoval, Survivors
from foveate.nn.rescoring_network import RescoringNetwork

Postprocessor = Callable[[Sequence[Candidates]], list[Survivors]]

MAX_CANDIDATES = 300_000
"""The limit on candidates per image. Above it, the lowest-scoring candidates are dropped."""

_CANDIDATES_PER_BATCH, _PADDED_CANDIDATES_PER_BATCH = 20_000, 200_000


def suppress_duplicates(
    postprocessor: Postprocessor, candidates_by_image: Iterable[Candidates]
) -> list[Survivors]:
    """Return the kept boxes of each image, on the CPU."""
    input_batches = _batch_candidates(candidates_by_image)
    batches = map_in_threads(partial(suppress_batch, postprocessor), input_batches)
    return [survivors for batch in batches for survivors in batch]


@torch.no_grad()
def suppress_batch(
    postprocessor: Postprocessor, candidates_by_image: Sequence[Candidates]
) -> list[Survivors]:
    results = []
    inputs, selections = zip(*map(_limit_candidates, candidates_by_image), strict=True)
    for survivors, rows in zip(postprocessor(inputs), selections, strict=True):
        if rows is not None:
            survivors = survivors._replace(indices=rows[survivors.indices])
        results.append(Survivors._make(field.cpu() for field in survivors))
    return results


def optimize_for_inference(removal: DuplicateRemoval) -> DuplicateRemoval:
    """Return a copy that runs in ONNX Runtime, if `removal` is the default network on the CPU."""
    if removal.is_paper_preset or not removal.thresholds.is_cpu:
        return removal
    removal = deepcopy(removal)
    network = removal.rescorer.network
    assert isinstance(network, RescoringNetwork)
    removal.rescorer.network = OnnxRescoringNetwork(network, removal.appearance)
    return removal


def _batch_candidates(candidates_by_image: Iterable[Candidates]) -> Iterator[list[Candidates]]:
    batch: list[Candidates] = []
    total_count = max_count = 0
    for candidates in candidates_by_image:
        batch.append(candidates)
        total_count += len(candidates.scores)
        max_count = max(max_count, len(candidates.scores), 1)
        padded_count = len(batch) * max_count
        if total_count >= _CANDIDATES_PER_BATCH or padded_count >= _PADDED_CANDIDATES_PER_BATCH:
            yield batch
            batch, total_count, max_count = [], 0, 0
    if batch:
        yield batch


def _limit_candidates(candidates: Candidates) -> tuple[Candidates, torch.Tensor | None]:
    if len(candidates.scores) <= MAX_CANDIDATES:
        return candidates, None
    logger.warning(
        f"An image has {len(candidates.scores)} candidates. The top {MAX_CANDIDATES} are used."
    )
    rows = candidates.scores.argsort(descending=True, stable=True)[:MAX_CANDIDATES]
    return candidates.select_rows(rows), rows
