"""The settings and presets of duplicate removal."""

import torch
from pydantic import Field, NonNegativeFloat

from foveate.data.image import ImageLoader
from foveate.engine.device import fork_seeded_rng
from foveate.engine.feature_extractor import FeatureExtractor
from foveate.engine.settings import BackboneSettings, Overrides, TaskSettings, TrainingSettings
from foveate.nn import DuplicateRemoval, Rule
from foveate.tasks.boxes.settings import PAPER_REMOVAL, RemovalSettings


class DedupeSettings(TaskSettings):
    appearance: bool = False
    """Also use the backbone's features in each box. Training and prediction then need images."""
    jitter: NonNegativeFloat = 0.002
    """The std of the noise on box edges in training, in box sizes. 0 also disables flips."""
    flip_probability: float = Field(0.5, ge=0, le=1)
    """The probability of a horizontal flip in training. It is set to 0 for asymmetric data."""
    fold_count: int = Field(3, ge=2)
    """The number of cross-validation folds for a set of up to training.small_set images."""
    removal: RemovalSettings = RemovalSettings()
    backbone: BackboneSettings = BackboneSettings(precision="float")
    training: TrainingSettings = TrainingSettings(
        epochs=10, min_epoch_steps=6, batch_size=16, learning_rate=4e-3, small_set=600
    )

    @property
    def reads_images(self) -> bool:
        return self.appearance

    def create_extractor(
        self, image_loader: ImageLoader, device: torch.device, is_restoring: bool = False
    ) -> FeatureExtractor | None:
        if not self.appearance:
            return None
        extractor = FeatureExtractor.from_settings(
            self.backbone, image_loader, device, is_restoring
        )
        extractor.views = extractor.views[:1]
        return extractor

    def create_network(
        self, class_count: int, extractor: FeatureExtractor | None, initial_rule: Rule
    ) -> DuplicateRemoval:
        width = extractor.get_backbone().channels if extractor else 0
        with fork_seeded_rng(self.training.seed):
            return self.removal.create_network(class_count, width, initial_rule)


PRESETS: dict[str, Overrides] = {
    "default": {},
    "fast": {"removal.layers": 1, "training.epochs": 4},
    "best": {"removal.layers": 3, "training.epochs": 24},
    "paper": {
        "jitter": 0.0,
        "removal": {**PAPER_REMOVAL, "method": "network"},
        "training": {
            "epochs": 3,
            "batch_size": 4,
            "learning_rate": 5e-4,
            "schedule": "step",
            "weight_decay": 5e-4,
        },
    },
}
