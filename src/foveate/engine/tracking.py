"""Logging each epoch's metrics to one of accelerate's experiment trackers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foveate import distributed
from foveate.errors import FoveateError
from foveate.tables import Metrics

LogMetrics = Callable[[Metrics, int], None]
"""Logs one epoch. It takes the metrics, named `stage/metric`, and the epoch number."""


def discard_metrics(metrics: Metrics, epoch: int) -> None:
    return


@contextmanager
def open_tracker(tracker: Any, directory: Path) -> Iterator[LogMetrics]:
    """Yield the function that logs metrics to `tracker`.

    `tracker` is None, the name of an accelerate tracker, or a tracker object, which is left open.
    """
    if not isinstance(tracker, str):
        yield tracker.log if tracker is not None and not distributed.get_rank() else discard_metrics
        return
    from accelerate import tracking

    if tracker not in (available_names := [*map(str, tracking.get_available_trackers())]):
        choices = ", ".join(available_names) or "none is installed"
        remedy = f"Install it, or choose one of: {choices}"
        raise FoveateError(f"--track {tracker}", "not a tracker that accelerate finds", remedy)
    if distributed.get_rank():
        yield discard_metrics
        return
    tracker_class = tracking.LOGGER_TYPE_TO_CLASS[tracker]
    if tracker_class.requires_logging_directory:
        tracker = tracker_class(time.strftime("%Y-%m-%d-%H%M%S"), directory / "logs")
    else:
        tracker = tracker_class(directory.name)
    tracker.start()
    try:
        yield tracker.log
    finally:
        tracker.finish()
