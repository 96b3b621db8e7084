"""Duplicate removal methods evaluated on the same images, and the one that is selected."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from foveate import distributed
from foveate.console import logger
from foveate.engine.checkpoint import TensorGroups
from foveate.engine.model import ModelState
from foveate.metrics.detection import CocoPrecision, MatchStatus
from foveate.metrics.thresholds import ThresholdTarget, resolve_threshold
from foveate.nn import Rule, Survivors, Truth
from foveate.tables import Evaluation, Metrics, Table
from foveate.tasks.boxes.settings import RemovalMethod, RemovalSettings

_PERCENT_KEYS = ("AP", "AP50", "AP75", "precision", "recall")
_DECIMAL_KEYS = ("misses", "duplicates", "false_boxes", "threshold")


@dataclass(frozen=True)
class NmsMethodResult:
    """One method's result. `rule` is None for the duplicate removal network."""

    rule: Rule | None
    threshold: float
    average_precisions: Metrics
    matches: MatchStatus = field(repr=False)

    @classmethod
    def from_detections(
        cls,
        rule: Rule | None,
        detections: Sequence[Survivors],
        targets: Sequence[Truth],
        class_count: int,
    ) -> Self:
        """Evaluate `detections` against `targets`, at the threshold that maximizes F1."""
        matches = MatchStatus.from_detections(detections, targets, class_count)
        average_precisions = CocoPrecision.from_detections(
            detections, targets, class_count
        ).compute_ap_metrics()
        return cls(rule, matches.fit_threshold(ThresholdTarget()), average_precisions, matches)

    @property
    def name(self) -> str:
        return str(self.rule or "the network")

    def compute_metrics(self) -> Metrics:
        threshold_metrics = self.matches.compute_metrics(self.threshold)
        return self.average_precisions | {"threshold": self.threshold} | threshold_metrics


@dataclass(frozen=True)
class NmsComparison(Evaluation):
    results: Mapping[RemovalMethod, NmsMethodResult]
    selected_method: RemovalMethod

    @classmethod
    def select_method(
        cls,
        rules: Mapping[RemovalMethod, Rule],
        detections: Mapping[RemovalMethod, Sequence[Survivors]],
        targets: Sequence[Truth],
        class_count: int,
        settings: RemovalSettings,
    ) -> Self:
        """Select `settings.method`, or the highest AP. Ties go to the first key of `detections`."""
        results = {
            method: NmsMethodResult.from_detections(
                rules.get(method), survivors, targets, class_count
            )
            for method, survivors in detections.items()
        }
        results = distributed.broadcast_value(results)
        if settings.method != "best":
            name = results[settings.method].name
            logger.info(f"Selected {name}, as removal.method={settings.method}.")
            return cls(results, settings.method)
        best_method = max(results, key=lambda x: results[x].average_precisions.get("AP", 0.0))
        logger.info(f"Selected {results[best_method].name}, which has the highest validation AP.")
        return cls(results, best_method)

    @property
    def selected(self) -> NmsMethodResult:
        return self.results[self.selected_method]

    def evaluate(
        self,
        detections: Mapping[RemovalMethod, Sequence[Survivors]],
        targets: Sequence[Truth],
        class_count: int,
        threshold: float | None = None,
    ) -> Self:
        """Evaluate on new images. `threshold` overrides the selected method's fitted threshold."""
        results = {}
        for method, survivors in detections.items():
            rule, fitted_threshold = self.results[method].rule, self.results[method].threshold
            override = threshold if method == self.selected_method else None
            result = NmsMethodResult.from_detections(rule, survivors, targets, class_count)
            method_threshold = resolve_threshold(fitted_threshold, override)
            results[method] = replace(result, threshold=method_threshold)
        return replace(self, results=results)

    def refit_thresholds(self, target: ThresholdTarget) -> Self:
        results = {
            method: replace(result, threshold=result.matches.fit_threshold(target))
            for method, result in self.results.items()
        }
        metrics = results[self.selected_method].compute_metrics()
        if not target.is_met(metrics.get("recall"), metrics.get("precision")):
            name = "recall" if target.recall else "precision"
            logger.warning(
                f"No threshold reaches target_{name}={target.recall or target.precision} on "
                f"validation. The nearest is used, with {name} {metrics[name]:.2f}."
            )
        return replace(self, results=results)

    def headline(self) -> Metrics:
        return self.selected.average_precisions

    def to_json(self) -> dict[str, Any]:
        methods = {key: {"name": r.name, **r.compute_metrics()} for key, r in self.results.items()}
        count, metrics = self.selected.matches.image_count.item(), self.selected.compute_metrics()
        return {"pictures": count, **metrics, "method": self.selected_method, "methods": methods}

    def tables(self) -> list[Table]:
        rows = {}
        for method, result in self.results.items():
            metrics = result.compute_metrics()
            name = result.name + " (selected)" * (method == self.selected_method)
            rows[name] = metrics | {key: f"{metrics[key]:.2f}" for key in _DECIMAL_KEYS}
        title = "Duplicate removal. Errors are per image, at the threshold and IoU 0.5"
        return [Table.from_records(title, "method", rows, _PERCENT_KEYS + _DECIMAL_KEYS)]

    def create_state(
        self, weights: dict[str, Tensor], fitted_parameters: Mapping[str, Any]
    ) -> ModelState:
        """Return a model state with this comparison, `weights` and `fitted_parameters`."""
        methods, tensors = {}, {"network": weights}
        for method, result in self.results.items():
            rule, arrays = result.rule and asdict(result.rule), vars(result.matches)
            parameters = {"rule": rule, "threshold": result.threshold}
            methods[method] = parameters | result.average_precisions
            tensors[f"held_out.{method}"] = {name: torch.tensor(a) for name, a in arrays.items()}
        comparison_parameters = {"method": self.selected_method, "methods": methods}
        fitted_parameters = {**comparison_parameters, **fitted_parameters}
        return ModelState(tensors, self.selected.compute_metrics(), fitted_parameters)

    @classmethod
    def from_state(cls, fitted_parameters: Mapping[str, Any], tensors: TensorGroups) -> Self:
        results = {}
        for method, method_record in fitted_parameters["methods"].items():
            metrics, match_tensors = dict(method_record), tensors[f"held_out.{method}"]
            rule, threshold = metrics.pop("rule"), metrics.pop("threshold")
            matches = MatchStatus(**{name: x.numpy() for name, x in match_tensors.items()})
            results[method] = NmsMethodResult(rule and Rule(**rule), threshold, metrics, matches)
        return cls(results, fitted_parameters["method"])
