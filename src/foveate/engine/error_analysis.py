"""The task-independent error analysis in a report: a baseline, a chart and example cases."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from foveate.metrics.precision_recall import PrecisionRecallCurve
from foveate.tables import Metrics, Table

THUMBNAIL_SIZE = 440
MAX_CASES = 400
"""The maximum length of each list in `PredictionCases`. A report shows a few dozen of the cases."""


class PredictionCase(NamedTuple):
    """One prediction about `class_name` for the image at `path`.

    Attributes:
        caption: The label and the prediction.
        confidence: The model's confidence, from 0 to 1.
        draw_thumbnail: Returns an image whose longer side is `THUMBNAIL_SIZE`.
        error_type: A report alternates between types, whose confidences may not be comparable.
    """

    path: Path
    class_name: str
    caption: str
    confidence: float
    draw_thumbnail: Callable[[], Image.Image]
    error_type: str = ""


class PredictionCases(NamedTuple):
    """Predictions that contradict their labels, and predictions that agree with them."""

    incorrect: list[PredictionCase]
    correct: list[PredictionCase]


class ConfusionMatrix(NamedTuple):
    """The number of examples of each (true class, predicted class)."""

    counts: Mapping[tuple[str, str], int]


type PrecisionRecallCurves = Mapping[str, PrecisionRecallCurve]


class ErrorAnalysis(ABC):
    """A model's predictions on labeled images. Nothing is computed until a report needs it.

    Attributes:
        legend: Explains the overlays on the thumbnails.
        is_held_out: False if these are training images, because there were too few to hold out.
    """

    legend: str
    is_held_out: bool = True

    @property
    @abstractmethod
    def size_description(self) -> str:
        """The amount of evaluated data, such as "120 images"."""

    @abstractmethod
    def evaluate_baseline(self) -> tuple[str, Metrics]:
        """Return a simple method's name, and its headline metrics on the same images."""

    def create_tables(self) -> list[Table]:
        """Return additional tables. A table of the evaluation replaces one with the same title."""
        return []

    @abstractmethod
    def compute_chart(self) -> PrecisionRecallCurves | ConfusionMatrix: ...

    @abstractmethod
    def list_cases(self, thresholds: Mapping[str, float]) -> PredictionCases: ...
