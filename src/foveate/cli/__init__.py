"""The entry point of the `foveate` command-line interface.

Each command imports the API only when it runs, so that --help does not import torch.
"""

import sys
from collections.abc import Callable
from io import TextIOWrapper
from typing import Annotated

import typer

from foveate.cli.commands.app import serve_app
from foveate.cli.commands.cache import manage_cache
from foveate.cli.commands.check import check_dataset
from foveate.cli.commands.config import print_config
from foveate.cli.commands.convert import convert_dataset
from foveate.cli.commands.demo import run_demo
from foveate.cli.commands.embed import embed_images
from foveate.cli.commands.enroll import enroll_classes
from foveate.cli.commands.evaluate import evaluate_model
from foveate.cli.commands.export import export_model
from foveate.cli.commands.predict import run_prediction
from foveate.cli.commands.select import select_images
from foveate.cli.commands.serve import serve_model
from foveate.cli.commands.train import train_model
from foveate.console import console
from foveate.errors import FoveateError

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "check": check_dataset,
    "convert": convert_dataset,
    "train": train_model,
    "predict": run_prediction,
    "eval": evaluate_model,
    "select": select_images,
    "embed": embed_images,
    "enroll": enroll_classes,
    "app": serve_app,
    "serve": serve_model,
    "export": export_model,
    "config": print_config,
    "cache": manage_cache,
}

app = typer.Typer(
    help="Train a model on your own images in minutes, and see where it looked.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name, command in _COMMANDS.items():
    app.command(name)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"foveate {version('foveate')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # Characters that the terminal cannot encode are escaped instead of raising.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="foveate")
    except FoveateError as error:
        _exit_with_error(error)
    except OSError as error:
        subject, remedy = error.filename or "a file", "Check its path, permissions and disk"
        _exit_with_error(FoveateError(subject, error.strerror or str(error), remedy))


def _exit_with_error(error: FoveateError) -> None:
    console.print(f"Error: {error}", style="red")
    sys.exit(2)
