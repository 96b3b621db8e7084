"""`foveate select`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options as opt
from foveate.console import escape_control_characters
from foveate.errors import FoveateError


def select_images(
    model: opt.ModelDirectory,
    inputs: opt.Inputs,
    count: Annotated[int, Option(min=1, help="The number of images to select.")],
    as_json: Annotated[bool, Option("--json", help="Print a JSON line for each image.")] = False,
    out: Annotated[
        Path | None, Option(help="Copy the images into this directory, with pre-labels.")
    ] = None,
    format: Annotated[
        str | None,
        Option(help="The pre-labels: coco (default), yolo, voc, cvat, label-studio, directories."),
    ] = None,
    device: opt.Device = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Select the images that are most worth labeling next."""
    from foveate import api

    if format and not out:
        raise FoveateError("--format", "needs --out", "Pass a directory to --out")
    loaded_model = api.load(model, device=device)
    for selected in api.select(
        loaded_model, inputs, count, out=out, format=format or "coco", overwrite=overwrite
    ):
        text = f"{selected.image}  {selected.priority:.4f}  {selected.reason}"
        print(json.dumps(selected.to_json()) if as_json else escape_control_characters(text))
