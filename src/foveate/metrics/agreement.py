"""Metrics against another model's labels. They measure agreement with it, not accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from foveate.tables import ExtendedEvaluation, Table

AGREEMENT_NAMES = {
    "accuracy": "agreement",
    "balanced_accuracy": "balanced_agreement",
    "mAP": "agreement_mAP",
    "mAP_11_point": "agreement_mAP_11_point",
}
AGREEMENT_NOTE = (
    "The validation images include model-labeled ones, so the metrics measure agreement with "
    "those labels. To measure accuracy, label some images and pass them to eval or --val."
)


@dataclass(frozen=True)
class AgreementEvaluation(ExtendedEvaluation):
    """An evaluation on model-labeled images, with its headline metrics renamed."""

    def headline(self) -> Mapping[str, float]:
        return rename_to_agreement(self.overall.headline())

    def to_json(self) -> dict[str, Any]:
        return rename_to_agreement(self.overall.to_json())

    def tables(self) -> list[Table]:
        headings = {a.replace("_", " "): b.replace("_", " ") for a, b in AGREEMENT_NAMES.items()}
        return [
            replace(table, columns=[headings.get(name, name) for name in table.columns])
            for table in self.overall.tables()
        ]


def rename_to_agreement[Value](metrics: Mapping[str, Value]) -> dict[str, Value]:
    return {AGREEMENT_NAMES.get(name, name): value for name, value in metrics.items()}
