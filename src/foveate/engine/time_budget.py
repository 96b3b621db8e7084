"""The time limit of a training run, and how it is divided among the phases."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from foveate import distributed
from foveate.data.dataset import Dataset
from foveate.errors import FoveateError

_MIN_VALIDATION_COUNT = 8


class TimeFraction:
    """The fraction of the remaining time that a phase may take."""

    IMAGE_SCAN = 0.15
    AUXILIARY = 0.1  # A check or a small stage that precedes the main training.
    FEATURE_EXTRACTION = 0.75
    SHORT_FEATURE_EXTRACTION = 0.4  # For a task whose training takes longer than its features.
    VALIDATION_PASS = 0.03
    TRAINING = 0.8  # Divide by the number of remaining stages, if their lengths are equal.
    FINAL_TRAINING = 0.9  # Only calibration and saving follow.


@dataclass(frozen=True)
class TimeBudget:
    """A `deadline` on the main process's clock, so that all processes take the same branches."""

    deadline: float = math.inf

    @classmethod
    def from_time_limit(cls, time_limit: str | float | None) -> Self:
        if time_limit is None:
            return cls()
        return cls(distributed.get_main_process_time() + parse_duration(time_limit))

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.deadline)

    def is_expired(self) -> bool:
        return distributed.is_past_deadline(self.deadline)

    def allocate_time(self, fraction: float) -> Self:
        """Return the budget of a phase that may take `fraction` of the remaining time."""
        now = distributed.get_main_process_time()
        return type(self)(now + fraction * (self.deadline - now))

    def subsample_validation(
        self, validation: Dataset, predict_dataset: Callable[[Dataset], object]
    ) -> Dataset:
        """Return a subset of `validation` that fits the time allowed for one validation pass.

        The time per sample is measured by calling `predict_dataset` on the first sample.
        """
        if not (self.is_limited and validation):
            return validation
        start = distributed.get_main_process_time()
        predict_dataset(validation.with_samples(validation.samples[:1]))
        now = distributed.get_main_process_time()
        seconds = TimeFraction.VALIDATION_PASS * (self.deadline - now)
        count = max(_MIN_VALIDATION_COUNT, seconds / max(now - start, 1e-9))
        return validation.with_samples(validation.samples[:: math.ceil(len(validation) / count)])


def parse_duration(duration: str | float) -> float:
    """Return `duration` in seconds. It is a number, or text such as 90s, 10m or 1h30m."""
    number_pattern = r"(\d+(?:\.\d+)?)\s*"
    pattern = rf"(?:{number_pattern}h\s*)?(?:{number_pattern}m(?:in)?\s*)?(?:{number_pattern}s?)?"
    match = re.fullmatch(pattern, str(duration).strip().lower())
    hours, minutes, seconds = map(float, match.groups("0")) if match else (0, 0, 0)
    total_seconds = 3600 * hours + 60 * minutes + seconds
    if not total_seconds:
        raise FoveateError(f"--time-limit {duration}", "not a duration", "Pass 90s, 10m or 1h30m")
    return total_seconds
