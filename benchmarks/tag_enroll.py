"""Enrolling VOC classes from a few examples, against a tagger that was trained with them.

A base tagger is trained without the labels of three classes. It keeps their images, so its stored
features contain those classes unlabeled, as a user's may. The examples are random images of each
class, labeled with that class alone, as in class directories.

A quarter of trainval is never trained on. The method and its constants were selected on it, with
the validation classes. `--split test` scores nine other classes on every third test image.
"""

import random
from dataclasses import replace
from itertools import chain, product
from statistics import fmean
from typing import NamedTuple

from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    read_splits,
    train_tagger,
)

from foveate.data.dataset import Sample
from foveate.metrics.precision_recall import compute_f1

HELD_OUT_CLASSES = {
    "validation": [
        ("cat", "boat", "chair"),
        ("sheep", "bicycle", "tvmonitor"),
        ("train", "dog", "diningtable"),
    ],
    "test": [
        ("bird", "bus", "sofa"),
        ("cow", "motorbike", "bottle"),
        ("aeroplane", "horse", "pottedplant"),
    ],
}
SETTINGS = {"glimpses.mode": "never", "backbone.precision": "int8"}
# Enrollment reads a base tagger's feature statistics and stored images, but none of its weights.
BASE_SETTINGS = SETTINGS | {"training.epochs": 1, "training.small_set": 0}
BASE_STRIDE = 6


class Condition(NamedTuple):
    name: str
    example_count: int = 10
    is_alone: bool = False
    has_background: bool = True


CONDITIONS = [
    Condition("10 examples"),
    Condition("10, each tag alone", is_alone=True),
    Condition("10, no stored features", has_background=False),
    Condition("10, alone, no stored features", is_alone=True, has_background=False),
    Condition("3 examples", 3),
]


def rename_classes(dataset, sources):
    """Return `dataset` with the keys of `sources` as classes, each labeled as its value was."""

    def rename_tags(tags):
        return frozenset(name for name, source in sources.items() if source in tags)

    def rename_sample(sample):
        pairs = product(sample.boxes, sources.items())
        boxes = [replace(x, class_name=name) for x, (name, old) in pairs if x.class_name == old]
        tags, unknown_tags = rename_tags(sample.tags), rename_tags(sample.unknown_tags)
        return replace(sample, tags=tags, unknown_tags=unknown_tags, boxes=tuple(boxes))

    samples = tuple(map(rename_sample, dataset.samples))
    return replace(dataset, classes=tuple(sources), samples=samples)


def draw_examples(dataset, sources, count, seed):
    samples = []
    for name, source in sources.items():
        paths = [sample.path for sample in dataset.samples if source in sample.tags]
        paths = random.Random(f"{source} {seed}").sample(paths, count)
        samples += [Sample(path, frozenset([name])) for path in paths]
    return replace(dataset, classes=tuple(sources), samples=tuple(samples))


def format_tag_name(class_name, condition, seed):
    return f"{class_name}, {condition.name}, draw {seed}"


def evaluate_enrollment(base, class_names, training, evaluation, seeds):
    """Return the metrics by tag name. Enrolled tags are independent, so one model holds all."""
    model, all_sources = base, {}
    for condition, seed in product(CONDITIONS, seeds):
        background = base.enrollment.background if condition.has_background else None
        model = replace(model, enrollment=replace(model.enrollment, background=background))
        sources = {format_tag_name(name, condition, seed): name for name in class_names}
        all_sources |= sources
        for group in [dict([x]) for x in sources.items()] if condition.is_alone else [sources]:
            model = model.enroll(draw_examples(training, group, condition.example_count, seed))
    model = model.enroll(remove=base.classes)
    return model.evaluate(rename_classes(evaluation, all_sources)).classes


def print_metrics(title, metrics_by_draw, reference):
    """Print the means of `metrics_by_draw`, whose rows correspond to the `reference` metrics."""
    metrics, reference_ap = list(chain(*metrics_by_draw)), fmean(x.ap for x in reference)
    ratios = [fmean(x.ap for x in row) / reference_ap for row in metrics_by_draw]
    mean, low, high = (format_percent(f(ratios), 1) for f in (fmean, min, max))
    print_row(
        title,
        format_percent(reference_ap, 1),
        format_percent(fmean(x.ap for x in metrics), 1),
        f"{mean} ({low} to {high})",
        format_percent(fmean(compute_f1(x.precision, x.recall) for x in reference), 1),
        format_percent(fmean(compute_f1(x.precision, x.recall) for x in metrics), 1),
        format_percent(fmean(x.pointing for x in metrics), 1),
    )


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--split", choices=HELD_OUT_CLASSES, default="test")
    parser.add_argument("--draws", type=int, default=4, help="the number of draws of the examples")
    arguments = parser.parse_args()
    trainval, test = read_splits(arguments.data, "trainval", "test")
    training = trainval.with_samples(x for i, x in enumerate(trainval.samples) if i % 4)
    samples = test.samples[::3] if arguments.split == "test" else trainval.samples[::4]
    evaluation, seeds = test.with_samples(samples), range(arguments.draws)
    triples, metrics = HELD_OUT_CLASSES[arguments.split], {}
    reference_model = train_tagger(training, arguments.work / "all-classes", settings=SETTINGS)
    reference = reference_model.evaluate(evaluation).classes
    for names in triples:
        sources = {name: name for name in training.classes if name not in names}
        data = rename_classes(training.with_samples(training.samples[::BASE_STRIDE]), sources)
        directory = arguments.work / "-".join(["without", *names])
        base = train_tagger(data, directory, settings=BASE_SETTINGS)
        metrics |= evaluate_enrollment(base, names, training, evaluation, seeds)

    def print_condition(title, names, condition):
        rows = [[metrics[format_tag_name(x, condition, seed)] for x in names] for seed in seeds]
        print_metrics(title, rows, [reference[name] for name in names])

    columns = "trained AP", "AP", "% of trained (range of draws)", "trained F1", "F1", "pointing"
    print_header("all nine classes", *columns)
    for condition in CONDITIONS:
        print_condition(condition.name, [*chain(*triples)], condition)
    print_header(CONDITIONS[0].name, *columns)
    for names in [*triples, *zip(chain(*triples))]:
        print_condition(", ".join(names), names, CONDITIONS[0])


if __name__ == "__main__":
    main()
