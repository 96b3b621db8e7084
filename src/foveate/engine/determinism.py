"""Deterministic CUDA kernels, without which a resumed run differs from an uninterrupted one."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from foveate.console import logger
from foveate.errors import get_first_line


@contextmanager
def prefer_deterministic_kernels(device: torch.device) -> Iterator[None]:
    """On CUDA, use the deterministic kernel of every operation that has one, inside the block."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Older PyTorch requires it.
    cudnn = torch.backends.cudnn
    is_benchmarking, cudnn.benchmark = cudnn.benchmark, False  # It selects kernels by timing.
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic", UserWarning)
            yield
    finally:
        torch.set_deterministic_debug_mode("default")
        cudnn.benchmark = is_benchmarking


def run_deterministically[Output](function: Callable[[], Output]) -> Output:
    """Call `function` with deterministic kernels required, if they are preferred.

    Attention's backward pass is deterministic only if that is required. If `function` then fails,
    it is called again without deterministic kernels, which stay disabled.
    """
    is_preferred = torch.is_deterministic_algorithms_warn_only_enabled()
    if not (is_preferred and torch.are_deterministic_algorithms_enabled()):
        return function()
    torch.set_deterministic_debug_mode("error")
    try:
        return function()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = get_first_line(error)
    finally:
        torch.set_deterministic_debug_mode("warn")
    torch.set_deterministic_debug_mode("default")
    output = function()
    logger.warning(f"Training is not deterministic, so --resume is not exact ({cause}).")
    return output
