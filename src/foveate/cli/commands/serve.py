"""`foveate serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options as opt
from foveate.cli.models import apply_tiling, limit_glimpses, load_model
from foveate.serving.access import LOOPBACK_ADDRESS, TOKEN_VARIABLE, resolve_token
from foveate.serving.limits import RequestLimits

_LIMIT_PANEL = "Limits"

Port = Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")]
EnrollmentOutput = Annotated[Path | None, Option(help="Save the model here after each enrollment.")]
MaxMegabytes = Annotated[
    float, Option(help="A larger request gets status 413.", rich_help_panel=_LIMIT_PANEL)
]
MaxMegapixels = Annotated[
    float, Option(help="A larger image gets status 413.", rich_help_panel=_LIMIT_PANEL)
]
MaxQueue = Annotated[
    int, Option(help="Further concurrent requests get status 503.", rich_help_panel=_LIMIT_PANEL)
]


def serve_model(
    model: opt.ModelDirectory,
    host: Annotated[str, Option(help="Any but loopback requires a token.")] = LOOPBACK_ADDRESS,
    port: Port = 8000,
    token_file: Annotated[
        Path | None, Option(help=f"A file with the token. By default, ${TOKEN_VARIABLE}.")
    ] = None,
    allow_enroll: Annotated[
        bool, Option("--allow-enroll", help="Let clients add classes.")
    ] = False,
    out: EnrollmentOutput = None,
    overwrite: opt.Overwrite = False,
    max_megabytes: MaxMegabytes = RequestLimits.max_megabytes,
    max_megapixels: MaxMegapixels = RequestLimits.max_megapixels,
    max_queue: MaxQueue = RequestLimits.max_queue,
    tile: opt.Tile = None,
    max_glimpses: opt.MaxGlimpses = None,
    target_recall: opt.TargetRecall = None,
    target_precision: opt.TargetPrecision = None,
    device: opt.Device = None,
) -> None:
    """Serve a model's predictions over HTTP."""
    token = resolve_token(host, token_file.read_text("latin-1").strip() if token_file else None)
    from foveate import api

    loaded_model = load_model(model, device, None, target_recall, target_precision)
    api.serve(
        apply_tiling(limit_glimpses(loaded_model, model, max_glimpses), model, tile),
        host=host,
        port=port,
        token=token,
        allow_enroll=allow_enroll,
        out=out,
        overwrite=overwrite,
        max_megabytes=max_megabytes,
        max_megapixels=max_megapixels,
        max_queue=max_queue,
    )
