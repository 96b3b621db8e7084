"""A while loop over tensors that runs in Python, and is exported as an ONNX Loop.

`torch.while_loop` compiles its body with Dynamo, in eager mode too, which takes seconds. Here the
body is traced once between two marker nodes, which `models.onnx_graph` replaces with the Loop.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

LOOP_DOMAIN = "foveate.loops"


def is_symbolic(tensor: Tensor) -> bool:
    """Whether `torch.export` is tracing `tensor`. `is_exporting` alone is True in all threads."""
    return torch.compiler.is_exporting() and type(tensor) is not Tensor


def run_while_loop(
    condition: Callable[..., Tensor], body: Callable[..., Sequence[Tensor]], *state: Tensor
) -> Sequence[Tensor]:
    """Replace `state` with `body(*state)`, of the same dtypes, while `condition(*state)` holds."""
    if is_symbolic(state[0]):
        next_state = body(*_add_marker("Begin", condition(*state), state))
        return _add_marker("End", condition(*next_state), next_state)
    while condition(*state):
        state = tuple(body(*state))
    return state


def _add_marker(name: str, condition: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.onnx.ops.symbolic_multi_out(
        f"{LOOP_DOMAIN}::{name}",
        [condition, *state],
        dtypes=[tensor.dtype for tensor in state],
        shapes=[tensor.shape for tensor in state],
        version=1,
    )
