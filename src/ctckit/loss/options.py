"""The loss's options, as its plans, kernels and front ends share them."""

from typing import NamedTuple


class Options(NamedTuple):
    """The arguments of `ctc_loss` besides its arrays. The operators' schemas name them alike."""

    blank: int = 0
    reduction: str = "none"
    zero_infinity: bool = False
    batch_first: bool = False
    normalize: bool = True
    merge_repeated: bool = True
    max_target_length: int | None = None
    as_torch: bool = False  # without `normalize`: add exp(score) to the gradient, as F.ctc_loss does
    delay_penalty: float = 0.0
