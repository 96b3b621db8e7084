"""How much a tagger's scores change when its int8 backbone runs in float, as it does on a GPU."""

import numpy as np
from harness import create_argument_parser, format_percent, print_header, print_row, read_splits
from tag_baselines import get_targets

import foveate
from foveate.data.splits import split_off_validation
from foveate.metrics.tagging import compute_mean_ap


def main():
    arguments = create_argument_parser(__doc__).parse_args()
    _, held_out = split_off_validation(read_splits(arguments.data, "trainval", "test")[0], 0.1, 0)
    held_out, model = held_out.with_samples(held_out.samples[::2]), foveate.load("everyday")
    run_scores = []
    for precision in ("int8", "float"):
        model.extractor.set_precision(precision)
        run_scores.append(
            np.array([[*result.scores.values()] for result in model.predict(held_out.paths)])
        )
    changes = abs(run_scores[0] - run_scores[1])
    is_predicted = np.array(run_scores) >= [*model.thresholds.values()]
    print_header("images", "mAP in int8", "in float", "mean change", "99%", "max", "tags changed")
    print_row(
        len(held_out),
        *(format_percent(compute_mean_ap(scores, get_targets(held_out))) for scores in run_scores),
        *(
            f"{change:.4f}"
            for change in (changes.mean(), np.quantile(changes, 0.99), changes.max())
        ),
        f"{(is_predicted[0] != is_predicted[1]).sum()} of {is_predicted[0].sum()}",
    )


if __name__ == "__main__":
    main()
