"""Recall by the size of the subject, on tags derived from Aquarium's boxes, train to valid.

The size of a positive is its largest box's fraction of the image area. Recall is measured at each
method's fitted thresholds, and at one threshold matched to the same overall precision, so that no
method gains by predicting more tags.
"""

import numpy as np
from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    read_splits,
    train_tagger,
)
from tag_baselines import (
    compute_pooled_features,
    create_extractor,
    fit_linear_probe,
    get_targets,
    predict_dataset,
)

from foveate.data.image import read_upright_size
from foveate.metrics.tagging import compute_mean_ap
from foveate.metrics.thresholds import ThresholdTarget, fit_threshold, fit_thresholds

MATCHED_PRECISION = 0.9


def compute_subject_sizes(dataset):
    sizes = np.zeros((len(dataset), len(dataset.classes)))
    for row, sample in zip(sizes, dataset.samples, strict=True):
        area = np.prod(read_upright_size(sample.path))
        for box in sample.boxes:
            x1, y1, x2, y2 = box.xyxy
            column = dataset.classes.index(box.class_name)
            row[column] = max(row[column], (x2 - x1) * (y2 - y1) / area)
    return sizes


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[266, 448])
    arguments = parser.parse_args()
    training, validation = read_splits(arguments.data, "train", "valid")

    extractor = create_extractor(224)
    probe, out_of_fold_scores = fit_linear_probe(
        compute_pooled_features(extractor, training), get_targets(training)
    )
    thresholds = fit_thresholds(out_of_fold_scores, get_targets(training), ThresholdTarget())
    methods = {"probe, 224 px": (probe(compute_pooled_features(extractor, validation)), thresholds)}
    for size in arguments.sizes:
        model = train_tagger(training, arguments.work / f"aquarium-{size}", size=size)
        outputs = predict_dataset(model, validation)
        methods[f"tagger, {size} px"] = outputs.scores.numpy(), list(model.thresholds.values())

    targets = get_targets(validation)
    is_positive = targets == 1
    thirds = np.array_split(np.argsort(compute_subject_sizes(validation)[is_positive]), 3)
    print(f"{is_positive.sum()} positives in {len(validation)} images")
    print_header("method", "mAP", "threshold", "precision", "smallest third", "middle", "largest")
    for name, (scores, fitted) in methods.items():
        matched = fit_threshold(
            scores.ravel(), is_positive.ravel(), ThresholdTarget(precision=MATCHED_PRECISION)
        )
        for threshold_name, threshold in (("fitted", np.array(fitted)), ("matched", matched)):
            is_predicted = scores >= threshold
            metrics = [
                is_positive[is_predicted].mean(),
                *(is_predicted[is_positive][third].mean() for third in thirds),
            ]
            mean_ap = format_percent(compute_mean_ap(scores, targets), 1)
            print_row(
                name, mean_ap, threshold_name, *(format_percent(value, 1) for value in metrics)
            )


if __name__ == "__main__":
    main()
