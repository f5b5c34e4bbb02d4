"""The transducer loss's options, as its plans, kernels and front ends share them."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

LONGEST_DURATION = 32  # a GPU thread keeps two values in registers for each frame that an arc may skip
# Of the gradient, for a node's paths beside all paths: less counts as 0, and then the node's logits are not read again.
NEGLIGIBLE_FLOAT32 = 2.0**-40
NEGLIGIBLE_FLOAT64 = 2.0**-100
HIGHEST_LOG_PROBABILITY = 1000.0  # without `normalize`; more could overflow an exponent, and counts as +inf


class Options(NamedTuple):
    """The arguments of `transducer_loss` besides its arrays. The operators' schemas name them alike."""

    blank: int = 0
    reduction: str = "none"
    zero_infinity: bool = False
    durations: tuple[int, ...] = ()  # none for RNN-T
    sigma: float = 0.0
    delay_penalty: float = 0.0
    fastemit: float = 0.0
    normalize: bool = True
    clamp: float = 0.0  # if above 0, the bound on each entry of a sequence's gradient
    modified: bool = False  # a label also moves on by a frame


def read_durations(given: Iterable[int] | None) -> tuple[int, ...]:
    """Checks a TDT model's durations, and returns them as a tuple. For RNN-T's None it is empty."""
    if given is None:
        return ()
    try:
        durations = tuple([each if isinstance(each, int) else operator.index(each) for each in given])
    except TypeError:
        raise TypeError(f"durations must be a list of integers, not {given!r}") from None
    if len(set(durations)) != len(durations) or not any(durations):
        raise ValueError(f"durations must all differ, and one must be above 0, not {list(durations)}")
    if min(durations) < 0 or max(durations) > LONGEST_DURATION:
        raise ValueError(f"durations must be within 0..{LONGEST_DURATION}, not {list(durations)}")
    return durations
