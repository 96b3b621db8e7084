"""Few-shot accuracy on CUB's novel classes after training on its base classes, with controls."""

from dataclasses import replace

import torch
from harness import (
    create_argument_parser,
    embed_whole_images,
    format_interval,
    format_percent,
    print_header,
    print_row,
)
from sklearn.metrics import roc_auc_score
from torch.nn import functional

import foveate
from foveate.data.read import read_dataset
from foveate.nn import CosineClassifier
from foveate.tasks.classify.episodes import QUERY_COUNT, EpisodeSampler, compute_accuracies
from foveate.tasks.classify.examples import encode_labels, list_classes, read_examples

SPLITS = {"base": (1, 3), "validation": (2,), "novel": (0,)}
EPISODES = {"50-way 1-shot": (50, 1), "50-way 5-shot": (50, 5), "5-way 1-shot": (5, 1)}
CONTROLS = {
    "the policy left untrained": {"policy.learning_rate": 0.0},
    "reward from training data": {"policy.reward_from": "training"},
    "no attention: the whole image": {"attention.reaches": []},
    "a fixed center crop of 0.75": {"attention": {"reaches": [], "fixed_window": 0.75}},
}
OCCLUDED_FRACTION = 0.15


def select_split(dataset, name):
    """Keep the classes whose number modulo 4 is one of the split's remainders."""
    classes = tuple(c for c in dataset.classes if int(c[:3]) % 4 in SPLITS[name])
    samples = (replace(s, splits=frozenset()) for s in dataset.samples if s.tags <= {*classes})
    return replace(dataset.with_samples(samples), classes=classes)


def take_per_class(examples, count):
    by_class = ([x for x in examples if x.class_name == name] for name in list_classes(examples))
    return [example for members in by_class for example in members[:count]]


def sample_episodes(labels, way, shot):
    return EpisodeSampler(labels, way, shot, QUERY_COUNT).sample_episodes(600, seed=0)


@torch.no_grad()
def compare_models(models, examples):
    labels, first_column = encode_labels(examples, list_classes(examples)), []
    episode_sets = [sample_episodes(labels, *shape) for shape in EPISODES.values()]

    def print_accuracies(name, embeddings):
        accuracies = [compute_accuracies(CosineClassifier(), embeddings, x) for x in episode_sets]
        first_column.append(accuracies[0])
        difference = format_interval(accuracies[0] - first_column[0], "+")
        print_row(name, *map(format_interval, accuracies), difference)

    print_header("", *EPISODES, "the first, paired against the default")
    for name, model in models:
        steps = model.extractor.embed_steps(examples)
        print_accuracies(name, model.network.metric(steps[:, -1]))
        if name == "default":
            print_accuracies("its glance alone", model.network.metric(steps[:, 0]))
            print_accuracies("nearest centroid on the backbone", embed_whole_images(examples))


@torch.no_grad()
def measure_rejection(model, dataset, examples):
    """Enroll half of the classes from five images each, in five episodes."""
    labels, baseline = encode_labels(examples, dataset.classes), embed_whole_images(examples)
    embeddings, rows = model.extractor.embed_examples(examples), []
    sampler = EpisodeSampler(labels, len(dataset.classes) // 2, 5, 1)
    for indices, episode_labels, count in sampler.sample_episodes(5, seed=0):
        support = indices[:count]
        paths = {examples[index].path for index in support}
        subset = dataset.with_samples(sample for sample in dataset.samples if sample.path in paths)
        enrolled = model.enroll(subset, replace=True)
        is_query = ~torch.isin(torch.arange(len(labels)), support)
        is_known = torch.isin(labels, labels[support])[is_query]
        outputs = enrolled.inference.classify_embeddings(embeddings[is_query])
        _, predicted, familiarity = (tensor.cpu() for tensor in outputs)
        rejected = (familiarity < torch.tensor([*enrolled.thresholds.values()])[predicted]).float()
        cosines = CosineClassifier(1.0)(
            baseline[support], episode_labels[:count], baseline[is_query]
        )
        aurocs = [roc_auc_score(is_known, scores) for scores in (familiarity, cosines.amax(1))]
        rows.append([*aurocs, rejected[is_known].mean(), rejected[~is_known].mean()])
    print_header("", "AUROC", "nearest centroid's", "known rejected", "unknown rejected")
    table = torch.tensor(rows)
    for name, row in (("mean", table.mean(0)), ("min", table.amin(0)), ("max", table.amax(0))):
        print_row(name, *(format_percent(value, 1) for value in row))


@torch.no_grad()
def measure_occlusion(model, examples):
    """Occlude the queries' most or least attended patches. The support stays intact."""
    examples, extractor, attention = (
        take_per_class(examples, 10),
        model.extractor,
        model.network.attention,
    )
    rollout = extractor.create_predictor(attention.rollout).compute_outputs(examples, "Embedding")
    occluded, read_example = {"most": [], "least": []}, extractor.create_reader()
    for example, maps in zip(examples, rollout.maps, strict=True):
        resized_image = extractor.resize_image(read_example(example))
        pixels = resized_image.pixels_by_size[extractor.size].permute(2, 0, 1)
        for name, scores in (("most", maps), ("least", -maps)):
            patches = (scores > scores.quantile(1 - OCCLUDED_FRACTION)).float()
            mask = functional.interpolate(patches[None], pixels.shape[1:])[0] > 0
            occluded[name].append(attention([pixels.masked_fill(mask, 124)]))
    intact = model.network.metric(extractor.embed_examples(examples))
    episodes = sample_episodes(encode_labels(examples, list_classes(examples)), 50, 1)
    baseline, shifted = compute_accuracies(CosineClassifier(), intact, episodes), []
    for episode in episodes:  # The occluded embeddings follow the intact ones.
        is_query = torch.arange(len(episode.indices)) >= episode.support_count
        shifted.append(episode._replace(indices=episode.indices + len(examples) * is_query))
    print_header("15% of patches occluded", "50-way 1-shot", "paired against none")
    for name, rows in occluded.items():
        embeddings = torch.cat([intact, model.network.metric(torch.cat(rows))])
        accuracies = compute_accuracies(CosineClassifier(), embeddings, shifted)
        difference = format_interval(accuracies - baseline, "+")
        print_row(f"the {name} attended", format_interval(accuracies), difference)


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--classes", choices=["validation", "novel"], default="novel")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--seed", type=int, default=0, help="of the training, not the episodes")
    parser.add_argument("--no-controls", action="store_true")
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.data)
    base, evaluated = select_split(dataset, "base"), select_split(dataset, arguments.classes)
    examples = read_examples(evaluated)

    def train_model(index, settings):
        directory = arguments.work / f"cub-{arguments.preset}-{arguments.seed}-{index}"
        options = {"preset": arguments.preset, "seed": arguments.seed, "settings": settings}
        return foveate.train("classify", base, out=directory, resume=True, **options)

    default = train_model(0, {})
    measure_rejection(default, evaluated, examples)
    runs = enumerate(({"default": {}} | ({} if arguments.no_controls else CONTROLS)).items())
    compare_models(((name, train_model(i, settings)) for i, (name, settings) in runs), examples)
    if not arguments.no_controls:
        measure_occlusion(default, examples)


if __name__ == "__main__":
    main()
