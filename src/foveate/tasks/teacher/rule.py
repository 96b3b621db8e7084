"""What differs between tasks when a teacher labels images."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from foveate.data.dataset import Dataset
from foveate.tasks.teacher.settings import TeacherSettings


@dataclass(frozen=True)
class LabelingRule[Settings: TeacherSettings](ABC):
    """Converts image-text similarities to a task's labels.

    Targets are tag matrices [N, C], with the values 1, 0 and `UNKNOWN_TAG`.
    """

    settings: Settings

    def check_dataset(self, dataset: Dataset) -> None:  # noqa: B027
        """Raise if the teacher cannot add to the classes and labeled samples of `dataset`."""

    @abstractmethod
    def compute_logits(self, similarities: Tensor) -> Tensor:
        """Return logits [B, C] from SigLIP's logits [B, R, C] of the image and its regions."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of `targets`, summed over the images."""

    @abstractmethod
    def assign_targets(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        """Return the targets of all unlabeled images. Uncertain ones are `UNKNOWN_TAG`."""
