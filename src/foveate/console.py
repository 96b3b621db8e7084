"""Progress bars and log messages. They are written to stderr, so stdout has only results."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from foveate import distributed

# C0, DEL, C1, bidirectional controls, line separators, and the surrogates of undecodable bytes.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class EscapingConsole(Console):
    """A console that prints strings literally, since they can contain file and class names."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_control_characters(text), **options)


console = EscapingConsole(stderr=True, soft_wrap=True)

_SECONDS_BEFORE_ESTIMATE = 3.0
_is_suppressed = ContextVar("is_suppressed", default=False)


class _ConsoleHandler(logging.Handler):
    """A log handler that prints through `console`, so messages appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            console.print(record.getMessage())


logger = logging.getLogger("foveate")
logger.addHandler(_ConsoleHandler())
logger.addFilter(lambda _: _is_output_enabled())
logger.propagate = False  # An application's root handler would print each message again.
if logger.level == logging.NOTSET:  # The application may have set a level before this import.
    logger.setLevel(logging.INFO)


@contextmanager
def suppress_output() -> Iterator[None]:
    """Disable log messages and progress bars inside the block."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def format_items(items: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` of `items` with commas, and append the count of omitted items."""
    text = ", ".join(map(str, items[:limit]))
    return text if len(items) <= limit else f"{text} and {len(items) - limit} more"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def track_progress(
    title: str | None, total: int, deadline: float = math.inf
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield a function that advances the bar by an item count.

    The remaining time is estimated from the measured rate and capped at `deadline`, a
    `time.monotonic` value. Log files show no progress bar, so the estimate is also logged: once,
    and again whenever the estimated total duration doubles or halves.
    """
    is_logged = _is_output_enabled() and logger.isEnabledFor(logging.INFO)
    progress_bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[time_left]}"),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (title and console.is_terminal and is_logged),
    )
    description = escape_control_characters(title or "")
    task_id = progress_bar.add_task(description, total=total, time_left="")
    start_time, completed_count, logged_duration = time.monotonic(), 0, math.inf
    warmup_count, warmup_end_time = 0, start_time

    def advance_progress(count: int) -> None:
        nonlocal completed_count, warmup_count, warmup_end_time, logged_duration
        completed_count, now = completed_count + count, time.monotonic()
        progress_bar.advance(task_id, count)
        if not warmup_count:  # The first item includes one-time initialization, so it is not timed.
            warmup_count, warmup_end_time = completed_count, now
        elapsed_seconds = now - warmup_end_time
        if elapsed_seconds < _SECONDS_BEFORE_ESTIMATE or not warmup_count < completed_count < total:
            return
        remaining_count = total - completed_count
        estimated_seconds = elapsed_seconds * remaining_count / (completed_count - warmup_count)
        seconds_left = min(estimated_seconds, max(deadline - now, 0))
        progress_bar.update(task_id, time_left=format_duration(seconds_left))
        if title and not 0.5 < (now - start_time + seconds_left) / logged_duration < 2:
            logged_duration = now - start_time + seconds_left
            limit_suffix = ", under the time limit" * (seconds_left < estimated_seconds)
            logger.info(f"{title}: about {format_duration(seconds_left)} to go{limit_suffix}.")

    with progress_bar:
        yield advance_progress


def _is_output_enabled() -> bool:
    return distributed.get_rank() == 0 and not _is_suppressed.get()
