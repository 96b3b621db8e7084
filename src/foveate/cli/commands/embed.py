"""`foveate embed`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options as opt


def embed_images(
    model: opt.ModelDirectory,
    inputs: opt.Inputs,
    out: Annotated[Path, Option(help="The .npz file of the arrays images and embeddings.")],
    device: opt.Device = None,
    overwrite: opt.Overwrite = False,
) -> None:
    """Write each image's embedding, for search, clustering or plots."""
    from foveate import api

    api.embed(api.load(model, device=device), inputs, out=out, overwrite=overwrite)
