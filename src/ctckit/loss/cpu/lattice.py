"""One frame of the CTC recurrences on SIMD vectors.

Lane j owns the pair (blank before label j, label j); pair L has only its blank. With q and p the emissions:

    forward:   blank[j] = q * (blank[j] + label[j-1])
               label[j] = p * (label[j] + blank[j] + label[j-1] if it differs from label j)
    backward:  the mirror image, from the last pair down.
"""

import math
from typing import NamedTuple

from ctckit.lattice.value import (
    LOWEST_SCORE,
    ZERO,
    Value,
    add,
    choose,
    load_value,
    normalized,
    shrunk,
    slot_of,
    split_log,
    store_value,
    times,
    zero,
)
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import split_exp
from ctckit.runtime.cpu.kernel import inline, noinline
from ctckit.runtime.cpu.memory import as_integers, gather, load, splat, store
from ctckit.runtime.cpu.simd import any_lane, full_like, is_double, shift_down, shift_up, where
from ctckit.runtime.target import LANES

_RENORMALISE_MASK = 7  # over 8 frames a mantissa stays within 2^-8 and 2^21


class Lattice(NamedTuple):
    """One sequence's labels and a worker's scratch for them."""

    frames: int
    length: int
    merge_repeated: bool
    columns: Pointer  # for each pair, its label's column in a row of emissions; the blank's is 0
    may_skip: Pointer  # for each pair, whether its label may follow the one before with no blank
    column_stride: int  # a row of emissions holds this many mantissas, then as many exponents
    is_delayed: bool
    delays: Pointer  # a row of factors for the blanks' emissions, then one for the labels'
    row_size: int


@noinline
def start_at(blanks: Pointer, labels: Pointer, length: int, pair: int) -> None:
    """Puts all probability on one pair's blank."""
    for first in range(0, length + 1, LANES):
        store_value(blanks, first, zero(blanks))
        store_value(labels, first, zero(blanks))
    as_integers(blanks)[slot_of(pair) + LANES] = 0


@noinline
def write_delays(lattice: Lattice, penalty: float) -> float:
    """Writes the factors of the delay penalty, and returns the part of it that is the same for every path.

    A label's first frame is the number of frames at which it has not yet begun. So the delay penalty is a factor on
    each state's emissions, by how many labels are still to begin (or, for a negative penalty, have begun).
    """
    for row in range(2):
        factors = lattice.delays + row * lattice.row_size
        for pair in range((lattice.length & -LANES) + LANES):
            begun = min(pair + row, lattice.length)
            rest, power = split_log(penalty * (begun - lattice.length if penalty > 0 else begun))
            factors[slot_of(pair)] = math.exp(rest)
            as_integers(factors)[slot_of(pair) + LANES] = power
    middle = lattice.frames // 2
    return penalty * lattice.length * (middle - lattice.frames if penalty < 0 else middle)


@inline
def _emit(value: Value, emission: Value, frame: int) -> Value:
    """Multiplies by an emission, and every eighth frame brings the mantissa back into range."""
    value = times(value, emission)
    return normalized(value) if frame & _RENORMALISE_MASK == 0 else value


@inline
def _delayed(lattice: Lattice, emission: Value, row: int, pair: int) -> Value:
    """Applies any delay penalty to the emissions of the blanks (row 0) or of the labels (row 1)."""
    if not lattice.is_delayed:
        return emission
    return times(emission, load_value(lattice.delays + row * lattice.row_size, pair))


@inline
def _label_emission(lattice: Lattice, emissions: Pointer, pair: int) -> Value:
    """Returns the emissions of the labels of a vector of pairs."""
    columns = lattice.columns + pair
    emission = gather(emissions, columns), gather(as_integers(emissions) + lattice.column_stride, columns)
    return _delayed(lattice, emission, 1, pair)


@inline
def _blank_emission(lattice: Lattice, emissions: Pointer) -> Value:
    """Returns the blank's emission in every lane."""
    exponents = as_integers(emissions)
    return splat(emissions, emissions[0]), splat(exponents, exponents[lattice.column_stride])


@inline
def _band(lattice: Lattice, frame: int) -> tuple[int, int]:
    """Returns the first and last vector of pairs that a complete path can be in, with one pair to spare each side."""
    lowest = max(0, lattice.length - lattice.frames + frame - 1)
    highest = min(lattice.length, frame + 1)
    return lowest & -LANES, highest & -LANES


@noinline
def write_emissions(
    emissions: Pointer, column_stride: int, row: Pointer, shift: float, classes: Pointer, count: int
) -> None:
    """Writes exp(row[class] - shift) for each column's class."""
    for column in range(0, count, LANES):
        score = gather(row, classes + column) - shift
        possible = score > LOWEST_SCORE
        mantissa, exponent = split_exp(where(possible & (score < 1), score, 0))
        store(emissions + column, mantissa)
        store(as_integers(emissions) + (column_stride + column), where(possible, exponent, ZERO))


@noinline
def step_forward(
    lattice: Lattice, frame: int, emissions: Pointer, blanks: Pointer, labels: Pointer, kept: Pointer
) -> None:
    """Advances `blanks` and `labels` over one frame, and copies the new labels to `kept`."""
    blank_emission = _blank_emission(lattice, emissions)
    below = zero(labels)
    first, last = _band(lattice, frame)
    for pair in range(first, last + 1, LANES):
        blank = load_value(blanks, pair)
        label = load_value(labels, pair)
        label_before = shift_up(below[0], label[0]), shift_up(below[1], label[1])  # mantissas, and exponents
        into_blank = add(blank, label_before)
        into_label = choose(load(lattice.may_skip + pair) != 0, into_blank, blank)
        if lattice.merge_repeated:
            into_label = add(into_label, label)
        below = label
        label = _emit(into_label, _label_emission(lattice, emissions, pair), frame)
        store_value(blanks, pair, _emit(into_blank, _delayed(lattice, blank_emission, 0, pair), frame))
        store_value(labels, pair, label)
        store_value(kept, pair, label)


@noinline
def step_backward(
    lattice: Lattice,
    frame: int,
    emissions: Pointer,
    blanks: Pointer,
    labels: Pointer,
    kept: Pointer,
    total: tuple[float, int],
    occupancy: Pointer,
) -> None:
    """Takes `blanks` and `labels` back over one frame, and adds each label's share to its column.

    `kept` holds the frame's forward values and is used up. `total` is the probability of the target.
    """
    blank_emission = _blank_emission(lattice, emissions)
    total_mantissa, total_exponent = total
    reciprocal = splat(labels, 1 / total_mantissa)
    negligible = full_like(reciprocal, 2.0**-70 if is_double(reciprocal) else 2.0**-32)
    above = zero(labels)
    first, last = _band(lattice, frame)
    for pair in range(last, first - 1, -LANES):
        blank = load_value(blanks, pair)
        label = load_value(labels, pair)
        into_blank = add(blank, label)
        offered = choose(load(lattice.may_skip + pair) != 0, into_blank, blank)
        into_label = shift_down(offered[0], above[0]), shift_down(offered[1], above[1])
        if lattice.merge_repeated:
            into_label = add(into_label, label)
        above = offered
        store_value(blanks, pair, _emit(into_blank, _delayed(lattice, blank_emission, 0, pair), frame))
        store_value(labels, pair, _emit(into_label, _label_emission(lattice, emissions, pair), frame))

        forward_mantissa, forward_exponent = load_value(kept, pair)
        backward_mantissa, backward_exponent = into_label
        mantissa = forward_mantissa * backward_mantissa * reciprocal
        share = shrunk(mantissa, forward_exponent + backward_exponent - total_exponent)
        matters = share > negligible
        if any_lane(matters):  # few do: the paths keep to a narrow band
            shares = kept + 2 * pair
            store(shares, where(matters, share, 0))
            for lane in range(LANES):
                occupancy[lattice.columns[pair + lane]] += shares[lane]
