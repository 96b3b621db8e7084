"""Cross-validating examples against a gallery, to calibrate probabilities and thresholds."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveate.models.classifier import ClassifierNetwork
from foveate.tasks.classify.examples import Example, encode_labels, interleave_indices_by_class
from foveate.tasks.classify.gallery import Gallery
from foveate.tasks.classify.metric_cosines import SHOT_COUNTS

_MAX_HELD_OUT_COUNT, _FOLD_COUNT = 5000, 5
_SUPPORT_CHUNK_SIZE = 5000
_LOGIT_SCALES = torch.logspace(-3, 6, 361).tolist()


class CalibrationSet(NamedTuple):
    """N held-out `examples`, with their `logits` [N, C] over `classes` and their `labels` [N].

    Attributes:
        cosines_by_shot_count: Each example's cosine with its own class's prototype, for each of
            `SHOT_COUNTS` support examples.
    """

    classes: Sequence[str]
    examples: Sequence[Example]
    logits: Tensor
    labels: Tensor
    cosines_by_shot_count: Tensor

    def list_predictions(self, logit_scale: float) -> list[tuple[Example, str, float]]:
        """Return each example with its top class and that class's probability."""
        scores, indices = (x.tolist() for x in (logit_scale * self.logits).softmax(1).max(1))
        return [*zip(self.examples, map(self.classes.__getitem__, indices), scores, strict=True)]

    def fit_logit_scale(self) -> tuple[float, float]:
        """Return the scale that minimizes the cross-entropy, and that loss.

        The labels are smoothed by one error in total, so the scale is finite at 100% accuracy.
        """
        logits, labels = self.logits.double(), self.labels.unsqueeze(1)
        runner_up_logits = logits.scatter(1, labels, -torch.inf).amax(1, keepdim=True)
        margins = logits - logits.gather(1, labels).lerp(runner_up_logits, 1 / (len(labels) + 2))

        def compute_loss(scale: float) -> float:
            return float((scale * margins).logsumexp(1).mean())

        # The loss is convex, so binary search finds the first scale where it stops decreasing.
        scale_pairs = [*pairwise(_LOGIT_SCALES)]
        index = bisect_left(
            scale_pairs, True, key=lambda x: compute_loss(x[1]) >= compute_loss(x[0])
        )
        return _LOGIT_SCALES[index], compute_loss(_LOGIT_SCALES[index])


@torch.no_grad()
def cross_validate(
    network: ClassifierNetwork,
    gallery: Gallery,
    examples: Sequence[Example],
    embeddings: Tensor,
    folds: Sequence[Sequence[int]] | None = None,
    fit_projection: Callable[[Tensor, Tensor], None] | None = None,
) -> CalibrationSet:
    """Classify the examples of each fold, with the other folds' examples added to `gallery`.

    Args:
        fit_projection: Called for each fold with the embeddings and labels of the other examples.
    """
    labels = encode_labels(examples, gallery.classes).to(embeddings.device)
    order, outputs = labels.new_tensor(interleave_indices_by_class(examples)), []
    for fold in map(labels.new_tensor, folds or assign_folds(examples)):
        support = order[~torch.isin(order, fold)]
        if fit_projection and len(support):
            fit_projection(embeddings[support], labels[support])
        projections, fold_gallery = network.metric(embeddings), gallery
        for chunk in support.split(_SUPPORT_CHUNK_SIZE):  # Bounds the memory of the copies.
            fold_gallery = fold_gallery.add_examples(projections[chunk], labels[chunk])
        queries, prototypes = fold[fold_gallery.counts[labels[fold]] > 0], fold_gallery.prototypes
        logits = prototypes.T[:0]
        if len(queries):
            logits = network.compute_logits(prototypes, projections[queries])
        cosines = _compute_cosines_by_shots(gallery, projections, labels, support, queries)
        outputs.append((queries, logits, labels[queries], cosines))
    indices, *columns = (torch.cat(column).cpu() for column in zip(*outputs, strict=True))
    return CalibrationSet(gallery.classes, [examples[i] for i in indices.tolist()], *columns)


def assign_folds(examples: Sequence[Example]) -> list[list[int]]:
    """Return the example indices of each fold, stratified by class. A group is in one fold."""
    indices = interleave_indices_by_class(examples)[:_MAX_HELD_OUT_COUNT]
    fold_by_group: dict[object, int] = {}
    folds: list[list[int]] = [[] for _ in range(_FOLD_COUNT)]
    for index in sorted(indices, key=lambda index: examples[index].class_name):
        fold = fold_by_group.setdefault(examples[index].group, len(fold_by_group) % _FOLD_COUNT)
        folds[fold].append(index)
    return folds


def _compute_cosines_by_shots(
    gallery: Gallery, projections: Tensor, labels: Tensor, support: Tensor, queries: Tensor
) -> Tensor:
    """Return each query's cosine with its class's prototype, [N, len(SHOT_COUNTS)].

    For each shot count, `support` examples are added until a class has that many. `gallery` stores
    only sums, so a class's enrolled examples are dropped if they exceed the shot count.
    """
    sorted_labels, order = labels[support].sort(stable=True)
    class_starts = torch.searchsorted(sorted_labels, sorted_labels)
    ranks = (torch.arange(len(support), device=labels.device) - class_starts)[order.argsort()]
    columns = []
    for shots in SHOT_COUNTS:
        reduced_gallery = gallery.clear_large_classes(shots)
        subset = support[reduced_gallery.counts[labels[support]] + ranks < shots]
        reduced_gallery = reduced_gallery.add_examples(projections[subset], labels[subset])
        sums, counts = (
            reduced_gallery.sums[labels[queries]],
            reduced_gallery.counts[labels[queries]],
        )
        cosines = functional.cosine_similarity(projections[queries], sums)
        columns.append(cosines.clamp(0, 1).where(counts > 0, torch.nan))
    return torch.stack(columns, dim=1)
