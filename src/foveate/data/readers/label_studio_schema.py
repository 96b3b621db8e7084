"""The tasks, annotations and results of Label Studio's full JSON export."""

from pathlib import Path
from typing import Any

import msgspec

from foveate.data.labels.documents import MalformedDocumentError, parse_json
from foveate.data.names import normalize_class_name
from foveate.data.readers.boxes import Point
from foveate.errors import FoveateError

TaxonomyPath = tuple[str, ...]
"""A choice with its ancestors in a taxonomy, root first."""

_RawNames = list[str | int]


class ResultValue(msgspec.Struct):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    rotation: float | None = None
    points: list[Point] | None = None
    labels: _RawNames = []
    rectanglelabels: _RawNames = []
    polygonlabels: _RawNames = []
    ellipselabels: _RawNames = []
    choices: list[str | int | _RawNames] = []
    taxonomy: list[_RawNames] = []

    @property
    def label_names(self) -> tuple[str, ...]:
        labels = self.labels + self.rectanglelabels + self.polygonlabels + self.ellipselabels
        return _normalize_names(labels)

    @property
    def choice_paths(self) -> list[TaxonomyPath]:
        """The taxonomy path of each choice and taxonomy entry. A flat choice has length 1."""
        entries = *self.choices, *self.taxonomy
        paths = (entry if isinstance(entry, list) else [entry] for entry in entries)
        return [*filter(None, map(_normalize_names, paths))]


class Result(msgspec.Struct):
    type: str = ""
    id: str | int | None = None
    from_name: str = ""
    original_width: float | None = None
    original_height: float | None = None
    value: ResultValue = msgspec.field(default_factory=ResultValue)

    @property
    def is_region(self) -> bool:
        has_position = self.value.x is not None or self.value.points is not None
        return has_position or self.type.startswith(("brush", "bitmask", "vector"))


class Annotation(msgspec.Struct):
    result: list[Result] = []
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    updated_at: str | None = None


class Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[Annotation] = []
    completions: list[Annotation] = []

    @property
    def completed_annotations(self) -> list[Annotation]:
        """The annotations that were not canceled, sorted so that the preferred one is last.

        The preferred annotation is the one marked `ground_truth`, or else the most recent.
        """
        completed = [a for a in self.annotations or self.completions if not a.was_cancelled]
        return sorted(completed, key=lambda a: (bool(a.ground_truth), a.updated_at or ""))


class _PredictedTask(msgspec.Struct):
    data: dict[str, Any]
    predictions: list[Annotation] = []


def parse_tasks(file: Path, text: str) -> list[Task]:
    return _parse_document(file, text, list[Task])


def parse_predictions(file: Path, text: str) -> list[Task]:
    """Return tasks whose annotations are their predictions."""
    tasks = _parse_document(file, text, list[_PredictedTask])
    return [Task(task.data, task.predictions) for task in tasks]


def _parse_document[Parsed](file: Path, text: str, schema: type[Parsed]) -> Parsed:
    try:
        return parse_json(file, text, schema)
    except MalformedDocumentError as error:
        cause = f"is not a Label Studio export ({error})"
        raise FoveateError(file, cause, "Export the project again as JSON") from error


def _normalize_names(names: _RawNames) -> tuple[str, ...]:
    return tuple(filter(None, (normalize_class_name(str(name)) for name in names)))
