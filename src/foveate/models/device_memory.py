"""Copying batches to an accelerator, and splitting those that do not fit in its memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.console import logger


def stack_on_device(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack `tensors` on `device`. From the CPU to CUDA, the host does not wait for the copy."""
    if device.type != "cuda" or not tensors[0].is_cpu:
        return torch.stack(list(tensors)).to(device)
    # A copy from pageable memory would wait for all earlier kernels.
    buffer = torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype, pin_memory=True)
    return torch.stack(list(tensors), out=buffer).to(device, non_blocking=True)


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` if it is on `device`, or else a copy that `stack_on_device` makes."""
    return tensor if tensor.device == device else stack_on_device([tensor], device)[0]


@dataclass
class BatchSplitter:
    """Halves the size of a batch's chunks whenever the device runs out of memory.

    Attributes:
        max_size: The largest chunk to try from now on. None until a batch has failed.
    """

    max_size: int | None = None

    def run_in_chunks[Output](self, function: Callable[[int], Output], batch_size: int) -> Output:
        """Return `function(chunk_size)`, which has to process the whole batch on each call."""
        chunk_size = max(1, min(batch_size, self.max_size or batch_size))
        while True:
            try:
                return function(chunk_size)
            except torch.OutOfMemoryError:
                if chunk_size == 1:
                    raise
            # The retry is outside the handler, whose traceback keeps the failed tensors alive.
            self.max_size = chunk_size = (chunk_size + 1) // 2
            logger.warning(f"The device is out of memory. Retrying in chunks of {chunk_size}.")
