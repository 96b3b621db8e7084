"""Grid search of the parameters of NMS, Soft-NMS and box voting, for AP."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from foveate.metrics.detection import CocoPrecision
from foveate.nn import Candidates, Rule, Truth
from foveate.tasks.boxes.postprocessing import suppress_duplicates
from foveate.tasks.boxes.settings import RemovalMethod

_GRIDS = {
    "iou": (0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9),
    "sigma": (0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 1.2),
    "voting_iou": (0.5, 0.6, 0.7, 0.8, 0.9),
}
_DEFAULTS = {"iou": 0.6, "sigma": 0.3, "voting_iou": 0.8}
_MAX_CANDIDATES = 100_000

_AP_NOISE = 0.1
"""The approximate std of the AP difference between two rules, times sqrt(target count)."""


def tune_nms_rules(
    candidates: Sequence[Candidates], targets: Sequence[Truth], class_count: int
) -> tuple[dict[RemovalMethod, Rule], Rule]:
    """Return the tuned rules by method, and the best rule. Voting extends the better NMS rule.

    A default is replaced only for a gain above the sampling noise, which matters on few images.
    """
    stride = 1 + sum(len(image.scores) for image in candidates) // _MAX_CANDIDATES
    candidates, targets = candidates[::stride], targets[::stride]
    margin = _AP_NOISE / math.sqrt(1 + sum(int(image.is_evaluated.sum()) for image in targets))

    @cache
    def compute_ap(rule: Rule) -> float:
        survivors = suppress_duplicates(rule, candidates)
        return (
            CocoPrecision.from_detections(survivors, targets, class_count)
            .compute_ap_metrics()
            .get("AP", 0.0)
        )

    def select_rule(default: Rule, alternative: Rule) -> Rule:
        return alternative if compute_ap(alternative) > compute_ap(default) + margin else default

    def tune_parameter(base_rule: Rule, name: str) -> Rule:
        rules = (replace(base_rule, **{name: value}) for value in _GRIDS[name])
        best_rule = max(rules, key=compute_ap)
        return select_rule(replace(base_rule, **{name: _DEFAULTS[name]}), best_rule)

    nms, soft_nms = tune_parameter(Rule(), "iou"), tune_parameter(Rule(), "sigma")
    without_voting = select_rule(soft_nms, nms)
    voting = tune_parameter(without_voting, "voting_iou")
    return {"nms": nms, "soft-nms": soft_nms, "voting": voting}, select_rule(voting, without_voting)
