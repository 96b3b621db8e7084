"""The default tagger on VOC 2007, whose subjects are large, against the release's `everyday`.

Training prints the validation result of the glimpses. `everyday` is the default of 0.1.0, with
RARL's five steps over the feature map.
"""

import numpy as np
from glimpse_controls import bootstrap_metric, format_bootstrap
from harness import (
    create_argument_parser,
    format_percent,
    measure_seconds,
    print_header,
    print_row,
    read_splits,
    train_tagger,
)
from tag_baselines import get_targets, predict_dataset

import foveate
from foveate.metrics.tagging import compute_mean_ap

TIMED_IMAGE_COUNT = 48


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--stride", type=int, default=1, help="evaluate every Nth test image")
    arguments = parser.parse_args()
    training, test = read_splits(arguments.data, "trainval", "test")
    test = test.with_samples(test.samples[:: arguments.stride])
    models = {
        f"default, seed {seed}": train_tagger(training, arguments.work / f"voc-{seed}", seed=seed)
        for seed in arguments.seeds
    }
    models["everyday"] = everyday = foveate.load("everyday")
    # Format 1's decoder gives the same pixels for these files, so both can share cached features.
    everyday.extractor.image_loader = next(iter(models.values())).extractor.image_loader

    print_header("model", "mAP", "pointing", "mean glimpses", "ms")
    for name, model in models.items():
        evaluation, paths = model.evaluate(test), test.paths[:TIMED_IMAGE_COUNT]
        scores = predict_dataset(model, test).scores.numpy()
        mean_aps = bootstrap_metric(compute_mean_ap, [scores], get_targets(test))
        seconds = [measure_seconds(lambda m=model, x=paths: list(m.predict(x))) for _ in range(2)]
        print_row(
            name,
            format_bootstrap(mean_aps),
            format_percent(evaluation.pointing, 1),
            f"{evaluation.mean_glimpse_count:.2f}",
            f"{1000 * np.min(seconds) / len(paths):.0f}",
        )


if __name__ == "__main__":
    main()
