"""The default tagger against a tuned linear probe on the same features, with few images.

DATA is VOC 2007, or UC Merced with its table of 17 tags.
"""

import random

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

from foveate.data.read import read_dataset
from foveate.metrics.tagging import compute_mean_ap


def read_uc_merced_splits(directory):
    """In each class, images 00 to 79 are the training split and the rest the test split."""
    dataset = read_dataset(directory)
    return [
        dataset.with_samples(
            sample for sample in dataset.samples if int(sample.path.stem[-2:]) in numbers
        )
        for numbers in (range(80), range(80, 100))
    ]


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--protocol", choices=["voc", "ucmerced"], required=True)
    parser.add_argument("--draws", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.protocol == "voc":
        pool, test = read_splits(arguments.data, "trainval", "test")
    else:
        pool, test = read_uc_merced_splits(arguments.data)
    runs = [(image_count, draw) for image_count in (100, 500) for draw in range(arguments.draws)]
    runs += [(len(pool), 0)] * (arguments.protocol == "ucmerced")

    extractor = create_extractor()
    test_features, targets = compute_pooled_features(extractor, test), get_targets(test)
    print_header("training images", "draw", "tagger mAP", "probe mAP")
    for image_count, draw in runs:
        training = pool.with_samples(random.Random(draw).sample(pool.samples, image_count))
        model = train_tagger(
            training, arguments.work / f"{arguments.protocol}-{image_count}-{draw}"
        )
        probe, _ = fit_linear_probe(
            compute_pooled_features(extractor, training), get_targets(training)
        )
        method_scores = predict_dataset(model, test).scores.numpy(), probe(test_features)
        print_row(
            image_count,
            draw,
            *(format_percent(compute_mean_ap(scores, targets)) for scores in method_scores),
        )


if __name__ == "__main__":
    main()
