"""One enrolled tag: its weights, and the held-out scores that its threshold is refitted on."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveate.metrics.thresholds import ThresholdTarget, fit_threshold
from foveate.nn.few_shot_tag import FewShotTag, TagExamples, fit_few_shot_tag

DEFAULT_THRESHOLD = 0.5
"""The decision boundary of `fit_few_shot_tag`. The best F1 on a few examples is less accurate."""

_FOLD_COUNT = 5


class EnrolledTag(NamedTuple):
    """The arguments of a `FewShotTag`, and the held-out scores of the images it was fitted to.

    Both score tensors are empty for a tag with one example, which cannot be held out.
    """

    patch_weights: Tensor
    global_weights: Tensor
    bias: Tensor
    positive_scores: Tensor
    negative_scores: Tensor

    @classmethod
    def fit(cls, examples: TagExamples, validate_on_background: bool) -> Self:
        """`validate_on_background` counts the background among the held-out negatives."""
        positives, negatives, background = _cross_validate(examples)
        negatives = torch.cat([negatives, background]) if validate_on_background else negatives
        weights = fit_few_shot_tag(examples).state_dict()
        return cls(**weights, positive_scores=positives, negative_scores=negatives)

    def create_classifier(self) -> FewShotTag:
        return FewShotTag(self.patch_weights, self.global_weights, self.bias)

    def fit_threshold(self, target: ThresholdTarget) -> tuple[float, bool]:
        """Return the threshold for `target`, and whether the held-out scores meet `target`."""
        if target == ThresholdTarget():
            return DEFAULT_THRESHOLD, True
        positive_count, negative_count = len(self.positive_scores), len(self.negative_scores)
        if not positive_count or (target.precision is not None and not negative_count):
            return DEFAULT_THRESHOLD, False
        scores = torch.cat([self.positive_scores, self.negative_scores]).numpy()
        is_positive = (torch.arange(len(scores)) < positive_count).numpy()
        threshold = fit_threshold(scores, is_positive, target)
        kept_labels = is_positive[scores >= threshold]
        return threshold, target.is_met(kept_labels.sum() / positive_count, kept_labels.mean())


def _cross_validate(examples: TagExamples) -> list[Tensor]:
    """Return the held-out scores of each field of `examples`, or none if it has one positive."""
    fold_count = min(_FOLD_COUNT, examples.positives.image_count)
    if fold_count == 1:
        return [torch.zeros(0, dtype=torch.float64) for _ in examples]
    scores = [torch.zeros(x.image_count, dtype=torch.float64) for x in examples]
    for fold in range(fold_count):
        masks = [torch.arange(x.image_count) % fold_count == fold for x in examples]
        training = [x.select_images(~mask) for x, mask in zip(examples, masks, strict=True)]
        tag = fit_few_shot_tag(TagExamples(*training))
        for clusters, mask, group_scores in zip(examples, masks, scores, strict=True):
            group_scores[mask] = tag.classify_clusters(clusters)[mask].double().sigmoid()
    return scores
