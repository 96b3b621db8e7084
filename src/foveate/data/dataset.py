"""The data set type that every reader returns and every task takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

BoxXYXY = tuple[float, float, float, float]
"""A box as x1, y1, x2, y2, from the top left of the image with its EXIF orientation applied."""

UNIT_SIZE = (1, 1)
"""The `size` of a sample whose boxes stay normalized to 0..1, because its image is missing."""

UNKNOWN_TAG = -1
"""In a tag matrix, a tag that is neither a positive (1) nor a negative (0)."""


@dataclass(frozen=True, slots=True)
class Box:
    """A ground-truth object, in pixels. Metrics ignore `difficult` and `crowd` boxes."""

    class_name: str
    xyxy: BoxXYXY
    difficult: bool = False
    crowd: bool = False


class RawDetections(NamedTuple):
    """A detector's `boxes` [N, 4] in xyxy format, their `scores` and its `class_ids`."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]


class ClassIdMap(NamedTuple):
    """The class `names` of a detector's class ids, and whether the ids came from YOLO files."""

    names: Mapping[int, str]
    from_yolo: bool


@dataclass(frozen=True, slots=True)
class Sample:
    """One labeled image.

    Attributes:
        tags: The classes that are present in the image.
        unknown_tags: The classes whose presence is not labeled. All other classes are absent.
        boxes: The ground-truth objects, or None if the labels have no boxes.
        splits: The splits that contain the sample. They can overlap, as VOC's train and trainval.
        size: The width and height that the labels declare, if any.
        id: The image's identifier in the label file, if any.
        group: Samples of one group are held out together and evaluated together.
        candidates: A detector's raw output for the image, if the user supplied it.
    """

    path: Path
    tags: frozenset[str] = frozenset()
    unknown_tags: frozenset[str] = frozenset()
    boxes: tuple[Box, ...] | None = None
    splits: frozenset[str] = frozenset()
    size: tuple[int, int] | None = None
    id: int | str | None = None
    group: str | None = None
    candidates: RawDetections | None = field(default=None, compare=False)

    def merge_sample(self, other: Self) -> Self:
        """Merge `other`, a sample of the same image: unite tags, and intersect unknown tags."""
        boxes = self.boxes
        if other.boxes is not None:
            existing_boxes = set(boxes or ())
            boxes = (*(boxes or ()), *(box for box in other.boxes if box not in existing_boxes))
        return replace(
            self,
            tags=self.tags | other.tags,
            unknown_tags=self.unknown_tags & other.unknown_tags,
            splits=self.splits | other.splits,
            boxes=boxes,
            group=self.group or other.group,
        )


@dataclass(frozen=True)
class Dataset:
    """Labeled images, and metadata about the label files.

    Attributes:
        source: The file or directory that the user specified.
        format: The name of the detected format.
        classes: Every class name, including those that are declared and never occur.
        class_ids: The class id of each name in the label files, if they have ids.
        diagnostics: Messages for the user on what was inferred, ignored or excluded.
        class_id_map: The meaning of the class ids of the samples' candidates, if they have any.
        digests: The SHA-256 of each readable image, if the images have been checked.
        source_samples: All samples of `source`, also in a subset, so that a convention which is
            inferred from all labels is the same in each split.
    """

    source: Path
    format: str
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    class_ids: Mapping[str, int] = field(default_factory=dict)
    diagnostics: tuple[str, ...] = ()
    class_id_map: ClassIdMap | None = None
    digests: Mapping[Path, str] | None = field(default=None, compare=False, repr=False)
    source_samples: tuple[Sample, ...] = field(default=(), compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def paths(self) -> list[Path]:
        return [sample.path for sample in self.samples]

    def with_samples(self, samples: Iterable[Sample]) -> Self:
        return replace(self, samples=tuple(samples))

    def to_tag_matrix(self, classes: Sequence[str]) -> NDArray[np.int8]:
        """Return [images, classes] with the values 1, 0 and UNKNOWN_TAG. Classes match by name.

        A class that is not in `self.classes` is UNKNOWN_TAG for every image.
        """
        column_indices = {name: index for index, name in enumerate(classes)}
        matrix = np.zeros((len(self), len(classes)), np.int8)
        undeclared_classes = column_indices.keys() - set(self.classes)
        matrix[:, [column_indices[name] for name in undeclared_classes]] = UNKNOWN_TAG
        for row, sample in zip(matrix, self.samples, strict=True):
            unknown_tags = (name for name in sample.unknown_tags if name in column_indices)
            row[[column_indices[name] for name in unknown_tags]] = UNKNOWN_TAG
            row[[column_indices[name] for name in sample.tags if name in column_indices]] = 1
        return matrix
