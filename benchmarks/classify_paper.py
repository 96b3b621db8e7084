"""The paper preset from scratch, with and without RAP on equal steps.

DATA holds the directories miniimagenet (train, val, test) and cifar100 (train, test). All runs of
an experiment continue from one first stage without attention, for as many epochs again.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from harness import (
    create_argument_parser,
    format_interval,
    format_percent,
    measure_seconds,
    print_header,
    print_row,
)

import foveate
from foveate.data.read import read_dataset

RECIPES = Path(__file__).parents[1] / "recipes"


class Experiment(NamedTuple):
    """`recipes` names the runs with attention. A `short` one has fewer images and epochs."""

    data: str
    recipes: dict[str, str]
    short: bool = False


EXPERIMENTS = {
    "ProtoNet": Experiment(
        "miniimagenet", {"REINFORCE": "miniimagenet", "backpropagated": "miniimagenet-released"}
    ),
    "plain": Experiment("cifar100", {"REINFORCE": "cifar"}),
    "MAML": Experiment("miniimagenet", {"REINFORCE": "miniimagenet-maml"}, short=True),
    "LaplacianShot": Experiment("miniimagenet", {"REINFORCE": "miniimagenet-laplacian"}, True),
}
SHORT_EPOCHS, SHORT_IMAGES_PER_CLASS = 1, 60


def subsample_classes(dataset):
    """Keep the first images of each class, since a short run would spend its time on enrolling."""
    by_class = defaultdict(list)
    for sample in dataset.samples:
        by_class[sample.tags].append(sample)
    return dataset.with_samples(
        s for samples in by_class.values() for s in samples[:SHORT_IMAGES_PER_CLASS]
    )


def compute_step_accuracies(model, dataset):
    """Return each step's accuracy on each test episode, or in plain training on each image."""
    if model.settings.learner != "linear":
        return model.evaluate_episodes(dataset, episodes=1200).step_accuracies
    predictions = model.evaluate_split(dataset)[1].predictions
    return [torch.tensor([float(example.class_name == name) for example, name, _ in predictions])]


def run_experiment(learner, arguments):
    data, recipes, short = EXPERIMENTS[learner]
    dataset, epochs = read_dataset(arguments.data / data), arguments.epochs
    if short:
        dataset, epochs = subsample_classes(dataset), SHORT_EPOCHS
    schedule = {"policy.after_epochs": 0, "training": {"epochs": epochs, "validate_every": 2}}
    schedule["temperature"] = arguments.temperature if learner == "ProtoNet" else 1

    def train_model(name, recipe, settings):
        """Return the model's directory, and the minutes that this call took to finish it."""
        directory = arguments.work / f"{learner}-{epochs}-{arguments.temperature:g}-{name}"
        options = {"preset": "paper", "config": RECIPES / f"rap-{recipe}.toml", "resume": True}
        options |= {"backbone": "Conv-4", "settings": schedule | settings}
        seconds = measure_seconds(
            lambda: foveate.train("classify", dataset, out=directory, **options)
        )
        return directory, seconds / 60

    first, first_minutes = train_model("first", recipes["REINFORCE"], {"attention.steps": 0})
    control = None
    for name, recipe in ({"none": recipes["REINFORCE"]} | recipes).items():
        settings = {"start_from": str(first)} | ({"attention.steps": 0} if name == "none" else {})
        directory, minutes = train_model(name, recipe, settings)
        steps = compute_step_accuracies(foveate.load(directory), dataset)
        control = steps[-1] if control is None else control
        cells = format_interval(steps[-1]), format_interval(steps[-1] - control, "+")
        by_step = ", ".join(format_percent(step.mean()) for step in steps)
        print_row(learner, name, f"{first_minutes:.0f} + {minutes:.0f}", *cells, by_step)


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=6, help="of each of the two stages")
    parser.add_argument("--temperature", type=float, default=64, help="ProtoNet's; published is 1")
    parser.add_argument("--only", choices=EXPERIMENTS, nargs="+", default=list(EXPERIMENTS))
    arguments = parser.parse_args()
    print_header("learner", "attention", "minutes", "accuracy", "gain, paired", "by step, from 0")
    for learner in arguments.only:
        run_experiment(learner, arguments)


if __name__ == "__main__":
    main()
