"""The errors that a user can correct."""

from importlib import import_module
from os import PathLike
from typing import Any


class FoveateError(Exception):
    """An input or usage error: the `subject` (a file or argument), its `cause` and a `remedy`."""

    def __init__(self, subject: str | PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(subject, cause, remedy)
        self.subject, self.cause, self.remedy = subject, cause, remedy

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}. {self.remedy}."


class UnreadableImageError(FoveateError):
    """An image cannot be decoded. A run over many images reports the error and continues."""


def import_extra(module_name: str, extra: str) -> Any:
    """Import an optional dependency, or raise an error that names the `extra` that installs it."""
    try:
        return import_module(module_name)
    except ImportError as error:
        cause = f"cannot be imported ({get_first_line(error)})"
        raise FoveateError(module_name, cause, f"Run: pip install 'foveate[{extra}]'") from error


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, to quote in a `FoveateError`."""
    return str(error).partition("\n")[0][:300] or type(error).__name__
