"""Per-patch class logits (a class activation map). RARL does not use them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from foveate.nn.layers import Standardizer, create_zero_linear
from foveate.ops.regions import (
    compute_bounding_boxes,
    compute_patch_masks,
    flood_fill,
    get_patch_centers,
)

# The global classifier overfits easily, so its input is scaled down and the patches dominate.
_GLOBAL_FEATURE_SCALE = 0.25
_LOG_SUM_OFFSET = 6.0  # About the log of the patch count, so that zero logits pool to about zero.
_BLUR_SIGMA = 0.6  # In patches.
_MASK_THRESHOLD = 0.4  # 0 is the mean logit of the map, and 1 is the peak logit.


@dataclass(frozen=True)
class Evidence:
    """The class logits that an `EvidenceMap` outputs.

    Attributes:
        whole: The image-level logits, [B, C].
        cells: The logits of each of the N patches, [B, N, C].
        height: The height H of the feature map.
        width: The width W of the feature map.
    """

    whole: Tensor
    cells: Tensor
    height: int
    width: int

    @cached_property
    def centres(self) -> Tensor:
        """The center of each patch, [N, 2]."""
        return get_patch_centers(self.height, self.width, self.cells.device)

    @cached_property
    def max_logits(self) -> Tensor:
        """Each class's highest patch logit, detached, [B, C]."""
        return self.cells.detach().amax(1)

    @cached_property
    def relative_weights(self) -> Tensor:
        """exp(logit - max_logits), clamped against underflow, [B, N, C]."""
        return (self.cells - self.max_logits[:, None]).clamp(min=-40).exp()

    @cached_property
    def spatial_softmax(self) -> Tensor:
        """The softmax of each class over the patches, [B, N, C]."""
        return self.relative_weights / self.relative_weights.sum(1, keepdim=True)

    def pool_regions(self, boxes: Tensor) -> Tensor:
        """Return log(sum(exp(logit)) / sqrt(area)) in each of `boxes` [B, K, 4], as [B, K, C].

        A mean would favor the smallest box around the maximum, and a sum the largest box. The
        square root favors the box that fits the high logits.
        """
        masks = compute_patch_masks(boxes, self.height, self.width).to(self.cells.dtype)
        sqrt_areas = (masks.sum(-1, keepdim=True) * masks.shape[-1]).sqrt()
        return (masks @ self.relative_weights / sqrt_areas).log() + self.max_logits[:, None]

    def pool_globally(self) -> Tensor:
        """Return softmax-pooled logits, [B, C]. Their loss also trains the unvisited patches."""
        return self.whole + (self.spatial_softmax * self.cells).sum(1)

    def locate(self, regions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return a box [B, C, 4] and a point [B, C, 2] for each class, from its region [B, C, 4].

        The point is the region's patch with the highest logit. A glimpse is often smaller than
        its object, so the box bounds the connected component of high logits around the point.
        By default the region is the whole map.
        """
        logit_maps = self.cells.mT.unflatten(-1, (self.height, self.width))  # [B, C, H, W]
        # An isolated high logit often lies on an object's edge. Blurring favors the center.
        vertical_blur = _make_blur_matrix(self.height, logit_maps)
        horizontal_blur = _make_blur_matrix(self.width, logit_maps)
        logit_maps = vertical_blur @ logit_maps @ horizontal_blur.T
        logits = logit_maps.flatten(-2)
        region_logits = logits
        if regions is not None:
            is_outside = ~compute_patch_masks(regions, self.height, self.width)
            region_logits = logits.masked_fill(is_outside, -torch.inf)
        peak_logits, peak_indices = region_logits.max(-1, keepdim=True)
        thresholds = torch.lerp(logits.mean(-1, keepdim=True), peak_logits, _MASK_THRESHOLD)
        seeds = torch.zeros_like(logits).scatter(-1, peak_indices, 1).view_as(logit_maps)
        foreground_mask = logit_maps >= torch.minimum(peak_logits, thresholds)[..., None]
        components = flood_fill(seeds, foreground_mask)
        return compute_bounding_boxes(components), self.centres[peak_indices[..., 0]]


class EvidenceMap(nn.Module):
    """Linear classifiers on the whole image and on each patch.

    Args:
        hidden_width: The hidden size of an MLP parallel to the patch classifier. 0 disables it.
    """

    def __init__(
        self, channels: int, classes: int, hidden_width: int = 0, dropout: float = 0.2
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.global_classifier = create_zero_linear(2 * channels, classes)
        self.patch_classifier = create_zero_linear(channels, classes)
        self.patch_mlp = None
        if hidden_width:
            self.patch_mlp = nn.Sequential(
                nn.Linear(channels, hidden_width),
                nn.GELU(),
                create_zero_linear(hidden_width, classes),
            )

    def forward(self, feature_map: Tensor, global_features: Tensor) -> Evidence:
        """Classify a standardized `feature_map` [B, H, W, D] and `global_features` [B, D]."""
        _, height, width, _ = feature_map.shape
        patches = feature_map.flatten(1, 2)
        pooled_features = torch.cat([global_features, patches.mean(1)], dim=-1)
        classifier_inputs = _GLOBAL_FEATURE_SCALE * pooled_features
        patch_logits = self.patch_classifier(patches)
        if self.patch_mlp is not None:
            patch_logits = patch_logits + self.patch_mlp(patches)
        global_logits = self.global_classifier(self.dropout(classifier_inputs))
        return Evidence(global_logits, patch_logits, height, width)


class EvidenceHead(nn.Module):
    """An `EvidenceMap` on a backbone's raw features, optionally cross-fitted.

    Args:
        fold_count: The number F of classifiers. Classifier f is trained without the images of fold
            f, so every training image has held-out logits. A new image gets the mean of all F.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        hidden_width: int = 0,
        dropout: float = 0.2,
        fold_count: int = 1,
    ) -> None:
        super().__init__()
        self.fold_count = fold_count
        self.patch_standardizer = Standardizer(channels)
        self.global_standardizer = Standardizer(channels)
        self.evidence = EvidenceMap(channels, fold_count * classes, hidden_width, dropout)

    @torch.no_grad()
    def fit_statistics(
        self, feature_map: Tensor, global_features: Tensor, class_frequencies: Tensor
    ) -> None:
        """Fit the standardizers to a batch, and the global bias to `class_frequencies`."""
        self.patch_standardizer.fit(feature_map)
        self.global_standardizer.fit(global_features)
        biases = class_frequencies.logit(eps=1e-4).repeat(self.fold_count)
        self.evidence.global_classifier.bias.copy_(biases)

    def forward(
        self, feature_map: Tensor, global_features: Tensor, folds: Tensor | None = None
    ) -> Evidence:
        """Return the evidence for C classes. Pass `folds` [B] for training images."""
        evidence = self.classify_by_fold(feature_map, global_features)
        if self.fold_count == 1:
            return evidence
        whole, cells = (
            _mix_folds(x, self.fold_count, folds) for x in (evidence.whole, evidence.cells)
        )
        return Evidence(whole, cells, evidence.height, evidence.width)

    def classify_by_fold(self, feature_map: Tensor, global_features: Tensor) -> Evidence:
        """Return the evidence of every fold's classifier, as F * C classes."""
        patches = self.patch_standardizer(feature_map)
        return self.evidence(patches, self.global_standardizer(global_features))


class PatchHead(nn.Module):
    """A linear classifier of a backbone's raw patch features, cross-fitted as `EvidenceHead` is."""

    def __init__(self, channels: int, classes: int, fold_count: int) -> None:
        super().__init__()
        self.fold_count, self.standardizer = fold_count, Standardizer(channels)
        self.classifier = create_zero_linear(channels, fold_count * classes)

    def initialize_from(self, head: EvidenceHead) -> None:
        self.standardizer.load_state_dict(head.patch_standardizer.state_dict())
        self.classifier.load_state_dict(head.evidence.patch_classifier.state_dict())

    def forward(self, patches: Tensor, folds: Tensor | None = None) -> Tensor:
        """Return logits [B, N, C] for `patches` [B, N, D]."""
        return _mix_folds(self.classify_by_fold(patches), self.fold_count, folds)

    def classify_by_fold(self, patches: Tensor) -> Tensor:
        return self.classifier(self.standardizer(patches))

    @staticmethod
    def pool_patches(logits: Tensor) -> Tensor:
        """Return the log-sum-exp of `logits` [B, N, C] over the patches, [B, C].

        Under a maximum or a softmax, a rare class locks on to a wrong patch early in training.
        """
        return logits.logsumexp(1) - _LOG_SUM_OFFSET


def _mix_folds(logits: Tensor, fold_count: int, folds: Tensor | None) -> Tensor:
    """Reduce `logits` [B, ..., F * C] to each image's entry of `folds`, or else to the mean."""
    logits = logits.unflatten(-1, (fold_count, -1))
    if folds is None:
        return logits.mean(-2)
    return logits.movedim(-2, 1)[torch.arange(len(folds), device=folds.device), folds]


def _make_blur_matrix(size: int, reference: Tensor) -> Tensor:
    """Return a 1-D Gaussian blur, [size, size], with the dtype and device of `reference`."""
    positions = torch.arange(size, dtype=reference.dtype, device=reference.device)
    return (-0.5 * ((positions[:, None] - positions) / _BLUR_SIGMA) ** 2).softmax(-1)
