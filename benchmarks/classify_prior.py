"""Fit the prior of the classifier's rejection thresholds, and check it on held-out domains.

DATA holds cub, ucmerced, cifar100, miniimagenet, voc07 and gtsdb. No test split is read, nor any
novel class of CUB. The printed parameters are PRIOR in tasks/classify/similarity_prior.py.
"""

import random
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import torch
from classify_pools import load_many_class_pool, load_pools
from harness import (
    create_argument_parser,
    create_classifier_extractor,
    format_percent,
    print_header,
    print_row,
)
from torch.nn import functional

from foveate.tasks.classify.exemplars import Exemplars
from foveate.tasks.classify.settings import PRESETS
from foveate.tasks.classify.similarity_prior import (
    CohortStatistics,
    Prior,
    compute_statistics,
    predict_quantiles,
    transform_similarities,
)

BACKBONES = {
    "default": {"backbone.precision": "int8"},
    "fast": PRESETS["fast"] | {"backbone.precision": "int8"},
    "resnet18": {"backbone.name": "resnet18", "backbone.sizes": [128], "attention.glance_size": 64},
}
CLASS_COUNTS, SHOTS = (1, 2, 3, 5, 10, 20, 100), (1, 1, 1, 2, 3, 5, 8, 20)
EPISODE_COUNT, QUERY_COUNT = 100, 20
EXCESS_WEIGHT, TEMPERATURE = 0.3, 0.01
RATES = torch.tensor([0.01, 0.03, 0.1, 0.5])


class Episode(NamedTuple):
    """`values` are of known queries, and `statistics` has a row for each one's predicted class."""

    backbone: str
    domain: str
    class_count: int
    shots: int
    statistics: CohortStatistics
    values: torch.Tensor


@torch.no_grad()
def embed_pools(arguments, backbone):
    """Return the outliers' embeddings, and for each pool its domain, embeddings and labels."""
    path = arguments.work / f"prior-{backbone}.pt"
    if not path.exists():
        extractor, pools = create_classifier_extractor(BACKBONES[backbone]), []
        sources = list(load_pools(arguments.data, arguments.bccd))
        if backbone == "default":
            sources.append(("cifar100", *load_many_class_pool(arguments.data)))
        for domain, images, labels in sources:
            batches = map(extractor.get_pixels, batched(map(extractor.load_image, images), 8))
            embeddings = torch.cat([*map(extractor.network.attention, batches)])
            pools.append((domain, functional.normalize(embeddings), torch.tensor(labels)))
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save((extractor.embed_outliers(), pools), path)
    return torch.load(path)


@torch.no_grad()
def sample_episode(embeddings, labels, outliers, generator):
    counts = labels.bincount()
    class_count = generator.choice([count for count in CLASS_COUNTS if count <= len(counts)])
    shots = generator.choice([shots for shots in SHOTS if shots < counts.min()])
    support_rows, query_rows = [], []
    for label in generator.sample(range(len(counts)), class_count):
        rows = (labels == label).nonzero()[:, 0].tolist()
        generator.shuffle(rows)
        support_rows += rows[:shots]
        query_rows += rows[shots:]
    support = embeddings[support_rows]
    queries = embeddings[generator.choices(query_rows, k=QUERY_COUNT)]
    support_labels = torch.arange(class_count).repeat_interleave(shots)
    exemplars = Exemplars(support, support_labels, torch.arange(len(support)))
    # The metric's centering, without its whitening, which would take most of the time.
    means = exemplars.compute_class_sums() / shots
    center = means.mean(0)
    predicted = ((queries - center) @ functional.normalize(means - center).T).argmax(1)
    statistics = compute_statistics(exemplars, outliers, RATES)
    values = transform_similarities((queries * exemplars.compute_prototypes()[predicted]).sum(1))
    return class_count, shots, CohortStatistics(*(x[predicted] for x in statistics)), values


def fit_prior(episodes):
    """Minimize the quantile loss at RATES, and the excess rejections in each kind of episode.

    The quantile loss alone is calibrated on average, but rejects too much in some domains.
    """
    keys = [(e.backbone == "resnet18", e.domain, e.shots == 1, e.class_count > 5) for e in episodes]
    indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    groups = torch.tensor([indices[key] for key in keys]).repeat_interleave(QUERY_COUNT)
    statistics = CohortStatistics(
        *map(torch.cat, zip(*(e.statistics for e in episodes), strict=True))
    )
    values = torch.cat([episode.values for episode in episodes])[:, None]
    least_squares = torch.linalg.lstsq(statistics.covariates, values, driver="gelsd").solution[:, 0]
    initial = least_squares, [1.0, 1.0], [-1.5, -1.5], [-2.0, 0.8, 0.0, 0.0, 0.0], 2.0
    parameters = [torch.as_tensor(value).clone().requires_grad_() for value in initial]
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, line_search_fn="strong_wolfe")

    def build_prior():
        coefficients, pseudocounts, stds, std_coefficients, variance_pseudocount = parameters
        return Prior(
            coefficients,
            pseudocounts.exp(),
            stds.exp(),
            std_coefficients,
            variance_pseudocount.exp(),
        )

    def compute_loss():
        optimizer.zero_grad()
        errors = values - predict_quantiles(statistics, RATES, build_prior())
        # Dividing by the normal density gives each rate the same weight.
        losses = (errors * RATES).maximum(errors * (RATES - 1))
        loss = (losses * (torch.special.ndtri(RATES).square() / 2).exp()).mean()
        rejected = (-errors / TEMPERATURE).sigmoid()
        group_rates = torch.zeros(len(indices), len(RATES)).index_add(0, groups, rejected)
        excess = (group_rates / groups.bincount()[:, None] - RATES).relu()
        loss = loss + EXCESS_WEIGHT * (excess.square() / (RATES * (1 - RATES))).mean()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return Prior(*(parameter.detach() for parameter in build_prior()))


def print_acceptance(name, episodes, prior):
    """Known images accepted at a target of 97%: the mean, and the 5th percentile of episodes."""
    cells = []
    for few_classes in (True, False):
        for one_shot in (True, False):
            accepted = [
                (e.values >= predict_quantiles(e.statistics, RATES, prior)[:, 1]).float().mean()
                for e in episodes
                if (e.class_count <= 5, e.shots == 1) == (few_classes, one_shot)
            ]
            rates = torch.tensor(accepted)
            cells.append(
                f"{format_percent(rates.mean(), 0)} ({format_percent(rates.quantile(0.05), 0)})"
                if accepted
                else ""
            )
    print_row(name, *cells)


def sample_episodes(arguments):
    generator, episodes = random.Random(0), []
    for backbone in BACKBONES:
        outliers, pools = embed_pools(arguments, backbone)
        for domain, *pool in pools:
            sampled = (sample_episode(*pool, outliers, generator) for _ in range(EPISODE_COUNT))
            episodes += [Episode(backbone, domain, *fields) for fields in sampled]
    return episodes


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--bccd", type=Path, required=True, help="BCCD's directory")
    episodes = sample_episodes(parser.parse_args())
    print(fit_prior(episodes))
    print_header(
        "held out", "1-5 classes, 1 shot", "2-20 shots", "10+ classes, 1 shot", "2-20 shots"
    )
    for field in ("domain", "backbone"):
        for name in dict.fromkeys(getattr(episode, field) for episode in episodes):
            prior = fit_prior([e for e in episodes if getattr(e, field) != name])
            print_acceptance(name, [e for e in episodes if getattr(e, field) == name], prior)


if __name__ == "__main__":
    main()
