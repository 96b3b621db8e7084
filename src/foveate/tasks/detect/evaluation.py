"""A detector's metrics on labeled images, and its error analysis for a report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from torch import Tensor

from foveate.data.dataset import Dataset
from foveate.metrics.detection import MATCH_IOU, CocoPrecision, create_box_targets
from foveate.nn import Survivors, Truth
from foveate.ops.boxes import compute_iou
from foveate.tables import PER_CLASS_TITLE, Evaluation, Metrics, Table
from foveate.tasks.boxes.error_analysis import BoxErrorAnalysis
from foveate.tasks.boxes.nms_comparison import NmsComparison
from foveate.tasks.detect.inference import DetectorInference

_VOC_KEYS = ("VOC_AP", "VOC07_AP")


@dataclass(frozen=True)
class DetectEvaluation(Evaluation):
    """The selected postprocessing method's metrics, overall and for each class with targets."""

    nms_comparison: NmsComparison
    overall: Metrics
    classes: dict[str, Metrics]
    mean_glimpse_count: float

    @classmethod
    def from_detections(
        cls,
        nms_comparison: NmsComparison,
        detections: Sequence[Survivors],
        targets: Sequence[Truth],
        class_names: Sequence[str],
        mean_glimpse_count: float,
    ) -> Self:
        coco_precision = CocoPrecision.from_detections(detections, targets, len(class_names))
        matches = nms_comparison.selected.matches
        classes: dict[str, Metrics] = {
            class_names[label]: {
                "objects": int(matches.target_counts[label]),
                **coco_precision.compute_ap_metrics(label),
                "VOC_AP": curve.compute_ap(interpolate=True),
                "VOC07_AP": curve.compute_11_point_ap(),
            }
            for label, curve in matches.compute_curves().items()
        }
        voc_metrics = {
            key: fmean(row[key] for row in classes.values()) for key in _VOC_KEYS if classes
        }
        coco_metrics = coco_precision.compute_ap_metrics() | coco_precision.summarize_by_size()
        return cls(nms_comparison, coco_metrics | voc_metrics, classes, mean_glimpse_count)

    def headline(self) -> Metrics:
        return self.nms_comparison.headline()

    def to_json(self) -> dict[str, Any]:
        values = {"classes": self.classes, "mean_glimpse_count": self.mean_glimpse_count}
        return self.nms_comparison.to_json() | self.overall | values

    def tables(self) -> list[Table]:
        keys = ("objects", "AP", "AP50", "AP75", *_VOC_KEYS)
        count = self.mean_glimpse_count
        cost = {"mean_glimpses": f"{count:.2f}"} if count else {}
        return [
            Table.from_record("All classes", self.overall | cost),
            Table.from_records(PER_CLASS_TITLE, "class", self.classes, keys),
            *self.nms_comparison.tables(),
        ]


def list_targets(dataset: Dataset, classes: Sequence[str]) -> list[Truth]:
    return [create_box_targets(sample, classes) for sample in dataset.samples]


def create_error_analysis(
    dataset: Dataset,
    classes: Sequence[str],
    detections: Sequence[Survivors],
    nms_comparison: NmsComparison,
    inference: DetectorInference,
) -> BoxErrorAnalysis:
    """Return the error analysis. `inference` recomputes the attention of each drawn detection."""

    def find_attended_boxes(image_index: int, survivors: Survivors, box_index: int) -> Tensor:
        if not inference.generator.return_attention:
            return survivors.boxes[:0]
        # A refit may have changed the network, so use a lower threshold and match boxes by IoU.
        score = survivors.scores[box_index]
        threshold = float(score.clamp(max=nms_comparison.selected.threshold)) / 2
        predictor = replace(inference, threshold=threshold).create_predictor()
        current_detections: Any = predictor.predict(
            dataset.samples[image_index].path,
            lambda image, output: output.to_pixels(*image.resized_image.original_size).detections[
                0
            ],
        )
        iou = compute_iou(survivors.boxes, current_detections.boxes)
        if not iou[box_index].ge(MATCH_IOU).any():
            return survivors.boxes[:0]
        row = iou[box_index].argmax()
        attended_indices = current_detections.attended[row][current_detections.weights[row] > 0]
        overlaps, indices = iou[:, attended_indices].max(0)
        return survivors.boxes[indices[(overlaps >= MATCH_IOU) & (indices != box_index)]]

    legend = "Green boxes are the ground truth, and blue ones the objects a detection attended to."
    inputs = classes, dataset.paths, list_targets(dataset, classes), detections, nms_comparison
    return BoxErrorAnalysis(
        *inputs, find_attended_boxes, inference.generator.extractor.image_loader, legend
    )
