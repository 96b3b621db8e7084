"""Classes from a teacher's image-text similarities."""

import torch
from torch import Tensor
from torch.nn import functional

from foveate.data.dataset import UNKNOWN_TAG, Dataset
from foveate.errors import FoveateError
from foveate.tasks.classify.settings import ClassifyTeacherSettings
from foveate.tasks.teacher.rule import LabelingRule


class ClassifyLabelingRule(LabelingRule[ClassifyTeacherSettings]):
    def check_dataset(self, dataset: Dataset) -> None:
        if len(dataset.classes) < 2:
            remedy = "Name two or more classes, or use the tag task"
            raise FoveateError("--classes", "one class would label every image", remedy)
        if any(sample.boxes for sample in dataset.samples):
            cause = "has boxes, whereas the teacher labels whole images"
            raise FoveateError(dataset.source, cause, "Omit --unlabeled, or use the tag task")

    def compute_logits(self, similarities: Tensor) -> Tensor:
        logits = similarities.mean(1)
        return logits - logits.mean(1, keepdim=True)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The softmax omits the classes that the user's labels lack, to leave them unchanged."""
        log_probabilities = logits.masked_fill(targets == UNKNOWN_TAG, -1e4).log_softmax(1)
        return -log_probabilities[targets == 1].sum()

    def assign_targets(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        """Refine the classes by soft k-means on `embeddings`, with `logits` as the prior.

        A name matches its images only roughly, but those images resemble each other.
        """
        settings, probabilities = self.settings, logits.softmax(1)
        directions = functional.normalize(embeddings - embeddings.mean(0))
        for _ in range(settings.refinement_steps):
            sums = probabilities.T @ directions
            # The added 1 keeps a class without images from claiming another's cluster.
            prototypes = sums / (sums.norm(dim=1, keepdim=True) + 1)
            probabilities = (logits + settings.prototype_scale * directions @ prototypes.T).softmax(
                1
            )
        confidences, labels = probabilities.max(1)
        targets = functional.one_hot(labels, logits.shape[1])
        return torch.where(confidences[:, None] >= settings.min_probability, targets, UNKNOWN_TAG)
