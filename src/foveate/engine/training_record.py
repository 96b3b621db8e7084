"""The training progress, history and image hashes that a model of any task stores."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from pydantic import BaseModel

from foveate.data.image_hash_index import ImageHashIndex
from foveate.engine.checkpoint import TensorGroups
from foveate.tables import Metrics

_INDEX_GROUPS = {"image_index": "training_images", "user_labeled_index": "user_labeled_images"}


class EpochCount(NamedTuple):
    """A stage's epoch counts. `completed` is fractional if the time limit interrupted an epoch."""

    completed: float
    planned: int


class TrainingProgress(BaseModel):
    """The completed part of the planned training. `--resume` continues incomplete training.

    Attributes:
        stages: The epoch counts by stage name, in execution order.
        images_omitted: Whether the time limit left training images out of any stage.
        search_truncated: Whether the time limit ended a hyperparameter search early.
    """

    stages: dict[str, EpochCount] = {}
    images_omitted: bool = False
    search_truncated: bool = False

    @property
    def is_complete(self) -> bool:
        has_epochs_left = any(count.completed < count.planned for count in self.stages.values())
        return not (has_epochs_left or self.images_omitted or self.search_truncated)

    def describe_undertraining(self, validation_metrics: Metrics) -> str:
        message_parts = [
            f"{round(count.completed, 2):g} of {count.planned} planned epochs of the stage '{name}'"
            for name, count in self.stages.items()
        ]
        if self.images_omitted:
            message_parts.append("only part of the images")
        if self.search_truncated:
            message_parts.append("an unfinished search for its settings")
        metrics_text = ", ".join(f"{name} {x:.1%}" for name, x in validation_metrics.items())
        return (
            f"The time limit left this model undertrained, with {', '.join(message_parts)}. "
            f"Validation: {metrics_text or 'not measured'}. "
            "To continue, run the same train command with --resume."
        )


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """Information about a training run, which the `Trainer` collects and the model stores.

    Attributes:
        history: The metrics of each epoch, by stage.
        image_index: The hashes of the training images. None for a model of format 1, which stored
            no hashes.
        user_labeled_index: The hashes of the training and validation images that have the user's
            labels. None if those are the images of `image_index`.
    """

    progress: TrainingProgress = field(default_factory=TrainingProgress)
    history: dict[str, list[Metrics]] = field(default_factory=dict)
    image_index: ImageHashIndex | None = None
    user_labeled_index: ImageHashIndex | None = None

    @classmethod
    def from_tensors(
        cls, progress: TrainingProgress, history: dict[str, list[Metrics]], tensors: TensorGroups
    ) -> Self:
        indices = {
            name: ImageHashIndex(**{key: x.numpy() for key, x in tensors[group].items()})
            for name, group in _INDEX_GROUPS.items()
            if tensors.get(group)
        }
        return cls(progress, history, **indices)

    def get_tensors(self) -> TensorGroups:
        return {
            group: {key: torch.from_numpy(array) for key, array in vars(index).items()}
            for name, group in _INDEX_GROUPS.items()
            if (index := getattr(self, name))
        }

    def with_image_index(self, image_index: ImageHashIndex) -> Self:
        """Return a copy with `image_index` merged into the stored index.

        If no index is stored, the copy has none either, since the result would be incomplete.
        """
        all_images, user_labeled = (
            index and index.merge_index(image_index)
            for index in (self.image_index, self.user_labeled_index)
        )
        return replace(self, image_index=all_images, user_labeled_index=user_labeled)
