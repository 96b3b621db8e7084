"""A classifier's predictions on labeled examples, for a report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image

from foveate.data.image import LoadedImage
from foveate.engine.error_analysis import (
    THUMBNAIL_SIZE,
    ConfusionMatrix,
    ErrorAnalysis,
    PredictionCase,
    PredictionCases,
)
from foveate.metrics.classification import ClassifyEvaluation
from foveate.models.glimpse import get_taken_mask
from foveate.tables import Metrics
from foveate.tasks.classify.examples import Example
from foveate.tasks.classify.extractor import ClassifierExtractor
from foveate.tasks.classify.gallery import Gallery
from foveate.visualization.overlay import BoxOverlay, Overlay


@dataclass(frozen=True)
class ClassifyErrorAnalysis(ErrorAnalysis):
    """A classifier's error analysis. `predictions` are (example, top class, probability)."""

    legend = "The numbered boxes are the glimpses, and the brightness is the first attention map."

    extractor: ClassifierExtractor
    gallery: Gallery
    predictions: Sequence[tuple[Example, str, float]]

    @property
    def size_description(self) -> str:
        return f"{len(self.predictions)} examples"

    def evaluate_baseline(self) -> tuple[str, Metrics]:
        majority_class = self.gallery.classes[int(self.gallery.counts.argmax())]
        confusion = Counter(
            (example.class_name, majority_class) for example, _, _ in self.predictions
        )
        classes = [*dict.fromkeys(name for pair in confusion for name in pair)]
        return "always the majority class", ClassifyEvaluation(classes, confusion, {}).headline()

    def compute_chart(self) -> ConfusionMatrix:
        pairs = ((example.class_name, top_class) for example, top_class, _ in self.predictions)
        return ConfusionMatrix(Counter(pairs))

    def list_cases(self, thresholds: Mapping[str, float]) -> PredictionCases:
        cases = PredictionCases([], [])
        for example, top_class, probability in self.predictions:
            caption = (
                f"Labeled {example.class_name}, and predicted {top_class} with {probability:.3f}"
            )
            draw_thumbnail = partial(self._draw_example, example, top_class)
            case = PredictionCase(example.path, top_class, caption, probability, draw_thumbnail)
            (cases.correct if example.class_name == top_class else cases.incorrect).append(case)
        return cases

    def _draw_example(self, example: Example, top_class: str) -> Image.Image:
        image = self.extractor.create_reader()(example)
        predictor = self.extractor.create_predictor(self.extractor.network.attention.rollout)
        rollout = predictor.run_batch([predictor.load_image(example)])
        is_taken = get_taken_mask(rollout.windows[0])
        windows = (rollout.windows[0, is_taken] * torch.tensor(image.size * 2)).tolist()
        heatmap = rollout.maps[0, 0].numpy() if windows else None
        overlay = Overlay(
            [BoxOverlay(top_class, (0, 0, *image.size))], heatmap=heatmap, windows=windows
        )
        return overlay.render_image(LoadedImage(image, *image.size), THUMBNAIL_SIZE)
