"""Sums and ranks the hypotheses of either beam search."""

import math
from typing import Any

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import inline, noinline

NEVER = -math.inf
LOWEST = -1e300  # the cutoff before there is any, which still turns away probability 0


@inline
def log_add(a: float, b: float) -> float:
    """Returns log(exp(a) + exp(b))."""
    high = max(a, b)
    low = min(a, b)
    return high if low == NEVER else high + math.log1p(math.exp(low - high))


@noinline
def least_kept(numbers: Pointer, count: int, keep: int) -> tuple[float, int]:
    """Returns the least of the `keep` greatest, and how many of those are equal to it. Reorders the numbers."""
    low = 0
    high = count - 1
    while low < high:  # Hoare's selection
        pivot = numbers[keep - 1]
        left = low
        right = high
        while left <= right:
            while numbers[left] > pivot:
                left += 1
            while numbers[right] < pivot:
                right -= 1
            if left <= right:
                numbers[left], numbers[right] = numbers[right], numbers[left]
                left = left + 1
                right = right - 1
        low = left if right < keep - 1 else low
        high = right if keep - 1 < left else high
    ties = 0
    for index in range(keep):
        ties += numbers[index] == numbers[keep - 1]
    return numbers[keep - 1], ties


@noinline
def keep_best(pool: Any, count: int, keep: int, cutoff: float, numbers: Pointer) -> tuple[int, float]:
    """Packs at most `keep` prefixes that reach the cutoff, the earlier of equals first.

    Returns their number, and the cutoff, which rises to the last one's score if there were too many.
    """
    passing = 0
    ties = count
    for index in range(count):
        numbers[passing] = pool[index].score
        passing += pool[index].score >= cutoff
    if passing > keep:
        cutoff, ties = least_kept(numbers, passing, keep)
    kept = 0
    for index in range(count):
        score = pool[index].score
        if score > cutoff or (score == cutoff and ties > 0):
            if kept != index:
                pool[kept] = pool[index]
            kept = kept + 1
            ties = ties - (score == cutoff)
    return kept, cutoff
