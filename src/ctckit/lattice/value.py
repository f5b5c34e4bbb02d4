"""Probabilities on SIMD vectors, each a mantissa and an integer power of two. `value.cuh` has the GPU's.

They cannot underflow, and adding them needs no logarithm. A row of them is stored as LANES mantissas, then their
LANES exponents, and so on.
"""

import math

from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import inline
from ctckit.runtime.cpu.memory import as_integers, load, splat, store
from ctckit.runtime.cpu.simd import Vector, exponent_of, is_double, maximum, times_power_of_two, where
from ctckit.runtime.target import LANES

ZERO = -(2**29)  # the exponent of probability 0; anything under half of it counts as 0 too
LOWEST_SCORE = -2.9e6  # a class further below its frame's best has probability 0
LN_2 = math.log(2)

Value = tuple[Vector, Vector]  # the mantissas and the exponents


@inline
def load_value(row: Pointer, pair: int) -> Value:
    return load(row + 2 * pair), load(as_integers(row) + (2 * pair + LANES))


@inline
def store_value(row: Pointer, pair: int, value: Value) -> None:
    store(row + 2 * pair, value[0])
    store(as_integers(row) + (2 * pair + LANES), value[1])


@inline
def slot_of(pair: int) -> int:
    """Returns where a pair's mantissa is in a row; its exponent is LANES further on."""
    return pair + (pair & -LANES)


@inline
def zero(row: Pointer) -> Value:
    """Returns probability 0 in every lane, in the row's type."""
    return splat(row, 1), splat(as_integers(row), ZERO)


@inline
def shrunk(mantissa: Vector, power: Vector) -> Vector:
    """Returns mantissa * 2^power, for a power of 0 or less."""
    # The floor keeps the number normal, and is so low that it vanishes in any sum.
    return times_power_of_two(mantissa, maximum(power, -200 if is_double(mantissa) else -90))


@inline
def add(a: Value, b: Value) -> Value:
    exponent = maximum(a[1], b[1])
    return shrunk(a[0], a[1] - exponent) + shrunk(b[0], b[1] - exponent), exponent


@inline
def times(a: Value, b: Value) -> Value:
    return a[0] * b[0], maximum(a[1] + b[1], ZERO)


@inline
def normalized(value: Value) -> Value:
    """Returns the same value with its mantissa in [1, 2)."""
    excess = exponent_of(value[0])
    return times_power_of_two(value[0], 0 - excess), value[1] + excess


@inline
def split_log(x: float) -> tuple[float, int]:
    """Returns (rest, power), where exp(x) = exp(rest) * 2^power. NaN gives probability 0."""
    if not x > ZERO // 2 * LN_2:
        return 0.0, ZERO
    power = math.floor(x * (1 / LN_2) + 0.5)
    return x - power * LN_2, power


@inline
def choose(mask: Vector, a: Value, b: Value) -> Value:
    """Returns `a` in the lanes where the mask is set, and `b` in the others."""
    return where(mask, a[0], b[0]), where(mask, a[1], b[1])
