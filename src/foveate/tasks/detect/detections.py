"""Final detections as tensors, with the other detections that each attended to."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from foveate.nn import Survivors
from foveate.ops.boxes import compute_iou
from foveate.ops.candidates import pad_batch

MAX_ATTENDED = 3


class Detections(NamedTuple):
    """One image's `boxes` [N, 4], `scores` [N] and `labels` [N]. Padding has a score of zero.

    Attributes:
        attended: For each detection, the indices of the detections it attended to most, [N, 3].
        weights: The attention weights for `attended`, [N, 3]; zero for padding.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    attended: Tensor
    weights: Tensor

    @classmethod
    def without_attention(cls, survivors: Survivors) -> Self:
        zeros = survivors.labels.new_zeros(len(survivors.labels), MAX_ATTENDED)
        return cls(survivors.boxes, survivors.scores, survivors.labels, zeros, zeros.float())

    @classmethod
    def with_attention(
        cls, survivors: Survivors, proposal_indices: Tensor, proposals: Tensor, attention: Tensor
    ) -> Self:
        """Sum `attention` [R, R] between `proposals` [R, 4] into attention between `survivors`.

        A proposal counts for the survivor with the highest IoU, if that is at least 0.5.
        `proposal_indices` maps the candidate indices in `survivors.indices` to proposals. Those of
        enrolled classes come after the first R, and have no attention.
        """
        count, query_indices = survivors.scores.shape[0], proposal_indices[survivors.indices]
        key_indices = torch.arange(attention.shape[0], device=attention.device)
        iou = compute_iou(proposals[key_indices], survivors.boxes)
        iou, matches = functional.pad(iou, (0, 1)).max(1)
        is_query = key_indices == query_indices.unsqueeze(1)
        rows = (is_query.to(attention.dtype) @ attention) * ((iou >= 0.5) & ~is_query)
        rows = rows * (matches != torch.arange(count, device=iou.device).unsqueeze(1))
        totals = rows.new_zeros(count, count + MAX_ATTENDED)
        weights, attended = totals.scatter_add(1, matches.expand_as(rows), rows).topk(MAX_ATTENDED)
        attended = attended * (weights > 0)
        return cls(survivors.boxes, survivors.scores, survivors.labels, attended, weights)

    @classmethod
    def collate_batch(cls, rows: Sequence[Self]) -> Self:
        return cls(*map(pad_batch, zip(*rows, strict=True)))

    def concatenate_rows(self, other: Self) -> Self:
        other = other._replace(attended=other.attended + len(self.scores))
        return type(self)(*map(torch.cat, zip(self, other, strict=True)))

    def select_rows(self, rows: Tensor) -> Self:
        """Select `rows`, as indices or a mask. Attention to unselected detections is dropped."""
        rows = torch.arange(len(self.scores))[rows]
        indices = torch.full((len(self.scores),), -1).index_put((rows,), torch.arange(len(rows)))
        attended = indices[self.attended[rows]]
        fields = self.boxes[rows], self.scores[rows], self.labels[rows]
        return type(self)(*fields, attended.clamp(min=0), self.weights[rows] * (attended >= 0))

    def remove_padding(self) -> Self:
        count = int((self.scores > 0).sum())
        return type(self)._make(field[:count] for field in self)

    def to_survivors(self) -> Survivors:
        return Survivors(self.boxes, self.scores, self.labels, torch.arange(len(self.scores)))
