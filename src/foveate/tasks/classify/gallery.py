"""The enrolled classes and their prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Gallery:
    """C classes, with the `sums` [C, D] and `counts` [C] of their examples' projections."""

    classes: tuple[str, ...]
    sums: Tensor
    counts: Tensor

    @classmethod
    def create_empty(cls, embedding_size: int, device: torch.device) -> Self:
        return cls((), torch.zeros(0, embedding_size, device=device), torch.zeros(0, device=device))

    @property
    def prototypes(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1).unsqueeze(1)

    def add_classes(self, names: Sequence[str]) -> Self:
        classes = tuple(dict.fromkeys([*self.classes, *names]))
        count = len(classes) - len(self.classes)
        sums = functional.pad(self.sums, (0, 0, 0, count))
        return type(self)(classes, sums, functional.pad(self.counts, (0, count)))

    def add_examples(self, projections: Tensor, labels: Tensor) -> Self:
        counts = self.counts + labels.bincount(minlength=len(self.classes))
        return replace(self, sums=self.sums.index_add(0, labels, projections), counts=counts)

    def select_classes(self, class_mask: Tensor) -> Self:
        classes = tuple(compress(self.classes, class_mask.tolist()))
        return type(self)(classes, self.sums[class_mask], self.counts[class_mask])

    def clear_large_classes(self, max_count: int) -> Self:
        is_small = self.counts <= max_count
        return replace(self, sums=self.sums * is_small.unsqueeze(1), counts=self.counts * is_small)
