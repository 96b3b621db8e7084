"""Baselines for the tagger, tuned on training images only, and the cached features they share."""

import copy
import itertools
import math
import time
from operator import itemgetter

import numpy as np
import timm
import torch
from backbone_baseline import load_batches
from sklearn.model_selection import KFold
from torch import nn

from foveate.data.image import FileContents, ImageLoader
from foveate.data.splits import split_off_validation
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile
from foveate.engine.predictor import create_data_loader
from foveate.engine.settings import BackboneSettings
from foveate.metrics.tagging import compute_mean_ap
from foveate.nn import sigmoid_loss
from foveate.nn.layers import Standardizer, create_zero_linear
from foveate.tasks.tag.network import create_predictor

DEFAULT_IMAGE_SIZE = BackboneSettings().sizes[0]
BATCH_SIZE = 32


def create_extractor(image_size=DEFAULT_IMAGE_SIZE):
    """Return the default backbone in int8, which shares its cached features with the tagger."""
    settings = BackboneSettings(sizes=(image_size,), precision="int8")
    return FeatureExtractor.from_settings(settings, ImageLoader(), torch.device("cpu"))


def hash_files(dataset):
    """Return the images as `ImageFile`s, whose features are cached."""
    return [ImageFile(path, FileContents.from_file(path).digest) for path in dataset.paths]


def iterate_features(extractor, files):
    """Yield the feature maps [B, h, w, D] and the class tokens [B, D] of each batch."""
    for images in create_data_loader(extractor.load_image, files, BATCH_SIZE):
        output = extractor(images, extractor.views[0])
        yield output.feature_map.cpu(), output.embedding.cpu()


def compute_pooled_features(extractor, dataset):
    """Return the class token and the mean patch token of each image, [N, 2D]."""
    batches = iterate_features(extractor, hash_files(dataset))
    return torch.cat([torch.cat([tokens, maps.mean((1, 2))], 1) for maps, tokens in batches])


def predict_dataset(tagger, dataset):
    """Return a `TaggerOutput` with a row for each sample, from cached features."""
    return create_predictor(tagger.extractor, tagger.inference).compute_outputs(hash_files(dataset))


def get_targets(dataset):
    return dataset.to_tag_matrix(dataset.classes)


def fit_linear_probe(features, targets, fold_count=5):
    """Fit a logistic regression, selecting its penalty and standardization by cross-validation.

    Returns a function from features to scores, and the out-of-fold scores of the training images.
    """
    scores_by_options = {}
    for options in itertools.product([0.1, 1, 10, 100, 1000], [False, True]):
        scores_by_options[options] = scores = np.zeros(targets.shape)
        for training, held_out in KFold(fold_count, shuffle=True, random_state=0).split(targets):
            predict = _fit_logistic_regression(features[training], targets[training], *options)
            scores[held_out] = predict(features[held_out])
    best = max(scores_by_options, key=lambda key: compute_mean_ap(scores_by_options[key], targets))
    return _fit_logistic_regression(features, targets, *best), scores_by_options[best]


def _fit_logistic_regression(features, targets, penalty, standardize):
    mean, std = features.mean(0), features.std(0) if standardize else 1
    inputs, targets = (features - mean) / std, torch.from_numpy(targets)
    layer = create_zero_linear(features.shape[1], targets.shape[1])
    optimizer = torch.optim.LBFGS(
        layer.parameters(), max_iter=80, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss():
        optimizer.zero_grad()
        weight_decay = penalty / 2 * layer.weight.square().sum() / len(targets)
        loss = sigmoid_loss(layer(inputs), targets) + weight_decay
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return lambda queries: layer((queries - mean) / std).detach().double().sigmoid().numpy()


class CsraHead(nn.Module):
    """Class-specific residual attention: each class's mean logit plus its softmax-pooled logit.

    With a nonzero `token_scale`, a separate classifier of the class token replaces the mean logit.
    """

    def __init__(self, channels, class_count, residual_weight, token_scale=0):
        super().__init__()
        self.residual_weight, self.token_scale = residual_weight, token_scale
        self.patch_classifier = create_zero_linear(channels, class_count)
        self.token_classifier = create_zero_linear(channels, class_count)
        self.dropout = nn.Dropout(0.2)
        nn.init.constant_(self.token_classifier.bias, -3)

    def forward(self, feature_map, class_token):
        patch_logits = self.patch_classifier(feature_map.flatten(1, 2))
        logits = self.token_classifier(self.token_scale * self.dropout(class_token))
        if not self.token_scale:
            logits = logits + patch_logits.mean(1)
        return logits + self.residual_weight * (patch_logits.softmax(1) * patch_logits).sum(1)


def compute_csra_scores(extractor, training, test, epoch_count=6):
    """Return the test scores of plain CSRA and of CSRA with the class token.

    Each variant's hyperparameters and epoch are selected on the tagger's validation split.
    """
    torch.manual_seed(0)
    training, validation = split_off_validation(training, 0.1, 0)
    channels, class_count = extractor.get_backbone().channels, len(training.classes)
    variants = {
        "CSRA": [CsraHead(channels, class_count, weight) for weight in (0.3, 1, 3)],
        "CSRA with the class token": [CsraHead(channels, class_count, 1, s) for s in (0.25, 1)],
    }
    all_heads = nn.ModuleList(itertools.chain(*variants.values()))
    training_files, standardizers = hash_files(training), [Standardizer(channels) for _ in range(2)]
    first_batch = next(iterate_features(extractor, training_files[:BATCH_SIZE]))
    for standardizer, features in zip(standardizers, first_batch, strict=True):
        standardizer.fit(features)

    def iterate_logits(heads, files):
        for batch in iterate_features(extractor, files):
            inputs = [standardize(x) for standardize, x in zip(standardizers, batch, strict=True)]
            yield torch.stack([head(*inputs) for head in heads])  # [heads, B, C]

    @torch.no_grad()
    def compute_scores(heads, dataset):
        return torch.cat(list(iterate_logits(heads, hash_files(dataset))), dim=1).numpy()

    targets = torch.from_numpy(get_targets(training))
    snapshots = {head: [] for head in all_heads}
    optimizer = torch.optim.AdamW(all_heads.parameters(), weight_decay=0.05)
    step_count = epoch_count * math.ceil(len(training) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, step_count, pct_start=0.1)
    for _ in range(epoch_count):
        order = torch.randperm(len(training))
        batches = iterate_logits(all_heads.train(), [training_files[index] for index in order])
        for indices, head_logits in zip(order.split(BATCH_SIZE), batches, strict=True):
            sum(sigmoid_loss(logits, targets[indices]) for logits in head_logits).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        validation_scores = compute_scores(all_heads.eval(), validation)
        for head, scores in zip(all_heads, validation_scores, strict=True):
            mean_ap = compute_mean_ap(scores, get_targets(validation))
            snapshots[head].append((mean_ap, copy.deepcopy(head)))
    best_heads = [
        max((snapshot for head in heads for snapshot in snapshots[head]), key=itemgetter(0))[1]
        for heads in variants.values()
    ]
    return dict(zip(variants, compute_scores(best_heads, test), strict=True))


def estimate_resnet_epoch_seconds(dataset, step_count=8):
    """Extrapolate one epoch of fine-tuning ResNet-50 at 224 px from a few batches of 16."""
    network = timm.create_model("resnet50.a1_in1k", True, num_classes=len(dataset.classes))
    network = network.to(memory_format=torch.channels_last)
    optimizer, end_times = torch.optim.AdamW(network.parameters(), 1e-4), []
    image_batches = load_batches(dataset.paths[: 16 * (step_count + 1)])  # One step warms up.
    target_batches = torch.from_numpy(get_targets(dataset)).split(16)
    for images, targets in zip(image_batches, target_batches, strict=False):
        sigmoid_loss(network(images), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        end_times.append(time.perf_counter())
    return (end_times[-1] - end_times[0]) / (16 * step_count) * len(dataset)
