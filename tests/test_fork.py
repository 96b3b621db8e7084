"""A process that forks after `foveate.load` predicts as its parent does."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from saved_predictions import FIXTURE_DIRECTORY

MODEL_NAMES = "tag", "classify", "detect", "dedupe", "everyday"  # everyday runs in int8.


def read_predictions(path, parse_float=float):
    return json.loads(path.read_text(), parse_float=parse_float)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.slow
def test_forked_child_predicts_the_same_as_parent(tmp_path):
    with tarfile.open(FIXTURE_DIRECTORY / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    script = Path(__file__).parent / "helpers" / "predict_in_forks.py"
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    environment["OMP_WAIT_POLICY"] = "passive"  # Spinning threads are slow on a busy machine.
    subprocess.run(
        [sys.executable, script, tmp_path, tmp_path, *MODEL_NAMES], env=environment, check=True
    )
    for name in MODEL_NAMES:
        expected = read_predictions(
            tmp_path / f"{name}-parent-after_load.json",
            lambda text: pytest.approx(float(text), rel=1e-4, abs=1e-4),
        )
        assert expected
        for process in ("child-after_load", "child-after_predict", "parent-after_predict"):
            assert read_predictions(tmp_path / f"{name}-{process}.json") == expected, (
                name,
                process,
            )
