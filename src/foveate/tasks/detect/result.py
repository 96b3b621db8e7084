"""A detector's result for one image, and the COCO and CSV writers for results."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

from PIL import Image

from foveate.data.candidates.coco import read_image_records
from foveate.data.candidates.table import get_image_stem, infer_image_id
from foveate.data.dataset import BoxXYXY
from foveate.data.prelabel import PredictedLabel, Prelabel
from foveate.data.readers.tables.review_table import escape_formula
from foveate.errors import FoveateError
from foveate.files import write_json_array
from foveate.visualization.image_result import ImageResult
from foveate.visualization.overlay import BoxOverlay, Overlay, get_box_center
from foveate.visualization.result_table import write_result_table

_MAX_DRAWN_WINDOW_COUNT = 12


@dataclass(frozen=True)
class AttentionWeight:
    """The fraction of one object's attention that goes to the object at `index`."""

    index: int
    weight: float


@dataclass(frozen=True)
class DetectedObject:
    """One detection. `attended` lists the objects it attended to most, by descending weight."""

    name: str
    score: float
    box: BoxXYXY
    attended: list[AttentionWeight]


@dataclass(frozen=True)
class DetectResult(ImageResult):
    """The `objects` at or above the threshold, by descending score, in the image's pixels.

    `windows` are the glimpses and tiles that were processed besides the whole image.
    """

    objects: list[DetectedObject]
    windows: list[BoxXYXY]
    classes: Sequence[str] = field(repr=False)

    @property
    def counts(self) -> dict[str, int]:
        """The number of objects of every class."""
        names = (detection.name for detection in self.objects)
        return dict.fromkeys(self.classes, 0) | Counter(names)

    def to_json(self) -> dict[str, Any]:
        objects = [asdict(detection) for detection in self.objects]
        return super().to_json() | {
            "objects": objects,
            "counts": self.counts,
            "windows": self.windows,
        }

    def to_prelabel(self) -> Prelabel:
        labels = (PredictedLabel(x.name, x.score, x.box) for x in self.objects)
        return self._create_prelabel("boxes", self.classes, labels)

    def summary(self) -> str:
        return ", ".join(f"{n} {name}" for name, n in self.counts.items() if n) or "(nothing)"

    def create_overlay(self, focus: int | None = None) -> Overlay:
        if focus is None:
            boxes = [self._create_box_overlay(detection) for detection in self.objects]
            is_readable = len(self.windows) <= _MAX_DRAWN_WINDOW_COUNT
            return Overlay(boxes, windows=self.windows if is_readable else ())
        focused_object = self.objects[focus]
        attended_boxes = [
            self._create_box_overlay(self.objects[a.index], f"{a.weight:.0%}")
            for a in focused_object.attended
        ]
        center = get_box_center(focused_object.box)
        links = [(center, get_box_center(other.box)) for other in attended_boxes]
        return Overlay([self._create_box_overlay(focused_object), *attended_boxes], links=links)

    def create_detail_overlays(self) -> dict[str, Overlay]:
        return {
            f"{index + 1}. {detection.name} {detection.score:.2f}": self.create_overlay(index)
            for index, detection in enumerate(self.objects)
        }

    def draw(self, focus: int | None = None) -> Image.Image:
        """Draw every object, or the one at index `focus` and those that it attended to."""
        return self.create_overlay(focus).render_image(self.load_image())

    def _create_box_overlay(
        self, detection: DetectedObject, caption_suffix: str | None = None
    ) -> BoxOverlay:
        """Return the box, captioned with the class name and `value`, by default the score."""
        caption = f"{detection.name} {caption_suffix or format(detection.score, '.2f')}"
        return BoxOverlay(caption, detection.box, color_index=self.classes.index(detection.name))


def write_coco_results(
    class_ids: Mapping[str, int],
    coco_path: Path | None,
    records: Iterable[dict[str, Any]],
    file: TextIO,
    _directory: Path,
) -> None:
    """Write `to_json` records as COCO results."""
    rows = (
        {
            "image_id": image_id,
            "category_id": class_ids[detection["name"]],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": detection["score"],
        }
        for image_id, record in _assign_image_ids(records, coco_path)
        for detection in record.get("objects", ())
        for x1, y1, x2, y2 in [detection["box"]]
    )
    write_json_array(rows, file)


def write_counts(
    classes: Sequence[str], records: Iterable[dict[str, Any]], file: TextIO, _directory: Path
) -> None:
    """Write `to_json` records as a CSV with a column for each class."""

    def format_row(record: dict[str, Any]) -> list[object]:
        counts = [record.get("counts", {}).get(name, "") for name in classes]
        return [escape_formula(record["image"]), *counts, escape_formula(record.get("error", ""))]

    write_result_table(records, file, ["image", *map(escape_formula, classes), "error"], format_row)


def _assign_image_ids(
    records: Iterable[dict[str, Any]], coco_path: Path | None
) -> Iterator[tuple[int | str, dict[str, Any]]]:
    """Yield each record with its image id: the id in `coco_path`, or else from the file stem."""
    ids_by_stem: dict[str, list[int | str]] = {}
    for image in read_image_records(coco_path) if coco_path else ():
        ids_by_stem.setdefault(get_image_stem(image.name or ""), []).append(image.id)
    paths_by_id: dict[int | str, str] = {}
    for record in records:
        path, stem = record["image"], get_image_stem(record["image"])
        if coco_path and len(ids_by_stem.get(stem, ())) != 1:
            cause = f"lists {len(ids_by_stem.get(stem, ()))} images named {stem}"
            raise FoveateError(coco_path, cause, "Pass the COCO file of these images")
        image_id = ids_by_stem[stem][0] if coco_path else infer_image_id(path)
        if paths_by_id.setdefault(image_id, path) != path:
            cause = f"would have the same image id as {paths_by_id[image_id]}"
            raise FoveateError(path, cause, "Write a .jsonl file, or one directory at a time")
        yield image_id, record
