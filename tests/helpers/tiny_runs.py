"""Training runs that take a second or two, and have all the stages of their task."""

import json
import os
import random
from pathlib import Path
from typing import Any, NamedTuple

import classify_data
import dedupe_data
import detect_data
import tag_data
from PIL import Image

import foveate
from foveate.api import TASKS, get_task
from foveate.engine import training_loop

IMAGE_TASKS = [name for name in TASKS if not get_task(name).takes_candidates]


class TrainingRun(NamedTuple):
    """The `arguments` of `foveate.train` apart from `out`, and the model that it returned."""

    arguments: dict[str, Any]
    directory: Path
    model: Any


def run_training(arguments, root):
    return TrainingRun(arguments, root / "model", foveate.train(**arguments, out=root / "model"))


def prepare_tiny_run(task, directory):
    """Write the data, and return the arguments of `foveate.train` apart from `out`."""
    if task == "tag":
        data, options = (
            tag_data.write_tag_dataset(directory, 80),
            {"settings": tag_data.TINY_TAG_SETTINGS},
        )
    elif task == "classify":
        data = classify_data.write_classify_dataset(
            directory, dict.fromkeys(classify_data.CLASS_NAMES[:3], 20)
        )
        options = {
            "settings": classify_data.CLASSIFY_SETTINGS
            | classify_data.SHORT_TRAINING_SETTINGS
            | {"policy.examples": 30}
        }
    elif task == "detect":
        data, options = (
            detect_data.write_detect_dataset(directory, 10),
            {"settings": detect_data.TINY_DETECT_SETTINGS},
        )
    else:
        directory.mkdir(parents=True)
        data, candidates = dedupe_data.write_coco(directory, 40)
        settings = {"training": {"epochs": 2, "min_epoch_steps": 1}, "removal.method": "network"}
        options = {"candidates": candidates, "settings": settings}
    return {"task": task, "data": data, "device": "cpu", **options}


def train_in_subprocess(arguments, out, cache, started):
    """Set the event `started`, and train with a checkpoint after every step."""
    os.environ["FOVEATE_CACHE"], training_loop._CHECKPOINT_INTERVAL_SECONDS = str(cache), 0
    started.set()
    foveate.train(**arguments, out=out, resume=True)


def read_weights(directory):
    (path,) = directory.glob("*.safetensors")
    return path.read_bytes()


def read_manifest(model_directory):
    return json.loads((model_directory / "model.json").read_text())


def draw_random_image(seed, size=(96, 64)):
    """Return a smooth image that is no near-duplicate of another seed's."""
    return Image.frombytes("RGB", (6, 4), random.Random(seed).randbytes(72)).resize(size)
