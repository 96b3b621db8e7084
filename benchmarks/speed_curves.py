"""Accuracy against time at several image sizes and with early exits, on validation images.

DATA holds the directories voc07 and cub. The presets' sizes are selected from these curves.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from backbone_baseline import create_pytorch_backbone, embed_images
from classify_cub import sample_episodes, select_split, take_per_class
from harness import (
    create_argument_parser,
    create_classifier_extractor,
    embed_whole_images,
    format_percent,
    measure_seconds,
    print_header,
    print_row,
    read_splits,
    train_tagger,
)
from matplotlib.figure import Figure
from tag_baselines import compute_pooled_features, fit_linear_probe, get_targets
from torch.nn import functional

from foveate.data.read import read_dataset
from foveate.data.splits import split_off_validation
from foveate.metrics.tagging import compute_mean_ap
from foveate.nn import CosineClassifier
from foveate.tasks.classify.episodes import compute_accuracies, iterate_logits
from foveate.tasks.classify.examples import encode_labels, list_classes, read_examples

TAG_SIZES = 126, 140, 154, 252
GLANCE_AND_WINDOW_SIZES = (70, 126), (84, 154), (140, 224)
EXIT_FRACTIONS = 0.5, 0.75
TIMED_IMAGE_COUNT = 16
EARLY_EXIT = "glance, then focus"


class CurvePoint(NamedTuple):
    method: str
    label: str
    milliseconds: float
    accuracy: float


def measure_milliseconds(predict, paths):
    """Return the time per image of the faster of two runs, after a warm-up."""
    predict(paths[:1])
    seconds = min(measure_seconds(lambda: predict(paths[:TIMED_IMAGE_COUNT])) for _ in range(2))
    return 1000 * seconds / TIMED_IMAGE_COUNT


def measure_baseline_milliseconds(size, paths):
    network = create_pytorch_backbone(size)
    return measure_milliseconds(lambda batch: embed_images(network, batch, size=size), paths)


def measure_tag_points(voc, work_directory):
    trainval, _ = read_splits(voc, "trainval", "test")
    training, validation = split_off_validation(trainval, 0.1, 0)
    models, milliseconds = {}, {}
    for size in TAG_SIZES:
        models[size] = model = train_tagger(trainval, work_directory / f"size-{size}", size=size)
        milliseconds[size] = measure_milliseconds(
            lambda paths, model=model: list(model.predict(paths)), validation.paths
        )
        label, mean_ap = f"{size} px", model.evaluate_validation().mean_ap
        yield CurvePoint("Foveate", label, milliseconds[size], mean_ap)

        features = compute_pooled_features(model.extractor, training)
        probe, _ = fit_linear_probe(features, get_targets(training), fold_count=2)
        scores = probe(compute_pooled_features(model.extractor, validation))
        mean_ap = compute_mean_ap(scores, get_targets(validation))
        probe_milliseconds = measure_baseline_milliseconds(size, validation.paths)
        yield CurvePoint("linear probe", label, probe_milliseconds, mean_ap)
    yield from measure_tag_early_exits(models, milliseconds, validation)


def measure_tag_early_exits(models, milliseconds, validation):
    """The most uncertain images get a second pass: larger, or on the uncertain tag's region."""
    small_size, large_size = min(models), max(models)
    targets, small_model = get_targets(validation), models[small_size]
    results = list(small_model.predict(validation.paths, threshold=0))
    first_scores = np.array([[*result.scores.values()] for result in results])
    uncertainty = 0.5 - abs(first_scores - 0.5)
    rows = np.argsort(-uncertainty.max(1))[: round((1 - min(EXIT_FRACTIONS)) * len(results))]
    large_scores = [predict_scores(models[large_size], validation.paths[row]) for row in rows]
    region_scores = first_scores[rows]
    for row, scores in zip(rows, region_scores, strict=True):
        column, result = uncertainty[row].argmax(), results[row]
        [box] = (x.box for x in result.labels if x.name == small_model.classes[column])
        crop = result.load_image().image.crop(expand_box(box, result))
        scores[column] = (scores[column] + predict_scores(small_model, crop)[column]) / 2
    for name, second_scores, size in (
        ("whole", large_scores, large_size),
        ("region", region_scores, small_size),
    ):
        for fraction in EXIT_FRACTIONS:
            scores, count = first_scores.copy(), round((1 - fraction) * len(results))
            scores[rows[:count]] = second_scores[:count]
            total = milliseconds[small_size] + (1 - fraction) * milliseconds[size]
            label = f"{fraction:.0%} exit, else {name}"
            yield CurvePoint(EARLY_EXIT, label, total, compute_mean_ap(scores, targets))


def predict_scores(model, image):
    return np.array([*model.predict(image).scores.values()])


def expand_box(box, result):
    """Scale `box` by 1.5, to at least half of the image's width and height, and clip it."""
    image_size, (low, high) = np.array([result.width, result.height]), np.reshape(box, (2, 2))
    center, half_size = (low + high) / 2, np.maximum(0.75 * (high - low), image_size / 4)
    return (*(center - half_size).clip(0), *np.minimum(center + half_size, image_size))


@torch.no_grad()
def measure_classify_points(data):
    """50-way 1-shot on eight images of each validation class, with nothing trained."""
    examples = take_per_class(read_examples(select_split(read_dataset(data), "validation")), 8)
    paths = [example.path for example in examples]
    episodes = sample_episodes(encode_labels(examples, list_classes(examples)), 50, 1)

    def compute_accuracy(embeddings):
        return float(compute_accuracies(CosineClassifier(), embeddings, episodes).mean())

    def load_pixels(batch):
        return extractor.get_pixels([*map(extractor.load_image, batch)])

    for glance_size, size in GLANCE_AND_WINDOW_SIZES:
        sizes = {"backbone.sizes": [size], "attention.glance_size": glance_size}
        extractor = create_classifier_extractor(sizes | {"backbone.precision": "int8"})
        attention = extractor.network.attention
        milliseconds = measure_milliseconds(lambda batch, a=attention: a(load_pixels(batch)), paths)
        glances, windows = extractor.embed_steps(examples).unbind(1)
        yield CurvePoint("Foveate", f"{size} px", milliseconds, compute_accuracy(windows))
    glance_milliseconds = measure_milliseconds(
        lambda batch: attention.policy.encode_glance(attention.backbone, load_pixels(batch)), paths
    )
    for fraction in EXIT_FRACTIONS:
        total = glance_milliseconds + (1 - fraction) * (milliseconds - glance_milliseconds)
        accuracy = compute_early_exit_accuracy(glances, windows, episodes, fraction)
        yield CurvePoint(EARLY_EXIT, f"{fraction:.0%} exit", total, accuracy)
    for size in (154, 224):
        accuracy = compute_accuracy(functional.normalize(embed_whole_images(examples, size)))
        milliseconds = measure_baseline_milliseconds(size, paths)
        yield CurvePoint("nearest centroid", f"{size} px", milliseconds, accuracy)


def compute_early_exit_accuracy(glances, windows, episodes, fraction):
    """The `fraction` of queries with the largest margin after the glance get no window."""
    (early, labels), (late, _) = (
        map(torch.cat, zip(*iterate_logits(CosineClassifier(), x, episodes), strict=True))
        for x in (glances, windows)
    )
    margins = -early.topk(2).values.diff()[:, 0]
    predicted = early.argmax(1).where(margins > margins.quantile(1 - fraction), late.argmax(1))
    return float((predicted == labels).float().mean())


def plot_curves(curves, path):
    figure = Figure((9, 3.4), dpi=120, layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        for method in dict.fromkeys(point.method for point in points):
            curve = [point for point in points if point.method == method]
            positions = [(point.milliseconds, 100 * point.accuracy) for point in curve]
            axes.plot(*np.transpose(positions), "x" if method == EARLY_EXIT else "o-", label=method)
            if method != EARLY_EXIT:
                for point, xy in zip(curve, positions, strict=True):
                    axes.annotate(point.label, xy, (3, -9), textcoords="offset points", size=7)
        axes.set(xlabel="ms per image, file to result", ylabel=title, xlim=0)
        axes.legend(loc="lower right")
    figure.savefig(path)


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--plot", type=Path, help="where to save the curves")
    arguments = parser.parse_args()
    curves = {
        "VOC 2007 validation mAP": measure_tag_points(arguments.data / "voc07", arguments.work),
        "CUB validation, 50-way 1-shot": measure_classify_points(arguments.data / "cub"),
    }
    for title, points in curves.items():
        curves[title] = points = list(points)
        print_header("method", "", "ms", title)
        for method, label, milliseconds, accuracy in points:
            print_row(method, label, f"{milliseconds:.0f}", format_percent(accuracy, 1))
    if arguments.plot:
        plot_curves(curves, arguments.plot)


if __name__ == "__main__":
    main()
