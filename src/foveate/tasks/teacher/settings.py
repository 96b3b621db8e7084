"""The settings of the model that labels images for `--classes` and `--unlabeled`."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from foveate.engine.settings import Settings
from foveate.metrics.agreement import AGREEMENT_NAMES, AgreementEvaluation
from foveate.models.image_text import DEFAULT_IMAGE_TEXT_MODEL
from foveate.tables import Evaluation

Probability = Annotated[float, Field(gt=0, lt=1)]


class TeacherSettings(Settings):
    name: str = DEFAULT_IMAGE_TEXT_MODEL
    """The SigLIP that labels images for --classes and --unlabeled: a repository or a directory."""
    classes: tuple[tuple[str, str], ...] = ()
    """The [name, description] pairs of --classes. A description replaces the name in prompts."""
    prompts: tuple[Annotated[str, Field(pattern=r"\{\}")], ...] = Field(
        ("{}", "a photo of a {}.", "this is a photo of {}."), min_length=1
    )
    """A class is the mean embedding of these texts, with its name in place of {}."""
    region_grid_size: NonNegativeInt = 0
    """Also score a grid of this many regions per side."""
    region_size: float = Field(0.43, gt=0, le=1)
    """The side of a region, as a fraction of the image's."""
    min_probability: Probability = 0.7
    """An image is labeled with a class from this probability."""
    correction_std: PositiveFloat = 10.0
    """The prior std of the weights that correct the teacher from your labeled images."""
    max_correction_images: PositiveInt = 2000
    """The correction is fitted to at most this many labeled images."""
    measures_agreement: bool = False
    """Training sets this if it validates on model-labeled images. It renames the metrics."""

    def get_metric_name(self, name: str) -> str:
        return AGREEMENT_NAMES[name] if self.measures_agreement else name

    def rename_metrics(self, validation: Evaluation | None) -> Any:
        return (
            AgreementEvaluation(validation)
            if validation and self.measures_agreement
            else validation
        )
