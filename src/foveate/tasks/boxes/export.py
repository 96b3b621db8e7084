"""Postprocessing under `torch.export`."""

import torch
from torch import Tensor

from foveate.errors import FoveateError
from foveate.nn import Candidates, DuplicateRemoval, Rule, Survivors
from foveate.ops.candidates import CandidateSets, SpatialIndex
from foveate.ops.loops import run_while_loop
from foveate.ops.nms import MIN_SCORE
from foveate.tasks.boxes.postprocessing import MAX_CANDIDATES, Postprocessor


def require_exportable(postprocessor: Postprocessor | None) -> Rule | DuplicateRemoval:
    if isinstance(postprocessor, Rule) or (
        isinstance(postprocessor, DuplicateRemoval) and not postprocessor.is_paper_preset
    ):
        return postprocessor
    cause = "has the paper's duplicate removal, whose loop over classes cannot be exported"
    raise FoveateError("this model", cause, "Train it with removal.network=default")


def suppress_in_graph(postprocessor: Rule | DuplicateRemoval, candidates: Candidates) -> Survivors:
    """Return what `suppress_duplicates` does for one image, with a loop over the same sets."""
    order = candidates.scores.argsort(descending=True, stable=True)
    order = order[torch.arange(order.shape[0], device=order.device) < MAX_CANDIDATES]
    boxes, scores, labels, appearance = candidates.select_rows(order)
    spatial_index = SpatialIndex.from_boxes(boxes, scores)
    fields = boxes, scores, labels, boxes[:, :1] if appearance is None else appearance
    # A graph cannot branch on an empty input, so every set ends with this row of padding.
    boxes, scores, labels, appearance = map(_append_row, fields, (0, 0, -1, 0))
    padding_index = (labels >= 0).sum(0, keepdim=True)

    def rescore_leaf(leaf: Tensor, new_scores: Tensor, new_boxes: Tensor) -> tuple[Tensor, ...]:
        rows, mask = spatial_index.select_neighborhood(leaf)
        rows, mask = torch.cat([rows, padding_index]), _append_row(mask, 0)
        fields = (field[rows] for field in (boxes, scores, labels, appearance))
        sets = CandidateSets._make((*(x[None] for x in (*fields, rows, mask)), leaf[None]))
        sets = postprocessor.rescore_sets(sets)
        rows = sets.indices[0].where(sets.output_mask[0], padding_index)
        new_boxes = new_boxes.index_put((rows,), sets.boxes[0])
        return leaf + 1, new_scores.index_put((rows,), sets.scores[0]), new_boxes

    leaf_count = spatial_index.leaf_count
    state = torch.zeros_like(leaf_count), torch.zeros_like(scores), boxes
    _, scores, boxes = run_while_loop(lambda leaf, *_: leaf < leaf_count, rescore_leaf, *state)
    rows = scores.argsort(descending=True, stable=True)
    rows = rows[(scores[rows] > MIN_SCORE) & (labels[rows] >= 0)]
    return Survivors(boxes[rows], scores[rows], labels[rows], order[rows])


def _append_row(tensor: Tensor, value: int) -> Tensor:
    return torch.cat([tensor, tensor.new_full((1, *tensor.shape[1:]), value)])
