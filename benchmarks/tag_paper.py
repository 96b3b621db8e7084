"""The paper preset on VOC 2007: a diagnosis of its policy on part of trainval, a reduced run from
trainval to test, and a timing at the published sizes.
"""

import random
import tempfile
from copy import deepcopy
from pathlib import Path
from statistics import fmean

import numpy as np
import timm
import torch
from harness import (
    create_argument_parser,
    format_percent,
    measure_seconds,
    print_header,
    print_row,
    read_splits,
    train_tagger,
)
from PIL import Image
from torchvision.transforms.v2 import RandomResizedCrop, functional

import foveate
from foveate.data.image import ImageLoader, read_upright_size
from foveate.engine.checkpoint import CheckpointStore
from foveate.engine.feature_extractor import FeatureExtractor, list_image_files
from foveate.engine.trainer import Trainer
from foveate.engine.training_data import select_readable_samples
from foveate.engine.training_loop import Stage
from foveate.metrics.tagging import compute_mean_ap, compute_pointing_hits, evaluate_tags
from foveate.nn import GridPolicy, terminal_recall
from foveate.ops.regions import compute_patch_masks
from foveate.tasks.tag.network import create_predictor
from foveate.tasks.tag.objective import TagObjective
from foveate.tasks.tag.probe import compute_probe_scores, fit_probe
from foveate.tasks.tag.settings import PRESETS, TagSettings

REDUCED_SETTINGS = {
    "backbone.sizes": [192],
    "views.mirror": "map",
    "attention": {"bins": 2, "width": 256},
    "training": {"epochs": 6, "batch_size": 32, "learning_rate": 1e-3, "validation_share": 0.05},
    "policy.learning_rate": 1e-3,
}
CROP_COUNT = 300

DIAGNOSIS_SETTINGS = TagSettings().with_overrides(
    PRESETS["paper"],
    REDUCED_SETTINGS,
    {
        "attention": {"bins": 1, "width": 128},
        "training": {"epochs": 10, "batch_size": 16, "learning_rate": 3e-3},
        "policy.learning_rate": 3e-3,
    },
)
DIAGNOSIS_IMAGE_COUNT, VALIDATION_IMAGE_COUNT, FOLD_COUNT = 1200, 400, 2
SAMPLED_IMAGE_COUNT, EPISODE_COUNT = 100, 4
VARIANTS = {
    "Gaussian": {},
    "Gaussian, rate / 10": {"policy.learning_rate": 3e-4},
    "Gaussian, rate / 10, std 0.22": {"policy.learning_rate": 3e-4, "policy.spread": 0.22},
    "Gaussian, untrained": {"policy.learning_rate": 0},
    "random": {"policy.kind": "random"},
    "grid": {"policy.kind": "grid"},
}


def split_fold(dataset, fold):
    """Return a training and a validation set. The validation sets of the folds are disjoint."""
    start, stop = fold * VALIDATION_IMAGE_COUNT, (fold + 1) * VALIDATION_IMAGE_COUNT
    samples = dataset.samples
    training = dataset.with_samples([*samples[:start], *samples[stop:]])
    return training, dataset.with_samples(samples[start:stop])


def train_network(settings, extractor, training):
    """Return the network after its last epoch, so that validation images select nothing."""
    objective = TagObjective(settings, extractor, training)
    with tempfile.TemporaryDirectory() as directory:
        trainer = Trainer(torch.device("cpu"), CheckpointStore(Path(directory)))
        trainer.run_stage(Stage("training", objective, settings.training, time_fraction=1.0))
    return objective.network


def measure_accuracy(network, extractor, validation):
    """Return the mAP and the pointing accuracy over all ten views."""
    outputs = create_predictor(extractor, network).compute_outputs(list_image_files(validation))
    classes, sizes = validation.classes, np.array([*map(read_upright_size, validation.paths)])
    points = outputs.points.numpy() * sizes[:, None]
    hits = compute_pointing_hits(classes, validation.samples, points)
    targets, thresholds = validation.to_tag_matrix(classes), np.full(len(classes), 0.5)
    evaluation = evaluate_tags(classes, outputs.scores.numpy(), targets, thresholds, hits)
    return {"mAP": evaluation.mean_ap, "pointing": evaluation.pointing}


def run_center_view(network, extractor, dataset):
    images = extractor.load_images(list_image_files(dataset))
    return network.run_head(network.crops[0], extractor(images, extractor.views[0]))


@torch.no_grad()
def measure_locations(network, extractor, validation):
    """Return statistics of the predicted locations, as fractions of the center view."""
    episode = run_center_view(network, extractor, validation)
    locations = episode.locations  # [B, T, 2]
    middle_squares = episode.regions[:, :, 4]  # The middle scale at ratio 1, [B, T, 4].
    return {
        "std over steps": locations.std(1).mean().item(),
        "std over images": locations.std(0).mean().item(),
        "near the border": ((locations - 0.5).abs() > 0.4).any(-1).float().mean().item(),
        "coverage": compute_patch_masks(middle_squares, 50, 50).any(1).float().mean().item(),
    }


@torch.no_grad()
def measure_reward_signal(network, extractor, training):
    """Return how much the sampled locations change the reward of a training image."""
    subset = training.with_samples(training.samples[:SAMPLED_IMAGE_COUNT])
    targets = torch.from_numpy(subset.to_tag_matrix(subset.classes))
    torch.manual_seed(0)
    episodes = [run_center_view(network.train(), extractor, subset) for _ in range(EPISODE_COUNT)]
    network.eval()
    rewards = torch.stack([terminal_recall(x.running_logits, targets).sum(1) for x in episodes])
    advantages = rewards[..., None] - torch.stack([x.baselines for x in episodes])
    variances = rewards.var(0)
    return {
        "reward varies": (variances > 0).float().mean().item(),
        "advantage due to locations": (variances.mean() / advantages.square().mean()).item(),
    }


def measure_network(network, extractor, training, validation):
    return (
        measure_accuracy(network, extractor, validation)
        | measure_locations(network, extractor, validation)
        | measure_reward_signal(network, extractor, training)
    )


def measure_substitutions(network, extractor, validation):
    """Return the accuracy of a Gaussian policy's network with other locations at prediction."""
    sampling_network, grid_network = deepcopy(network).train(), deepcopy(network)
    grid_network.heads[0].policy = GridPolicy(DIAGNOSIS_SETTINGS.attention.steps)
    torch.manual_seed(0)
    return {
        f"Gaussian, {name} at prediction": measure_accuracy(variant, extractor, validation)
        for name, variant in {"sampled": sampling_network, "grid": grid_network}.items()
    }


def measure_probe(extractor, training, validation):
    scores = compute_probe_scores(fit_probe(training, extractor), validation, extractor)
    return {"mAP": compute_mean_ap(scores, validation.to_tag_matrix(validation.classes))}


def diagnose_fold(extractor, dataset, fold):
    """Return the metrics of each table row, by the row's name."""
    training, validation = split_fold(dataset, fold)
    rows = {}
    for name, overrides in VARIANTS.items():
        settings = DIAGNOSIS_SETTINGS.with_overrides(overrides, {"training.seed": fold})
        network = train_network(settings, extractor, training)
        rows[name] = measure_network(network, extractor, training, validation)
        if not overrides:
            rows |= measure_substitutions(network, extractor, validation)
    return rows | {"probe on the max-pooled map": measure_probe(extractor, training, validation)}


def print_diagnosis(folds):
    """Print each metric's mean over `folds`, in percent, and the mAP of each fold."""
    columns = list(folds[0]["Gaussian"])
    print_header("locations", "mAP of each fold", *columns)
    for name, metrics in folds[0].items():
        fold_maps = ", ".join(format_percent(fold[name]["mAP"], 1) for fold in folds)
        means = {x: format_percent(fmean(fold[name][x] for fold in folds), 1) for x in metrics}
        print_row(name, fold_maps, *(means.get(column, "") for column in columns))


def select_diagnosis_samples(trainval):
    samples = random.Random(0).sample(trainval.samples, len(trainval))[:DIAGNOSIS_IMAGE_COUNT]
    return select_readable_samples(trainval.with_samples(samples))


def diagnose_policy(trainval):
    dataset, device = select_diagnosis_samples(trainval), torch.device("cpu")
    extractor = FeatureExtractor.from_settings(DIAGNOSIS_SETTINGS.backbone, ImageLoader(), device)
    print_diagnosis([diagnose_fold(extractor, dataset, fold) for fold in range(FOLD_COUNT)])


def evaluate_reduced(training, test, work_directory, policies):
    print_header("locations", "mAP", "11-point mAP", "pointing")
    for kind in policies:
        settings = REDUCED_SETTINGS | {"policy.kind": kind}
        model = train_tagger(
            training, work_directory / f"paper-{kind}", preset="paper", settings=settings
        )
        print_row(kind, *map(format_percent, model.evaluate(test).headline().values()))


def time_published(training, path):
    subset = training.with_samples(random.Random(0).sample(training.samples, 4))
    with tempfile.TemporaryDirectory() as directory:
        settings = {"training.epochs": 2}
        model = foveate.train("tag", subset, out=directory, preset="paper", settings=settings)
    backbone = timm.create_model("vgg16.tv_in1k", pretrained=True).features.eval()

    @torch.inference_mode()
    def encode_crops():
        image, crop = functional.to_image(Image.open(path)), RandomResizedCrop(224)
        for _ in range(CROP_COUNT // 10):
            crops = torch.stack([crop(image) for _ in range(10)]) / 255
            backbone(crops.contiguous(memory_format=torch.channels_last))

    tagger_seconds = measure_seconds(lambda: model.predict(path))
    crop_seconds = measure_seconds(encode_crops)
    print_header("one image", "seconds")
    print_row("paper preset: 512 and 640 px, ten views each", f"{tagger_seconds:.1f}")
    print_row(f"VGG16's convolutions on {CROP_COUNT} crops of 224 px", f"{crop_seconds:.1f}")


def main():
    parser = create_argument_parser(__doc__)
    parts = ["diagnosis", "gaussian", "random", "published"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    training, test = read_splits(arguments.data, "trainval", "test")
    if "diagnosis" in arguments.only:
        diagnose_policy(training)
    if policies := [part for part in arguments.only if part in ("gaussian", "random")]:
        evaluate_reduced(training, test, arguments.work, policies)
    if "published" in arguments.only:
        time_published(training, test.paths[0])


if __name__ == "__main__":
    main()
