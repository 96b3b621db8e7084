"""A detector's metrics and its training time from an empty cache, against YOLO11n's 100 epochs."""

import json
import os
from pathlib import Path
from statistics import median

from harness import (
    create_argument_parser,
    format_percent,
    measure_seconds,
    measure_yolo_seconds,
    print_header,
    print_row,
    read_splits,
    run_command,
)

import foveate

METRIC_NAMES = ("AP", "AP50", "AP75", "VOC07_AP")


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument(
        "--splits", nargs=2, default=["trainval", "test"], help="train and evaluate"
    )
    parser.add_argument("--preset", default="default")
    parser.add_argument("--time-limit")
    parser.add_argument("--yolo", type=Path, required=True, help="a Python that has ultralytics")
    arguments = parser.parse_args()
    name = f"{arguments.data.name}-{arguments.preset}"
    directory, record = arguments.work / name, arguments.work / f"{name}.json"
    os.environ["FOVEATE_CACHE"] = str(arguments.work / f"{name}-cache")
    training, test = read_splits(arguments.data, *arguments.splits)

    if not record.exists():
        options = ["--split", arguments.splits[0], "--preset", arguments.preset, "--out", directory]
        options += ["--time-limit", arguments.time_limit] if arguments.time_limit else []
        record.write_text(json.dumps(run_command("train", "detect", arguments.data, *options)))
    seconds, memory = json.loads(record.read_text())
    yolo_seconds = (
        100 * len(training) * measure_yolo_seconds(arguments.yolo, "train", len(training.classes))
    )
    model = foveate.load(directory)
    metrics = model.evaluate(test).to_json()
    (arguments.work / f"{name}-metrics.json").write_text(json.dumps(metrics))

    print_header(*METRIC_NAMES, "minutes", "YOLO11n, extrapolated", "ratio", "peak private GB")
    times = f"{seconds / 60:.1f}", f"{yolo_seconds / 60:.0f}", f"{seconds / yolo_seconds:.3f}"
    print_row(*(format_percent(metrics[name], 1) for name in METRIC_NAMES), *times, f"{memory:.1f}")
    print_header("postprocessing", "AP", "AP50")
    for method, row in metrics["methods"].items():
        selected = " (selected)" if method == metrics["method"] else ""
        print_row(
            row["name"] + selected, format_percent(row["AP"], 1), format_percent(row["AP50"], 1)
        )

    images = test.paths[:20]
    latency = median(measure_seconds(lambda p=image: model.predict(p)) for image in images)
    yolo_latency = measure_yolo_seconds(arguments.yolo, "predict", *images)
    print_header("file to boxes, median ms", "YOLO11n")
    print_row(f"{1000 * latency:.0f}", f"{1000 * yolo_latency:.0f}")


if __name__ == "__main__":
    main()
