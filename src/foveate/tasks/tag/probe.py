"""A linear probe on the backbone's embeddings: the baseline in a tagger's report."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foveate.data.dataset import UNKNOWN_TAG, Dataset
from foveate.engine.feature_extractor import FeatureExtractor, list_image_files
from foveate.engine.predictor import create_data_loader

_MAX_IMAGE_COUNT = 2000
_PENALTIES = torch.logspace(-3, 1, 9)


def fit_probe(training: Dataset, extractor: FeatureExtractor) -> Tensor:
    """Return ridge weights [D + 1, C], with the penalty from generalized cross-validation."""
    subset = training.with_samples(training.samples[:: math.ceil(len(training) / _MAX_IMAGE_COUNT)])
    labels = torch.from_numpy(subset.to_tag_matrix(training.classes))
    frequencies = (labels == 1).sum(0) / (labels != UNKNOWN_TAG).sum(0).clamp(min=1)
    targets = torch.where(labels == UNKNOWN_TAG, frequencies, labels)
    u, singular_values, vh = torch.linalg.svd(_embed_images(subset, extractor), full_matrices=False)
    projections, eigenvalues = u.T @ targets, singular_values[:, None] ** 2

    def compute_error(penalty: Tensor) -> float:
        shrinkage = eigenvalues / (eigenvalues + penalty)
        residual = targets - u @ (shrinkage * projections)
        return float(residual.norm() / (len(targets) - shrinkage.sum()))

    penalty = min(_PENALTIES, key=compute_error)
    return vh.T @ (singular_values[:, None] / (eigenvalues + penalty) * projections)


def compute_probe_scores(
    weights: Tensor, dataset: Dataset, extractor: FeatureExtractor
) -> NDArray[np.float32]:
    return (_embed_images(dataset, extractor) @ weights).numpy()


def _embed_images(dataset: Dataset, extractor: FeatureExtractor) -> Tensor:
    """Return unit-length embeddings, with a constant 1 for the bias."""
    batches = create_data_loader(extractor.load_image, list_image_files(dataset), batch_size=32)
    embeddings = [
        torch.stack([x["embedding"] for x in extractor.extract_features(batch, extractor.views[0])])
        for batch in batches
    ]
    unit_embeddings = functional.normalize(torch.cat(embeddings).float().cpu())
    return functional.pad(unit_embeddings, (0, 1), value=1)
