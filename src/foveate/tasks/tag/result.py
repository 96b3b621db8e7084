"""A tagger's result for one image, and the CSV table of results."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

from foveate.data.dataset import BoxXYXY
from foveate.data.prelabel import PredictedLabel, Prelabel
from foveate.data.readers.tables.review_table import format_review_header, format_review_row
from foveate.visualization.image_result import ImageResult
from foveate.visualization.overlay import BoxOverlay, Overlay, Point
from foveate.visualization.result_table import write_result_table


@dataclass(frozen=True)
class Label:
    """A tag, its evidence region, and the peak of the evidence in that region."""

    name: str
    score: float
    box: BoxXYXY
    point: Point


@dataclass(frozen=True)
class TagResult(ImageResult):
    """One image's tags. Coordinates are pixels of the original image, with EXIF orientation.

    Attributes:
        scores: Every class's score, in 0..1.
        labels: The classes at or above their thresholds, the highest score first.
        uncertain: The classes whose scores are near their thresholds, on either side.
        glimpses: The center of each window, or with `attention.steps` of each step, in order.
        windows: The windows that were encoded after the glance, in order.
    """

    scores: dict[str, float]
    labels: list[Label]
    uncertain: list[str]
    glimpses: list[Point]
    windows: list[BoxXYXY]

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "scores": self.scores,
            "labels": [asdict(label) for label in self.labels],
            "uncertain": self.uncertain,
            "glimpses": self.glimpses,
            "windows": self.windows,
        }

    def to_prelabel(self) -> Prelabel:
        labels = (PredictedLabel(x.name, x.score, x.box) for x in self.labels)
        return self._create_prelabel("tags", self.scores, labels)

    def summary(self) -> str:
        tags = ", ".join(map(_format_caption, self.labels)) or "(no tag)"
        return f"{tags}  (unsure of {', '.join(self.uncertain)})" if self.uncertain else tags

    def create_overlay(self) -> Overlay:
        boxes = [
            BoxOverlay(_format_caption(label), label.box, label.point, rank)
            for rank, label in enumerate(self.labels)
        ]
        return Overlay(boxes, self.glimpses, windows=self.windows)

    def create_detail_overlays(self) -> dict[str, Overlay]:
        glimpse_counts = range(1, len(self.glimpses) + 1)
        return {
            f"glimpse {n}": Overlay(trajectory=self.glimpses[:n], windows=self.windows[:n])
            for n in glimpse_counts
        }


def write_review_table(
    classes: Sequence[str], records: Iterable[dict[str, Any]], file: TextIO, directory: Path
) -> None:
    """Write `to_json` records as a CSV file, which can be corrected and used as training labels."""

    def format_row(record: dict[str, Any]) -> list[str]:
        path, labels = Path(record["image"]), [label["name"] for label in record.get("labels", ())]
        uncertain, scores = record.get("uncertain", ()), record.get("scores", {})
        error = record.get("error")
        return format_review_row(path, directory, classes, labels, uncertain, scores, error)

    write_result_table(records, file, format_review_header(classes), format_row)


def _format_caption(label: Label) -> str:
    return f"{label.name} {label.score:.2f}"
