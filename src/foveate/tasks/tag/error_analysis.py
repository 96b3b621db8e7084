"""A tagger's predictions on labeled images, for a report."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from foveate.data.dataset import Dataset
from foveate.engine.error_analysis import (
    MAX_CASES,
    THUMBNAIL_SIZE,
    ErrorAnalysis,
    PredictionCase,
    PredictionCases,
)
from foveate.engine.feature_extractor import FeatureExtractor
from foveate.metrics.precision_recall import PrecisionRecallCurve
from foveate.metrics.tagging import TagMatrix, compute_tag_curves, evaluate_tags
from foveate.metrics.thresholds import resolve_thresholds
from foveate.models.tagger import TaggerOutput
from foveate.tables import Metrics
from foveate.tasks.tag.probe import compute_probe_scores
from foveate.visualization.overlay import BoxOverlay, Overlay


@dataclass(frozen=True)
class TagErrorAnalysis(ErrorAnalysis):
    legend = "The box is the tag's evidence region, the ring its peak, and numbers are glimpses."

    classes: tuple[str, ...]
    dataset: Dataset
    outputs: TaggerOutput
    extractor: FeatureExtractor
    probe: Tensor | None

    @property
    def size_description(self) -> str:
        return f"{len(self.dataset)} images"

    @cached_property
    def targets(self) -> TagMatrix:
        return self.dataset.to_tag_matrix(self.classes)

    def evaluate_baseline(self) -> tuple[str, Metrics]:
        name, scores = "chance", np.zeros(self.targets.shape, np.float32)
        if self.probe is not None:
            name = "a ridge probe on the same backbone"
            scores = compute_probe_scores(self.probe, self.dataset, self.extractor)
        thresholds = np.ones(len(self.classes))
        return name, evaluate_tags(self.classes, scores, self.targets, thresholds).headline()

    def compute_chart(self) -> dict[str, PrecisionRecallCurve]:
        curves = compute_tag_curves(self.outputs.scores.numpy(), self.targets)
        return {self.classes[index]: curve for index, curve in curves.items()}

    def list_cases(self, thresholds: Mapping[str, float]) -> PredictionCases:
        """Return the cases. Confidence is 0.5 at the threshold, and 1 at a score of 0 or 1."""
        scores, is_positive = self.outputs.scores.numpy(), self.targets == 1
        class_thresholds = resolve_thresholds(self.classes, thresholds).clip(1e-9, 1 - 1e-9)
        is_predicted = scores >= class_thresholds
        max_margins = np.where(is_predicted, 1 - class_thresholds, class_thresholds)
        confidence = (1 + abs(scores - class_thresholds) / max_margins) / 2
        false_positives = self._list_top_cases(confidence * (is_predicted & (self.targets == 0)))
        false_negatives = self._list_top_cases(confidence * (~is_predicted & is_positive))
        true_positives = self._list_top_cases(confidence * (is_predicted & is_positive))
        return PredictionCases(false_positives + false_negatives, true_positives)

    def _list_top_cases(self, confidence: NDArray[np.float64]) -> list[PredictionCase]:
        """Return each class's top cases by `confidence` [N, C], omitting entries that are 0."""
        cases = []
        top_image_indices = np.argsort(-confidence, axis=0)[: 3 + MAX_CASES // len(self.classes)]
        for class_index, name in enumerate(self.classes):
            for image_index in top_image_indices[:, class_index]:
                if value := float(confidence[image_index, class_index]):
                    is_positive = self.targets[image_index, class_index]
                    error_type = "Labeled" if is_positive else "Not labeled"
                    score = self.outputs.scores[image_index, class_index]
                    caption = f"{error_type} {name}, and scored {score:.3f}"
                    path = self.dataset.samples[image_index].path
                    draw_thumbnail = partial(self._draw_tag, image_index, class_index)
                    case = PredictionCase(path, name, caption, value, draw_thumbnail, error_type)
                    cases.append(case)
        return cases

    def _draw_tag(self, image_index: int, class_index: int) -> Image.Image:
        path = self.dataset.samples[image_index].path
        image = self.extractor.image_loader.load(path, THUMBNAIL_SIZE)
        output = TaggerOutput(*(field[image_index] for field in self.outputs))
        glimpses, windows = (x.numpy() for x in output.list_glimpses())
        size = np.array([image.width, image.height])
        box = (output.boxes[class_index].numpy() * np.tile(size, 2)).tolist()
        point = (output.points[class_index].numpy() * size).tolist()
        box_overlay = BoxOverlay(self.classes[class_index], box, point)
        windows = (windows * np.tile(size, 2)).tolist()
        overlay = Overlay([box_overlay], (glimpses * size).tolist(), windows=windows)
        return overlay.render_image(image, THUMBNAIL_SIZE)
