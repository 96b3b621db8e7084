"""What a module needs to take part in an ONNX export. It saves a prediction importing onnx."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

_is_exporting = ContextVar("is_exporting", default=False)


class InputSpec(NamedTuple):
    """An `example` input, and names for its `dynamic_axes`, whose example sizes must exceed 1."""

    example: Tensor
    dynamic_axes: Mapping[int, str] = {}


def is_exporting() -> bool:
    """Unlike `torch.compiler.is_exporting`, return True in the exporting thread only."""
    return _is_exporting.get()


@contextmanager
def mark_exporting() -> Iterator[None]:
    token = _is_exporting.set(True)
    try:
        yield
    finally:
        _is_exporting.reset(token)
