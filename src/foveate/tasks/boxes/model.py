"""The base class of the models whose last step is duplicate removal."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from foveate.engine.model import Model
from foveate.metrics.thresholds import ThresholdTarget
from foveate.tasks.boxes.nms_comparison import NmsComparison


@dataclass(frozen=True, eq=False, kw_only=True)
class BoxModel(Model):
    """A model that outputs boxes. `nms_comparison` has its duplicate removal methods' results."""

    requires_boxes = True

    nms_comparison: NmsComparison = field(repr=False)

    @property
    def threshold(self) -> float:
        return self.nms_comparison.selected.threshold

    @property
    def thresholds(self) -> Mapping[str, float]:
        return dict.fromkeys(self.classes, self.threshold)

    def evaluate_validation(self) -> NmsComparison:
        return self.nms_comparison

    def refit_thresholds(self, target: ThresholdTarget) -> Self:
        return replace(self, nms_comparison=self.nms_comparison.refit_thresholds(target))
