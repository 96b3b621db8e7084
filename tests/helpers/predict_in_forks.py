"""Usage: predict_in_forks.py FIXTURE_ROOT OUTPUT_DIRECTORY NAME...

For each model, write the predictions of a child forked after `load`, of the parent, of a child
forked after that, and of the parent again.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from saved_predictions import predict_fixture

import foveate

CHILD_TIMEOUT_SECONDS = 120


def write_predictions(model, fixture_directory, output_path):
    predictions = predict_fixture(model, fixture_directory)["predictions"]
    if image_paths := sorted(fixture_directory.rglob("*.png")):
        # Only a batch of one image runs in a multi-threaded ONNX Runtime session.
        predictions.append(model.predict(image_paths[0]).to_json())
    output_path.write_text(json.dumps(predictions))


def write_predictions_in_child(*arguments):
    if child_pid := os.fork():
        if exit_code := os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]):
            sys.exit(f"{arguments[-1].stem}: the child exited with {exit_code}")
        return
    signal.alarm(CHILD_TIMEOUT_SECONDS)
    write_predictions(*arguments)
    sys.exit()  # Unlike os._exit, this runs the destructors of inherited objects.


if __name__ == "__main__":
    fixture_root, output_directory = map(Path, sys.argv[1:3])
    torch.set_num_threads(2)  # With one thread there is no pool to inherit.
    for name in sys.argv[3:]:
        directory = fixture_root / name
        model = foveate.load(name if name == "everyday" else directory / "model", device="cpu")
        for stage in ("after_load", "after_predict"):
            write_predictions_in_child(
                model, directory, output_directory / f"{name}-child-{stage}.json"
            )
            write_predictions(model, directory, output_directory / f"{name}-parent-{stage}.json")
        assert torch.get_num_threads() == 2
