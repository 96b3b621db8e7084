"""The task interface. Code outside tasks/ uses a task only through these types and `Model`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from foveate.data.inputs import StrPath
from foveate.data.read import LabeledData
from foveate.engine.model import Model
from foveate.engine.settings import Overrides, TaskSettings
from foveate.engine.trainer import FitFunction
from foveate.errors import FoveateError
from foveate.onnx_export.wrapper import ExportWrapper
from foveate.tables import TabularResult
from foveate.tasks.demo import DemoData
from foveate.tasks.teacher.rule import LabelingRule


@dataclass(frozen=True)
class Task[Settings: TaskSettings]:
    """An entry of the task registry.

    Attributes:
        presets: Overrides of the default settings, by name.
        create_export_wrapper: Returns the `ExportWrapper` of a model that is on the CPU.
        write_demo: Writes small training and test sets under a directory.
        takes_candidates: Whether the task trains on another detector's boxes, rather than on
            images.
        create_labeling_rule: Returns the rule for `--classes` and `--unlabeled`, from settings that
            have a `teacher` group. None if a teacher cannot label the task's data.
    """

    model_type: type[Model]
    settings_type: type[Settings]
    presets: Mapping[str, Overrides]
    fit: FitFunction[Settings]
    create_export_wrapper: Callable[[Any], ExportWrapper]
    write_demo: Callable[[Path], DemoData]
    takes_candidates: bool = False
    supports_target_precision: bool = True
    create_labeling_rule: Callable[[Settings], LabelingRule[Any]] | None = None

    @property
    def name(self) -> str:
        return self.model_type.task

    def resolve_settings(self, preset: str, *layers: Overrides) -> Settings:
        if preset not in self.presets:
            remedy = f"Choose one of {', '.join(self.presets)}"
            raise FoveateError(f"--preset {preset}", f"not a preset of {self.name}", remedy)
        return self.settings_type().with_overrides(self.presets[preset], *layers)


@runtime_checkable
class SupportsCandidates(Protocol):
    """A model that postprocesses another detector's boxes."""

    def stream_candidates(
        self, candidates: StrPath, images: StrPath | None, *, threshold: float | None, start: int
    ) -> Iterator[list[dict[str, Any]]]:
        """Yield each image's kept boxes as COCO results, beginning at the image index `start`."""


@runtime_checkable
class SupportsGlimpses(Protocol):
    """A model whose number of glimpses per image can be limited."""

    def with_max_glimpses(self, count: int) -> Model:
        """Return a copy that takes at most `count` glimpses. With 0 it takes only the glance."""


@runtime_checkable
class SupportsTiling(Protocol):
    """A model that can process a very large image in tiles."""

    def tiled(self, side: int) -> Model: ...


@runtime_checkable
class SupportsEnrollment(Protocol):
    """A model that adds classes from a few examples, without its training data."""

    def enroll(
        self,
        data: LabeledData | None = None,
        *,
        replace: bool = False,
        remove: Iterable[str] = (),
        split: str | None = None,
        **read_options: Any,
    ) -> Model: ...


@runtime_checkable
class SupportsClassification(Protocol):
    """A model that assigns one class to an image or a box."""

    def evaluate_episodes(self, data: StrPath, **options: Any) -> TabularResult: ...

    def predict_boxes(
        self,
        pictures: Iterable[Any],
        boxes: StrPath,
        images: StrPath | None = None,
        *,
        threshold: float | None = None,
    ) -> Iterable[Any]:
        """Yield an `ImageResult` or a failure for each image, with its `boxes` classified."""
