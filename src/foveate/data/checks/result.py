"""The result of `foveate.check`: label counts and problems."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from foveate.console import format_items, logger
from foveate.data.checks.boxes import find_box_problems
from foveate.data.checks.problems import Problem, find_image_problems, find_label_problems
from foveate.data.dataset import Dataset, Sample
from foveate.data.image_scan import ImageScan
from foveate.tables import Table, TabularResult

_MAX_LISTED_CLASS_COUNT = 30


@dataclass(frozen=True)
class LabelCounts:
    """The image count, and in `classes` the box count of each class, or else its image count.

    Difficult and crowd boxes are included.
    """

    image_count: int
    classes: dict[str, int]

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], classes: Iterable[str]) -> Self:
        counts = Counter[str]()
        for sample in samples:
            box_classes = [box.class_name for box in sample.boxes or ()]
            counts.update([*box_classes, *sample.tags.difference(box_classes)])
        return cls(len(samples), {name: counts[name] for name in classes})

    def to_json(self) -> dict[str, Any]:
        return {"pictures": self.image_count, "classes": self.classes}


@dataclass(frozen=True)
class CheckResult(TabularResult):
    format: str
    counts: LabelCounts
    splits: dict[str, LabelCounts]
    problems: list[Problem]

    @classmethod
    def from_scan(cls, dataset: Dataset, scan: ImageScan, problems: Iterable[Problem] = ()) -> Self:
        """Count the labels, and add the problems of `dataset` and `scan` to `problems`."""
        samples, classes = dataset.samples, dataset.classes
        splits = {
            name: LabelCounts.from_samples(
                [sample for sample in samples if name in sample.splits], classes
            )
            for name in sorted({name for sample in samples for name in sample.splits})
        }
        # Images that the scan skipped under a time limit are not opened here either.
        scanned_samples = (
            [s for s in samples if s.path in scan.digests] if scan.digests else samples
        )
        all_problems = [
            *problems,
            *find_image_problems(dataset, scan),
            *find_label_problems(dataset),
            *find_box_problems(dataset.with_samples(scanned_samples)),
        ]
        return cls(dataset.format, LabelCounts.from_samples(samples, classes), splits, all_problems)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": self.format,
            **self.counts.to_json(),
            "splits": {name: counts.to_json() for name, counts in self.splits.items()},
            "problems": [problem.to_json() for problem in self.problems],
        }

    def tables(self) -> list[Table]:
        columns = [self.counts, *self.splits.values()]
        rows: list[list[str | int]] = [
            [name, *(counts.classes[name] for counts in columns)] for name in self.counts.classes
        ]
        rows.append(["(images)", *(counts.image_count for counts in columns)])
        return [Table(self.format, ["class", "all", *self.splits], rows)]

    def print_summary(self) -> None:
        """Print the counts and problems to stderr, in a short form for the training log."""
        for split, counts in (self.splits or {"all": self.counts}).items():
            entries = [f"{name} {count}" for name, count in counts.classes.items()]
            logger.info(f"  Counts in {split}: {format_items(entries, _MAX_LISTED_CLASS_COUNT)}.")
        for problem in self.problems:
            logger.warning(str(problem))
