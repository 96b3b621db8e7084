"""Detection metrics: COCO's AP, Pascal VOC's AP, and error counts at a score threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Self

import hotcoco
import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import box_convert

from foveate.data.dataset import Sample
from foveate.errors import FoveateError
from foveate.metrics.precision_recall import PrecisionRecallCurve
from foveate.metrics.thresholds import ThresholdTarget, fit_threshold
from foveate.nn import Survivors, Truth
from foveate.ops.matching import match_boxes
from foveate.tables import Metrics

MATCH_IOU = torch.tensor([0.5])
_AREA_RANGES = ("small", "medium", "large")
_BOXES_PER_BATCH = 5000


def create_box_targets(sample: Sample, classes: Sequence[str]) -> Truth:
    """Return the sample's ground-truth boxes of `classes` as tensors."""
    if sample.boxes is None:
        remedy = "Use labels with a box for every object, such as Pascal VOC, COCO or YOLO"
        raise FoveateError(sample.path, "its labels have no boxes", remedy)
    boxes = [box for box in sample.boxes if box.class_name in classes]
    return Truth(
        torch.tensor([box.xyxy for box in boxes], dtype=torch.float32).reshape(-1, 4),
        torch.tensor([classes.index(box.class_name) for box in boxes], dtype=torch.long),
        torch.tensor([box.difficult for box in boxes], dtype=torch.bool),
        torch.tensor([box.crowd for box in boxes], dtype=torch.bool),
    )


@dataclass(frozen=True)
class CocoPrecision:
    """COCO's interpolated precision [10 IoUs, 101 recalls, classes, 4 area ranges].

    `precision` is NaN where there is no ground truth. The first area range covers all areas.
    """

    precision: NDArray[np.float64]

    @classmethod
    def from_detections(
        cls, detections: Sequence[Survivors], targets: Sequence[Truth], class_count: int
    ) -> Self:
        """Evaluate `detections`. As with crowd boxes, matches to difficult boxes are ignored."""
        all_targets = Truth(*map(torch.cat, zip(*targets, strict=True)))
        ground_truth = hotcoco.COCO.from_arrays(
            [{"id": index, "width": 1, "height": 1} for index in range(len(targets))],
            [{"id": label, "name": str(label)} for label in range(class_count)],
            _list_image_ids(targets),
            all_targets.labels.numpy(),
            box_convert(all_targets.boxes.double(), "xyxy", "xywh").numpy(),
            iscrowd=(~all_targets.is_evaluated).long().numpy(),
        )
        boxes, scores, labels, _ = map(torch.cat, zip(*detections, strict=True))
        boxes = box_convert(boxes.double(), "xyxy", "xywh")
        rows = np.column_stack([_list_image_ids(detections), boxes, scores, labels])
        results = ground_truth.load_res(rows[rows[:, -1] < class_count])
        evaluator = hotcoco.COCOeval(ground_truth, results, "bbox")
        # COCO's default limit of 100 detections would silently truncate dense images.
        evaluator.params.max_dets = [max(1, *(len(image.scores) for image in detections))]
        evaluator.evaluate()
        evaluator.accumulate()
        precision = np.array((evaluator.eval or {})["precision"])[..., 0]
        return cls(np.where(precision < 0, np.nan, precision))

    def compute_ap_metrics(self, label: int | slice = slice(None)) -> Metrics:
        """Return AP, AP50 and AP75 of the class `label`, or by default of all classes.

        The result is empty if there is no ground truth.
        """
        precisions = self.precision[:, :, label, 0]
        return _compute_means({"AP": precisions, "AP50": precisions[0], "AP75": precisions[5]})

    def summarize_by_size(self) -> Metrics:
        ranges = enumerate(_AREA_RANGES, 1)
        return _compute_means({f"AP_{name}": self.precision[..., index] for index, name in ranges})


@dataclass(frozen=True)
class MatchStatus:
    """The result of matching each detection at IoU 0.5.

    Detections that match difficult or crowd boxes are excluded.

    Attributes:
        true_positives: Whether each detection is the highest-scoring match of a target.
        duplicates: Whether each detection is a lower-scoring match of a target.
        target_counts: The number of targets of each class.
        image_count: The number of images, as an array so that all fields can be saved as tensors.
    """

    scores: NDArray[np.float32]
    labels: NDArray[np.int64]
    true_positives: NDArray[np.bool_]
    duplicates: NDArray[np.bool_]
    target_counts: NDArray[np.int64]
    image_count: NDArray[np.int64]

    @classmethod
    def from_detections(
        cls, detections: Sequence[Survivors], targets: Sequence[Truth], class_count: int
    ) -> Self:
        columns = []
        batch_size = 1 + _BOXES_PER_BATCH // (1 + max(len(image.scores) for image in detections))
        for batch in batched(zip(detections, targets, strict=True), batch_size):
            batch_detections, batch_targets = zip(*batch, strict=True)
            boxes, scores, labels, _ = Survivors.collate_batch(batch_detections)
            matches = match_boxes(
                boxes, scores, labels, Truth.collate_batch(batch_targets), MATCH_IOU
            )
            is_evaluated = (scores > 0) & (labels < class_count) & ~matches.ignored[..., 0]
            fields = scores, labels, matches.true_positives[..., 0], matches.duplicates[..., 0]
            columns.append([field[is_evaluated] for field in fields])
        target_labels = torch.cat([image.labels[image.is_evaluated] for image in targets])
        counts = target_labels.bincount(minlength=class_count), torch.tensor([len(targets)])
        return cls(*(t.numpy() for t in (*map(torch.cat, zip(*columns, strict=True)), *counts)))

    def fit_threshold(self, target: ThresholdTarget) -> float:
        target_count = int(self.target_counts.sum())
        return fit_threshold(self.scores, self.true_positives, target, target_count)

    def compute_curves(self) -> dict[int, PrecisionRecallCurve]:
        """Return the curve of each class that has targets, by label."""
        return {
            label: PrecisionRecallCurve.from_scores(
                self.scores[rows], self.true_positives[rows], count
            )
            for label, count in enumerate(self.target_counts.tolist())
            if count
            for rows in [self.labels == label]
        }

    def compute_metrics(self, threshold: float) -> Metrics:
        """Return precision, recall, and the mean count per image of each type of error."""
        is_kept, image_count = self.scores >= threshold, self.image_count.item()
        true_positive_count = int(self.true_positives[is_kept].sum())
        duplicate_count = int(self.duplicates[is_kept].sum())
        target_count, kept_count = int(self.target_counts.sum()), int(is_kept.sum())
        return {
            **({"precision": true_positive_count / kept_count} if kept_count else {}),
            **({"recall": true_positive_count / target_count} if target_count else {}),
            "misses": (target_count - true_positive_count) / image_count,
            "duplicates": duplicate_count / image_count,
            "false_boxes": (kept_count - true_positive_count - duplicate_count) / image_count,
        }


def _compute_means(arrays: dict[str, NDArray[np.float64]]) -> Metrics:
    return {name: float(np.nanmean(a)) for name, a in arrays.items() if not np.isnan(a).all()}


def _list_image_ids(images: Sequence[Survivors] | Sequence[Truth]) -> NDArray[np.int64]:
    return np.arange(len(images)).repeat([len(image.boxes) for image in images])
