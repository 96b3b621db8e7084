"""Validation of candidates: their values, and consistency with image sizes and ground truth."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveate.console import logger
from foveate.data.candidates.table import CandidateTable
from foveate.errors import FoveateError
from foveate.nn import Candidates, Truth
from foveate.ops.boxes import compute_iou
from foveate.tasks.dedupe.dataset import CandidateDataset

_MAX_CHECKED_IMAGES, _MIN_SAMPLE_SIZE = 400, 10
_MIN_IMAGE_COVERAGE = 0.8
_MAX_NORMALIZED_COORDINATE = 2.5
_FORMAT_REMEDY = "Write each bbox as [x, y, width, height] from the top left corner, in pixels"

# From the two halves of a bbox that was read as [x, y, width, height], to the intended corners.
_OTHER_BOX_FORMATS: dict[str, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "x1, y1, x2, y2": lambda first, second: [first, second],
    "y1, x1, y2, x2": lambda first, second: [first.flip(1), second.flip(1)],
    "center x, center y, width, height": lambda xy, size: [xy - size / 2, xy + size / 2],
}


def parse_candidate_arrays(boxes: Any, scores: Any, labels: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return float32 boxes [N, 4] and scores [N], and int64 labels [N], which default to 0."""
    if scores is None:
        raise FoveateError("candidates", "have no scores", "Pass the detector's confidences")
    try:
        boxes, scores = _to_tensor(boxes).float(), _to_tensor(scores).float()
        labels = torch.zeros_like(scores) if labels is None else _to_tensor(labels)
    except (TypeError, ValueError) as error:
        remedy = "Pass numeric tensors or arrays, with the detector's class ids as labels"
        raise FoveateError("candidates", f"are not numeric ({error})", remedy) from error
    if not boxes.numel():
        boxes = boxes.reshape(0, 4)
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or labels.shape != scores.shape:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (boxes, scores, labels))
        remedy = "Pass one image's boxes [N, 4], scores [N] and labels [N]"
        raise FoveateError("candidates", f"have the shapes {shapes}", remedy)
    if labels.is_floating_point() and (labels != labels.round()).any():
        remedy = "Pass boxes, scores and class ids, in that order"
        raise FoveateError("candidates", "have labels that are not integers", remedy)
    sizes = boxes[:, 2:] - boxes[:, :2]
    is_valid = ((sizes >= 0) & (sizes < torch.inf)).all(1) & (scores >= 0) & (scores <= 1)
    if not is_valid.all():
        row = int(is_valid.byte().argmin())
        cause = f"has the box {boxes[row].tolist()} and the score {float(scores[row]):g}"
        remedy = "Pass finite boxes as x1, y1, x2, y2, and scores from 0 to 1"
        raise FoveateError(f"candidate {row}", cause, remedy)
    return boxes, scores, labels.long()


def check_against_image_sizes(table: CandidateTable) -> None:
    if table.is_normalized:
        cause = "has normalized boxes, and COCO results are in pixels"
        remedy = "Pass --images the directory of the images, or a COCO file that lists them"
        raise FoveateError(table.source, cause, remedy)
    sizes = np.reshape([image.size or (np.nan, np.nan) for image in table.images], (-1, 2))
    corners, limits = table.boxes[:, 2:], sizes[table.image_indices]
    if len(corners) < _MIN_SAMPLE_SIZE:
        return
    if corners.max() <= _MAX_NORMALIZED_COORDINATE and (limits > 10).any():
        raise FoveateError(table.source, "the boxes look normalized to 0..1", _FORMAT_REMEDY)
    if (corners > 1.15 * limits).any(1).mean() > 0.25:
        cause = "many boxes extend far outside their image, as if in another format or scale"
        raise FoveateError(table.source, cause, _FORMAT_REMEDY)
    if (corners >= 2 * table.boxes[:, :2]).all() and np.isnan(limits).all():
        logger.warning(f"{table.source}: the boxes look like x1, y1, x2, y2. {_FORMAT_REMEDY}.")


def check_against_targets(dataset: CandidateDataset, source: Any) -> None:
    """Reject candidates whose top-scoring boxes do not overlap ground truth of their class."""
    if not dataset.has_targets:
        raise FoveateError(source, "these images have no boxes", "Pass images with labeled objects")
    if not dataset.has_candidates:
        cause = f"none of the {len(dataset)} selected images has candidates"
        raise FoveateError(source, cause, "Select the split that they cover with --split")
    labeled_indices = [i for i, targets in enumerate(dataset.targets) if len(targets.labels)]
    covered_indices = [index for index in labeled_indices if len(dataset.candidates[index].scores)]
    if not covered_indices:
        cause = "no image has both candidates and ground truth boxes"
        raise FoveateError(source, cause, "Check that image ids mean the same images in both")
    if len(covered_indices) < _MIN_IMAGE_COVERAGE * len(labeled_indices):
        missing_count = len(labeled_indices) - len(covered_indices)
        logger.warning(
            f"{missing_count} of {len(labeled_indices)} images with objects have no "
            "candidates, and count as false negatives. Did the detector run on all of them?"
        )
    stride = 1 + len(covered_indices) // _MAX_CHECKED_IMAGES
    subset = dataset.select_images(covered_indices[::stride])
    counts = (min(len(targets.labels), 20) for targets in subset.targets)
    top_candidates = [*map(Candidates.select_top, subset.candidates, counts)]
    if mismatch := _describe_mismatch(top_candidates, subset.targets, subset.classes):
        raise FoveateError(f"the candidates for {source}", *mismatch)
    warn_if_suppressed(subset.candidates)


def warn_if_suppressed(candidates_by_image: Sequence[Candidates]) -> None:
    box_count = duplicate_count = 0
    for candidates in candidates_by_image[:_MAX_CHECKED_IMAGES]:
        boxes, _, labels, _ = candidates.select_top(300)
        iou = compute_iou(boxes, boxes) * (labels[:, None] == labels)
        box_count += len(boxes)
        duplicate_count += int((iou.tril(-1) > 0.75).any(1).sum())
    if box_count >= _MIN_SAMPLE_SIZE and duplicate_count < 0.01 * box_count:
        logger.warning(
            "The candidates look already suppressed, and boxes that NMS deleted are lost. "
            "Save them with the detector's NMS IoU at 1 (iou=1 in Ultralytics, box_nms_thresh=1 "
            "in torchvision) and a score threshold near 0.01."
        )


def _describe_mismatch(
    candidates_by_image: Sequence[Candidates], targets: Sequence[Truth], classes: Sequence[str]
) -> tuple[str, str] | None:
    """Return a cause and a remedy, or None if the candidates agree with the targets."""
    extent = max(float(x.boxes.max()) for x in candidates_by_image)
    target_extent = max(float(x.boxes.max()) for x in targets)
    if extent <= _MAX_NORMALIZED_COORDINATE < target_extent / 4:
        return "look normalized to 0..1", _FORMAT_REMEDY
    labels = torch.cat([x.labels for x in candidates_by_image])
    matched_labels = _match_target_labels(candidates_by_image, targets)
    match_rate = _compute_fraction(matched_labels == labels)
    bbox_halves = [(x.boxes[:, :2], x.boxes[:, 2:] - x.boxes[:, :2]) for x in candidates_by_image]
    for name, convert in _OTHER_BOX_FORMATS.items():
        boxes = (torch.cat(convert(*pair), 1) for pair in bbox_halves)
        converted_candidates = [
            x._replace(boxes=b) for x, b in zip(candidates_by_image, boxes, strict=True)
        ]
        rate = _compute_fraction(_match_target_labels(converted_candidates, targets) == labels)
        if rate > 1.3 * match_rate + 0.15:
            return f"look like {name}", _FORMAT_REMEDY
    for label in labels.unique().tolist():
        matches = matched_labels[labels == label]
        mode = int(matches.mode().values)
        mode_rate, rate = _compute_fraction(matches == mode), _compute_fraction(matches == label)
        if mode >= 0 and mode_rate > 0.6 and rate < 0.05 and len(matches) >= _MIN_SAMPLE_SIZE:
            cause = f"those read as {classes[label]!r} overlap objects labeled {classes[mode]!r}"
            return cause, "Use the same class ids in both, or name the classes in both"
    random_matches = _match_target_labels(candidates_by_image, [*targets[1:], targets[0]]) == labels
    min_rate = min(0.4, 2 * _compute_fraction(random_matches)) * (len(targets) >= _MIN_SAMPLE_SIZE)
    if match_rate >= max(0.1, min_rate):
        return None
    cause = f"only {match_rate:.0%} of the top-scoring ones overlap ground truth of their class"
    if _compute_fraction(matched_labels >= 0) > 2 * match_rate + 0.2:
        return cause, "They do overlap objects, so check that class ids mean the same in both"
    return cause, "Check that image ids mean the same images in both, at the same scale"


def _match_target_labels(
    candidates_by_image: Sequence[Candidates], targets: Sequence[Truth]
) -> Tensor:
    """Return the label of a target that each box matches, preferring its own label; or -1."""
    labels = []
    for candidates, target in zip(candidates_by_image, targets, strict=True):
        overlaps = (compute_iou(candidates.boxes, target.boxes) >= 0.5).long()
        priority, index = (overlaps * (1 + (candidates.labels[:, None] == target.labels))).max(1)
        labels.append(target.labels[index].where(priority > 0, -1))
    return torch.cat(labels)


def _compute_fraction(mask: Tensor) -> float:
    return float(mask.float().mean())


def _to_tensor(values: Any) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
