"""A classifier's prediction for one image, and the CSV writer for predictions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveate.data.dataset import BoxXYXY
from foveate.data.prelabel import PredictedLabel, Prelabel
from foveate.data.readers.tables.review_table import escape_formula
from foveate.errors import import_extra
from foveate.models.classifier import ClassifierOutput
from foveate.visualization.image_result import ImageResult
from foveate.visualization.overlay import BoxOverlay, Overlay, concatenate_horizontally
from foveate.visualization.result_table import write_result_table

UNKNOWN_LABEL = "(unknown)"
_MIN_PANEL_SIZE, _MAX_PANEL_SIZE = 256, 640


@dataclass(frozen=True)
class ClassPrediction:
    """Each class's calibrated probability, and the top class as `label` unless it is rejected.

    Attributes:
        familiarity: The similarity to the top class's examples, from 0 to 1.
    """

    scores: dict[str, float]
    label: str | None
    familiarity: float

    @staticmethod
    def from_output(thresholds: Mapping[str, float], output: ClassifierOutput) -> "ClassPrediction":
        """Create a prediction from one image's `output`. `thresholds` has every class, in order."""
        scores = dict(zip(thresholds, output.scores.tolist(), strict=True))
        name, familiarity = [*scores][int(output.label)], float(output.familiarity)
        label = name if familiarity >= thresholds[name] else None
        return ClassPrediction(scores, label, familiarity)

    @property
    def top_class(self) -> str:
        return max(self.scores, key=self.scores.__getitem__)

    def summary(self) -> str:
        if self.label is None:
            return f"{UNKNOWN_LABEL}, nearest to {self.top_class}"
        return f"{self.label} {self.scores[self.label]:.2f}"


@dataclass(frozen=True)
class ClassifyResult(ClassPrediction, ImageResult):
    """One image's prediction, with each attention step's `maps` [T, H, W] and pixel `windows`."""

    windows: list[BoxXYXY]
    maps: NDArray[np.float32] = field(repr=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        names = "scores", "label", "familiarity", "windows"
        return super().to_json() | {name: getattr(self, name) for name in names}

    def to_prelabel(self) -> Prelabel:
        box = 0, 0, self.width, self.height
        labels = [PredictedLabel(self.label, self.scores[self.label], box)] if self.label else []
        return self._create_prelabel("class", self.scores, labels)

    def to_supervision(self) -> Any:
        """Return every class's score as `supervision.Classifications`, even if `label` is None."""
        supervision, scores = import_extra("supervision", "supervision"), [*self.scores.values()]
        return supervision.Classifications(np.arange(len(scores)), np.array(scores, np.float32))

    def create_overlay(self) -> Overlay:
        return Overlay([BoxOverlay(self.summary(), (0, 0, self.width, self.height))])

    def create_detail_overlays(self) -> dict[str, Overlay]:
        overlays = {}
        for step, (window, heatmap) in enumerate(zip(self.windows, self.maps, strict=True), 1):
            box = BoxOverlay(f"step {step}", window, color_index=1)
            overlays[f"step {step}"] = Overlay([box], heatmap=heatmap)
        return overlays

    def draw(self) -> Image.Image:
        """Return the image with its label, beside a panel with each step's map and window."""
        image, step_overlays = self.load_image(), self.create_detail_overlays().values()
        size = min(max(self.width, self.height, _MIN_PANEL_SIZE), _MAX_PANEL_SIZE)
        panels = [x.render_image(image, size) for x in (self.create_overlay(), *step_overlays)]
        return concatenate_horizontally(panels)


def write_csv(records: Iterable[dict[str, Any]], file: TextIO, _directory: Path) -> None:
    """Write `to_json` records as a CSV."""
    header = ["image", "label", "score", "nearest", "familiarity", "error"]
    write_result_table(records, file, header, _format_row)


def _format_row(record: dict[str, Any]) -> list[str]:
    image = escape_formula(record["image"])
    if "error" in record:
        return [image, "", "", "", "", escape_formula(record["error"])]
    top_class, score = max(record["scores"].items(), key=lambda item: item[1])
    label, familiarity = escape_formula(record["label"] or ""), record["familiarity"]
    return [image, label, f"{score:.4f}", escape_formula(top_class), f"{familiarity:.4f}", ""]
