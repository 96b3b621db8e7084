"""Collective operations under torchrun. With a world size of 1, they run locally.

Every process runs the same code and receives every result, so all processes take the same
branches. All processes must call these functions in the same order.
"""

import atexit
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from itertools import islice
from typing import Any

from foveate.errors import FoveateError

_COLLECTIVE_TIMEOUT = timedelta(hours=12)  # One process may work alone, as in tuning NMS.
_rank_and_size = ContextVar("rank_and_size", default=(0, 1))


@contextmanager
def join_process_group(on_cpu: bool) -> Iterator[None]:
    """Enable the collective operations inside the block. Outside the block, they run locally."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    from accelerate import PartialState

    state = PartialState(cpu=on_cpu, timeout=_COLLECTIVE_TIMEOUT)
    atexit.register(state.destroy_process_group)
    token = _rank_and_size.set((state.process_index, state.num_processes))
    try:
        yield
    finally:
        _rank_and_size.reset(token)


def get_rank() -> int:
    return _rank_and_size.get()[0]


def get_world_size() -> int:
    return _rank_and_size.get()[1]


def map_across_ranks[Item, Output](
    function: Callable[[Sequence[Item]], Iterable[Output]], items: Sequence[Item]
) -> Iterator[Output]:
    """Yield the output for each item, in order. `function` gets this process's shard."""
    is_sharded = get_world_size() > 1
    yield from gather_in_order(
        function(items[get_rank() :: get_world_size()] if is_sharded else items)
    )


def gather_in_order[Output](outputs: Iterable[Output]) -> Iterator[Output]:
    """Interleave every process's `outputs`, which are those of the items rank, rank + size, ..."""
    if get_world_size() == 1:
        yield from outputs
        return
    from accelerate.utils import gather_object

    outputs = iter(outputs)
    while gathered_outputs := gather_object(list(islice(outputs, 1))):
        yield from gathered_outputs


def run_on_main_process[Output](function: Callable[[], Output]) -> Output:
    """Call `function` on rank 0, and broadcast its result or `FoveateError` to every process."""
    if get_world_size() == 1:
        return function()
    from accelerate.utils import broadcast_object_list

    try:
        local_result = function() if get_rank() == 0 else None
    except FoveateError as error:
        broadcast_object_list([error])
        raise
    [result] = broadcast_object_list([local_result])
    if isinstance(result, FoveateError):
        raise result
    return result


def broadcast_value[Output](value: Output) -> Output:
    """Return rank 0's `value`. Floating-point results can differ between devices."""
    return run_on_main_process(lambda: value)


def replicate_module(module: Any) -> Any:
    """Wrap `module` in DistributedDataParallel, which averages gradients over the processes."""
    if get_world_size() == 1:
        return module
    from accelerate import Accelerator, DistributedDataParallelKwargs

    options = DistributedDataParallelKwargs(find_unused_parameters=True)
    on_cpu = next(module.parameters()).is_cpu
    accelerator = Accelerator(device_placement=False, cpu=on_cpu, kwargs_handlers=[options])
    return accelerator.prepare_model(module)


def broadcast_buffers(module: Any) -> None:
    """Copy rank 0's buffers of `module`, such as batch norm statistics, to every process."""
    if get_world_size() > 1:
        from accelerate.utils import broadcast

        broadcast(list(module.buffers()))


def get_main_process_time() -> float:
    """Return rank 0's monotonic time, which deadlines refer to."""
    return run_on_main_process(time.monotonic)


def is_past_deadline(deadline: float) -> bool:
    return math.isfinite(deadline) and get_main_process_time() > deadline
