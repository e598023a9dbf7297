"""Running work once for all ranks, or dividing it among them, without importing PyTorch."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from .errors import UserError
from .prefetch import prefetch_map

Item = TypeVar("Item")
Result = TypeVar("Result")

# Items per rank between two collectives, which keeps any wait far below the collective timeout.
_CHUNK_SIZE = 256
# Calls shorter than this are mostly Python, and take 1.6 times as long in threads (GIL contention).
_MIN_THREADED_SECONDS = 1e-3


class Communicator:
    """The part of ``detectron2.utils.comm`` that data and evaluation use.

    Attributes:
        backend: that module, set by `initialize_detectron2`. None means a single process.
    """

    backend: Any = None

    def get_rank(self) -> int:
        return self.backend.get_rank() if self.backend else 0

    def get_world_size(self) -> int:
        return self.backend.get_world_size() if self.backend else 1

    def is_main_process(self) -> bool:
        return self.get_rank() == 0

    def gather(self, value: Any) -> list[Any]:
        return self.backend.gather(value) if self.backend else [value]

    def all_gather(self, value: Any) -> list[Any]:
        return self.backend.all_gather(value) if self.backend else [value]


comm = Communicator()


def run_on_main_process(function: Callable[[], Result]) -> Result:
    """Call ``function`` on rank 0. Every rank returns its result, or raises its error."""
    if comm.get_world_size() == 1:
        return function()
    outcome = _capture_error(function) if comm.is_main_process() else None
    return _raise_if_error(comm.all_gather(outcome)[0])


def map_across_ranks(
    function: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[Result]:
    """Yield ``map(function, items)`` on every rank; each computes its shard in threads.

    Args:
        function: thread-safe, with a picklable result.
        items: the same on every rank.
        title: of the progress bar.
    """
    rank, world_size = comm.get_rank(), comm.get_world_size()
    thread_count = min(max((os.cpu_count() or 1) // world_size, 2), 16)
    disable = None if comm.is_main_process() else True
    with tqdm(desc=title, total=len(items), leave=False, unit="image", disable=disable) as bar:
        for start in range(0, len(items), _CHUNK_SIZE * world_size):
            chunk = items[start : start + _CHUNK_SIZE * world_size]
            local_results = _map_in_threads(function, chunk[rank::world_size], thread_count)
            outcomes = comm.all_gather(_capture_error(partial(list, local_results)))
            shards = [_raise_if_error(outcome) for outcome in outcomes]
            for index in range(len(chunk)):
                yield shards[index % world_size][index // world_size]
            bar.update(len(chunk))


def _map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> Iterator[Result]:
    start = time.perf_counter()
    yield from map(function, items[:2])
    if time.perf_counter() - start < 2 * _MIN_THREADED_SECONDS:
        thread_count = 0
    yield from prefetch_map(function, items[2:], thread_count, prefetch_count=4 * thread_count)


def _capture_error(function: Callable[[], Result]) -> Result | OSError | UserError:
    try:
        return function()
    except (OSError, UserError) as error:
        return error


def _raise_if_error(outcome: Result | OSError | UserError) -> Result:
    if isinstance(outcome, OSError | UserError):
        raise outcome
    return outcome
