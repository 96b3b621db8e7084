"""Scored boxes, and their batching into padded sets of bounded size."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from foveate.ops.boxes import get_centers_and_sizes
from foveate.ops.loops import run_while_loop

MAX_SET_SIZE = 1024
"""An image with more candidates is split into overlapping neighborhoods of a smaller size."""

_LEAF_SIZE, _NEIGHBORHOOD_SIZE = 256, 384
_PRIORITY_IOU_RANGE = 0.05, 0.7  # Below and above it, neighbors are ranked by score alone.
_MAX_PAIRS_PER_BATCH = 250_000


def pad_batch(tensors: Sequence[Tensor], padding_value: int = 0) -> Tensor:
    """Pad and stack `tensors`. The padded length is at least 1, so no reduction is empty."""
    if len(tensors) == 1:
        batch = tensors[0].unsqueeze(0)
    else:
        batch = pad_sequence(list(tensors), batch_first=True, padding_value=padding_value)
    if batch.shape[1]:
        return batch
    return batch.new_full((len(tensors), 1, *batch.shape[2:]), padding_value)


class Candidates(NamedTuple):
    """An image's raw `boxes` [N, 4], `scores` [N] in 0..1, `labels` [N] and `appearance` [N, D]."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    appearance: Tensor | None = None

    def select_rows(self, rows: Tensor) -> Self:
        return type(self)._make(None if field is None else field[rows] for field in self)

    @classmethod
    def concatenate_parts(cls, parts: Sequence[Self]) -> Self:
        """Join candidates of one image, which all have `appearance`."""
        return cls._make(map(torch.cat, zip(*parts, strict=True)))

    def select_top(self, count: int) -> Self:
        return self.select_rows(self.scores.argsort(descending=True)[:count])

    def to(self, device: torch.device) -> Self:
        return type(self)._make(None if field is None else field.to(device) for field in self)


class Survivors(NamedTuple):
    """The kept candidates of an image, by descending score, and their `indices` in the input."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    indices: Tensor

    @classmethod
    def collate_batch(cls, images: Sequence[Self]) -> Self:
        """Return a batch that is padded with zeros."""
        return cls(*map(pad_batch, zip(*images, strict=True)))

    def above(self, threshold: float) -> Self:
        """Return the boxes whose score is at least `threshold`."""
        keep_mask = self.scores >= threshold
        return type(self)._make(field[keep_mask] for field in self)


class CandidateSets(NamedTuple):
    """A batch of B sets of up to N candidates, each from one image, sorted by descending score.

    Attributes:
        boxes: [B, N, 4].
        scores: [B, N], 0 for padding.
        labels: [B, N], -1 for padding.
        appearance: [B, N, D], where D may be 0.
        indices: Each candidate's index in its image, [B, N].
        output_mask: [B, N]. False for padding, and for a neighbor that another set outputs.
        image_indices: The image of each set, [B], ascending.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    appearance: Tensor
    indices: Tensor
    output_mask: Tensor
    image_indices: Tensor

    @classmethod
    def from_images(cls, images: Sequence[Candidates], per_class: int | None = None) -> Self:
        """Build a set for each image or, with `per_class`, for the top candidates of each class."""
        set_fields, image_indices = [], []
        for image_index, (boxes, scores, labels, appearance) in enumerate(images):
            features = boxes[:, :0] if appearance is None else appearance
            for indices, mask in _split_into_sets(boxes.detach(), scores, labels, per_class):
                # Labels are offset by 1, so that zero padding becomes -1.
                fields = boxes.detach().float(), scores.float(), labels + 1, features
                set_fields.append((*(field[indices] for field in fields), indices, mask))
                image_indices.append(image_index)
        padded_fields = map(pad_batch, zip(*set_fields, strict=True))
        boxes, scores, labels, features, indices, mask = padded_fields
        set_image_indices = indices.new_tensor(image_indices)
        return cls(boxes, scores, labels - 1, features, indices, mask, set_image_indices)

    @property
    def valid_mask(self) -> Tensor:
        """[B, N], false for padding."""
        return self.labels >= 0

    def gather_positions(self, positions: Tensor) -> Self:
        """Return the candidates at `positions` [B, K] of each set. A position of -1 is padding."""
        rows = torch.arange(positions.shape[0], device=positions.device)[:, None]
        is_valid = positions >= 0
        boxes, scores, labels, appearance, indices, mask = (x[rows, positions] for x in self[:-1])
        scores, labels, mask = scores * is_valid, labels.where(is_valid, -1), mask & is_valid
        return type(self)(boxes, scores, labels, appearance, indices, mask, self.image_indices)

    def split_by_size(self) -> Iterator[Self]:
        """Yield batches of sets of similar size, which bounds padding and memory."""
        if len(self.image_indices) == 1:
            yield self
            return
        sorted_sizes, order = self.valid_mask.sum(1).clamp(min=1).sort(descending=True, stable=True)
        sizes, start = sorted_sizes.tolist(), 0
        while start < len(sizes):
            size = sizes[start]
            rows = order[start : start + max(1, _MAX_PAIRS_PER_BATCH // size**2)]
            fields = (field[rows, :size] for field in self[:-1])
            yield type(self)._make((*fields, self.image_indices[rows]))
            start += len(rows)

    def select_survivors(
        self, rescore_sets: Callable[[Self], Self], min_score: float
    ) -> list[Survivors]:
        """Apply `rescore_sets`, and return each image's candidates that score above `min_score`."""
        kept_fields = []
        for batch in map(rescore_sets, self.split_by_size()):
            keep_indices = (batch.output_mask & (batch.scores > min_score)).nonzero(as_tuple=True)
            fields = batch.boxes, batch.scores, batch.labels, batch.indices
            image_indices = batch.image_indices[keep_indices[0]]
            kept_fields.append((*(field[keep_indices] for field in fields), image_indices))
        concatenated_fields = map(torch.cat, zip(*kept_fields, strict=True))
        boxes, scores, labels, indices, image_indices = concatenated_fields
        order = scores.argsort(descending=True, stable=True)
        if len(self.image_indices) == 1:
            return [Survivors(boxes[order], scores[order], labels[order], indices[order])]
        order = order[image_indices[order].argsort(stable=True)]
        counts = image_indices.bincount(minlength=int(self.image_indices[-1]) + 1).tolist()
        splits = (field[order].split(counts) for field in (boxes, scores, labels, indices))
        return [Survivors(*image_fields) for image_fields in zip(*splits, strict=True)]


def _split_into_sets(
    boxes: Tensor, scores: Tensor, labels: Tensor, per_class: int | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the candidate indices and the output mask of each set of one image."""
    order = scores.argsort(descending=True, stable=True)
    groups = [order]
    if per_class and len(order):
        groups = [order[labels[order] == label][:per_class] for label in labels.unique()]
    for group in groups:
        if len(group) <= MAX_SET_SIZE:
            yield group, torch.ones_like(group, dtype=torch.bool)
        else:
            spatial_index = SpatialIndex.from_boxes(boxes[group], scores[group])
            for leaf in torch.arange(int(spatial_index.leaf_count), device=boxes.device):
                indices, output_mask = spatial_index.select_neighborhood(leaf)
                yield group[indices], output_mask


class SpatialIndex(NamedTuple):
    """A k-d tree over the centers of N boxes. Each leaf and its neighbors form one set.

    The size of a set is bounded, so rescoring all sets takes linear time at any density. Every
    floating-point operation is correctly rounded, so ONNX Runtime selects the same sets.

    Attributes:
        leaf_count: A scalar. Up to `MAX_SET_SIZE` boxes form one leaf.
        leaf_indices: The leaf of each box, [N].
        box_fields: Each box's center x and y, width, height, area and score, [N, 6].
        leaf_maxima: The maxima over each leaf's boxes of x2, y2, -x1, -y1, of the center's x, y,
            -x, -y, and of the area, [leaves, 9].
    """

    leaf_count: Tensor
    leaf_indices: Tensor
    box_fields: Tensor
    leaf_maxima: Tensor

    @classmethod
    def from_boxes(cls, sorted_boxes: Tensor, sorted_scores: Tensor) -> Self:
        centers, sizes = get_centers_and_sizes(sorted_boxes.detach().float())
        areas, scores = sizes[:, :1] * sizes[:, 1:], sorted_scores.detach().float()[:, None]
        box_count = torch.ones_like(scores, dtype=torch.long).sum()
        leaf_count = ((box_count + _LEAF_SIZE - 1) // _LEAF_SIZE).where(box_count > MAX_SET_SIZE, 1)
        leaf_indices = _assign_leaves(centers, box_count, leaf_count)
        values = torch.cat([sizes / 2 + centers, sizes / 2 - centers, centers, -centers, areas], 1)
        maxima = _compute_group_maxima(values, leaf_indices, centers.shape[0] // _LEAF_SIZE + 1)
        return cls(leaf_count, leaf_indices, torch.cat([centers, sizes, areas, scores], 1), maxima)

    def select_neighborhood(self, leaf: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ascending indices of the boxes of `leaf` and of their top-priority neighbors.

        The second result is true for the boxes of `leaf`.
        """
        maxima = self.leaf_maxima.index_select(0, leaf[None])[0]
        margins = self.leaf_maxima[:, :4] + torch.cat([maxima[2:4], maxima[:2]])
        is_overlapping_leaf = margins.amin(1) >= 0
        indices = is_overlapping_leaf.index_select(0, self.leaf_indices).nonzero()[:, 0]
        is_in_leaf = self.leaf_indices.index_select(0, indices) == leaf
        priorities = _compute_priorities(self.box_fields.index_select(0, indices), maxima)
        priorities = priorities.masked_fill(is_in_leaf, torch.inf)
        positions = (is_in_leaf | _mask_top_values(priorities, _NEIGHBORHOOD_SIZE)).nonzero()[:, 0]
        torch._check(positions.shape[0] <= MAX_SET_SIZE)
        return indices[positions], is_in_leaf[positions]


def _assign_leaves(centers: Tensor, box_count: Tensor, leaf_count: Tensor) -> Tensor:
    """Return each box's leaf [N] in a k-d tree of `centers`. Leaf sizes differ by at most 1."""
    positions = torch.arange(centers.shape[0], device=centers.device)
    leaf_by_position = positions * leaf_count // box_count.clamp(min=1)
    x_ranks, y_ranks = (centers[:, axis].argsort(stable=True).argsort() for axis in (0, 1))
    signed_centers = torch.cat([centers, -centers], dim=1)

    def split_nodes(node_count: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
        """Sort the boxes of every node of one level along that node's longer axis."""
        nodes = leaf_by_position * node_count // leaf_count
        maxima = _compute_group_maxima(signed_centers[order], nodes, centers.shape[0])
        sizes = maxima[:, :2] + maxima[:, 2:]
        ranks = x_ranks[order].where((sizes[:, 0] >= sizes[:, 1])[nodes], y_ranks[order])
        return 2 * node_count, order[(nodes * box_count + ranks).argsort()]

    state = torch.ones_like(leaf_count), positions
    _, order = run_while_loop(lambda node_count, _: node_count < leaf_count, split_nodes, *state)
    return leaf_by_position[order.argsort()]


def _compute_group_maxima(values: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    """Return the maxima [group_count, D] of the rows of `values`, and -inf for an empty group."""
    maxima = values.new_full((group_count, values.shape[1]), -torch.inf)
    return maxima.scatter_reduce(0, group_indices[:, None].expand_as(values), values, "amax")


def _compute_priorities(box_fields: Tensor, leaf_maxima: Tensor) -> Tensor:
    """Return each box's score times the 16th power of its highest possible IoU with a leaf's box.

    That IoU is estimated from the smallest enclosing box whose center is within the leaf.
    """
    centers, sizes, (areas, scores) = box_fields.T.contiguous().split(2)
    upper, negated_lower, max_area = leaf_maxima[4:, None].split(2)
    distances = (centers - upper).maximum(-negated_lower - centers).relu()
    ratios = sizes / (sizes + 2 * distances)
    max_iou = (ratios[0] * ratios[1]).minimum(max_area[0] / areas)
    return scores * max_iou.clamp(*_PRIORITY_IOU_RANGE).square().square().square().square()


def _mask_top_values(values: Tensor, count: int) -> Tensor:
    """Return a mask of the `count` highest of the non-negative `values`. Ties go to the first."""
    cutoff = functional.pad(values, (0, count)).topk(count).values[-1]
    is_above, is_tied = values > cutoff, values == cutoff
    return is_above | is_tied & (is_tied.long().cumsum(0) <= count - is_above.sum())
