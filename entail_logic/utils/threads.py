"""Running a kernel on chunks of rows in several threads, and limiting the thread count.

numba's thread pools are unsafe either after a fork or under concurrent calls, so the kernels
release the GIL and run on Python threads.
"""

import ctypes
import inspect
import math
import mmap
import os
import sys
from annotationlib import Format
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from numbers import Integral
from typing import cast

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from entail_logic.utils import progress
from entail_logic.utils.errors import ParameterError

# Processes the rows from start to stop, and returns False to abort the run.
type Worker = Callable[[int, int], bool]

THREAD_LIMIT_VARIABLES = ("ENTAIL_LOGIC_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS")

# Cost is measured in instructions times rows. One thread does a few billion per second.
_MIN_COST_PER_THREAD = 2_000_000
_MAX_COST_PER_CHUNK = 100_000_000  # Ctrl-C and progress are handled between chunks
_MIN_COST_FOR_PROGRESS = 10_000_000_000
_CHUNKS_PER_THREAD = 8

_INITIAL_PREFAULT_BYTES = 4 * 2**20
_MAX_PREFAULT_BYTES = 128 * 2**20
_MADV_POPULATE_WRITE = 23

_thread_limit: ContextVar[int | None] = ContextVar("thread limit", default=None)


def run_in_chunks(
    create_worker: Callable[[], Worker],
    row_count: int,
    cost_per_row: int,
    threads: int | None,
    block_rows: int = 1,
    result: np.ndarray | None = None,
) -> bool:
    """Process all rows in chunks, and return False as soon as a worker does.

    Each thread calls `create_worker` once, so a worker can own its scratch memory. Chunks start at
    multiples of `block_rows`. `result` is the newly allocated array that the workers fill, if any.
    """
    validate_thread_count(threads)
    total_cost = row_count * cost_per_row
    useful_threads = min(total_cost // _MIN_COST_PER_THREAD, math.ceil(row_count / block_rows))
    if useful_threads == 0:
        return create_worker()(0, row_count)
    thread_count = min(useful_threads, threads or get_thread_count())
    chunk_count = math.ceil(total_cost / _MAX_COST_PER_CHUNK)
    if thread_count > 1:  # several chunks per thread balance the load if one thread starts late
        chunk_count = max(chunk_count, min(_CHUNKS_PER_THREAD * thread_count, useful_threads))
    chunk_rows = block_rows * math.ceil(row_count / (chunk_count * block_rows))
    pending_starts = deque(range(0, row_count, chunk_rows))

    def process_chunks() -> bool:
        worker = create_worker()
        try:
            while True:
                try:
                    start = pending_starts.popleft()
                except IndexError:
                    return True
                stop = min(start + chunk_rows, row_count)
                if not worker(start, stop):
                    return False
                if advance:
                    advance(stop - start)
        finally:
            pending_starts.clear()  # an early exit stops the other threads too

    is_long = total_cost > _MIN_COST_FOR_PROGRESS
    with progress.track_task("Evaluating rows", row_count) if is_long else nullcontext() as advance:
        if thread_count == 1:
            return process_chunks()
        _prefault_pages(result, _INITIAL_PREFAULT_BYTES)
        futures = [_get_thread_pool().submit(process_chunks) for _ in range(thread_count - 1)]
        _prefault_pages(result, _MAX_PREFAULT_BYTES)
        outcomes = [process_chunks()]
        outcomes += [future.result() for future in futures if not future.cancel()]
        return all(outcomes)


def validate_thread_count(threads: int | None) -> None:
    """Raise `ParameterError` unless `threads` is None or a positive integer."""
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise ParameterError(
            f"threads= must be an integer of at least 1, got {threads!r}. "
            "Omit it to use every available core."
        )


def get_thread_count() -> int:
    """Return the limit of the current job or of the environment, or else the available cores."""
    if limit := _thread_limit.get():
        return limit
    for name in THREAD_LIMIT_VARIABLES:
        if os.environ.get(name, "").isdecimal():
            return max(int(os.environ[name]), 1)
    return int(joblib.cpu_count())  # follows the CPU affinity and a container's CPU quota


@contextmanager
def limit_threads(threads: int | None) -> Iterator[None]:
    """Limit everything in the block to `threads` threads, including numpy's linear algebra."""
    validate_thread_count(threads)
    if threads is None:
        yield
        return
    with _thread_limit.set(threads), threadpool_limits(min(int(threads), joblib.cpu_count())):
        yield


def apply_thread_limit[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function to run under `limit_threads` of its `threads` argument."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)

    @wraps(function)
    def call_with_limit(*args: P.args, **kwargs: P.kwargs) -> R:
        positional = dict(zip(signature.parameters, args, strict=False))
        with limit_threads(cast(int | None, (positional | kwargs).get("threads"))):
            return function(*args, **kwargs)

    return call_with_limit


def _prefault_pages(array: np.ndarray | None, max_bytes: int) -> None:
    """Map the first pages of a new array from the calling thread, which will also free them.

    Linux keeps freed pages in per-core lists, so other threads would receive pages that have long
    been unused. In a virtual machine the host must first map those, at ten times the cost.
    """
    if sys.platform == "linux" and array is not None and array.nbytes > _INITIAL_PREFAULT_BYTES:
        address = ctypes.c_void_p(array.ctypes.data & -mmap.PAGESIZE)
        size = ctypes.c_size_t(min(array.nbytes, max_bytes))
        _load_c_library().madvise(address, size, _MADV_POPULATE_WRITE)  # a no-op on old kernels


@cache
def _load_c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="entail-logic")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # threads do not survive fork
