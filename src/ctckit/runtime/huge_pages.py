"""Asks Linux for huge pages. Faulting in small ones takes longer than any of our kernels takes to fill them."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Iterator

import numpy as np

from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.libraries import function_address
from ctckit.runtime.sizes import Int, round_up
from ctckit.runtime.steps import Steps

_LEAST_BYTES = 4 << 20  # two huge pages, so that one lies wholly inside


def ask_for(steps: Steps, address: Int, size: Int) -> None:
    """Asks for huge pages, before new memory is first written. A refusal does no harm."""
    if sys.platform == "linux":
        madvise = function_address(ctypes.CDLL(None), "madvise")
        with steps.when(size - (_LEAST_BYTES - 1)):
            steps.call(madvise, round_up(address, mmap.PAGESIZE), size - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


@contextlib.contextmanager
def for_outputs(steps: Steps) -> Iterator[None]:
    """Surrounds a plan's steps. Its outputs are known only after them, and must be asked for before."""
    yield
    later = steps.body
    steps.body = []
    for name, (shape, dtype) in steps.outputs.items():
        item_bytes = FLOAT_BYTES.get(dtype) or np.dtype(dtype).itemsize
        ask_for(steps, steps.addresses[name], math.prod(shape, start=item_bytes))
    steps.body += later
