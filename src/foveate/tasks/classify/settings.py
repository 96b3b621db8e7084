"""The classifier's settings and presets."""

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
    DEFAULT_BACKBONE,
    Overrides,
    PrecisionSetting,
    Settings,
    TaskSettings,
    TrainingSettings,
)
from foveate.nn import SMALL_BACKBONES
from foveate.nn.glimpse_policy import PolicyKind
from foveate.tasks.glimpses.settings import BEST_GLIMPSES, FAST_GLIMPSES, GlimpseSettings, Size
from foveate.tasks.teacher.settings import TeacherSettings

Fraction = Annotated[float, Field(gt=0, le=1)]


class SplitBackboneSettings(Settings):
    name: str = DEFAULT_BACKBONE
    """A pretrained timm ViT or convolutional network; or from scratch, with tune, Conv-4, Conv-6,
    ResNet-10, ResNet-12 or ResNet-18."""
    precision: PrecisionSetting = "auto"
    """How a CPU runs a frozen ViT. auto selects int8 if it is as accurate as float on your data."""
    sizes: tuple[Size] = (224,)
    """An image, or a window of it, is resized to a square of this many pixels."""
    tune: bool = False
    """Train the backbone too. Nothing is then cached, which needs a GPU."""
    learning_rate: PositiveFloat = 1e-5
    """The backbone's own learning rate, when it is tuned."""


class AttentionSettings(Settings):
    acts: Literal["window", "reweight"] = "window"
    """The attention map selects a window after a glance, or as published reweights features."""
    steps: NonNegativeInt = 1
    """The number of attention steps, each a backbone pass for window."""
    glance_size: Size = 140
    """The size of the glance in pixels. A ViT rounds it to whole patches."""
    reaches: tuple[PositiveFloat, ...] = (1.6, 2.2, 2.9)
    """The candidate windows' radii, in standard deviations. [] disables these windows."""
    fixed_window: Fraction = 1.0
    """The size of the centered window that is always a candidate, as a fraction of the image's."""
    glance_share: NonNegativeFloat | Literal["auto"] = "auto"
    """The glance's weight in the embedding, where the windows have 1. auto fits it to the data."""
    glance_weight_candidates: tuple[NonNegativeFloat, ...] = Field((0.0, 0.25, 0.5), min_length=1)
    """The values that glance_share=auto cross-validates, if there is too little data to train."""
    source_scale: PositiveInt = 2
    """Images keep at least this multiple of backbone.sizes, so that windows have detail."""
    spread: PositiveFloat = 0.1
    """The standard deviation of the exploration noise on a reweighting map."""


class PolicySettings(Settings):
    kind: PolicyKind = "evidence"
    """random and grid are controls: random windows, and the same windows in every image."""
    estimator: Literal["reinforce", "backpropagate"] = "reinforce"
    """backpropagate is the authors' code: the held-out loss trains everything by its gradient."""
    reward_from: Literal["held-out", "training"] = "held-out"
    """The examples that the reward is computed on. training is an ablation."""
    weight: NonNegativeFloat = 1.0
    """The weight of the held-out term in the loss. The authors' code has 0.16."""
    learning_rate: NonNegativeFloat = 1e-2
    """The policy's learning rate. 0 is an ablation that keeps the policy's initial weights."""
    glance_learning_rate: NonNegativeFloat = 5e-2
    """The learning rate of attention.glance_share=auto."""
    examples: PositiveInt = 2500
    """With a frozen backbone, the policy learns from this many examples. With fewer than that in
    all, nothing is trained, and each class is its whitened mean."""
    after_epochs: NonNegativeInt = 0
    """First train a tuned backbone for this many epochs without attention."""


class EpisodeSettings(Settings):
    way: Annotated[int, Field(ge=2)] = 50
    """The maximum number of classes in an episode."""
    shot: PositiveInt = 1
    """The number of support images per class."""
    queries: PositiveInt = 4
    """The number of query images per class in a training episode."""
    held_out_queries: PositiveInt = 8
    """The number of query images per class in a reward episode."""
    per_step: PositiveInt = 1
    """The number of episodes per optimizer step."""
    per_epoch: PositiveInt = 25
    """The number of optimizer steps per epoch."""
    validation_count: PositiveInt = 100
    """The number of episodes per validation pass."""
    min_classes: PositiveInt = 30
    """mode=auto trains in episodes on at least this many classes."""
    max_class_size: PositiveInt = 100
    """mode=auto trains in episodes if the median class has at most this many examples."""


class MamlSettings(Settings):
    width: PositiveInt = 256
    """The size of the maml learner's hidden layer."""
    learning_rate: PositiveFloat = 3.0
    """The inner loop's learning rate. It is high since unit embeddings give small gradients."""
    tuned_learning_rate: PositiveFloat = 0.01
    """The inner loop's learning rate with backbone.tune."""


class AugmentationSettings(Settings):
    least_area: Fraction = 0.08
    """When the backbone is tuned, train on random crops of at least this fraction of an image."""
    jitter: float = Field(0.4, ge=0, lt=1)
    """The maximum relative change of the crops' brightness, contrast and saturation."""
    mirror: bool = True
    """Flip half of the crops horizontally, unless flips change the labels of the training data."""


class ClassifyTeacherSettings(TeacherSettings):
    refinement_steps: NonNegativeInt = 5
    """The number of k-means steps that refine the teacher's labels. 0 keeps the zero-shot ones."""
    prototype_scale: NonNegativeFloat = 10.0
    """The weight in those steps of an image's cosine with a class's mean image."""


class ClassifySettings(TaskSettings):
    mode: Literal["auto", "episodic", "plain"] = "auto"
    """auto decides by episodes.min_classes and episodes.max_class_size."""
    learner: Literal["cosine", "protonet", "maml", "laplacian", "linear"] = "cosine"
    """laplacian is transductive in episodes. linear has fixed classes, and cannot enroll."""
    temperature: PositiveFloat = 1.0
    """The divisor of protonet's distances. From scratch, 64 converges much faster than 1."""
    known_share: Fraction = 0.97
    """The fraction of known classes' images that should not be rejected as unknown."""
    box_margin: NonNegativeFloat = 0.1
    """A box is cropped with this fraction of its size added on each side."""
    between_class_weight: NonNegativeFloat = 0.5
    """The weight of the between-class scatter in the whitening, if the metric is not trained."""
    start_from: str = ""
    """With backbone.tune, a saved classifier with the same network to continue training from."""
    backbone: SplitBackboneSettings = SplitBackboneSettings()
    attention: AttentionSettings = AttentionSettings()
    policy: PolicySettings = PolicySettings()
    glimpses: GlimpseSettings = GlimpseSettings()
    episodes: EpisodeSettings = EpisodeSettings()
    maml: MamlSettings = MamlSettings()
    augmentation: AugmentationSettings = AugmentationSettings()
    teacher: ClassifyTeacherSettings = ClassifyTeacherSettings()
    training: TrainingSettings = TrainingSettings(
        epochs=10, batch_size=256, learning_rate=5e-4, validation_share=0.2
    )

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        attention, uses_windows = self.attention, self.attention.acts == "window"
        if self.backbone.name in SMALL_BACKBONES and not self.backbone.tune:
            raise ValueError(f"{self.backbone.name} is not pretrained, and needs backbone.tune")
        if uses_windows and attention.steps > 1 + len(attention.reaches):
            raise ValueError("attention.steps must be at most the number of windows")
        if uses_windows and self.policy.estimator == "backpropagate":
            raise ValueError("backpropagate needs attention.acts to be reweight")
        if self.policy.after_epochs and (uses_windows or not self.backbone.tune):
            raise ValueError("policy.after_epochs needs backbone.tune, and attention to reweight")
        if self.temperature != 1 and not (self.learner == "protonet" and self.backbone.tune):
            raise ValueError("temperature needs the protonet learner, and backbone.tune")
        if self.start_from and not self.backbone.tune:
            raise ValueError("start_from needs backbone.tune")
        if self.learner == "linear" and (self.mode == "episodic" or not self.backbone.tune):
            raise ValueError("the linear learner is for plain training with backbone.tune")
        if self.mode == "plain" and self.backbone.tune and self.learner != "linear":
            raise ValueError("plain training with backbone.tune needs the linear learner")
        return self


PRESETS: dict[str, Overrides] = {
    "default": {},
    "fast": {"backbone.sizes": [154], "attention.glance_size": 84, "glimpses": FAST_GLIMPSES},
    "best": {
        "backbone.name": "vit_base_patch14_reg4_dinov2.lvd142m",
        "attention.steps": 2,
        "glimpses": BEST_GLIMPSES,
    },
    "paper": {
        "learner": "protonet",
        "backbone": {"name": "Conv-4", "sizes": [84], "tune": True, "learning_rate": 1e-3},
        "attention": {"acts": "reweight", "steps": 5},
        "policy": {"learning_rate": 1e-3, "after_epochs": 600},
        "episodes": {"way": 5, "queries": 16, "held_out_queries": 4, "per_epoch": 100},
        "training": {
            "epochs": 1200,
            "batch_size": 128,
            "learning_rate": 1e-3,
            "schedule": "constant",
            "weight_decay": 0.0,
        },
    },
}
