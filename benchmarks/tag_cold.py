"""A tagger's training time on VOC 2007 from an empty cache, against ResNet-50, and its metrics."""

import os
import sys

from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    read_splits,
    run_command,
)
from tag_baselines import estimate_resnet_epoch_seconds

import foveate


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--preset", default="default")
    arguments = parser.parse_args()
    model_directory = arguments.work / f"{arguments.preset}-0"
    if model_directory.exists():
        sys.exit(f"{model_directory} exists, so training would not start from an empty cache")
    os.environ["FOVEATE_CACHE"] = str(arguments.work / "cache")
    training, test = read_splits(arguments.data, "trainval", "test")
    command = ["train", "tag", arguments.data, "--split", "trainval", "--preset", arguments.preset]
    seconds, peak_gb = run_command(*command, "--out", model_directory)
    print_header("seconds", "peak private GB", "one epoch of ResNet-50, extrapolated")
    print_row(
        f"{seconds:.0f}", f"{peak_gb:.2f}", f"{estimate_resnet_epoch_seconds(training, 3):.0f}"
    )

    evaluation = foveate.load(model_directory).evaluate(test)
    metrics = evaluation.headline() | evaluation.at_thresholds
    print_header(*metrics)
    print_row(*map(format_percent, metrics.values()))


if __name__ == "__main__":
    main()
