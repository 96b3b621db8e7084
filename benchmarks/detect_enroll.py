"""Enrolling VOC classes from ten images each, against a detector that was trained with them.

The base detector is trained without the boxes of six classes, whose objects are then background.
The method and its constants were selected on three of them, on trainval images that neither
detector trains on. This scores the other three on test images.
"""

import random
import time
from statistics import fmean

from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    read_splits,
)
from tag_enroll import rename_classes

import foveate

VALIDATION_CLASSES, TEST_CLASSES = ("cat", "boat", "chair"), ("bird", "bus", "sofa")
EXAMPLE_COUNT, DRAW_COUNT, TRAINING_STRIDE, TEST_STRIDE = 10, 3, 4, 8
SETTINGS = {  # A short schedule.
    "training.epochs": 3,
    "refit_epochs": 0,
    "both_ways": False,
    "head.relations": [0, 0],
    "backbone": {"patch_stride": 32, "precision": "float"},
    "augmentation.second_view": 0,
}


def draw_examples(dataset, name, tag_name, seed):
    samples = [sample for sample in dataset.samples if name in sample.tags]
    samples = random.Random(f"{name} {seed}").sample(samples, EXAMPLE_COUNT)
    return rename_classes(dataset.with_samples(samples), {tag_name: name})


def main():
    arguments = create_argument_parser(__doc__).parse_args()
    trainval, test = read_splits(arguments.data, "trainval", "test")
    training = trainval.with_samples(trainval.samples[1::TRAINING_STRIDE])
    test = test.with_samples(test.samples[::TEST_STRIDE])
    base_classes = {x: x for x in training.classes if x not in VALIDATION_CLASSES + TEST_CLASSES}
    options = {"settings": SETTINGS, "resume": True}
    base_data = rename_classes(training, base_classes)
    model = foveate.train("detect", base_data, out=arguments.work / "voc-base", **options)
    reference = foveate.train("detect", training, out=arguments.work / "voc-ref", **options)

    # Enrolled classes are independent, so one model holds every draw.
    draws = {f"{x} {seed}": (x, seed) for x in TEST_CLASSES for seed in range(DRAW_COUNT)}
    start = time.perf_counter()
    for tag_name, (name, seed) in draws.items():
        model = model.enroll(draw_examples(training, name, tag_name, seed))
    print(f"Seconds to enroll three classes: {(time.perf_counter() - start) / DRAW_COUNT:.1f}")
    sources = {tag_name: name for tag_name, (name, _) in draws.items()}
    metrics = model.enroll(remove=base_classes).evaluate(rename_classes(test, sources)).classes
    reference_metrics = reference.evaluate(test).classes

    print_header("class", "objects", "AP50 of training", "enrolled", "% of trained (draws)")
    for names in [*zip(TEST_CLASSES), TEST_CLASSES]:
        trained_ap = fmean(reference_metrics[x]["AP50"] for x in names)
        aps = [fmean(metrics[f"{x} {seed}"]["AP50"] for x in names) for seed in range(DRAW_COUNT)]
        mean, low, high = (format_percent(f(aps) / trained_ap, 0) for f in (fmean, min, max))
        count = sum(reference_metrics[x]["objects"] for x in names)
        cells = format_percent(trained_ap, 1), format_percent(fmean(aps), 1)
        print_row(", ".join(names), count, *cells, f"{mean} ({low} to {high})")


if __name__ == "__main__":
    main()
