"""Tags from a teacher's image-text similarities."""

import torch
from torch import Tensor
from torch.nn import functional

from foveate.data.dataset import UNKNOWN_TAG
from foveate.nn.tag_losses import compute_sigmoid_losses
from foveate.tasks.tag.settings import TagTeacherSettings
from foveate.tasks.teacher.rule import LabelingRule


class TagLabelingRule(LabelingRule[TagTeacherSettings]):
    def compute_logits(self, similarities: Tensor) -> Tensor:
        """Take a softmax over the tags and "none" in each region, and each tag's maximum.

        SigLIP's own sigmoids are far below 0.5, and one softmax would hide an image's second tag.
        """
        logits = functional.pad(similarities, (0, 1), value=self.settings.absent_logit)
        return logits.softmax(-1)[..., :-1].amax(1).logit(eps=1e-6)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return compute_sigmoid_losses(logits, targets).sum()

    def assign_targets(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        probabilities, settings = logits.sigmoid(), self.settings
        others = torch.where(probabilities < settings.max_negative_probability, 0, UNKNOWN_TAG)
        return torch.where(probabilities >= settings.min_probability, 1, others)
