"""Compiles a layer's kernels side by side.

Its division depends on the pass and on the batch's size, and each takes a second or two to compile. So while the user
waits for one, the other cores compile those that the next calls are likeliest to need.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

from ctckit.rnn.cuda import tiers
from ctckit.rnn.cuda.programs import resident_program
from ctckit.rnn.cuda.tiers import Tier
from ctckit.rnn.layer import Stack
from ctckit.runtime import threads
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.cuda.program import Constants, Program

MOST_AT_ONCE = 12  # each takes some hundred megabytes
_BATCH_GRAIN = 8
_LARGEST_USUAL_BATCH = 256


@functools.lru_cache(maxsize=1024)
def beside(gpu: Gpu, stack: Stack, tier: Tier, sequences: int, trains: bool) -> None:
    """Compiles the tier's kernel and others with it, unless it is in the cache."""
    from ctckit.runtime.cuda import nvrtc

    layer = stack.layers[0]
    at_once = min(threads.cores(), MOST_AT_ONCE)
    if tier.division is None or at_once == 1:
        return
    wanted: list[tuple[Program, Constants]] = [resident_program(layer, tier.division)]
    if nvrtc.is_stored(*wanted[0], gpu.capability):
        return
    sizes = [sequences, *range(_BATCH_GRAIN, _LARGEST_USUAL_BATCH + 1, _BATCH_GRAIN)]
    sizes.sort(key=lambda size: abs(math.log(max(size, 1) / max(sequences, 1))))  # the nearest first
    for size in sizes:
        for backward in (False, True) if trains else (False,):
            division = tiers.choose(gpu, stack, 2, size, backward).division
            if division is not None:
                wanted.append(resident_program(layer, division))
    with ThreadPoolExecutor(at_once) as pool:
        for program, constants in list(dict.fromkeys(wanted))[:at_once]:
            pool.submit(nvrtc.image, program, constants, gpu.capability)  # an error shows when the kernel is used
