"""Known images accepted and unknown images rejected, with 1 and 5 shots of each class.

DATA holds cub, ucmerced and cifar100. Support images come from the training splits and queries from
the test splits. Of CUB, only the novel classes are used.
"""

import random
import tempfile
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from classify_pools import generate_outliers
from harness import create_argument_parser, format_percent, print_header, print_row

import foveate
from foveate.data.read import read_dataset

# For each dataset: its directory, and the sizes of a class's support pool and of its test sample.
DATASETS = {
    "CUB": ("cub", 7, 3),
    "UC Merced": ("ucmerced/Images", 10, 8),
    "CIFAR-100": ("cifar100", 7, 2),
}
DRAW_COUNT, OUTLIER_COUNT, OTHER_COUNT = 10, 20, 100


def sample_pools(root, name):
    """Return the dataset, each class's pool of support images, and the test images."""
    directory, *sizes = DATASETS[name]
    dataset, parts = read_dataset(root / directory), (defaultdict(list), defaultdict(list))
    for sample in dataset.samples:
        class_name = min(sample.tags)
        is_test = "test" in sample.splits if sample.splits else int(sample.path.stem[-2:]) >= 80
        if name != "CUB" or int(class_name[:3]) % 4 == 0:
            parts[is_test][class_name].append(replace(sample, splits=frozenset()))
    generator = random.Random(0)
    for _ in range(2):  # The first sample informed the design, so the second is evaluated.
        pools, tests = (
            [generator.sample(samples, size) for samples in part.values()]
            for part, size in zip(parts, sizes, strict=True)
        )
        for part, chosen in zip(parts, (pools, tests), strict=True):
            for samples, used in zip(part.values(), chosen, strict=True):
                samples[:] = [sample for sample in samples if sample not in used]
    return dataset, pools, [sample for samples in tests for sample in samples]


def write_outliers(directory):
    for kind, images in generate_outliers(OUTLIER_COUNT, seed=1).items():
        (directory / kind).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(images):
            image.save(directory / kind / f"{index}.png")
    samples = read_dataset(directory).samples
    return {kind: [s for s in samples if kind in s.tags] for kind in ("noise", "blank")}


def build_dataset(dataset, samples):
    classes = tuple(dict.fromkeys(min(sample.tags) for sample in samples))
    return replace(dataset.with_samples(samples), classes=classes)


def measure_rejection(model, dataset, known, unknown):
    """`evaluate` needs a known class, and matches classes by name, which two datasets may share."""
    renamed = [replace(sample, tags=frozenset({"(other)"})) for sample in unknown]
    return model.evaluate(build_dataset(dataset, [known[0], *renamed])).to_json()["unknown_refused"]


def evaluate_draw(arguments, dataset, pools, tests, others, shots, draw):
    generator = random.Random(draw)
    supports = [generator.sample(pool, shots) for pool in pools]
    options = {"preset": arguments.preset, "settings": {"backbone.precision": arguments.precision}}
    with tempfile.TemporaryDirectory() as directory:
        support = build_dataset(dataset, [sample for samples in supports for sample in samples])
        model = foveate.train("classify", support, out=directory, **options)
    metrics = model.evaluate(build_dataset(dataset, tests)).to_json()
    row = {"accuracy": metrics["accuracy"], "known accepted": 1 - metrics["known_refused"]}
    row |= {name: measure_rejection(model, dataset, tests, x) for name, x in others.items()}

    # Train on half of the classes, and then enroll the other half.
    generator.shuffle(supports)
    halves = [build_dataset(dataset, [s for part in supports[k::2] for s in part]) for k in (0, 1)]
    with tempfile.TemporaryDirectory() as directory:
        model = foveate.train("classify", halves[0], out=directory, **options)
    row["held-out classes"] = model.evaluate(build_dataset(dataset, tests)).to_json()[
        "unknown_refused"
    ]
    model = model.enroll(halves[1])
    metrics = model.evaluate(build_dataset(dataset, tests)).to_json()
    row["enrolled: known accepted"] = 1 - metrics["known_refused"]
    for name, samples in others.items():
        row[f"enrolled: {name}"] = measure_rejection(model, dataset, tests, samples)
    return row


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--precision", default="int8")
    arguments = parser.parse_args()
    sampled = {name: sample_pools(arguments.data, name) for name in DATASETS}
    outliers = write_outliers(arguments.work / "outliers")
    for name, (dataset, pools, tests) in sampled.items():
        others = outliers | {
            other: random.Random(0).sample(images, OTHER_COUNT)
            for other, (_, _, images) in sampled.items()
            if other != name
        }
        for shots in (1, 5):
            rows = [
                evaluate_draw(arguments, dataset, pools, tests, others, shots, draw)
                for draw in range(DRAW_COUNT)
            ]
            print_header(f"{name}, {shots}-shot", "mean", "worst draw")
            for key in rows[0]:
                values = [row[key] for row in rows]
                print_row(key, format_percent(fmean(values), 1), format_percent(min(values), 1))


if __name__ == "__main__":
    main()
