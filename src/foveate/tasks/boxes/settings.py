"""The settings of postprocessing, which removes duplicate boxes."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from foveate.engine.settings import Overrides, Settings
from foveate.nn import DuplicateRemoval, Rule
from foveate.nn.duplicate_removal import COCO_THRESHOLDS, PAPER_THRESHOLDS, Preset
from foveate.nn.relation import Geometry

RemovalMethod = Literal["network", "nms", "soft-nms", "voting"]


class RemovalSettings(Settings):
    method: Literal["best", RemovalMethod] = "best"
    """The duplicate removal method. best selects the one with the highest validation AP."""
    network: Preset = "default"
    """The default network, or the paper's."""
    thresholds: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field(
        COCO_THRESHOLDS, min_length=1
    )
    """The network has an output for each of these IoUs, and averages them."""
    geometry: Geometry = "pairwise"
    """The box encoding of the relation modules: pairwise, unary or none."""
    layers: NonNegativeInt = 2
    """The number of relation modules in the default network."""
    refine: bool = True
    """Let the default network refine a box from the coordinates of its duplicates."""
    rank: bool = True
    """Use the rank embedding in the paper's network."""
    per_class: PositiveInt = 100
    """The number of top-scoring boxes per class that the paper's network rescores."""
    positive_weight: PositiveFloat = 4.0
    """The weight of a true positive in the loss of the paper's network."""
    box_loss_weight: NonNegativeFloat = 2.0
    """The weight of the refined boxes' IoU loss in the default network."""
    class_dropout: float = Field(0.1, ge=0, le=1)
    """The probability that training hides an image's classes from the default network."""

    @property
    def uses_network(self) -> bool:
        return self.method in ("best", "network")

    def create_network(
        self, class_count: int, appearance_size: int, rule: Rule
    ) -> DuplicateRemoval:
        options = self.model_dump(exclude={"method", "network"})
        return DuplicateRemoval(
            class_count, appearance_size, self.network, initial_rule=rule, **options
        )


PAPER_REMOVAL: Overrides = {"network": "paper", "thresholds": PAPER_THRESHOLDS}
