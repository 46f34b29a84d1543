"""Threads: none of BLAS's, and a few of our own. NumPy releases the GIL while it computes.

BLAS's threads busy-wait, so two runs that share cores each become many times slower. Their number also changes the
last bits of a product. Ours sleep, and a result never depends on which one does the work, so if the system refuses
a thread, the caller does that work itself.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from functools import cache, partial
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from mnist_bp.utils.system import get_cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_SHORT_JOB_THREADS = 4  # for jobs such as scoring a test set

_get_controller = cache(ThreadpoolController)


def limit_blas_threads() -> AbstractContextManager[object]:
    """The limit applies at once, and a `with` block ends it. Under OpenMP each thread must set its own."""
    limit: AbstractContextManager[object] = _get_controller().limit(limits=1)
    return limit


@cache
def _raise_mmap_threshold() -> None:
    """Once glibc has freed a block this large, it reuses freed memory, which avoids page faults at every step."""
    np.empty(31 * 2**20, np.uint8)


def _initialize_worker() -> None:
    limit_blas_threads()
    np.seterr(all="ignore")  # the caller checks its results for overflow


def _start_executor() -> ThreadPoolExecutor | None:
    executor = ThreadPoolExecutor(1)
    try:
        executor.submit(_initialize_worker)
    except RuntimeError:  # the system refused the thread
        return None
    return executor


class ThreadPool:
    """The calling thread, and up to `size - 1` workers that start on first use.

    Each worker is an executor of its own, so the nth item always goes to the same thread, whose cache has its data.
    """

    def __init__(self, size: int) -> None:
        _raise_mmap_threshold()
        self.size = size
        self._executors: dict[int, ThreadPoolExecutor | None] = {}

    def submit(self, worker: int, function: Callable[[Item], Result], item: Item) -> Callable[[], Result]:
        """Return a function that waits for the result."""
        if worker not in self._executors:
            self._executors[worker] = _start_executor()
        executor = self._executors[worker]
        return executor.submit(function, item).result if executor else partial(function, item)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Use one thread for each item."""
        pending = [self.submit(worker, function, item) for worker, item in enumerate(items[1:])]
        return [function(items[0]), *[get_result() for get_result in pending]]

    def close(self) -> None:
        for executor in filter(None, self._executors.values()):
            executor.shutdown()


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item], threads: int | None = None) -> list[Result]:
    """list(map(function, items)), on a few threads."""
    count = max(1, min(threads or get_cpu_count(), MAX_SHORT_JOB_THREADS, len(items)))
    with limit_blas_threads(), closing(ThreadPool(count)) as pool:
        results = pool.map(lambda start: [function(item) for item in items[start::count]], range(count))
    return [results[index % count][index // count] for index in range(len(items))]


def parallel_imap(function: Callable[[Item], Result], items: Sequence[Item], threads: int) -> Iterator[Result]:
    """map(function, items), computing a few results in parallel whenever the previous ones have been consumed."""
    with closing(ThreadPool(min(threads, MAX_SHORT_JOB_THREADS))) as pool:
        for start in range(0, len(items), pool.size):
            yield from pool.map(function, items[start : start + pool.size])


def prefetch_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """map(function, items), computing each result on another thread while the previous one is in use."""
    first, *others = items
    with closing(ThreadPool(2)) as pool:
        result = function(first)
        for item in others:
            get_result = pool.submit(0, function, item)
            yield result
            result = get_result()
        yield result
