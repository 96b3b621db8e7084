"""The paper's ablations of duplicate removal, and the default network's, on VOC 2007 candidates."""

import random
from pathlib import Path

from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    read_split_with_candidates,
)

import foveate
from foveate.metrics.detection import CocoPrecision
from foveate.tasks.boxes.postprocessing import suppress_duplicates
from foveate.tasks.dedupe.dataset import CandidateDataset

APPEARANCE = {"appearance": True, "backbone.sizes": [154]}
ABLATIONS = {
    "paper": {
        "without appearance": {},
        "no rank": {"removal.rank": False},
        "no geometry": {"removal.geometry": "none"},
        "unary geometry": {"removal.geometry": "unary"},
        "with appearance": APPEARANCE,
        "one IoU threshold, 0.5": {"removal.thresholds": [0.5]},
    },
    "default": {
        "default settings": {},
        "no relation modules": {"removal.layers": 0},
        "boxes not refined": {"removal.refine": False},
        "with appearance": APPEARANCE,
    },
}


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--images", type=Path, required=True, help="VOC 2007's JPEGImages")
    parser.add_argument("--image-count", type=int, default=5011, help="how many to train on")
    arguments = parser.parse_args()
    trainval, test = (
        read_split_with_candidates(arguments.data, split, arguments.images)
        for split in ("trainval", "test")
    )
    subset = trainval.with_samples(random.Random(0).sample(trainval.samples, arguments.image_count))
    print_header("network", "run", "AP", "AP50", "AP75")
    for preset, runs in ABLATIONS.items():
        for index, (name, settings) in enumerate(runs.items()):
            model = foveate.train(
                "dedupe",
                subset,
                out=arguments.work / f"{preset}-{index}-on-{arguments.image_count}",
                preset=preset,
                settings=settings | {"removal.method": "network"},
                device="cpu",
                resume=True,
            )
            dataset = CandidateDataset.from_dataset(test, model.classes, model.extractor)
            kept = suppress_duplicates(model.network, dataset.load_inputs("cpu"))
            metrics = CocoPrecision.from_detections(
                kept, dataset.targets, len(model.classes)
            ).compute_ap_metrics()
            print_row(preset, name, *map(format_percent, metrics.values()))


if __name__ == "__main__":
    main()
