"""`foveate enroll`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foveate.cli import options as opt
from foveate.cli.models import require_enrollment
from foveate.console import logger
from foveate.errors import FoveateError


def enroll_classes(
    model: opt.ModelDirectory,
    out: Annotated[Path, Option(help="The model directory to write.")],
    data: Annotated[
        Path | None, Argument(metavar="[DATA]", help="The support images to add.")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Keep only the new classes.")] = False,
    remove: Annotated[list[str] | None, Option(help="A class to remove first; repeatable.")] = None,
    split: Annotated[str | None, Option(help="By default, every split except test.")] = None,
    images: opt.Images = None,
    image_column: opt.ImageColumn = None,
    label_columns: opt.LabelColumns = None,
    separator: opt.Separator = None,
    device: opt.Device = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Add classes from a few examples, or replace or remove classes, without retraining."""
    from foveate import api
    from foveate.engine.model_io import check_output_directory

    if data is None and not remove:
        raise FoveateError(model, "has no classes to add or remove", "Pass DATA or --remove")
    check_output_directory(out, overwrite)
    loaded_model = require_enrollment(api.load(model, device=device), model, "enroll")
    enrolled_model = loaded_model.enroll(
        data,
        replace=replace,
        remove=remove or (),
        split=split,
        images=images,
        image_column=image_column,
        label_columns=label_columns,
        separator=separator,
    )
    enrolled_model.save(out, overwrite=overwrite)
    logger.info(f"Saved {out}, with {len(enrolled_model.classes)} classes.")
