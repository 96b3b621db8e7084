"""Shared by the benchmarks: arguments, data splits, time and memory, and Markdown tables."""

import argparse
import contextlib
import os
import random
import resource
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from speed_protocol import measure_seconds

import foveate
from foveate.data.candidates.join import join_candidates
from foveate.data.candidates.read import read_candidates
from foveate.data.image import ImageLoader
from foveate.data.read import open_dataset, read_dataset
from foveate.data.splits import select_evaluation_split, select_training_splits
from foveate.models.backbone import Backbone
from foveate.models.precision import disable_bfloat16
from foveate.tasks.classify.episodes import compute_confidence_interval
from foveate.tasks.classify.extractor import ClassifierExtractor
from foveate.tasks.classify.network import create_network
from foveate.tasks.classify.settings import ClassifySettings


def create_argument_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the dataset directory")
    parser.add_argument("--work", type=Path, required=True, help="stores models, for resuming")
    return parser


def read_splits(directory, training_split, evaluation_split):
    """Return the two named splits, each as a dataset without splits."""
    dataset = read_dataset(directory)
    return [
        split.with_samples(replace(sample, splits=frozenset()) for sample in split.samples)
        for split, _ in (
            select_training_splits(dataset, training_split),
            select_evaluation_split(dataset, evaluation_split),
        )
    ]


def read_split_with_candidates(directory, split, images=None):
    """Return a split's ground truth, joined with its candidates."""
    dataset = open_dataset(directory / f"{split}-truth.json.gz", images, labels_only=True)
    candidates = read_candidates(directory / f"{split}-candidates.json.gz")
    [joined], _ = join_candidates(candidates, [dataset], dataset, None)
    return joined


def train_tagger(dataset, directory, **options):
    """Train a tagger, or load it if `directory` already holds it."""
    return foveate.train("tag", dataset, out=directory, resume=True, **options)


def create_classifier_extractor(overrides):
    """Return the extractor of an untrained classifier, with `overrides` of the default settings."""
    settings = ClassifySettings().with_overrides(overrides)
    return ClassifierExtractor(create_network(settings, 0), settings, ImageLoader())


@disable_bfloat16()
def embed_whole_images(examples, size=224):
    """Return the baseline's embeddings: of whole images, by the default backbone in float32."""
    sizes = {"backbone.sizes": [size], "attention.glance_size": size}
    return create_classifier_extractor(sizes).embed_images(examples)


def run_command(*arguments, **environment):
    return run_python("-m", "foveate", *arguments, **environment)


def run_python(*arguments, python=sys.executable, **environment):
    """Return the wall time in seconds, and the peak private memory of its processes in GB."""
    start, peak_bytes = time.perf_counter(), 0
    command = [python, *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            usage = [p.memory_info() for p in [process, *process.children(recursive=True)]]
            peak_bytes = max(peak_bytes, sum(memory.rss - memory.shared for memory in usage))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(0.1)
    if process.returncode:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, peak_bytes / 1e9


def measure_yolo_seconds(python, *arguments):
    """Run `yolo_baseline.py` with the interpreter `python` and PyTorch's current thread count."""
    command = [python, Path(__file__).with_name("yolo_baseline.py"), *map(str, arguments)]
    environment = os.environ | {"THREADS": str(torch.get_num_threads())}
    return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


@torch.no_grad()
def measure_full_resolution_seconds(backbone_name, paths):
    """Return the mean time of one float32 pass over an image at its original size."""
    backbone = Backbone(backbone_name, cpu_bfloat16=False)

    def encode_image(path):
        pixels = torch.from_numpy(np.array(Image.open(path)))
        height, width = (x - x % backbone.patch_size for x in pixels.shape[:2])
        return backbone(pixels[None, :height, :width])

    encode_image(paths[0])
    return measure_seconds(lambda: list(map(encode_image, paths))) / len(paths)


def get_children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def print_header(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def format_percent(fraction, digits=2):
    return f"{100 * fraction:.{digits}f}"


def format_interval(values, sign=""):
    mean, half_width = compute_confidence_interval(torch.as_tensor(values))
    return f"{100 * mean:{sign}.2f} ± {100 * half_width:.2f}"


def evaluate_all_images(model, test):
    """Return the metrics. The images of classes that a classifier lacks count as errors."""
    metrics = model.evaluate(test).to_json()
    if "accuracy" in metrics:
        metrics["accuracy"] *= metrics["examples"] / len(test)
    return metrics


def add_subset_arguments(parser):
    """Add the arguments of `read_subsets`, and those that select the model."""
    parser.add_argument("--task", required=True)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--class-count", type=int, help="a random subset of single-label classes")
    parser.add_argument("--train-count", type=int, help="a random subset of the training images")
    parser.add_argument("--test-stride", type=int, default=1, help="use every Nth test image")
    parser.add_argument("--test-count", type=int, help="a random subset of those")


def read_subsets(arguments):
    """Return the training and test images. Without splits, UC Merced's protocol applies."""
    dataset, subsets = read_dataset(arguments.data), ([], [])

    def sample_items(items, count):
        return random.Random(0).sample(items, len(items))[:count]

    if arguments.class_count:
        classes = sample_items(sorted(dataset.classes), arguments.class_count)
        dataset = replace(dataset, classes=tuple(sorted(classes)))
    for sample in sorted(dataset.samples, key=lambda sample: sample.path):
        is_test = "test" in sample.splits if sample.splits else int(sample.path.stem[-2:]) >= 80
        if sample.tags.issubset(dataset.classes):
            subsets[is_test].append(replace(sample, splits=frozenset()))
    return (
        dataset.with_samples(sample_items(subsets[0], arguments.train_count)),
        dataset.with_samples(
            sample_items(subsets[1][:: arguments.test_stride], arguments.test_count)
        ),
    )
