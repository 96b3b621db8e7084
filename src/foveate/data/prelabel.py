"""The task-independent form of a prediction, from which every label format is written."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from foveate.data.dataset import BoxXYXY

LabelKind = Literal["boxes", "tags", "class"]
"""Whether an image has objects, any number of image-level labels, or at most one."""


class PredictedLabel(NamedTuple):
    """An object and its `box`, or an image-level label and the `box` of its evidence."""

    name: str
    score: float
    box: BoxXYXY


@dataclass(frozen=True, slots=True)
class Prelabel:
    """The `labels` that a model accepted for one image, in pixels of the upright image.

    Attributes:
        image: The path of the image or video, or None for an image in memory.
        classes: All of the model's classes, in order.
    """

    image: str | None
    width: int
    height: int
    kind: LabelKind
    classes: tuple[str, ...]
    labels: tuple[PredictedLabel, ...]
    frame_index: int | None = None

    @property
    def names(self) -> list[str]:
        """The distinct class names of `labels`."""
        return list(dict.fromkeys(label.name for label in self.labels))
