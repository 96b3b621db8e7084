"""`foveate app`."""

import os

from foveate.cli import options as opt
from foveate.cli.commands import serve
from foveate.errors import import_extra
from foveate.serving.limits import RequestLimits


def serve_app(
    model: opt.ModelDirectory,
    port: serve.Port = 7860,
    out: serve.EnrollmentOutput = None,
    device: opt.Device = None,
    overwrite: opt.Overwrite = False,
    max_megabytes: serve.MaxMegabytes = RequestLimits.max_megabytes,
    max_megapixels: serve.MaxMegapixels = RequestLimits.max_megapixels,
    max_queue: serve.MaxQueue = RequestLimits.max_queue,
) -> None:
    """Serve a model in the browser, on localhost only."""
    limits = RequestLimits(max_megabytes, max_megapixels, max_queue)
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # gradio reads this variable on import.
    import_extra("gradio", "app")
    from foveate import api
    from foveate.serving.app import run_app
    from foveate.serving.state import AppState

    state = AppState(api.load(model, device=device), out, overwrite, limits)
    run_app(state, model.absolute().name, port)
