"""Duplicate removal on a detector's raw VOC 2007 boxes: trainval to test, and on fewer images.

DATA holds SPLIT-truth.json.gz and SPLIT-candidates.json.gz for the splits trainval and test.
"""

import random
from pathlib import Path

from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    read_split_with_candidates,
)
from matplotlib.figure import Figure

import foveate

IMAGE_COUNTS = (50, 150, 500, 1500)


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--plot", type=Path, help="where to save the curve")
    arguments = parser.parse_args()
    trainval, test = (
        read_split_with_candidates(arguments.data, split) for split in ("trainval", "test")
    )
    curve = {}
    for count in (len(trainval), *IMAGE_COUNTS):
        subset = trainval.with_samples(random.Random(count).sample(trainval.samples, count))
        model = foveate.train("dedupe", subset, out=arguments.work / f"voc-{count}", resume=True)
        curve[count] = model.evaluate(test).to_json()

    metric_names = ("AP", "AP50", "AP75")
    print_header("method", *metric_names, "false negatives", "duplicates", "other false positives")
    for method in curve[len(trainval)]["methods"].values():
        error_rates = (f"{method[kind]:.3f}" for kind in ("misses", "duplicates", "false_boxes"))
        print_row(
            method["name"], *(format_percent(method[name]) for name in metric_names), *error_rates
        )

    curve = dict(sorted(curve.items()))
    print_header("training images", "selected", "its AP", "NMS tuned on them", "its AP")
    for count, evaluation in curve.items():
        pair = (evaluation["methods"][method] for method in (evaluation["method"], "nms"))
        print_row(count, *(cell for m in pair for cell in (m["name"], format_percent(m["AP"]))))
    if arguments.plot:
        plot_curve(curve, arguments.plot)


def plot_curve(curve, path):
    figure = Figure((5.5, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(list(curve), [100 * s["AP"] for s in curve.values()], "o-", label="selected")
    for method, label in (("voting", "tuned rule with box voting"), ("nms", "tuned NMS")):
        precisions = [100 * evaluation["methods"][method]["AP"] for evaluation in curve.values()]
        axes.plot(list(curve), precisions, ".--", label=label)
    axes.set(xscale="log", xlabel="training images", ylabel="AP on VOC 2007 test")
    axes.set_xticks(list(curve), map(str, curve))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    main()
