"""Labeling in rounds with `select`, against labeling random images. DATA's labels are the answers.

Both start from the same random images. A model is trained from scratch after each round.
"""

import json
import random
import tempfile

import torch
from harness import (
    add_subset_arguments,
    create_argument_parser,
    evaluate_all_images,
    format_interval,
    print_header,
    print_row,
    read_subsets,
)

import foveate
from foveate.console import suppress_output
from foveate.engine.settings import parse_assignments

METRICS = {"tag": "mAP", "classify": "accuracy", "detect": "AP"}


def simulate_labeling(arguments, pool, test, seed):
    """Return the metric after each round of `select`, and that of each random sample."""
    options = {"preset": arguments.preset, "settings": parse_assignments(arguments.set)}
    samples_by_path = {str(sample.path): sample for sample in pool.samples}

    def train_model(samples):
        with tempfile.TemporaryDirectory() as out:
            data = pool.with_samples(samples)
            return foveate.train(arguments.task, data, out=out, seed=seed, **options)

    def evaluate_model(model):
        return evaluate_all_images(model, test)[METRICS[arguments.task]]

    shuffled_samples = random.Random(seed).sample(pool.samples, len(pool))
    labeled_samples, metrics = shuffled_samples[: arguments.counts[0]], {}
    model = train_model(labeled_samples)
    for count in arguments.counts[1:]:
        selection = foveate.select(model, pool.paths, count - len(labeled_samples))
        labeled_samples += [samples_by_path[selected.image] for selected in selection]
        model = train_model(labeled_samples)
        metrics[f"select {count}"] = evaluate_model(model)
    for count in (*arguments.counts[1:], arguments.reference):
        metrics[f"random {count}"] = evaluate_model(train_model(shuffled_samples[:count]))
    return metrics


def main():
    parser = create_argument_parser(__doc__)
    add_subset_arguments(parser)
    parser.add_argument("--counts", type=int, nargs="+", default=[100, 180, 260], help="by round")
    parser.add_argument("--reference", type=int, default=400, help="random images to match")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    pool, test = read_subsets(arguments)
    arguments.work.mkdir(parents=True, exist_ok=True)
    rows = []
    for seed in range(arguments.seeds):
        record = arguments.work / f"select-{arguments.data.name}-{seed}.json"
        if not record.exists():
            with suppress_output():
                record.write_text(json.dumps(simulate_labeling(arguments, pool, test, seed)))
        rows.append(json.loads(record.read_text()))

    columns = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    print_header(f"{len(pool)} images, {len(test)} test images", METRICS[arguments.task])
    for name, values in columns.items():
        print_row(name, format_interval(values))
    print_header("select", "random", "difference", "seeds in which select is worse")
    pairs = [(count, count) for count in arguments.counts[1:]]
    for count, random_count in (*pairs, (arguments.counts[-1], arguments.reference)):
        gains = columns[f"select {count}"] - columns[f"random {random_count}"]
        print_row(count, random_count, format_interval(gains, "+"), int((gains < 0).sum()))


if __name__ == "__main__":
    main()
