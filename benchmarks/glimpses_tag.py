"""Tagging GTSDB's street scenes by glimpses: mAP and time, against controls and ceilings.

DATA holds images/, train-tags.csv, test-tags.csv and train-boxes.json. Only the control with the
best fixed windows reads the boxes. The policy controls share the trained model's classifiers.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from glimpse_controls import (
    bootstrap_metric,
    create_controls,
    format_bootstrap,
    get_finest_mask,
    use_policy_without_stop,
)
from harness import (
    create_argument_parser,
    format_percent,
    measure_full_resolution_seconds,
    measure_seconds,
    print_header,
    print_row,
    train_tagger,
)
from matplotlib.figure import Figure
from tag_baselines import get_targets, predict_dataset

from foveate.data.read import read_dataset
from foveate.engine.feature_extractor import list_image_files
from foveate.engine.training_data import select_readable_samples
from foveate.metrics.tagging import compute_mean_ap
from foveate.nn.tag_losses import compute_sigmoid_losses

DEFAULT, ALL_WINDOWS, SINGLE_PASS = "default: learned stop", "all windows", "one pass"
SINGLE_PASS_SIZES = 252, 392  # The second has the tokens of the glance and one glimpse.
TIMED_IMAGE_COUNT = 24


@torch.no_grad()
def score_windows(model, image, windows):
    features = model.extractor.encode_windows([image] * len(windows), windows)
    head = model.network.window_head
    return head.pool_patches(head(features.feature_map.flatten(1, 2)))


@torch.no_grad()
def compute_ceilings(model, test, step_count):
    """Return the scores of all windows of the finest scale, and those of an oracle among them.

    The oracle reads the test labels, and takes the window with the lowest loss at each step.
    """
    network, extractor, maxima, oracle_logits = model.network, model.extractor, [], []
    indices = get_finest_mask(network.windows).nonzero()[:, 0]
    for file, target in zip(list_image_files(test), get_targets(test), strict=True):
        image = extractor.load_image(file)
        window_logits = score_windows(model, image, network.windows[indices])
        maxima.append(window_logits.amax(0))
        _, state = network.start_episode(extractor([image], extractor.views[0]))
        for _ in range(step_count):
            copies = type(state)(*(x.expand(len(indices), *x.shape[1:]) for x in state))
            states = copies.add_glimpse(indices, window_logits, network.masks)
            logits = network.fusion(states)
            best = compute_sigmoid_losses(logits, torch.from_numpy(target)).argmin()
            state = type(state)(*(x[best, None] for x in states))
            oracle_logits.append(logits[best])
    return torch.stack(maxima).numpy(), torch.stack(oracle_logits).unflatten(0, (-1, step_count))


def compute_scores(model, test, coco_path):
    """Yield ((method, setting), scores [N, C])."""
    yield (DEFAULT, "-"), predict_dataset(model, test).scores.numpy()
    budget = model.settings.glimpses.max_count  # Seeds may select different budgets.
    model = model.with_max_glimpses(budget)
    for name, policy in create_controls(model.network, coco_path).items():
        with use_policy_without_stop(model.network, policy):
            scores = predict_dataset(model, test).scores_by_budget.numpy()
        yield from (((name, count), scores[:, count]) for count in range(budget + 1))
    maxima, oracle_logits = compute_ceilings(model, test, budget)
    yield from ((("oracle", i + 1), oracle_logits[:, i].numpy()) for i in range(budget))
    yield (ALL_WINDOWS, "-"), maxima


@torch.no_grad()
def measure_times(model, single_pass_models, paths):
    """Return the milliseconds per image, from the file, by (method, setting) or glimpse count."""
    network, paths = model.network, paths[:: len(paths) // TIMED_IMAGE_COUNT]

    def measure_milliseconds(predict, count=None):
        predict(paths[:1])
        return 1000 * measure_seconds(lambda: predict(paths[:count])) / len(paths[:count])

    def measure_model(tagger):
        return measure_milliseconds(lambda batch: list(tagger.predict(batch)))

    budget = model.settings.glimpses.max_count
    windows = network.windows[get_finest_mask(network.windows)]
    times = {(DEFAULT, "-"): measure_model(model)}
    with use_policy_without_stop(network, network.policy):
        times |= {n: measure_model(model.with_max_glimpses(n)) for n in range(budget + 1)}
    times |= {key: measure_model(tagger) for key, tagger in single_pass_models.items()}
    times[ALL_WINDOWS, "-"] = measure_milliseconds(
        lambda batch: [score_windows(model, model.extractor.load_image(x), windows) for x in batch],
        count=4,
    )
    return times, 1000 * measure_full_resolution_seconds(model.settings.backbone.name, paths[:2])


def plot_curves(points_by_method, path):
    figure = Figure((7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for method, points in points_by_method.items():
        style = {DEFAULT: "k*", "oracle": ":", ALL_WINDOWS: "s"}.get(method, "o-")
        axes.plot(*np.transpose(points), style, label=method, markersize=12 if "*" in style else 5)
    axes.set(xlabel="ms per image, file to result", ylabel="GTSDB test mAP", xscale="log")
    axes.legend(loc="lower right")
    figure.savefig(path)


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, help="where to save accuracy against time")
    arguments = parser.parse_args()
    training, test = (read_dataset(arguments.data / f"{x}-tags.csv") for x in ("train", "test"))
    test, scores_by_key = select_readable_samples(test), defaultdict(list)
    print_header("seed", "training seconds", "layout", "mean glimpses", "mAP")
    for seed in arguments.seeds:

        def train(name, seed=seed, **options):
            return train_tagger(training, arguments.work / f"{name}-{seed}", seed=seed, **options)

        seconds, model = measure_seconds(lambda: train("default")), train("default")
        evaluation = model.evaluate(test)
        count_text, mean_ap = f"{evaluation.mean_glimpse_count:.2f}", evaluation.mean_ap
        print_row(seed, f"{seconds:.0f}", model.network.layout, count_text, format_percent(mean_ap))
        for key, scores in compute_scores(model, test, arguments.data / "train-boxes.json"):
            scores_by_key[key].append(scores)
        single_pass_models = {
            (SINGLE_PASS, size): train(f"{size}px", size=size, settings={"glimpses.mode": "never"})
            for size in SINGLE_PASS_SIZES
        }
        for key, tagger in single_pass_models.items():
            scores_by_key[key].append(predict_dataset(tagger, test).scores.numpy())

    times, full_resolution_time = measure_times(model, single_pass_models, test.paths)
    targets, points_by_method = get_targets(test), defaultdict(list)
    values = {
        key: bootstrap_metric(compute_mean_ap, x, targets) for key, x in scores_by_key.items()
    }
    print_header("method", "glimpses or px", "mAP", "minus the policy at one glimpse", "ms")
    for key, value in values.items():
        if (milliseconds := times.get(key, times.get(key[1]))) is not None:
            difference = format_bootstrap(value - values["trained policy", 1], "+")
            print_row(*key, format_bootstrap(value), difference, f"{milliseconds:.0f}")
            points_by_method[key[0]].append((milliseconds, 100 * value[0]))
    print_row("one float pass at full resolution", "-", "-", "-", f"{full_resolution_time:.0f}")
    if arguments.plot:
        plot_curves(points_by_method, arguments.plot)


if __name__ == "__main__":
    main()
