"""The familiarity of an image with its predicted class, and the thresholds that reject it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from foveate.models.classifier import FamiliarityHead
from foveate.tasks.classify.exemplars import Exemplars
from foveate.tasks.classify.metric_cosines import MetricCosines
from foveate.tasks.classify.similarity_prior import estimate_thresholds

_REFERENCE_RECALL = 0.97
_MIN_THRESHOLD = 0.01
_HALF_WEIGHT_COUNT = 20
_OUTLIER_MARGIN = 0.15


@dataclass(frozen=True)
class RejectionRule:
    """Combines three tests in one familiarity, so that one threshold for each class decides.

    1. The similarity to the class's prototype, in the backbone's own embedding space. Its
       threshold comes from a prior, so it needs no second example.
    2. The cosine in the fitted metric, which separates similar classes better, but whose scale only
       held-out examples can show. It caps the similarity, with a weight that grows with their
          number.
    3. An image that is nearer to noise or to a blank image than to its class has familiarity 0,
       unless the class's exemplars are about as near to that outlier.

    Attributes:
        outliers: Unit-length embeddings of noise and blank images, [K, D].
        cohorts: Each class's cohort, [C].
        counts: Each class's number of examples, [C].
    """

    exemplars: Exemplars
    outliers: Tensor
    cohorts: Tensor
    counts: Tensor
    cosines: MetricCosines

    def compute_thresholds(self, recall: float) -> list[float]:
        if recall == 1:
            return [0.0] * len(self.cohorts)
        scaled_metric_thresholds = (
            self._compute_metric_thresholds(recall) * self.metric_cosine_scales
        )
        thresholds = self._compute_similarity_thresholds(recall)
        capped_thresholds = thresholds.minimum(scaled_metric_thresholds)
        thresholds = thresholds.where(self.metric_cosine_scales == 0, capped_thresholds)
        return thresholds.clamp(min=_MIN_THRESHOLD).tolist()

    @cached_property
    def metric_cosine_scales(self) -> Tensor:
        """Factors [C] that align the two tests' thresholds. 0 disables the metric's test."""
        thresholds = self._metric_weights * self._compute_metric_thresholds(_REFERENCE_RECALL)
        scales = self._compute_similarity_thresholds(_REFERENCE_RECALL) / thresholds
        return scales.where(thresholds >= _MIN_THRESHOLD, 0)

    def create_head(self) -> FamiliarityHead:
        prototypes = torch.empty(len(self.cohorts), self.outliers.shape[1])
        for class_mask in self._list_cohort_masks():
            prototypes[class_mask] = self.exemplars.select_classes(class_mask).compute_prototypes()
        # The maximum accepted cosine of each class's images with each outlier, [C, K].
        cosines = self.exemplars.embeddings @ self.outliers.T
        limits = cosines.new_full((len(self.cohorts), len(self.outliers)), -1)
        index = self.exemplars.labels[:, None].expand_as(cosines)
        limits = limits.scatter_reduce(0, index, cosines, "amax") + _OUTLIER_MARGIN
        return FamiliarityHead(prototypes, self.metric_cosine_scales, self.outliers, limits)

    @cached_property
    def _metric_weights(self) -> Tensor:
        held_out_counts = self.cosines.cohorts.bincount(minlength=int(self.cohorts.max()) + 1)
        squared_counts = held_out_counts[self.cohorts].square()
        return squared_counts / (squared_counts + _HALF_WEIGHT_COUNT**2)

    def _compute_metric_thresholds(self, recall: float) -> Tensor:
        cohorts, counts = self.cohorts.tolist(), self.counts.tolist()
        return torch.tensor(self.cosines.compute_thresholds(cohorts, counts, recall))

    def _compute_similarity_thresholds(self, recall: float) -> Tensor:
        thresholds = torch.empty(len(self.cohorts))
        for class_mask in self._list_cohort_masks():
            # The metric's test takes a part of the rejection rate, in proportion to its weight.
            metric_weight = float(self._metric_weights[class_mask][0])
            rejection_rate = (1 - recall) * (1 - metric_weight * recall / 2)
            exemplars = self.exemplars.select_classes(class_mask)
            thresholds[class_mask] = estimate_thresholds(exemplars, self.outliers, rejection_rate)
        return thresholds.clamp(min=_MIN_THRESHOLD)

    def _list_cohort_masks(self) -> list[Tensor]:
        return [self.cohorts == cohort for cohort in self.cohorts.unique()]
