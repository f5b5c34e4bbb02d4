"""How the losses of a batch become one result. `reduction.cuh` has the GPU's."""

import math

from ctckit.runtime.cpu.kernel import Hint, noinline
from ctckit.runtime.cpu.memory import count_up, is_null

NONE, SUM, MEAN, MEAN_BATCH, MEAN_VOLUME = range(5)
OUTCOME_BYTES = 48  # room for an Outcome of reduction.cuh
_REDUCTIONS = {"none": NONE, "sum": SUM, "mean": MEAN, "mean_batch": MEAN_BATCH, "mean_volume": MEAN_VOLUME}


def reduction_number(name: str) -> int:
    """Checks a reduction's name, and returns the number that kernels know it by."""
    if name not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, _REDUCTIONS))}, not {name!r}")
    return _REDUCTIONS[name]


@noinline
def report(job: Hint, sequences: int, sequence: int, length: int, loss: float) -> None:
    """Records a loss and its weight in the result. The last sequence to finish adds them up, in the batch's order."""
    divisor = 0
    if job.reduction == MEAN:
        divisor = sequences * max(length, 1)
    elif job.reduction == MEAN_BATCH:
        divisor = sequences
    elif job.reduction == MEAN_VOLUME:
        for index in range(sequences):
            divisor += job.given.target_lengths[index]
    share = 1 / max(divisor, 1)
    if job.is_probability and loss <= 0:  # by rounding
        loss = 0.0
    if math.isnan(loss):
        job.weights[sequence] = loss
    else:
        job.weights[sequence] = share if loss < math.inf else 0.0
    job.losses[sequence] = 0 if job.zero_infinity and loss == math.inf else loss * share
    if is_null(job.result):
        return
    if job.reduction == NONE:
        job.result[sequence] = job.losses[sequence]
    elif count_up(job.finished) == sequences - 1:
        total = 0.0
        for index in range(sequences):
            total += job.losses[index]
        job.result[0] = total
