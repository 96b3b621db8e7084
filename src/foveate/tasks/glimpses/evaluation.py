"""An evaluation with the accuracy and the cost under each budget of glimpses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from foveate.models.glimpse import get_taken_mask
from foveate.tables import Evaluation, ExtendedEvaluation, Table


@dataclass(frozen=True)
class GlimpseEvaluation(ExtendedEvaluation):
    """`budgets` has the `max_glimpses`, `mean_glimpse_count` and metric of each budget from 0."""

    metric_name: str
    budgets: list[dict[str, Any]]

    @classmethod
    def from_windows(
        cls, overall: Evaluation, windows: Tensor, metric_name: str, values: Sequence[float | None]
    ) -> Self:
        """`windows` [N, T, 4] is zero after an image's stop. `values` has T + 1 entries."""
        counts = [0.0, *get_taken_mask(windows).double().mean(0).cumsum(0).tolist()]
        budgets = [
            {"max_glimpses": budget, "mean_glimpse_count": count, metric_name: value}
            for budget, (count, value) in enumerate(zip(counts, values, strict=True))
        ]
        return cls(overall, metric_name, budgets)

    @property
    def mean_glimpse_count(self) -> float:
        return float(self.budgets[-1]["mean_glimpse_count"])

    def to_json(self) -> dict[str, Any]:
        values = {"mean_glimpse_count": self.mean_glimpse_count, "budgets": self.budgets}
        return self.overall.to_json() | values

    def tables(self) -> list[Table]:
        if len(self.budgets) == 1:
            return self.overall.tables()
        columns = "max glimpses", "mean glimpses", self.metric_name
        rows = [
            [row["max_glimpses"], f"{row['mean_glimpse_count']:.2f}", row[self.metric_name]]
            for row in self.budgets
        ]
        return [*self.overall.tables(), Table("By glimpse budget", columns, rows)]
