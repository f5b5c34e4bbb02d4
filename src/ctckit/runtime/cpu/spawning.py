"""Threads for where there is no OpenMP team. They last for one call, so no fork or exit can find one idle."""

import functools
import sys

from numba import types

from ctckit.runtime import compiler
from ctckit.runtime.compiler import address_of, call_function, stack_words

_MOST_THREADS = 256
_ON_WINDOWS = sys.platform == "win32"


def _system(name: str, arguments: int) -> types.ExternalFunction:
    """Declares a function of the system that takes so many words and returns one."""
    return types.ExternalFunction(name, types.int64(*[types.int64] * arguments))


_pthread_create = _system("pthread_create", 4)
_pthread_join = _system("pthread_join", 2)
_create_thread = _system("CreateThread", 6)
_wait = _system("WaitForSingleObject", 2)
_close = _system("CloseHandle", 1)


def _spawn(worker: int, argument: int, threads: int) -> None:
    """Starts threads as GOMP_parallel does.

    Any one call of `worker` can finish the job, so a thread that cannot start is no loss.
    """
    words = stack_words(_MOST_THREADS)  # the argument, and then the other threads' handles
    words[0] = argument
    started = 1
    for _ in range(min(threads, _MOST_THREADS) - 1):
        if _ON_WINDOWS:
            words[started] = _create_thread(0, 0, worker, argument, 0, 0)
            has_started = words[started] != 0
        else:
            status = _pthread_create(address_of(words) + 8 * started, 0, worker, argument)
            has_started = status & 0xFFFFFFFF == 0  # it returns only 32 bits
        if has_started:
            started += 1
    call_function(worker, address_of(words), 1)
    for index in range(1, started):
        if _ON_WINDOWS:
            _wait(words[index], -1)
            _close(words[index])
        else:
            _pthread_join(words[index], 0)


@functools.cache
def spawner() -> int:
    """Returns the address of `_spawn`'s machine code."""
    return compiler.load("spawn", __file__, lambda: _spawn, types.void(types.int64, types.int64, types.int64))
