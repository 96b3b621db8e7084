"""Single-label classification metrics, derived from a confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from foveate.tables import PER_CLASS_TITLE, Evaluation, Metrics, Table

_MAX_MATRIX_CLASSES, _MAX_LISTED_CONFUSIONS = 12, 15


@dataclass(frozen=True)
class ClassifyEvaluation(Evaluation):
    """A classifier's metrics. Accuracy uses the top class, even if it was rejected as unknown.

    Attributes:
        confusion: The number of examples of each (true class, predicted class).
        rejection_rates: The fraction of examples rejected as unknown, for known classes and for
            unknown classes.
    """

    classes: Sequence[str]
    confusion: Counter[tuple[str, str]]
    rejection_rates: Metrics

    def compute_class_metrics(self) -> dict[str, dict[str, Any]]:
        target_counts = Counter(target for target, _ in self.confusion.elements())
        prediction_counts = Counter(predicted for _, predicted in self.confusion.elements())
        return {
            name: {
                "examples": target_counts[name],
                "recall": self.confusion[name, name] / target_counts[name],
                "precision": self.confusion[name, name] / count if count else None,
            }
            for name in self.classes
            if target_counts[name]
            for count in [prediction_counts[name]]
        }

    def headline(self) -> Metrics:
        correct_count = sum(self.confusion[name, name] for name in self.classes)
        recalls = (row["recall"] for row in self.compute_class_metrics().values())
        accuracy = correct_count / self.confusion.total()
        return {"accuracy": accuracy, "balanced_accuracy": fmean(recalls), **self.rejection_rates}

    def to_json(self) -> dict[str, Any]:
        confusion: dict[str, dict[str, int]] = {}
        for (target, predicted), count in self.confusion.items():
            confusion.setdefault(target, {})[predicted] = count
        details = {"classes": self.compute_class_metrics(), "confusion": confusion}
        return {"examples": self.confusion.total(), **self.headline(), **details}

    def tables(self) -> list[Table]:
        overall_metrics = {"examples": self.confusion.total(), **self.headline()}
        class_metrics = self.compute_class_metrics()
        return [
            Table.from_record(f"Among {len(self.classes)} classes", overall_metrics),
            Table.from_records(
                PER_CLASS_TITLE, "class", class_metrics, ("examples", "recall", "precision")
            ),
            self._create_confusion_table(list(class_metrics)),
        ]

    def _create_confusion_table(self, true_classes: Sequence[str]) -> Table:
        rows: list[list[Any]]
        if len(self.classes) <= _MAX_MATRIX_CLASSES:
            rows = [[t, *(self.confusion[t, p] for p in self.classes)] for t in true_classes]
            return Table("Confusion matrix (rows are true classes)", ("", *self.classes), rows)
        rows = [[t, p, count] for (t, p), count in self.confusion.most_common() if t != p]
        columns = "true class", "predicted class", "examples"
        return Table("Most frequent confusions", columns, rows[:_MAX_LISTED_CONFUSIONS])
