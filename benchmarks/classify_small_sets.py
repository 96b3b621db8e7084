"""A few images of each class and no other data, against two baselines on the same backbone.

DATA is UC Merced's Images directory, or CIFAR-100 with its train and test directories.
"""

import random
import tempfile
from collections import defaultdict
from dataclasses import replace

import torch
from harness import (
    create_argument_parser,
    embed_whole_images,
    format_percent,
    print_header,
    print_row,
)
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from torch.nn import functional

import foveate
from foveate.data.read import read_dataset
from foveate.nn import CosineClassifier
from foveate.tasks.classify.examples import encode_labels, read_examples

SHOTS, DRAW_COUNT = (1, 5, 20), 10
INVERSE_PENALTIES = [1, 10, 100, 1000, 10_000]
T_95 = 2.262  # Student's t for ten draws.


def sample_by_class(dataset, counts):
    """Return each class's pool of training images, and its test images."""
    splits = defaultdict(list), defaultdict(list)
    for sample in dataset.samples:
        is_test = "test" in sample.splits if sample.splits else int(sample.path.stem[-2:]) >= 80
        splits[is_test][min(sample.tags)].append(replace(sample, splits=frozenset()))
    return [
        [random.Random(0).sample(samples, count) for samples in split.values()]
        for split, count in zip(splits, counts, strict=True)
    ]


def predict_baselines(support, labels, queries, shots):
    """Return the predictions of nearest centroid, and of cross-validated logistic regression."""
    support, queries = functional.normalize(support), functional.normalize(queries)
    centroid = CosineClassifier()(support, labels, queries).argmax(1)
    regression = LogisticRegressionCV(Cs=INVERSE_PENALTIES, cv=3, max_iter=200)
    if shots == 1:  # That leaves nothing to hold out, and a weak penalty then performs best.
        regression = LogisticRegression(C=100, max_iter=200)
    return centroid, torch.from_numpy(regression.fit(support, labels).predict(queries))


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--pool", type=int, default=40, help="images of a class to draw from")
    parser.add_argument("--test-count", type=int, default=20, help="test images of a class")
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.data)
    pools, test_samples = sample_by_class(dataset, (arguments.pool, arguments.test_count))
    test = dataset.with_samples(sample for samples in test_samples for sample in samples)
    queries = read_examples(test)
    query_embeddings, labels = embed_whole_images(queries), encode_labels(queries, dataset.classes)
    print_header("images per class", "Foveate", "nearest centroid", "logistic regression", "gain")
    for shots in SHOTS:
        rows = []
        for draw in range(DRAW_COUNT):
            generator = random.Random(draw)
            training = dataset.with_samples(
                s for pool in pools for s in generator.sample(pool, shots)
            )
            with tempfile.TemporaryDirectory() as directory:
                model = foveate.train("classify", training, out=directory)
            support = read_examples(training)
            predictions = predict_baselines(
                embed_whole_images(support),
                encode_labels(support, dataset.classes),
                query_embeddings,
                shots,
            )
            accuracy = model.evaluate(test).headline()["accuracy"]
            rows.append(
                [accuracy, *((predicted == labels).float().mean() for predicted in predictions)]
            )
        table = torch.tensor(rows)
        gain = 100 * (table[:, 0] - table[:, 1 + table[:, 1:].mean(0).argmax()])
        paired = f"{gain.mean():+.1f} ± {T_95 * gain.std() / DRAW_COUNT**0.5:.1f}"
        print_row(shots, *(format_percent(mean, 1) for mean in table.mean(0)), paired)


if __name__ == "__main__":
    main()
