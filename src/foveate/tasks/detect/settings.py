"""The detector's settings and presets."""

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
from foveate.models.detector.proposers import MAX_PROPOSALS
from foveate.models.detector.windows import WindowLayout
from foveate.nn.relation import Geometry
from foveate.tasks.boxes.settings import PAPER_REMOVAL, RemovalSettings

Fraction = Annotated[float, Field(ge=0, le=1)]


class DetectBackboneSettings(Settings):
    name: str = DEFAULT_BACKBONE
    """A pretrained timm network: a plain ViT or a convolutional one. c5 and fpn need a ResNet."""
    precision: PrecisionSetting = "auto"
    """How a CPU runs a frozen ViT. auto selects int8 if it is as accurate as float on your data."""
    sizes: tuple[Annotated[int, Field(ge=64, le=4096)], ...] = Field((), max_length=1)
    """Images keep their aspect ratio, with the area of a square of this side. [] is automatic."""
    usual_size: Annotated[int, Field(ge=64)] = 800
    """The upper limit of the automatic image size, which only very small objects override."""
    patch_stride: Literal[16, 32] = 16
    """The pixels that a frozen ViT's patch covers. 32 has a quarter of the patches."""
    neck: Literal["detail", "c5", "fpn"] = "detail"
    """detail freezes the backbone and adds a light branch on the pixels. The paper's c5 and fpn
    tune a ResNet, and take the size as the shorter side."""
    deformable: bool = False
    """Make the last stage's convolutions deformable, for c5 and fpn."""


class ProposalSettings(Settings):
    kind: Literal["points", "anchors"] = "points"
    """A box and class scores from every point of the feature maps, or Faster R-CNN's RPN."""
    count: Annotated[int, Field(ge=0, le=MAX_PROPOSALS)] = 0
    """The number of proposals per image or window. 0 derives it from the object counts."""
    nms_iou: Fraction = 0.75
    """The NMS threshold among the proposals of points."""
    points_per_object: PositiveInt = 10
    """The number of points that are assigned to an object in training."""
    box_loss_weight: NonNegativeFloat = 2.0
    """The weight of the points' GIoU loss."""


class HeadSettings(Settings):
    width: PositiveInt = 256
    """The hidden size of the head's two fully connected layers."""
    relations: tuple[NonNegativeInt, NonNegativeInt] = (1, 1)
    """The number of relation modules after each layer."""
    heads: PositiveInt = 16
    """The number of attention heads in a relation module."""
    geometry: Geometry = "pairwise"
    """The box encoding of the relation modules: pairwise, additive, unary or none."""
    geometry_width: Annotated[int, Field(gt=0, multiple_of=8)] = 32
    """The size of the geometric embedding."""
    geometry_scale: PositiveFloat = 4.0
    """The highest frequency of the geometric embedding."""
    scoring: Literal["quality", "softmax"] = "quality"
    """quality scores a box by its expected IoU; softmax is Faster R-CNN's, with hard examples."""
    hard_examples: PositiveInt = 128
    """The number of highest-loss proposals per image that softmax trains on."""
    positive_iou: Fraction = 0.0
    """A proposal is assigned to an object from this IoU. 0 is 0.45 for quality, 0.5 for softmax."""
    box_jitter: NonNegativeFloat = 0.08
    """quality also trains on proposals whose edges are shifted with this relative std."""
    box_loss_weight: NonNegativeFloat = 2.0
    """The weight of quality's GIoU loss."""
    min_score: Fraction = 0.02
    """A box must score above this to enter duplicate removal."""

    @model_validator(mode="after")
    def _validate_width(self) -> Self:
        if any(self.relations) and self.width % self.heads:
            raise ValueError(
                f"head.width={self.width} must be a multiple of head.heads={self.heads}"
            )
        return self


class AugmentationSettings(Settings):
    crop: Annotated[int, Field(ge=0, multiple_of=32)] = 384
    """Train on squares of this side from the resized image; 0 takes whole images."""
    object_crop_probability: Fraction = 0.7
    """The probability that a crop is placed around an object rather than uniformly."""
    min_visibility: Fraction = 0.2
    """An object with less than this fraction of its area in the crop is marked difficult."""
    zoom: NonNegativeFloat = 0.3
    """A crop is scaled by a factor whose logarithm is up to this, either way."""
    zoom_probability: Fraction = 0.6
    """The probability that a crop is scaled."""
    mirror: bool = True
    """Flip half of the examples horizontally, unless flips change the labels of the data."""
    colour: NonNegativeFloat = 0.2
    """The standard deviation of the contrast and tint jitter."""
    feature_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The channel dropout on a frozen backbone's features."""
    second_view: NonNegativeInt = 2000
    """A training set of up to this many images also gets features at a second image size."""
    second_view_scale: Annotated[float, Field(ge=0.5, le=1)] = 0.8
    """The second image size, as a fraction of backbone.sizes."""


class DetectGlimpseSettings(Settings):
    mode: Literal["auto", "always", "never"] = "auto"
    """Whether to add windows to a glance. auto does if objects are too small for a single pass."""
    reduction: Annotated[int, Field(ge=0, le=16)] = 0
    """A window has this many times the resolution of the glance. 0 is automatic."""
    size: Annotated[int, Field(ge=0, le=896, multiple_of=32)] = 0
    """The side of a window, in pixels. 0 is automatic."""
    overlap: float = Field(0.25, gt=0, le=0.75)
    """The minimum overlap of neighboring windows, as a fraction of their size."""
    max_loss: Fraction = 0.01
    """The policy skips windows until that could lose this much validation AP."""
    window_count: PositiveInt = 4000
    """The detector trains on about this many windows with objects, and at least one per image."""
    random_window_probability: Fraction = 0.5
    """The probability that a training image also contributes a random window."""
    glance_probability: Fraction = 0.3
    """The probability that a training crop comes from a glance, rather than from a window."""
    steps: PositiveInt = 300
    """The minimum number of optimizer steps for the policy, and for duplicate removal."""

    def get_layout(self) -> WindowLayout | None:
        """Return the geometry that training has resolved, or None for a single pass."""
        is_used = self.mode == "always"
        return WindowLayout(self.reduction, self.size, self.overlap) if is_used else None


class DetectPolicySettings(Settings):
    kind: Literal["evidence", "random"] = "evidence"
    """evidence is learned; random is a control."""
    learning_rate: NonNegativeFloat = 0.03
    """The policy's learning rate. 0 is a control that follows the glance's proposals."""
    weight_decay: NonNegativeFloat = 1.0
    """The decay of the policy's weights."""


class DetectSettings(TaskSettings):
    refit_epochs: NonNegativeInt = 3
    """On a small set, train this many more epochs with the validation images included."""
    refit_rate_factor: PositiveFloat = 0.2
    """The learning rate of refit_epochs, as a fraction of training.learning_rate."""
    removal_loss_weight: NonNegativeFloat = 0.25
    """The weight of the default duplicate removal network's loss, per object."""
    both_ways: bool = True
    """Average the head's outputs for an image and its horizontal flip. It needs
    augmentation.mirror, and no second pass of a frozen backbone."""
    min_flip_gain: Annotated[float, Field(ge=-1, le=1)] = 0.01
    """both_ways is turned off unless it raises the validation AP by this much. -1 keeps it on."""
    backbone: DetectBackboneSettings = DetectBackboneSettings()
    proposals: ProposalSettings = ProposalSettings()
    head: HeadSettings = HeadSettings()
    glimpses: DetectGlimpseSettings = DetectGlimpseSettings()
    policy: DetectPolicySettings = DetectPolicySettings()
    removal: RemovalSettings = RemovalSettings(layers=1)
    augmentation: AugmentationSettings = AugmentationSettings()
    training: TrainingSettings = TrainingSettings(
        epochs=20,
        validate_every=5,
        batch_size=4,
        optimizer="muon",
        learning_rate=5e-3,
        validation_share=0.06,
    )

    @property
    def uses_flip_tta(self) -> bool:
        return self.both_ways and self.augmentation.mirror

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.backbone.deformable and self.backbone.neck == "detail":
            raise ValueError("backbone.deformable needs backbone.neck to be c5 or fpn")
        if self.proposals.kind == "anchors" and self.backbone.neck == "detail":
            raise ValueError("proposals.kind=anchors needs backbone.neck to be c5 or fpn")
        if self.glimpses.mode == "always" and self.backbone.neck != "detail":
            raise ValueError("glimpses.mode=always needs backbone.neck=detail")
        if 0 < self.augmentation.crop < 64:
            raise ValueError(
                f"augmentation.crop={self.augmentation.crop} must be 0, or at least 64"
            )
        return self


_PAPER: Overrides = {
    "refit_epochs": 0,
    "both_ways": False,
    "backbone": {"name": "resnet50.a1_in1k", "sizes": [600], "neck": "c5"},
    "proposals": {"kind": "anchors", "count": 300},
    "head": {"width": 1024, "geometry_width": 64, "geometry_scale": 100.0, "scoring": "softmax"},
    "head.min_score": 0.0,
    "removal": {**PAPER_REMOVAL, "method": "network"},
    "augmentation": {"crop": 0, "zoom": 0.0, "colour": 0.0, "second_view": 0},
    "training": {
        "epochs": 16,
        "validate_every": 1,
        "min_epoch_steps": 1,
        "optimizer": "sgd",
        "learning_rate": 2e-3,
        "schedule": "step",
        "weight_decay": 5e-4,
        "max_gradient_norm": 35.0,
        "small_set": 0,
    },
}

PRESETS: dict[str, Overrides] = {
    "default": {},
    "fast": {
        "both_ways": False,
        "backbone": {"name": "mobilenetv3_large_100.ra_in1k", "usual_size": 288},
        "training.epochs": 10,
        "head": {"width": 128, "heads": 4, "geometry_width": 16},
    },
    "best": {
        "backbone": {"name": "vit_base_patch14_reg4_dinov2.lvd142m", "usual_size": 1024},
        "augmentation.crop": 512,
        "training.epochs": 50,
    },
    "paper": _PAPER,
    "paper-fpn": {
        **_PAPER,
        "backbone.neck": "fpn",
        "backbone.sizes": [800],
        "proposals.count": 1000,
        "head.hard_examples": 512,
        "removal.per_class": 150,
        "training.learning_rate": 5e-3,
    },
    "paper-deformable": {**_PAPER, "backbone.deformable": True},
}
