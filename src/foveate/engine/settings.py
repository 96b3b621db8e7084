"""Typed settings: the sections that tasks share, and their layering and printing as TOML."""

import textwrap
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from tomlkit.items import Table

from foveate.errors import FoveateError

DEFAULT_BACKBONE = "vit_small_patch14_reg4_dinov2.lvd142m"

PrecisionSetting = Literal["auto", "float", "bfloat16", "int8"]

Overrides = Mapping[str, Any]
"""Settings by name. A section is a nested mapping, or the first part of a dotted name."""


class Settings(BaseModel):
    """A frozen group of settings. Each field's docstring is its comment in `foveate config`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )

    def with_overrides(self, *layers: Overrides) -> Self:
        """Return a validated copy, with each of `layers` applied in order."""
        values = self.model_dump()
        for layer in layers:
            values = _merge_overrides(values, layer)
        try:
            return self.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = ".".join(map(str, first_error["loc"]))
            is_unknown = first_error["type"] == "extra_forbidden"
            cause = "no such setting" if is_unknown else first_error["msg"]
            remedy = "`foveate config TASK` lists the settings"
            raise FoveateError(f"setting {name}" if name else "settings", cause, remedy) from error

    def to_toml(self) -> str:
        return tomlkit.dumps(self._to_table())

    def _to_table(self) -> Table:
        table = tomlkit.table()
        for name, value in self:
            if isinstance(value, Settings):
                table.add(name, value._to_table())
                continue
            for line in textwrap.wrap(type(self).model_fields[name].description or "", 98):
                table.add(tomlkit.comment(line))
            table.add(name, value)
        return table


class BackboneSettings(Settings):
    name: str = DEFAULT_BACKBONE
    """Any pretrained timm network."""
    precision: PrecisionSetting = "auto"
    """How a CPU runs a frozen ViT. auto selects the fastest that is as accurate as float."""
    sizes: tuple[Annotated[int, Field(ge=16)], ...] = Field((252,), min_length=1)
    """The whole image is resized to a square of this many pixels. Several sizes are averaged."""
    stride: NonNegativeInt = 0
    """Use the feature map with this stride; 0 uses the last one."""
    tune: bool = False
    """Train the backbone too. Features are then computed on every pass, which needs a GPU."""
    learning_rate: PositiveFloat = 1e-5
    """The backbone's own learning rate, when it is tuned."""


class TrainingSettings(Settings):
    seed: NonNegativeInt = 0
    """Seeds the validation split, the initial weights and every random choice."""
    epochs: PositiveInt = 6
    """The number of epochs. A checkpoint follows each."""
    validate_every: PositiveInt = 1
    """Validate after this many epochs, and after the last."""
    min_epoch_steps: PositiveInt = 25
    """An epoch passes over a small set several times, until it has taken this many steps."""
    batch_size: PositiveInt = 32
    """Images in a step."""
    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    """muon orthogonalizes the updates of hidden layers, and leaves the rest to AdamW."""
    learning_rate: PositiveFloat = 2e-3
    """The peak learning rate."""
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    """cosine warms up, then decays to zero; step drops to a tenth at two thirds."""
    warmup_fraction: float = Field(0.1, ge=0, lt=1)
    """The fraction of the steps over which the cosine schedule warms up."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """The momentum of sgd and muon."""
    weight_decay: NonNegativeFloat = 0.05
    """The decay of weight matrices."""
    max_gradient_norm: PositiveFloat = 5.0
    """Gradients are clipped to this norm."""
    validation_share: float = Field(0.1, ge=0, le=0.4)
    """The fraction of images held out when the data has no validation split."""
    group_by: str = ""
    """Hold images out in whole groups: folder, time, or the name of a table column."""
    small_set: NonNegativeInt = 2000
    """A set of up to this many images holds out twice that fraction, then is refitted on all."""


class TaskSettings(Settings):
    """The base of every task's settings."""

    training: TrainingSettings = TrainingSettings()

    @property
    def reads_images(self) -> bool:
        return True


def read_toml(path: Path) -> Overrides:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        remedy = "Start from the output of `foveate config TASK`, saved as UTF-8"
        raise FoveateError(path, f"cannot be read as TOML ({error})", remedy) from error


def parse_assignments(assignments: Iterable[str]) -> Overrides:
    """Parse KEY=VALUE strings. VALUE is parsed as TOML, or else taken as a plain string."""
    overrides = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise FoveateError(f"--set {assignment}", "has no value", "Write it as KEY=VALUE")
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key.strip()] = text.strip()
    return overrides


def _merge_overrides(base: Overrides, layer: Overrides) -> dict[str, Any]:
    merged_values = dict(base)
    for key, value in layer.items():
        name, _, nested_key = key.partition(".")
        if nested_key:
            value = {nested_key: value}
        are_sections = isinstance(value, Mapping) and isinstance(merged_values.get(name), Mapping)
        if are_sections:
            value = _merge_overrides(merged_values[name], value)
        merged_values[name] = value
    return merged_values
