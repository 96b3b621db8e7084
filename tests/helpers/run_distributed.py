"""The script that test_ranks.py launches with torchrun. Each process records what it did."""

import hashlib
import json
import os
import sys
from pathlib import Path

import safetensors.torch
import tiny_runs
from tag_data import TAG_SETTINGS

import foveate
from foveate.cli import app
from foveate.engine.checkpoint import flatten_groups
from foveate.engine.feature_extractor import FeatureExtractor

root, training_labels, test_labels = map(Path, sys.argv[1:])
rank, encoded_paths, compute_entries = os.environ["RANK"], [], FeatureExtractor._compute_entries
os.environ["FOVEATE_CACHE"] = str(root / "cache")


def record_and_compute_entries(extractor, images, view):
    encoded_paths.extend(str(image.source) for image in images)
    return compute_entries(extractor, images, view)


def run_cli(*arguments):
    """Return the paths of the images that this process passed through the backbone."""
    encoded_paths.clear()
    app([*map(str, arguments), "--device=cpu"], standalone_mode=False)
    return encoded_paths.copy()


FeatureExtractor._compute_entries = record_and_compute_entries
models = [
    foveate.train("tag", training_labels, out=root / "tag", settings=TAG_SETTINGS, device="cpu")
]
record = {"computed": encoded_paths.copy()}
output_path = root / "tags.jsonl"
record["predicted"] = run_cli("predict", root / "tag", test_labels.parent, "--out", output_path)
run_cli("eval", root / "tag", test_labels, "--json")
for task in tiny_runs.TASKS:
    arguments = tiny_runs.prepare_tiny_run(task, root / rank / task)
    time_limit = {"tag": 0.001, "detect": 600}.get(task)
    models.append(foveate.train(**arguments, out=root / f"tiny-{task}", time_limit=time_limit))
    if task in ("classify", "detect"):
        image_directory = root / "0" / task
        run_cli("predict", root / f"tiny-{task}", image_directory, "--out", root / f"{task}.jsonl")
saved = (safetensors.torch.save(flatten_groups(model.to_saved_model().tensors)) for model in models)
record["models"] = [hashlib.sha256(weights).hexdigest() for weights in saved]
(root / f"process-{rank}.json").write_text(json.dumps(record))
