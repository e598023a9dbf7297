"""An ordered map that prefetches in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    prefetch_count: int = 0,
) -> Generator[Result, None, None]:
    """Yield ``map(function, items)``, computed in a thread pool.

    Image decoding and warping release the GIL, so threads scale as well as processes for them.

    Args:
        function: thread-safe.
        items: may be infinite.
        thread_count: 0 computes in the calling thread.
        prefetch_count: the number of results computed in advance; at least ``thread_count``.
    """
    if thread_count < 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(prefetch_count, thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
