"""The paper's detector and its two variants, each made to overfit a few small images."""

from harness import (
    create_argument_parser,
    format_percent,
    measure_seconds,
    print_header,
    print_row,
    read_splits,
)

import foveate

IMAGE_COUNT = 2
# The networks, losses and postprocessing are as published. The images and the schedule are not.
SETTINGS = {
    "proposals.count": 64,
    "removal.method": "network",
    "augmentation.mirror": False,
    "training": {
        "epochs": 4,
        "min_epoch_steps": 40,
        "batch_size": IMAGE_COUNT,
        "validation_share": 0.0,
        "optimizer": "adamw",
        "learning_rate": 2e-4,
        "schedule": "cosine",
    },
}


def main():
    arguments = create_argument_parser(__doc__).parse_args()
    training, _ = read_splits(arguments.data, "train", "train")
    large = [
        sample
        for sample in training.samples
        if 2 <= len(sample.boxes) <= 3
        and all(box.xyxy[2] - box.xyxy[0] > 150 and not box.difficult for box in sample.boxes)
    ]
    subset = training.with_samples(large[:IMAGE_COUNT])
    print_header("preset", "AP", "AP50", "seconds")
    for preset in ("paper", "paper-fpn", "paper-deformable"):
        directory = arguments.work / preset
        options = {
            "out": directory,
            "preset": preset,
            "settings": SETTINGS,
            "size": 128,
            "resume": True,
        }
        seconds = measure_seconds(
            lambda options=options: foveate.train("detect", subset, **options)
        )
        metrics = foveate.load(directory).evaluate(subset).to_json()
        print_row(
            preset,
            format_percent(metrics["AP"], 1),
            format_percent(metrics["AP50"], 1),
            f"{seconds:.0f}",
        )


if __name__ == "__main__":
    main()
