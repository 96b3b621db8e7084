"""Prefetching on threads. Pillow releases the GIL while decoding, so processes are not needed."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_WORKER_COUNT = min(os.cpu_count() or 1, 16)


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], batch_size: int = _WORKER_COUNT
) -> Iterator[Output]:
    """Like `map`, but on a thread pool. The prefetch queue is bounded, which limits memory use.

    A consumer whose outputs are large passes its small `batch_size`, which shortens the queue.
    """
    max_pending_count = max(_WORKER_COUNT, 4 * min(batch_size, _WORKER_COUNT))
    pending_futures: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(_WORKER_COUNT) as pool:
        for item in items:
            pending_futures.append(pool.submit(function, item))
            if len(pending_futures) > max_pending_count:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()


def prefetch_items[Item](items: Iterator[Item], count: int) -> Iterator[Item]:
    """Yield `items`, none of which is None. A thread computes up to `count` of them ahead."""
    with ThreadPoolExecutor(1) as pool:
        pending_futures = deque(pool.submit(next, items, None) for _ in range(count))
        try:
            while (item := pending_futures.popleft().result()) is not None:
                pending_futures.append(pool.submit(next, items, None))
                yield item
        finally:
            pool.shutdown(cancel_futures=True)
