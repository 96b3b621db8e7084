"""The settings of the search for glimpses."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from foveate.engine.settings import Settings, TrainingSettings
from foveate.errors import FoveateError

Size = Annotated[int, Field(ge=16, le=2048)]

FAST_GLIMPSES = {"glance_sizes": [98, 196], "size": 140}
BEST_GLIMPSES = {"glance_sizes": [448], "size": 280, "max_count": 8}


class GlimpseSettings(Settings):
    mode: Literal["auto", "always", "never"] = "auto"
    """Whether to take glimpses at the original pixels. auto decides on validation."""
    max_count: PositiveInt = 4
    """The largest budget of glimpses per image to try."""
    glance_sizes: tuple[Size, ...] = Field((168, 336), min_length=1)
    """The glance sizes to try, as square roots of their pixel counts."""
    size: Size = 196
    """A window is resized to a square of this many pixels, or less after a small glance."""
    scales: tuple[Annotated[float, Field(gt=0.02, le=1)], ...] = Field(
        (0.5, 0.25, 0.125), min_length=1
    )
    """The window sizes to try, as fractions of the image's size. No window is upscaled."""
    overlap: float = Field(0.25, ge=0, le=0.75)
    """The minimum overlap of neighboring windows, as a fraction of their size."""
    min_scale_usage: float = Field(0.1, ge=0, le=1)
    """A scale is dropped if the policy takes less than this fraction of its glimpses at it."""
    price: NonNegativeFloat = 0.025
    """The reward's charge for a glimpse, in units of the classification loss."""
    metric_price: NonNegativeFloat = 0.005
    """The gain in the validation metric that justifies twice the cost of a prediction."""
    image_count: PositiveInt = 1000
    """Windows are encoded for this many training images, or for 50 of each class, up to five times
    this number. The glance learns from ten times this number."""
    min_validation_count: PositiveInt = 20
    """With fewer validation images, auto cannot measure a gain, and takes no glimpses."""
    max_baseline_metric: float = Field(0.95, ge=0, le=1)
    """auto skips the trial if the validation mAP or accuracy without glimpses exceeds this."""
    rounds: PositiveInt = 2
    """A round encodes the windows that the policy selects, and trains on all windows so far."""
    hard_fraction: float = Field(0.25, ge=0, le=1)
    """This fraction of the images, with the highest loss, gets twice max_count windows."""
    fold_count: Annotated[int, Field(ge=2)] = 4
    """The number of cross-validation folds that give the reward its held-out logits."""
    rollout_count: Annotated[int, Field(ge=2)] = 8
    """The number of rollouts per image in a step of the policy's training."""
    entropy_bonus: NonNegativeFloat = 0.01
    """The weight of the policy's entropy in the loss."""
    learning_rate: PositiveFloat = 0.03
    """The peak learning rate of the glance's classifier and of the policy."""
    window_learning_rate: PositiveFloat = 0.1
    """The peak learning rate of the windows' classifier."""
    patch_count: PositiveInt = 24
    """The windows' classifier trains on this many top-scoring patches of each window."""
    weight_decay: NonNegativeFloat = 1.0
    """The decay of the classifiers' and the saliency's weights."""
    steps: PositiveInt = 300
    """The minimum number of optimizer steps in each stage."""

    def should_search(
        self, validation_count: int, is_supported: bool, baseline_metric: float
    ) -> bool:
        """Return whether to try glimpses. Raise if `mode` is always, and that is impossible."""
        if self.mode != "always":
            has_validation = validation_count >= self.min_validation_count
            can_gain = baseline_metric <= self.max_baseline_metric
            return self.mode == "auto" and is_supported and has_validation and can_gain
        if not (is_supported and validation_count):
            cause = (
                "is always, which needs a frozen backbone with cached features, whole images, and "
                "validation images of the trained classes"
            )
            raise FoveateError("setting glimpses.mode", cause, "Leave it auto")
        return True

    def create_stage_settings(self, seed: int) -> TrainingSettings:
        return TrainingSettings(
            seed=seed,
            epochs=3,
            min_epoch_steps=math.ceil(self.steps / 3),
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
        )
