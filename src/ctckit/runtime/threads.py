"""How many threads CPU kernels may have, and whose they are.

torch's own OpenMP team is used where there is one: its workers spin after every torch operation, and would
compete with other threads for the cores. It is always asked for whole, because libgomp ends the threads that a
smaller team leaves out and has to start them again. Numba's `parallel=True` is not used, as it kills forked
DataLoader workers and resets torch's thread count.
"""

import ctypes
import functools
import os
import sys

from ctckit.runtime.environment import setting
from ctckit.runtime.libraries import function_address

_forked = False


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available() -> int:
    """Returns the thread count for NumPy inputs: CTCKIT_THREADS, else torch's if it is imported, else every core."""
    chosen = setting("CTCKIT_THREADS")
    if chosen:
        if not chosen.isdecimal() or int(chosen) < 1:
            raise ValueError(f"CTCKIT_THREADS must be a positive integer, not {chosen!r}")
        return int(chosen)
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else cores()


def team(threads: int) -> tuple[int, int]:
    """Returns the size of torch's team and the address of the function that starts it.

    Both are 0 if that team has fewer than `threads`.
    """
    torch = sys.modules.get("torch")
    size = torch.get_num_threads() if torch else 0
    return whole_team(size) if size >= threads else (0, 0)


def whole_team(size: int) -> tuple[int, int]:
    """Returns what `team` does, for a caller that knows torch's thread count."""
    return (0, 0) if _forked else (size, _openmp())


@functools.cache
def _openmp() -> int:
    try:
        return function_address(ctypes.CDLL(sys.modules["torch"]._C.__file__), "GOMP_parallel")
    except (OSError, AttributeError):
        return 0


def _after_fork() -> None:
    """Keeps a child from using the team, since it inherits the record of it and none of its threads."""
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
