"""A compact summary of an image's features: spherical k-means of its patches."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

CLUSTER_COUNT = 16
_ITERATION_COUNT = 3


class ImageClusters(NamedTuple):
    """The features of B images, as unit vectors.

    Attributes:
        centroids: The centroids of each image's patches, [B, K, D].
        fractions: The fraction of the image's patches in each cluster, [B, K].
        embeddings: The image-level features, [B, D].
    """

    centroids: Tensor
    fractions: Tensor
    embeddings: Tensor

    @property
    def image_count(self) -> int:
        return len(self.embeddings)

    def select_images(self, mask: Tensor) -> Self:
        return type(self)._make(tensor[mask] for tensor in self)

    def to_dtype(self, dtype: torch.dtype) -> Self:
        return type(self)._make(tensor.to(dtype) for tensor in self)


def cluster_patches(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centroids [K, D] and fractions [K] of one image's unit-length `patches` [N, D].

    The initial centroids are farthest points, so that a small object gets a cluster of its own.
    """
    indices = [(patches @ patches.mean(0)).argmax()]
    max_cosines = torch.full_like(patches[:, 0], -1)
    while len(indices) < CLUSTER_COUNT:
        max_cosines = max_cosines.maximum(patches @ patches[indices[-1]])
        indices.append(max_cosines.argmin())
    centroids = patches[torch.stack(indices)]
    for _ in range(1 + _ITERATION_COUNT):
        assignments = functional.one_hot((patches @ centroids.T).argmax(1), CLUSTER_COUNT).float()
        fractions = assignments.mean(0)
        means = functional.normalize(assignments.T @ patches)
        centroids = means.where(fractions[:, None] > 0, centroids)
    return centroids, fractions


def sample_isotropic_clusters(image_count: int, channels: int) -> ImageClusters:
    """Return seeded random directions: a model of standardized features with no covariance."""
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(image_count, CLUSTER_COUNT + 1, channels, generator=generator)
    vectors = functional.normalize(vectors, dim=2)
    fractions = torch.full((image_count, CLUSTER_COUNT), 1 / CLUSTER_COUNT)
    return ImageClusters(vectors[:, 1:], fractions, vectors[:, 0])
