"""Run as many checks at once as the machine has room for.

They get processes, since the JIT's front end and NumPy's bfloat16 casts hold the GIL.
"""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t
from typing import TypeVar
from unittest import mock

from nojit import Error
from nojit.cuda import driver
from nojit_aot.parity import ONE_THREAD

T = TypeVar("T")
R = TypeVar("R")

# The memory that a check takes, in sizes of its largest array. The reference works in float64, on the host.
_HOST_COPIES, _GPU_COPIES = 12, 8
# From cuda.h.
_COMPUTE_MODE, _SHARED_BY_PROCESSES = 20, 0


def side_by_side(check: Callable[[T], R], cases: Sequence[T], platform: str, jobs: int, largest: int) -> Iterator[R]:
    """The results, in order. `largest` is the bytes of the largest array in any check."""
    count = max(min(jobs, len(cases), room_for(largest, platform)), 1)
    # Triton's own key misses some edits, so the user's cache could answer for the JIT with the old source's kernel.
    with tempfile.TemporaryDirectory() as triton_cache:
        pool = _pool(platform, count)
        try:
            with mock.patch.dict(os.environ, ONE_THREAD, TRITON_CACHE_DIR=triton_cache):
                results = pool.map(check, cases)  # starts the processes
            yield from results
        except BrokenExecutor:
            raise Error("a check's process crashed or was killed; if memory ran out, pass fewer --jobs") from None
        finally:
            pool.shutdown(cancel_futures=True)


def room_for(largest: int, platform: str) -> int:
    """In half of this machine's memory, and in what its GPU has free."""
    on_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // (_HOST_COPIES * largest)
    return min(on_host, _room_on_gpu(largest)) if platform == "cuda" else on_host


def _room_on_gpu(largest: int) -> int:
    handle = driver.query("cuDeviceGet", c_int, 0)
    if driver.query("cuDeviceGetAttribute", c_int, _COMPUTE_MODE, handle) != _SHARED_BY_PROCESSES:
        return 1  # and a context in this process would shut that one out
    with driver.device(0).made_current():
        free = driver.query("cuMemGetInfo_v2", c_size_t, byref(c_size_t()))
    return free // (_GPU_COPIES * largest)


def _pool(platform: str, count: int) -> Executor:
    # A TPU belongs to one process. On `cpu`, a lone process would only import JAX again.
    if platform == "tpu" or (platform == "cpu" and count == 1):
        return ThreadPoolExecutor(count)
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _end_with_parent)


def _end_with_parent() -> None:
    """Left alone, a process of the pool outlives a killed parent, and keeps its memory on the GPU."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
