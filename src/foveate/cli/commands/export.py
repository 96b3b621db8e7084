"""`foveate export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options as opt
from foveate.cli.models import limit_glimpses, load_model


def export_model(
    model: opt.ModelDirectory,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    check_on: Annotated[
        list[Path] | None, Option(help="Additional images or a directory for the parity check.")
    ] = None,
    max_glimpses: opt.MaxGlimpses = None,
    target_recall: opt.TargetRecall = None,
    target_precision: opt.TargetPrecision = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Export a model as one ONNX file, and check that its outputs match."""
    from foveate import api

    loaded_model = load_model(model, "cpu", None, target_recall, target_precision)
    loaded_model = limit_glimpses(loaded_model, model, max_glimpses)
    api.export(loaded_model, out, check_on=check_on or (), overwrite=overwrite)
