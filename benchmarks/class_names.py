"""A model trained from class names alone, against SigLIP 2's zero-shot scores.

DATA is VOC 2007, UC Merced's Images directory, or CIFAR-100. Its labels are only scored against.
"""

import time
from itertools import product

import torch
from harness import (
    add_subset_arguments,
    create_argument_parser,
    evaluate_all_images,
    format_percent,
    print_header,
    print_row,
    read_subsets,
)

import foveate
from foveate.api import get_task
from foveate.engine.feature_extractor import list_image_files
from foveate.engine.settings import parse_assignments
from foveate.engine.training_data import select_readable_samples
from foveate.metrics.tagging import compute_mean_ap
from foveate.tasks.teacher.scoring import Teacher, TeacherExtractor

# The class names that the data sets write without spaces.
COMPOUND_NAMES = (
    *("dining table", "potted plant", "tv monitor", "baseball diamond", "dense residential"),
    *("golf course", "medium residential", "mobile home park", "parking lot"),
    *("sparse residential", "storage tanks", "tennis court"),
)
TIMED_IMAGE_COUNT = 16


def describe_classes(classes):
    descriptions = {text.replace(" ", ""): text for text in COMPOUND_NAMES}
    return {name: descriptions.get(name, name.replace("_", " ")) for name in classes}


def score_zero_shot(model, test, descriptions):
    """Return SigLIP 2's mAP or accuracy with each prompt and normalization."""
    rule = get_task(model.task).create_labeling_rule(model.settings)
    test, settings, metrics = select_readable_samples(test), rule.settings, {}
    targets = test.to_tag_matrix(test.classes)

    def compute_metric(scores):
        if model.task == "tag":
            return compute_mean_ap(scores.numpy(), targets)
        return (scores.argmax(1).numpy() == targets.argmax(1)).mean()

    extractor = TeacherExtractor(settings, model.image_loader, torch.device("cpu"))
    output = Teacher(extractor, rule, descriptions).score_files(list_image_files(test), torch.inf)
    prompt_lists = [*([prompt] for prompt in settings.prompts), settings.prompts]
    for prompts, normalization in product(prompt_lists, ("sigmoid", "softmax")):
        extractor.settings = settings.with_overrides({"prompts": prompts})
        logits = output.embeddings @ extractor.encode_classes(descriptions)[0].T
        scores = logits.log_softmax(1) if normalization == "softmax" else logits
        metrics[f"{' + '.join(prompts)}, {normalization}"] = compute_metric(scores)
    return metrics, compute_metric(output.logits)


def measure_cpu_milliseconds(predict, paths):
    predict(paths[:2])
    start = time.process_time()
    predict(paths)
    return 1000 * (time.process_time() - start) / len(paths)


def print_speeds(model, paths):
    settings = model.settings.teacher.with_overrides({"region_grid_size": 0})
    extractor = TeacherExtractor(settings, model.image_loader, torch.device("cpu"))
    milliseconds = [
        measure_cpu_milliseconds(predict, paths)
        for predict in (
            lambda x: list(model.predict(x)),
            lambda x: extractor.extract_features(extractor.load_images(x), extractor.views[0]),
        )
    ]
    print_header("CPU ms per image", "SigLIP 2", "speedup")
    print_row(*map(round, milliseconds), f"{milliseconds[1] / milliseconds[0]:.2f}")


def main():
    parser = create_argument_parser(__doc__)
    add_subset_arguments(parser)
    parser.add_argument("--speed", action="store_true", help="also time prediction")
    parser.add_argument("--supervised", action="store_true", help="also train on the labels")
    arguments = parser.parse_args()
    training, test = read_subsets(arguments)
    classes = describe_classes(training.classes)
    options = {"preset": arguments.preset, "settings": parse_assignments(arguments.set)}

    def train_model(name, data, **extra_options):
        out = arguments.work / f"{arguments.data.name}-{name}"
        return foveate.train(arguments.task, data, out=out, resume=True, **options, **extra_options)

    models = {"from class names": train_model("names", training.paths, classes=classes)}
    if arguments.supervised:
        models["from the labels"] = train_model("labels", training)
    model, metric = models["from class names"], "mAP" if arguments.task == "tag" else "accuracy"
    zero_shot, teacher_metric = score_zero_shot(model, test, list(classes.values()))
    print_header(f"{len(training)} training images, {len(test)} test images", metric, "CF1")
    for name, value in (zero_shot | {"the teacher's logits": teacher_metric}).items():
        print_row(name, format_percent(value, 1), "")
    for name, trained_model in models.items():
        metrics = evaluate_all_images(trained_model, test)
        f1 = format_percent(metrics["at_thresholds"]["CF1"], 1) if metric == "mAP" else ""
        print_row(name, format_percent(metrics[metric], 1), f1)
    if arguments.speed:
        print_speeds(model, test.paths[:TIMED_IMAGE_COUNT])


if __name__ == "__main__":
    main()
