"""A classifier of one tag, fitted to a few images by multiple-instance logistic regression.

    logit = max_j (patch_weights . patch_j) + global_weights . embedding + bias

Features are standardized and have unit length. benchmarks/tag_enroll.py names the classes on which
the constants were selected.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.nn.patch_clusters import ImageClusters

_POOLING_SCALE = 1.5  # Sharper pooling locks on to a wrong patch when there are few images.
_WEIGHT_DECAY = 3e-3
_ITERATION_COUNT = 15
_LABEL_NOISE = 0.2  # The probability that a negative image has the tag, which bounds its loss.
_GLOBAL_WEIGHT = 0.3  # Relative to the patches' weight.
_LOGIT_RANGE = 16.0  # From the median negative to the mean example.
_MIN_SCORE_RANGE = 0.01
_MAX_BOUNDARY_FRACTION = 0.7
_HALF_BOUNDARY_EXAMPLE_COUNT = 2


class TagExamples(NamedTuple):
    """The images that one tag is fitted to.

    Attributes:
        negatives: Images that are labeled as lacking the tag. There may be none.
        background: Unlabeled images, most of which lack the tag.
    """

    positives: ImageClusters
    negatives: ImageClusters
    background: ImageClusters


class FewShotTag(nn.Module):
    """Linear classifiers of one tag on an image's patches and on its embedding."""

    def __init__(self, patch_weights: Tensor, global_weights: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.patch_weights = nn.Buffer(patch_weights)
        self.global_weights = nn.Buffer(global_weights)
        self.bias = nn.Buffer(bias)

    def forward(self, patches: Tensor, embeddings: Tensor) -> Tensor:
        """Return logits [B, N] for `patches` [B, N, D]. An image's logit is their maximum."""
        global_logits = embeddings @ self.global_weights[:, None] + self.bias
        return (patches @ self.patch_weights[:, None])[..., 0] + global_logits

    def classify_clusters(self, clusters: ImageClusters) -> Tensor:
        """Return each image's logit, [B]."""
        return self(clusters.centroids, clusters.embeddings).amax(1)


def fit_few_shot_tag(examples: TagExamples) -> FewShotTag:
    """Return a classifier whose decision boundary is at a logit of 0."""
    positives, negatives, background = examples
    # The labeled negatives resemble the positives most, so they take up to half of the weight.
    negative_weight = min(negatives.image_count / positives.image_count, 1) / 2
    groups = [(background, 1 - negative_weight), (negatives, negative_weight)]
    groups = [(clusters, weight) for clusters, weight in groups if weight]
    negative_embedding = sum(weight * clusters.embeddings.mean(0) for clusters, weight in groups)
    global_direction = positives.embeddings.mean(0) - negative_embedding
    patch_weights = functional.normalize(_fit_patch_weights(positives, groups), dim=0)
    global_weights = _GLOBAL_WEIGHT * functional.normalize(global_direction, dim=0)

    tag = FewShotTag(patch_weights, global_weights, torch.zeros(()))
    negative_score = max(float(tag.classify_clusters(x).median()) for x, _ in groups)
    positive_score = float(tag.classify_clusters(positives).mean())
    score_range = max(positive_score - negative_score, _MIN_SCORE_RANGE)
    # New images score lower than the fitted examples, and much lower if those are few.
    count = positives.image_count
    fraction = _MAX_BOUNDARY_FRACTION * count / (count + _HALF_BOUNDARY_EXAMPLE_COUNT)
    boundary, scale = negative_score + fraction * score_range, _LOGIT_RANGE / score_range
    bias = torch.tensor(-scale * boundary)
    return FewShotTag(scale * patch_weights, scale * global_weights, bias)


def _fit_patch_weights(
    positives: ImageClusters, negative_groups: list[tuple[ImageClusters, float]]
) -> Tensor:
    """Return weights [D]. Each of `negative_groups` has its weight in the loss."""
    weights = torch.zeros(positives.centroids.shape[2], requires_grad=True)
    bias = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, bias], max_iter=_ITERATION_COUNT, line_search_fn="strong_wolfe"
    )

    def pool_logits(clusters: ImageClusters) -> Tensor:
        logits = _POOLING_SCALE * (clusters.centroids @ weights) + clusters.fractions.log()
        return logits.logsumexp(1) / _POOLING_SCALE + bias

    def compute_loss() -> Tensor:
        loss = functional.softplus(-pool_logits(positives)).mean()
        for clusters, weight in negative_groups:
            likelihoods = 1 - (1 - _LABEL_NOISE) * pool_logits(clusters).sigmoid()
            loss = loss - weight * likelihoods.log().mean()
        loss = loss + _WEIGHT_DECAY * weights.square().sum()
        weights.grad, bias.grad = torch.autograd.grad(loss, [weights, bias])
        return loss.detach()

    optimizer.step(compute_loss)
    return weights.detach()
