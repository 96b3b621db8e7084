"""Submodules that are created on first use, so that a run which never uses one saves its cost."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn


class lazy_submodule[Submodule]:
    """Like `functools.cached_property`, but the value is registered as a submodule.

    Until then it is absent from the state dict, and `to` and `train` do not reach it.
    """

    def __init__(self, create: Callable[[Any], Submodule]) -> None:
        self.create, self.name = create, create.__name__

    def __get__(self, module: Any, owner: type | None = None) -> Submodule:
        if module is None:
            return self  # type: ignore[return-value]
        with suppress(AttributeError):
            return module.__getattr__(self.name)
        submodule = self.create(module)
        setattr(module, self.name, submodule)
        return submodule


def create_lazy_submodules(root: nn.Module) -> None:
    """Create every lazy submodule under `root`, so that its parameters are complete."""
    for name, attribute in vars(type(root)).items():
        if isinstance(attribute, lazy_submodule):
            getattr(root, name)
    for child in root.children():
        create_lazy_submodules(child)
