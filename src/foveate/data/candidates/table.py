"""`CandidateTable`: candidate boxes as column arrays, independent of their file format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from foveate.data.file_search import is_image_file
from foveate.data.limits import MAX_CANDIDATE_COUNT
from foveate.errors import FoveateError


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """The id, file name and (width, height) of an image. COCO results have only the `id`."""

    id: int | str
    name: str | None = None
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class CandidateTable:
    """A table of R candidate boxes, with a class id and a score for each box.

    Attributes:
        image_indices: Each row's index into `images`, [R].
        labels: The detector's class ids, [R].
        boxes: x1, y1, x2, y2, [R, 4], in pixels unless `is_normalized`.
        format_location: Maps a row index to its file and line, for error messages.
        class_names: The name of each class id; empty if the files have no class names.
    """

    source: Path
    format: str
    images: Sequence[ImageRecord]
    image_indices: NDArray[np.int64]
    labels: NDArray[np.int64]
    boxes: NDArray[np.float64]
    scores: NDArray[np.float64]
    format_location: Callable[[int], str]
    class_names: Mapping[int, str] = field(default_factory=dict)
    is_normalized: bool = False

    def __post_init__(self) -> None:
        is_finite = (np.abs(self.boxes) <= np.finfo(np.float32).max).all(1)
        is_finite &= np.isfinite(self.scores)
        self.reject_rows(~is_finite, "contains NaN or infinity", "Remove such boxes")
        self.reject_rows(
            (self.boxes[:, 2:] < self.boxes[:, :2]).any(1),
            "has a negative width or height",
            "Write a box as a position, a width and a height",
        )
        self.reject_rows(
            (self.scores < 0) | (self.scores > 1),
            "has a score outside 0..1",
            "Write probabilities, not percentages or logits",
        )

    @property
    def is_yolo(self) -> bool:
        return self.source.is_dir()

    def reject_rows(
        self, is_invalid: NDArray[np.bool_] | np.bool_, cause: str, remedy: str
    ) -> None:
        """Raise an error that locates the first invalid row, if there is one."""
        if invalid_count := int(is_invalid.sum()):
            suffix = f" (and {invalid_count - 1} more rows)" if invalid_count > 1 else ""
            location = self.format_location(int(is_invalid.argmax()))
            raise FoveateError(location, cause + suffix, remedy)

    def group_rows_by_image(self) -> list[NDArray[np.intp]]:
        end_offsets = np.bincount(self.image_indices, minlength=len(self.images)).cumsum()
        return np.split(self.image_indices.argsort(kind="stable"), end_offsets)[:-1]


def check_candidate_count(source: Path, candidate_count: int) -> None:
    """Raise if `candidate_count` exceeds `MAX_CANDIDATE_COUNT`.

    Readers call this before parsing the rows, which takes far more memory than counting them.
    """
    if candidate_count > MAX_CANDIDATE_COUNT:
        cause = f"contains more than {MAX_CANDIDATE_COUNT:,} candidates, the limit for one run"
        raise FoveateError(source, cause, "Raise the detector's score threshold, or split the run")


def get_image_stem(name: str | Path) -> str:
    """Remove the directories and an image suffix. A dot in a bare stem is not a suffix."""
    path = Path(PurePosixPath(str(name).replace("\\", "/")).name)
    return path.stem if is_image_file(path) else path.name


def infer_image_id(name: str | Path) -> int | str:
    """Return the id that detectors assign to an image that no COCO file lists."""
    stem = get_image_stem(name)
    return int(stem) if stem.isdecimal() else stem
