"""Postprocessed detections on labeled images, for a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from heapq import nlargest
from itertools import compress
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from foveate.data.image import ImageLoader, LoadedImage
from foveate.engine.error_analysis import (
    MAX_CASES,
    THUMBNAIL_SIZE,
    ErrorAnalysis,
    PredictionCase,
    PredictionCases,
)
from foveate.errors import UnreadableImageError
from foveate.metrics.detection import MATCH_IOU
from foveate.metrics.precision_recall import PrecisionRecallCurve
from foveate.nn import Candidates, Survivors, Truth
from foveate.ops.boxes import compute_iou
from foveate.ops.matching import match_boxes
from foveate.tables import PER_CLASS_TITLE, Metrics, Table
from foveate.tasks.boxes.nms_comparison import NmsComparison
from foveate.visualization.overlay import BoxOverlay, Overlay, get_box_center

_BACKGROUND_IOU = 0.1
# Both values are low, since these errors are weak evidence that the label is wrong.
_LOCALIZATION_ERROR_WEIGHT, _FALSE_NEGATIVE_CONFIDENCE = 0.7, 0.5
_MAX_OVERLAPPING_CANDIDATES = 8


@dataclass(frozen=True)
class BoxErrorAnalysis(ErrorAnalysis):
    """The error analysis of each image's `detections`, after the selected duplicate removal.

    Attributes:
        find_related_boxes: Takes an image index, the image's detections and a detection index,
            and returns the boxes to draw beside that detection.
    """

    classes: Sequence[str]
    paths: Sequence[Path]
    targets: Sequence[Truth]
    detections: Sequence[Survivors]
    nms_comparison: NmsComparison
    find_related_boxes: Callable[[int, Survivors, int], Tensor]
    image_loader: ImageLoader
    legend: str
    is_held_out: bool = True

    @property
    def size_description(self) -> str:
        return f"{len(self.paths)} images"

    def evaluate_baseline(self) -> tuple[str, Metrics]:
        nms = self.nms_comparison.results["nms"]
        return f"the same raw boxes after {nms.name}", nms.average_precisions

    def create_tables(self) -> list[Table]:
        matches = self.nms_comparison.selected.matches
        rows = [
            (self.classes[i], int(matches.target_counts[i]), curve.compute_ap(interpolate=True))
            for i, curve in matches.compute_curves().items()
        ]
        return [Table(PER_CLASS_TITLE, ("class", "objects", "AP at IoU 0.5"), rows)]

    def compute_chart(self) -> dict[str, PrecisionRecallCurve]:
        curves = self.nms_comparison.selected.matches.compute_curves()
        return {self.classes[label]: curve for label, curve in curves.items()}

    def list_cases(self, thresholds: Mapping[str, float]) -> PredictionCases:
        """Return the cases. Confidence is the score, calibrated to the true positive fraction."""
        from scipy.optimize import isotonic_regression  # It takes half a second to import.

        matches, threshold = self.nms_comparison.selected.matches, min(thresholds.values())
        order = np.argsort(matches.scores)
        scores = np.pad(matches.scores[order], (1, 0))
        outcomes = np.pad(matches.true_positives[order].astype(float), (1, 0))
        fractions = isotonic_regression(outcomes).x
        cases = PredictionCases([], [])
        for image_index, detections in enumerate(self.detections):
            is_known = detections.labels < len(self.classes)
            survivors = Survivors(*(field[is_known] for field in detections)).above(threshold)
            confidences = np.interp(survivors.scores, scores, fractions).tolist()
            self._add_detections(cases, image_index, survivors, confidences)
            self._add_false_negatives(cases, image_index, survivors)
        return PredictionCases(*(nlargest(MAX_CASES, c, attrgetter("confidence")) for c in cases))

    def _add_detections(
        self,
        cases: PredictionCases,
        image_index: int,
        survivors: Survivors,
        confidences: list[float],
    ) -> None:
        boxes, scores, labels, _ = Survivors.collate_batch([survivors])
        targets = Truth.collate_batch([self.targets[image_index]])
        matches = match_boxes(boxes, scores, labels, targets, MATCH_IOU)
        columns = (field.flatten().tolist() for field in (*matches, labels, scores))
        for index, values in enumerate(zip(*columns, confidences, strict=False)):
            iou, is_true_positive, is_duplicate, is_ignored, label, score, confidence = values
            if is_ignored:
                continue
            name, outcome = self.classes[label], "on its label"
            if not is_true_positive and iou < _BACKGROUND_IOU:
                target_class = self._find_target_class(image_index, survivors.boxes[index])
                outcome = "where none is labeled"
                if target_class:
                    outcome = f"where the label says {target_class}"
            elif not is_true_positive:
                outcome = "as a duplicate" if is_duplicate else f"at IoU {iou:.2f} with its label"
                confidence *= _LOCALIZATION_ERROR_WEIGHT
            caption = f"Detected {name} with {score:.2f}, {outcome}"
            draw_thumbnail = partial(self._draw_detection, image_index, survivors, index)
            path, confidence = self.paths[image_index], confidence + 1e-6 * score
            case = PredictionCase(path, name, caption, confidence, draw_thumbnail)
            (cases.correct if is_true_positive else cases.incorrect).append(case)

    def _find_target_class(self, image_index: int, box: Tensor) -> str | None:
        targets = self.targets[image_index]
        iou, index = functional.pad(compute_iou(box[None], targets.boxes)[0], (0, 1)).max(0)
        return self.classes[int(targets.labels[index])] if iou >= MATCH_IOU else None

    def _add_false_negatives(
        self, cases: PredictionCases, image_index: int, survivors: Survivors
    ) -> None:
        targets = self.targets[image_index]
        is_same_class = targets.labels[:, None] == survivors.labels
        ious = compute_iou(targets.boxes, survivors.boxes) * is_same_class
        missed_targets = targets.select_rows(targets.is_evaluated & (ious < _BACKGROUND_IOU).all(1))
        boxes, labels = missed_targets.boxes.tolist(), missed_targets.labels.tolist()
        for box, label in zip(boxes, labels, strict=True):
            path, name = self.paths[image_index], self.classes[label]
            box_overlay = BoxOverlay(f"missed {name}", box, color_index=5)
            draw_thumbnail = partial(self._draw_overlay, image_index, Overlay([box_overlay]))
            caption = f"Labeled {name}, and not detected"
            case = PredictionCase(path, name, caption, _FALSE_NEGATIVE_CONFIDENCE, draw_thumbnail)
            cases.incorrect.append(case)

    def _draw_detection(self, image_index: int, survivors: Survivors, index: int) -> Image.Image:
        box = tuple(survivors.boxes[index].tolist())
        related_boxes = self.find_related_boxes(image_index, survivors, index)
        box_overlays = [BoxOverlay(self.classes[int(survivors.labels[index])], box)]
        box_overlays += [BoxOverlay("", other, color_index=1) for other in related_boxes.tolist()]
        is_separate = compute_iou(survivors.boxes[index, None], related_boxes)[0] < MATCH_IOU
        separate_boxes = compress(related_boxes.tolist(), is_separate)
        links = [(get_box_center(box), get_box_center(other)) for other in separate_boxes]
        return self._draw_overlay(image_index, Overlay(box_overlays, links=links))

    def _draw_overlay(self, image_index: int, overlay: Overlay) -> Image.Image:
        """Draw `overlay` and the ground truth, on a blank background if the image is unreadable."""
        targets = self.targets[image_index].boxes.tolist()
        box_overlays = [*overlay.boxes, *(BoxOverlay("", box, color_index=2) for box in targets)]
        try:
            image = self.image_loader.load(self.paths[image_index], THUMBNAIL_SIZE)
        except UnreadableImageError:
            width, height = (1 + int(1.1 * max(x.box[i] for x in box_overlays)) for i in (2, 3))
            image = LoadedImage(Image.new("RGB", (1, 1), "#444"), max(width, 1), max(height, 1))
        return Overlay(box_overlays, links=overlay.links).render_image(image, THUMBNAIL_SIZE)


def find_overlapping_candidates(
    candidates: Sequence[Candidates], image_index: int, survivors: Survivors, index: int
) -> Tensor:
    """Return the other candidate boxes of the image that overlap detection `index` most."""
    boxes = candidates[image_index].boxes.cpu()
    ious = compute_iou(survivors.boxes[index, None], boxes)[0]
    ious[survivors.indices[index]] = 0
    order = torch.argsort(ious, descending=True)[:_MAX_OVERLAPPING_CANDIDATES]
    return boxes[order[ious[order] > _BACKGROUND_IOU]]
