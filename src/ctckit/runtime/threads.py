"""Runs one native function on several threads.

torch's own OpenMP team is used where there is one: its workers spin after every torch operation, and would
compete with a second pool for the cores. Numba's `parallel=True` is not used, as it kills forked DataLoader
workers and resets torch's thread count.
"""

import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

WORKER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Waking a thread takes 3 to 50 µs, so each must have at least this much to do.
_LEAST_NANOSECONDS_A_THREAD = 60_000
_forked = False


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available() -> int:
    """The thread count for NumPy inputs: CTCKIT_THREADS, else torch's if it is imported, else every core."""
    if chosen := os.environ.get("CTCKIT_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise ValueError(f"CTCKIT_THREADS must be a positive integer, not {chosen!r}")
        return int(chosen)
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else cores()


def worth_waking(threads: int, tasks: int, nanoseconds: float) -> int:
    """How many threads to give a job of about that duration."""
    return max(1, min(threads, tasks, int(nanoseconds // _LEAST_NANOSECONDS_A_THREAD)))


@functools.cache
def _openmp_launcher() -> Any:
    try:
        launcher = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    launcher.argtypes = [WORKER, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    launcher.restype = None
    return launcher


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), thread_name_prefix="ctckit")


def _after_fork() -> None:
    """The child inherits the records of both pools, and none of their threads."""
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(worker: Any, argument: Any, threads: int) -> None:
    """Calls `worker(argument)` on up to `threads` threads. Any one call must be able to finish the job."""
    if threads == 1:
        worker(argument)
    elif not _forked and sys.modules.get("torch") and (launcher := _openmp_launcher()):
        launcher(worker, argument, threads, 0)
    else:
        helpers = [_pool().submit(worker, argument) for _ in range(threads - 1)]
        try:
            worker(argument)
        finally:
            # Even on Ctrl-C: the caller is about to free what they write to.
            wait([helper for helper in helpers if not helper.cancel()])
