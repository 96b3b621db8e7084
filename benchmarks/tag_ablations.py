"""The paper's ablations and the policy's controls, on `everyday`'s recipe and VOC 2007."""

from pathlib import Path

import numpy as np
from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    read_splits,
    train_tagger,
)
from tag_baselines import get_targets, predict_dataset

from foveate.data.image import read_upright_size
from foveate.metrics.tagging import compute_mean_ap, compute_pointing_hits

RECIPE = Path(__file__).parents[1] / "recipes" / "everyday.toml"
RUNS = {
    **{f"default-{seed}": {"training.seed": seed} for seed in range(3)},
    **{f"random-{seed}": {"training.seed": seed, "policy.kind": "random"} for seed in range(3)},
    "untrained-policy": {"policy.learning_rate": 0},
    "grid": {"policy.kind": "grid"},
    "no-lstm": {"attention.lstm": False},
    "one-region": {"attention.scales": [0.15], "attention.ratios": [1]},
    **{f"steps-{steps}": {"attention.steps": steps} for steps in (1, 3, 8)},
}


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    training, test = read_splits(arguments.data, "trainval", "test")
    targets = get_targets(test)
    tag_counts = (targets == 1).sum(1)
    subset_masks = [np.full(len(test), True), tag_counts == 1, tag_counts > 1]
    image_sizes = np.array([read_upright_size(path) for path in test.paths])[:, None]

    print_header("run", "mAP", "images with one tag", "with several", "pointing")
    for name in arguments.only:
        model = train_tagger(training, arguments.work / name, config=RECIPE, settings=RUNS[name])
        outputs = predict_dataset(model, test)
        scores, points = outputs.scores.numpy(), outputs.points.numpy() * image_sizes
        hits = compute_pointing_hits(test.classes, test.samples, points)
        pointing = np.mean(hits, axis=0, where=targets == 1).mean()
        mean_aps = [compute_mean_ap(scores[mask], targets[mask]) for mask in subset_masks]
        print_row(name, *map(format_percent, [*mean_aps, pointing]))


if __name__ == "__main__":
    main()
