"""The tagger's settings and presets."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from foveate.engine.settings import (
    BackboneSettings,
    Overrides,
    Settings,
    TaskSettings,
    TrainingSettings,
)
from foveate.tasks.glimpses.settings import BEST_GLIMPSES, FAST_GLIMPSES, GlimpseSettings
from foveate.tasks.teacher.settings import Probability, TeacherSettings

Fraction = Annotated[float, Field(gt=0, le=1)]


class AttentionSettings(Settings):
    steps: NonNegativeInt = 0
    """The number of RARL's steps over the feature map. With 0, only the evidence is used, and
    scales, ratios, bins, width and lstm have no effect."""
    scales: tuple[Fraction, ...] = Field((0.075, 0.15, 0.3), min_length=1)
    """The sizes of the regions around a glimpse, as fractions of the image."""
    ratios: tuple[PositiveFloat, ...] = Field((0.5, 1.0, 2.0), min_length=1)
    """The regions' aspect ratios (width / height). There is a region for each scale and ratio."""
    bins: PositiveInt = 1
    """A region is pooled to bins x bins."""
    width: PositiveInt = 64
    """The hidden size of the LSTM."""
    lstm: bool = True
    """Use an LSTM. false is an ablation with no state between glimpses."""
    dropout: float = Field(0.2, ge=0, lt=1)
    """The dropout probability."""
    evidence: bool = True
    """Add a score for the whole image, and the evidence of the tokens in each region."""
    evidence_width: NonNegativeInt = 0
    """The evidence map's hidden size; 0 for no hidden layer. It is set to 0 below 1,000 images."""
    evidence_loss_weight: NonNegativeFloat = 0.5
    """The weight of the loss on the evidence of the whole feature map."""
    output: Literal["sigmoid", "softmax"] = "sigmoid"
    """sigmoid with cross-entropy, or the paper's softmax with squared error."""


class PolicySettings(Settings):
    kind: Literal["evidence", "gaussian", "random", "grid"] = "evidence"
    """evidence and the paper's gaussian are learned; random and grid are baselines."""
    reward: Literal["gain", "terminal"] = "gain"
    """gain is each step's gain in soft recall; terminal is the paper's recall at the end."""
    discount: float = Field(0.0, ge=0, le=1)
    """The discount factor of the returns."""
    normalise: bool = True
    """Scale advantages to unit standard deviation in each batch."""
    entropy_bonus: NonNegativeFloat = 0.01
    """The weight of the policy's entropy in the loss."""
    spread: PositiveFloat = 0.11
    """The gaussian policy's standard deviation, where the image spans -1 to 1."""
    learning_rate: NonNegativeFloat = 1e-2
    """The policy's learning rate. 0 is an ablation that keeps the policy's initial weights."""


class ViewSettings(Settings):
    crop: Fraction = 1.0
    """The crop size, as a fraction of the feature map. Below 1, training uses random crops, and
    prediction uses the center and the four corners."""
    mirror: Literal["none", "map", "picture"] = "none"
    """Also use the flipped feature map, or the flipped image at twice the backbone's cost.
    It is set to none if horizontal flips change the labels of the training data."""


class TagTeacherSettings(TeacherSettings):
    region_grid_size: NonNegativeInt = 3
    """Also score a grid of this many regions per side, to find the tags of smaller objects."""
    max_negative_probability: Probability = 0.05
    """A tag is absent below this probability. Up to min_probability it is not trained on."""
    absent_logit: float = -9.0
    """The teacher's logit for none of the tags. A higher value gives fewer tags."""


class TagSettings(TaskSettings):
    backbone: BackboneSettings = BackboneSettings()
    attention: AttentionSettings = AttentionSettings()
    policy: PolicySettings = PolicySettings()
    views: ViewSettings = ViewSettings()
    glimpses: GlimpseSettings = GlimpseSettings()
    teacher: TagTeacherSettings = TagTeacherSettings()
    training: TrainingSettings = TrainingSettings(
        min_epoch_steps=50, learning_rate=0.03, weight_decay=1.0
    )

    @model_validator(mode="after")
    def _check_policy_evidence(self) -> Self:
        if self.policy.kind == "evidence" and not self.attention.evidence:
            raise ValueError("policy.kind=evidence needs attention.evidence=true")
        if not (self.attention.steps or self.attention.evidence):
            raise ValueError("attention.evidence=false needs attention.steps of 1 or more")
        return self


PRESETS: dict[str, Overrides] = {
    "default": {},
    "fast": {"backbone.sizes": [140], "glimpses": FAST_GLIMPSES},
    "best": {
        "backbone": {"name": "vit_base_patch14_reg4_dinov2.lvd142m", "sizes": [448]},
        "views.mirror": "picture",
        "glimpses": BEST_GLIMPSES,
    },
    "paper": {
        "backbone": {"name": "vgg16.tv_in1k", "sizes": [512, 640], "stride": 16},
        "glimpses.mode": "never",
        "attention": {
            "steps": 5,
            "scales": [0.179, 0.357, 0.714],
            "bins": 7,
            "width": 1024,
            "dropout": 0.0,
            "evidence": False,
            "evidence_width": 0,
            "output": "softmax",
        },
        "policy": {
            "kind": "gaussian",
            "reward": "terminal",
            "discount": 1.0,
            "normalise": False,
            "entropy_bonus": 0.0,
            "learning_rate": 1e-5,  # At 1e-4, gradient noise moves the mean to the image border.
        },
        "views": {"crop": 0.875, "mirror": "picture"},
        "training": {
            "epochs": 30,
            "min_epoch_steps": 1,
            "batch_size": 16,
            "learning_rate": 1e-4,
            "schedule": "step",
            "weight_decay": 0.0,
            "small_set": 0,
        },
    },
}
