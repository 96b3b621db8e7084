"""Stored embeddings of each class, whose cosines do not depend on the fitted metric."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

_DOMAIN_WEIGHT = 0.5
_MAX_TOTAL_COUNT, _MIN_COUNT_PER_CLASS = 4096, 8
_BATCH_SIZE = 1024


class HeldOutSimilarities(NamedTuple):
    """Each of N exemplars' highest similarity to a prototype, with some exemplars excluded.

    Attributes:
        without_group: With the exemplar's group excluded. Valid where `support_counts` > 0.
        support_counts: The number of exemplars of the same class outside the exemplar's group.
        without_class: With the exemplar's class excluded. Valid with two classes or more.
    """

    without_group: Tensor
    support_counts: Tensor
    without_class: Tensor


@dataclass(frozen=True)
class Exemplars:
    """Unit-length `embeddings` [N, D] on the CPU, with their class `labels` [N].

    Attributes:
        group_ids: Hashes [N]. Exemplars with the same class and group id are held out together.
    """

    embeddings: Tensor
    labels: Tensor
    group_ids: Tensor

    @classmethod
    def create_empty(cls, embedding_size: int) -> Self:
        return cls(torch.zeros(0, embedding_size), torch.zeros(0).long(), torch.zeros(0).long())

    def concatenate_rows(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(torch.cat, pairs))

    def select_classes(self, class_mask: Tensor) -> Self:
        """Keep the classes where `class_mask` [C] is true, and renumber their labels."""
        rows = class_mask[self.labels]
        labels = (class_mask.cumsum(0) - 1)[self.labels[rows]]
        return type(self)(self.embeddings[rows], labels, self.group_ids[rows])

    def subsample_classes(self) -> Self:
        """Keep a seeded sample of each class, to bound the size of the model."""
        rows = sample_exemplar_rows(self.labels)
        return type(self)(self.embeddings[rows], self.labels[rows], self.group_ids[rows])

    def compute_class_sums(self) -> Tensor:
        sums = self.embeddings.new_zeros(int(self.labels.max()) + 1, self.embeddings.shape[1])
        return sums.index_add(0, self.labels, self.embeddings)

    def compute_class_directions(self) -> Tensor:
        return functional.normalize(self.compute_class_sums())

    def compute_prototypes(self) -> Tensor:
        """Return prototypes [C, D], whose dot product with a unit embedding averages two cosines.

        The first cosine is with the class mean. The second is with the mean of all classes, which
        has less variance with few shots, and separates images of other domains.
        """
        directions = self.compute_class_directions()
        return directions.lerp(functional.normalize(directions.sum(0), dim=0), _DOMAIN_WEIGHT)

    def compute_domain_cosines(self) -> Tensor:
        """Return each exemplar's cosine with the mean of the other classes, [N]."""
        directions = self.compute_class_directions()
        other_directions = (directions.sum(0) - directions)[self.labels]
        return functional.cosine_similarity(self.embeddings, other_directions)

    def compute_domain_score(self, embeddings: Tensor) -> float:
        """Return the z-score of the mean domain cosine of `embeddings`, among the exemplars'."""
        directions = self.compute_class_directions()
        if len(directions) == 1:  # One class does not define a domain.
            return 0.0 if len(self.labels) == 1 else -math.inf
        own_cosines = self.compute_domain_cosines()
        cosines = functional.cosine_similarity(embeddings, directions.sum(0, keepdim=True))
        return float((cosines.mean() - own_cosines.mean()) / own_cosines.std().clamp(min=1e-3))

    def compute_held_out_similarities(self) -> HeldOutSimilarities:
        embeddings, labels, sums = self.embeddings, self.labels, self.compute_class_sums()
        directions = functional.normalize(sums)
        groups = torch.stack([labels, self.group_ids]).unique(dim=1, return_inverse=True)[1]
        group_sums = torch.zeros_like(embeddings).index_add(0, groups, embeddings)
        own_directions = functional.normalize(sums[labels] - group_sums[groups])
        batches = zip(embeddings.split(_BATCH_SIZE), labels.split(_BATCH_SIZE), strict=True)
        other_cosines = torch.cat(
            [(x @ directions.T).scatter(1, y[:, None], -1).amax(1) for x, y in batches]
        )
        class_cosines = (embeddings * own_directions).sum(1).maximum(other_cosines)
        domains = directions.sum(0) - directions[labels] + own_directions
        return HeldOutSimilarities(
            class_cosines.lerp(functional.cosine_similarity(embeddings, domains), _DOMAIN_WEIGHT),
            labels.bincount()[labels] - groups.bincount()[groups],
            other_cosines.lerp(self.compute_domain_cosines(), _DOMAIN_WEIGHT),
        )


def sample_exemplar_rows(labels: Tensor) -> Tensor:
    """Return the row indices of a seeded sample of each class, limited by the class count."""
    counts = labels.bincount()
    limit = max(_MIN_COUNT_PER_CLASS, _MAX_TOTAL_COUNT // len(counts))
    shuffled_rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    rows = shuffled_rows[labels[shuffled_rows].argsort(stable=True)]
    return torch.cat([part[:limit] for part in rows.split(counts.tolist())]).sort().values
