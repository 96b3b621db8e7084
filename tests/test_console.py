import logging
import math
import re

import pytest

from foveate.console import logger, suppress_output, track_progress


@pytest.mark.parametrize(("deadline", "expected"), [(math.inf, 76), (80, 17)])
def test_the_time_estimate_ignores_initialization_and_respects_the_deadline(
    deadline, expected, monkeypatch, capsys
):
    """The first step takes 60 s, and each of the other 79 takes 1 s."""
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    with track_progress("Training", 80, deadline) as advance:
        for now in range(60, 80):  # noqa: B007
            advance(1)
    assert re.findall(r"about (\d+) s", capsys.readouterr().err) == [str(expected)]


def test_logger_level_silences_progress_and_keeps_warnings(capsys):
    logger.setLevel(logging.WARNING)
    try:
        logger.info("epoch 1")
        logger.warning("100% of [red]cats")
    finally:
        logger.setLevel(logging.INFO)
    assert capsys.readouterr().err == "Warning: 100% of [red]cats\n"


def test_suppress_output_applies_inside_the_block_only(capsys):
    with suppress_output():
        logger.warning("inside")
    logger.info("outside")
    assert capsys.readouterr().err == "outside\n"
