"""The exponential function on SIMD vectors, and the row statistics of a softmax."""

import math

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import load, load_first, prefetch, splat
from ctckit.runtime.cpu.simd import (
    Vector,
    bits_of,
    fma,
    full_like,
    is_double,
    max_of_lanes,
    maximum,
    minimum,
    sum_of_lanes,
    times_power_of_two,
    where,
)
from ctckit.runtime.target import LANES

_LOG2_E = 1 / math.log(2)
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.121944400546905827679e-4  # the first multiplies exactly
_TAYLOR = tuple(1 / math.factorial(n) for n in range(14))


@inline
def _reduced(x: Vector) -> tuple[Vector, Vector, Vector]:
    """Returns (r, q, k) such that exp(x) = (1 + r * q) * 2^k, for |x| up to 2.9 million."""
    # Adding this leaves the nearest integer in the lowest bits.
    rounder = full_like(x, 1.5 * 2.0**52 if is_double(x) else 1.5 * 2.0**23)
    shifted = fma(x, _LOG2_E, rounder)
    power = shifted - rounder
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    degree = 13 if is_double(x) else 7
    quotient = full_like(x, _TAYLOR[degree])
    for n in range(degree - 1, 0, -1):
        quotient = fma(quotient, rest, _TAYLOR[n])
    return rest, quotient, bits_of(shifted) - bits_of(rounder)


@inline
def split_exp(x: Vector) -> tuple[Vector, Vector]:
    """Returns exp(x) as a mantissa in [0.7, 1.42] and a power of two."""
    rest, quotient, power = _reduced(x)
    return fma(rest, quotient, 1), power


@inline
def clamped_expm1(x: Vector) -> Vector:
    """Returns exp(x) - 1, accurate near 0, with x held to -60..60. NaN stays NaN."""
    rest, quotient, power = _reduced(minimum(60, maximum(-60, x)))
    scale = times_power_of_two(full_like(x, 1), power)
    return fma(rest * quotient, scale, scale - 1)


@inline
def tanh(x: Vector) -> Vector:
    growth = clamped_expm1(x + x)
    return growth / (growth + 2)


@inline
def exp_negative(x: Vector) -> Vector:
    """Returns exp(x) for x <= 0. NaN stays NaN; results too small to multiply without denormals are 0."""
    mantissa, power = split_exp(x)
    # The mantissa carries a NaN; adding to the exponent field of 1 keeps it out of the integer sum.
    scale = times_power_of_two(full_like(x, 1), power)
    least = -650.0 if is_double(x) else -69.0
    return where(x < least, 0, mantissa * scale)


@noinline
def row_maximum(row: Pointer, count: int) -> float:
    """Returns the greatest value that is not NaN."""
    even = odd = splat(row, -math.inf)
    start = 0
    while start + 2 * LANES <= count:
        even = maximum(load(row + start), even)
        odd = maximum(load(row + (start + LANES)), odd)
        start += 2 * LANES
    while start < count:
        even = maximum(load_first(row + start, count - start, -math.inf), even)
        start += LANES
    return max_of_lanes(maximum(even, odd))


@noinline
def row_exp_sum(row: Pointer, count: int, shift: float, next_row: Pointer) -> float:
    """Returns the sum of exp(row - shift). `next_row` is fetched into the cache meanwhile."""
    total = splat(row, 0)
    if 2 * LANES < count < 4 * LANES:  # as an alphabet is; exponentials overlap only where LLVM sees them in a row
        for start in range(0, 4 * LANES, LANES):
            prefetch(next_row + start)
            total += exp_negative(load_first(row + start, count - start, -math.inf) - shift)
        return sum_of_lanes(total)
    start = 0
    while start + LANES <= count:
        prefetch(next_row + start)
        total += exp_negative(load(row + start) - shift)
        start += LANES
    if start < count:
        prefetch(next_row + (count - 1))
        total += exp_negative(load_first(row + start, count - start, -math.inf) - shift)
    return sum_of_lanes(total)
