"""Process group setup for commands that run under torchrun."""

import io
from contextlib import redirect_stdout

import typer

from foveate import distributed


def join_process_group(context: typer.Context, device: str | None) -> bool:
    """Join the process group until the command ends, and return whether this process is rank 0.

    The stdout of every other rank is discarded, so commands print unconditionally.
    """
    from foveate.engine.device import select_device

    context.with_resource(
        distributed.join_process_group(on_cpu=select_device(device).type == "cpu")
    )
    is_main_process = distributed.get_rank() == 0
    if not is_main_process:
        context.with_resource(redirect_stdout(io.StringIO()))
    return is_main_process
