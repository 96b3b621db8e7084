"""Classifying GTSDB's street scenes by the group of their signs: glimpses against controls.

DATA holds images/ and the tables of make_sign_classes.py. The policy controls share the trained
model's classifiers, and enroll the training images again through their own windows.
"""

from collections import defaultdict

import numpy as np
import torch
from glimpse_controls import (
    bootstrap_metric,
    create_controls,
    format_bootstrap,
    use_policy_without_stop,
)
from glimpses_tag import SINGLE_PASS_SIZES
from harness import create_argument_parser, print_header, print_row, train_tagger
from tag_baselines import get_targets, predict_dataset

import foveate
from foveate.data.read import read_dataset
from foveate.engine.training_data import select_readable_samples
from foveate.tasks.classify.examples import read_examples

ONE_GLIMPSE = "trained policy, one glimpse"


@torch.no_grad()
def predict_classes(model, examples):
    _, labels, _ = model.inference.classify_embeddings(model.extractor.embed_examples(examples))
    return np.array(model.classes)[labels.cpu()]


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    training, test = (read_dataset(arguments.data / f"{x}-classes.csv") for x in ("train", "test"))
    test = select_readable_samples(test)  # It merges copies, as `read_examples` does.
    examples, predictions = read_examples(test), defaultdict(list)
    print_header("seed", "layout", "evaluation")
    for seed in arguments.seeds:
        options = {"seed": seed, "resume": True}
        model = foveate.train(
            "classify", training, out=arguments.work / f"classify-{seed}", **options
        )
        evaluation = model.evaluate(test)
        print_row(
            seed, model.network.glimpse_layout, evaluation.headline() | evaluation.budgets[-1]
        )
        predictions["default: learned stop"].append(predict_classes(model, examples))
        network = model.network.attention.policy.network
        for name, policy in create_controls(network).items():
            with use_policy_without_stop(network, policy):
                control = model.with_max_glimpses(1).enroll(training, replace=True)
                predictions[f"{name}, one glimpse"].append(predict_classes(control, examples))

        settings, size = {"glimpses.mode": "never"}, SINGLE_PASS_SIZES[-1]
        directory = arguments.work / f"salient-window-{seed}"
        model = foveate.train("classify", training, out=directory, settings=settings, **options)
        predictions["the salient window"].append(predict_classes(model, examples))
        directory = arguments.work / f"classify-{size}px-{seed}"
        tagger = train_tagger(training, directory, seed=seed, size=size, settings=settings)
        labels = predict_dataset(tagger, test).scores.argmax(1)
        predictions[f"one pass at {size} px"].append(np.array(tagger.classes)[labels])

    targets = np.array(test.classes)[get_targets(test).argmax(1)]
    values = {
        name: bootstrap_metric(lambda x, y: np.mean(x == y), classes, targets)
        for name, classes in predictions.items()
    }
    print_header("method", "accuracy", "minus the policy at one glimpse")
    for name, value in values.items():
        print_row(name, format_bootstrap(value), format_bootstrap(value - values[ONE_GLIMPSE], "+"))


if __name__ == "__main__":
    main()
