"""The loss's options, as its plans, kernels and front ends share them."""

from typing import NamedTuple

NONE, SUM, MEAN = range(3)  # job.cuh numbers them alike
_REDUCTIONS = {"none": NONE, "sum": SUM, "mean": MEAN}


class Options(NamedTuple):
    blank: int = 0
    reduction: str = "none"
    zero_infinity: bool = False
    batch_first: bool = False
    normalize: bool = True
    merge_repeated: bool = True
    max_target_length: int | None = None
    as_torch: bool = False  # without `normalize`: add exp(score) to the gradient, as F.ctc_loss does


def reduction_number(name: str) -> int:
    if name not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {name!r}")
    return _REDUCTIONS[name]
