"""A linear map of embeddings that reduces within-class variance. It is not part of RAP."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_SHRINKAGE = 0.5
_CHUNK_SIZE = 2048  # The row count that bounds the size of temporary tensors.


class LinearMetric(nn.Module):
    """Normalizes, centers and whitens embeddings, and adds a learned linear correction."""

    center: Tensor
    whitening: Tensor

    def __init__(self, embedding_size: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(embedding_size))
        self.register_buffer("whitening", torch.eye(embedding_size))
        self.correction = nn.Parameter(torch.zeros(embedding_size, embedding_size))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return unit vectors, [B, D]."""
        outputs = embeddings.new_empty(embeddings.shape)
        for start in range(0, len(outputs), _CHUNK_SIZE):
            rows = slice(start, start + _CHUNK_SIZE)
            whitened_rows = (functional.normalize(embeddings[rows]) - self.center) @ self.whitening
            outputs[rows] = functional.normalize(whitened_rows + whitened_rows @ self.correction)
        return outputs

    @torch.no_grad()
    def fit_whitening(
        self, embeddings: Tensor, labels: Tensor, between_class_weight: float = 0.0
    ) -> None:
        """Fit `center` and `whitening`. With few examples, `whitening` approaches the identity.

        Args:
            between_class_weight: The weight of the between-class scatter. Like ridge regression,
                it damps the directions in which many classes vary, even with one example each.
        """
        labels = labels.unique(return_inverse=True)[1]
        class_means = compute_mean_directions(embeddings, labels)
        embedding_size = embeddings.shape[1]
        # Subtracting the full mean would map a single class to zero.
        self.center.copy_(class_means.mean(0) * (1 - 1 / len(class_means)))
        scatter = embeddings.new_zeros(embedding_size, embedding_size)
        chunks = zip(embeddings.split(_CHUNK_SIZE), labels.split(_CHUNK_SIZE), strict=True)
        for chunk, chunk_labels in chunks:
            residuals = functional.normalize(chunk) - class_means[chunk_labels]
            scatter += residuals.T @ residuals
        degrees_of_freedom = len(embeddings) - len(class_means)
        within_class_weight = (
            (1 - _MIN_SHRINKAGE) * degrees_of_freedom / (degrees_of_freedom + embedding_size / 4)
        )
        offsets, rank = class_means - class_means.mean(0), min(len(class_means) - 1, embedding_size)
        within_scatter = within_class_weight * _normalize_scatter(scatter, embedding_size)
        between_scatter = between_class_weight * _normalize_scatter(offsets.T @ offsets, rank)
        # The shrinkage is added first: LAPACK may not converge on many eigenvalues near zero.
        covariance = (within_scatter + between_scatter).cpu().double()
        covariance.diagonal().add_(1 - within_class_weight)
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        self.whitening.copy_((eigenvectors * eigenvalues.rsqrt()) @ eigenvectors.T)


def _normalize_scatter(scatter: Tensor, rank: int) -> Tensor:
    """Scale `scatter` to a trace of `rank`, which is a mean variance of one in each direction."""
    return scatter * rank / scatter.trace().clamp(min=1e-7)


def compute_mean_directions(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the mean of each class's L2-normalized embeddings, [C, D]."""
    class_counts = labels.bincount().unsqueeze(1)
    class_sums = embeddings.new_zeros(len(class_counts), embeddings.shape[1])
    chunks = zip(embeddings.split(_CHUNK_SIZE), labels.split(_CHUNK_SIZE), strict=True)
    for chunk, chunk_labels in chunks:
        class_sums.index_add_(0, chunk_labels, functional.normalize(chunk))
    return class_sums / class_counts.clamp(min=1)
