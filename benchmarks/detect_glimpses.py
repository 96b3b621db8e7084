"""Detecting GTSDB's traffic signs by glimpses: AP and time, against controls and every window.

DATA holds images/, train-boxes.json and test-boxes.json. The controls share the trained detector,
and visit as many windows in all as the trained policy does.
"""

from dataclasses import replace

import numpy as np
import torch
from harness import (
    create_argument_parser,
    format_percent,
    measure_full_resolution_seconds,
    measure_seconds,
    print_header,
    print_row,
)

import foveate
from foveate.data.read import read_dataset
from foveate.engine.feature_extractor import list_image_files
from foveate.engine.training_data import select_readable_samples
from foveate.nn import GlimpsePolicy
from foveate.tasks.detect.network import create_window_network

TIMED_IMAGE_COUNT, SLOW_IMAGE_COUNT = 24, 3


def replace_policy(model, policy):
    """Return a copy of `model` with `policy`. It visits every window until `min_score` is set."""
    network = create_window_network(model.settings, len(model.classes), model.extractor)
    network.standardizer, network.removal = (
        model.window_network.standardizer,
        model.window_network.removal,
    )
    network.policy = policy
    return replace(model, window_network=network)


@torch.no_grad()
def create_control(model, kind, dataset, window_count):
    """Return a copy of `model` whose untrained policy visits `window_count` windows in all."""
    policy = GlimpsePolicy(model.extractor.get_backbone().channels, kind)
    control, scores = replace_policy(model, policy.to(model.network.device)), []
    generator = model.with_max_glimpses(0).create_inference().generator
    for file in list_image_files(dataset):
        images = [model.extractor.load_image(file)]
        [entry] = model.extractor.extract_features(images, model.extractor.views[0])
        output, feature_map = generator(images)[0].output, entry["feature_map"]
        inputs = feature_map.to(output.boxes.device), output.boxes[0], output.objectness[0]
        scores.append(control.window_network(*inputs)[0])
    control.window_network.min_score.copy_(torch.cat(scores).topk(window_count).values[-1])
    return control


def measure_milliseconds(model, paths):
    model.predict(paths[0])
    return 1000 * measure_seconds(lambda: list(model.predict(paths))) / len(paths)


def print_evaluation(name, model, dataset):
    metrics = model.evaluate(dataset).to_json()
    method_aps = (f"{key} {format_percent(x['AP'], 1)}" for key, x in metrics["methods"].items())
    aps = (format_percent(metrics[key], 1) for key in ("AP", "AP50", "AP75"))
    count = metrics["mean_glimpse_count"]
    print_row(name, len(dataset), *aps, f"{count:.1f}", ", ".join(method_aps))
    return count


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--stride", type=int, default=1, help="controls see every Nth test image")
    arguments = parser.parse_args()
    training, test = (read_dataset(arguments.data / f"{x}-boxes.json") for x in ("train", "test"))
    model = foveate.train("detect", training, out=arguments.work / "detect", resume=True)
    subset = select_readable_samples(test.with_samples(test.samples[:: arguments.stride]))
    every_window = replace_policy(model, model.window_network.policy)

    print_header("method", "images", "AP", "AP50", "AP75", "windows", "AP by merging method")
    if arguments.stride > 1:
        print_evaluation("default", model, test)
    window_count = round(len(subset) * print_evaluation("default", model, subset))
    print_evaluation("glance alone", model.with_max_glimpses(0), subset)
    print_evaluation("every window", every_window, subset)
    for name, kind in {"untrained policy": "evidence", "random windows": "random"}.items():
        print_evaluation(name, create_control(model, kind, subset, window_count), subset)

    paths = [test.paths[i] for i in np.linspace(0, len(test) - 1, TIMED_IMAGE_COUNT, dtype=int)]
    print_header("ms per image: default", "every window", "one float pass at full resolution")
    times = (
        measure_milliseconds(model, paths),
        measure_milliseconds(every_window, paths[:SLOW_IMAGE_COUNT]),
        1000 * measure_full_resolution_seconds(model.settings.backbone.name, paths[:2]),
    )
    print_row(*(f"{x:.0f}" for x in times))


if __name__ == "__main__":
    main()
