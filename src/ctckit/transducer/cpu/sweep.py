"""Second pass: a task takes one sequence through its lattice, strip by strip, and leaves its loss and its arcs' shares.

With b and l a node's blank and label, and w a move's weight, over all moves:

    alpha[t + blank frames][u] += alpha[t][u] * b * w          beta[t][u] += b * w * beta[t + blank frames][u]
    alpha[t + label frames][u + 1] += alpha[t][u] * l * w      beta[t][u] += l * w * beta[t + label frames][u + 1]

RNN-T has one move, of weight 1. TDT has one for each duration. In the modified RNN-T a label takes a frame, and may
end a path. Lanes outside the lattice get arcs of probability 0.
"""

import math
from typing import NamedTuple

from ctckit.lattice.extent import Labels, extent_of
from ctckit.lattice.reduction import report
from ctckit.lattice.value import (
    LN_2,
    LOWEST_SCORE,
    ZERO,
    Value,
    add,
    choose,
    load_value,
    normalized,
    shrunk,
    store_value,
    times,
    zero,
)
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import exp_negative, split_exp
from ctckit.runtime.cpu.kernel import Float64s, Int64s, Kernel, Reals, inline, noinline
from ctckit.runtime.cpu.memory import as_integers, load, splat, store
from ctckit.runtime.cpu.simd import (
    Vector,
    any_lane,
    full_like,
    is_double,
    lane_numbers,
    maximum,
    shift_down,
    shift_up,
    where,
)
from ctckit.runtime.target import LANES
from ctckit.transducer.cpu.job import BLANK, DURATIONS, LABEL, PLANE, SOFTMAX, Lattice, record
from ctckit.transducer.options import NEGLIGIBLE_FLOAT32, NEGLIGIBLE_FLOAT64


class Sweep(NamedTuple):
    """The job of the second pass."""

    lattice: Lattice
    given: Labels
    moves: Int64s  # for each, the frames of its blank (0 if it has none) and of its label
    delay_penalty: float
    fastemit: float
    modified: int
    is_probability: int
    zero_infinity: int
    reduction: int
    losses: Float64s
    finished: Int64s
    result: Reals
    weights: Float64s
    line_steps: int  # a line has a Value for each step of a strip, and for those that arcs reach beyond
    worker_lines: Reals  # for each worker three lines, and then alpha's, one a strip


class Strip(NamedTuple):
    """LANES neighbouring columns of one sequence's lattice."""

    sequence: int
    number: int
    frames: int
    columns: int  # in use, from this strip's first


@inline
def _at(line: Pointer, step: int) -> Value:
    """Reads a line's values at a step."""
    return load_value(line, step * LANES)


@inline
def _put(line: Pointer, step: int, value: Value) -> None:
    store_value(line, step * LANES, value)


@inline
def _add_to(line: Pointer, step: int, value: Value) -> None:
    _put(line, step, add(_at(line, step), value))


@noinline
def _clear(line: Pointer, steps: int, step_of_one: int, lane_of_one: int) -> None:
    """Clears to probability 0, but for a 1 in that lane if the step is not negative."""
    for step in range(steps):
        _put(line, step, zero(line))
    if step_of_one >= 0:
        as_integers(line)[step_of_one * PLANE + LANES + lane_of_one] = 0


@inline
def _in_use(strip: Strip, step: int, like: Pointer) -> Vector:
    """Returns the mask of the lanes whose node at that step is inside the lattice."""
    lanes = lane_numbers(splat(like, 0))
    return (lanes > step - strip.frames) & (lanes < min(step + 1, strip.columns))


@noinline
def _weigh_arcs(planes: Pointer, duration_count: int, strip: Strip, step: int) -> bool:
    """Turns a record's logarithms and logits into Values. Returns whether a score was NaN or +inf."""
    in_use = _in_use(strip, step, planes)
    reciprocal = where(in_use, load(planes + (SOFTMAX + LANES)), 1)
    store(planes + (SOFTMAX + LANES), reciprocal)
    for plane in (BLANK, LABEL):
        rest, power = load_value(planes + plane, 0)
        mantissa, more = split_exp(where(in_use, rest, 0))
        store_value(planes + plane, 0, normalized((mantissa * reciprocal, where(in_use, power + more, ZERO))))

    # The durations' weights are the softmax of their logits.
    top = splat(planes, -math.inf)
    total = splat(planes, 0)
    end = DURATIONS + duration_count * PLANE
    for plane in range(DURATIONS, end, PLANE):
        top = maximum(where(in_use, load(planes + plane), 0), top)
    shift = where(top == -math.inf, 0, top)
    for plane in range(DURATIONS, end, PLANE):
        total += exp_negative(where(in_use, load(planes + plane), 0) - shift)
    for plane in range(DURATIONS, end, PLANE):
        score = where(in_use, load(planes + plane), 0) - shift
        mantissa, power = split_exp(where(score > LOWEST_SCORE, score, 0))
        weight = mantissa / maximum(total, 1), where(score > LOWEST_SCORE, power, ZERO)
        store_value(planes + plane, 0, normalized(weight))
    either = reciprocal + total
    return any_lane(either != either)  # only NaN differs from itself


@inline
def _moved(job: Sweep, planes: Pointer, value: Value, move: int) -> Value:
    """Multiplies a value by the weight of a move."""
    if not job.lattice.duration_count:
        return value
    return times(value, load_value(planes + (DURATIONS + move * PLANE), 0))


@inline
def _arriving(step: int, leaving: Pointer, left_before: Pointer) -> Value:
    """Returns what labels bring to each node of a step."""
    below = _at(left_before, step + LANES - 1)
    passed = _at(leaving, step - 1) if step else zero(leaving)
    return shift_up(below[0], passed[0]), shift_up(below[1], passed[1])  # mantissas, and exponents


@inline
def _beta_beside(job: Sweep, strip: Strip, step: int, beta: Pointer, after: Pointer) -> Value:
    """Returns beta of the next column, wherever a label may land."""
    passed = _at(beta, step + 1)
    above = _at(after, max(step - LANES + 1, 0))
    landing = Strip(strip.sequence, strip.number, strip.frames + job.modified, strip.columns)
    shifted = shift_down(passed[0], above[0]), shift_down(passed[1], above[1])
    return choose(_in_use(landing, step, beta), shifted, zero(beta))


@noinline
def _forward(job: Sweep, strip: Strip, alpha: Pointer, leaving: Pointer, left_before: Pointer) -> bool:
    """Computes a strip's alpha, and returns whether a score was NaN or +inf.

    `leaving` gathers what labels carry to the next column; `left_before` is the last strip's.
    """
    is_bad = False
    steps = strip.frames + min(strip.columns, LANES) - 1
    for step in range(steps):
        planes = record(job.lattice, strip.sequence, strip.number, step)
        is_bad |= _weigh_arcs(planes, job.lattice.duration_count, strip, step)
        arriving = _arriving(step, leaving, left_before)  # none past the last frame, where only a blank may
        arriving = choose(_in_use(strip, step, planes), arriving, zero(planes))
        value = normalized(add(_at(alpha, step), arriving))
        _put(alpha, step, value)
        blank = times(value, load_value(planes + BLANK, 0))
        label = times(value, load_value(planes + LABEL, 0))
        for move in range(max(job.lattice.duration_count, 1)):
            stays = step + job.moves[2 * move]
            leaves = step + job.moves[2 * move + 1]
            if stays > step:
                _add_to(alpha, stays, _moved(job, planes, blank, move))
            _add_to(leaving, leaves, _moved(job, planes, label, move))
    if job.modified:
        _add_to(alpha, steps, _arriving(steps, leaving, left_before))
    return is_bad


@inline
def _plain(value: Value) -> Vector:
    """Returns the values as ordinary floats, with 0 for those that are negligible."""
    mantissa, exponent = value
    number = shrunk(mantissa, exponent)
    negligible = NEGLIGIBLE_FLOAT64 if is_double(number) else NEGLIGIBLE_FLOAT32
    return where(number > full_like(number, negligible), number, 0)


@noinline
def _backward(
    job: Sweep, strip: Strip, total: tuple[float, int], alpha: Pointer, beta: Pointer, after: Pointer, beside: Pointer
) -> None:
    """Computes a strip's beta, and leaves its arcs' shares in its records.

    `after` is the next strip's beta. `beside` gets, for each node, beta of the next column.
    """
    count = job.lattice.duration_count
    total_mantissa, total_exponent = total
    steps = strip.frames + min(strip.columns, LANES) - 1
    _put(beside, steps, _beta_beside(job, strip, steps, beta, after))
    for step in range(steps - 1, -1, -1):
        planes = record(job.lattice, strip.sequence, strip.number, step)
        in_use = _in_use(strip, step, planes)
        _put(beside, step, _beta_beside(job, strip, step, beta, after))
        mantissa, exponent = _at(alpha, step)
        before = mantissa * (1 / total_mantissa), where(in_use, exponent - total_exponent, ZERO)
        blank = load_value(planes + BLANK, 0)
        label = load_value(planes + LABEL, 0)
        value = zero(planes)
        blank_share = label_share = splat(planes, 0)
        for move in range(max(count, 1)):
            stays = step + job.moves[2 * move]
            leaves = step + job.moves[2 * move + 1]
            after_blank = _at(beta, stays) if stays > step else zero(planes)
            by_blank = _moved(job, planes, times(blank, after_blank), move)
            by_label = _moved(job, planes, times(label, _at(beside, leaves)), move)
            value = add(value, add(by_blank, by_label))
            moves_blank_share = _plain(times(before, by_blank))
            moves_label_share = _plain(times(before, by_label)) * (1 + job.fastemit)
            blank_share = blank_share + moves_blank_share
            label_share = label_share + moves_label_share
            if count:
                plane = planes + (DURATIONS + move * PLANE)
                store(plane, _plain(load_value(plane, 0)))
                store(plane + LANES, moves_blank_share + moves_label_share)
        _put(beta, step, choose(in_use, normalized(value), _at(beta, step)))
        visits = blank_share + label_share
        store(planes + BLANK, blank_share)
        store(planes + LABEL, label_share)
        store(planes + (SOFTMAX + LANES), load(planes + (SOFTMAX + LANES)) * visits * job.lattice.normalize)
        for offset in range(DURATIONS, DURATIONS + count * PLANE, PLANE):
            store(planes + offset, load(planes + offset) * visits - load(planes + (offset + LANES)))


@Kernel
def sweep_nodes(job: Sweep, sequence: int, worker: int) -> None:
    """Takes one sequence forwards through its strips, reports its loss, and takes it back if that is finite."""
    lattice = job.lattice
    steps = job.line_steps
    frames, length, labels = extent_of(job.given, sequence, lattice.frames)
    lattice.extents[2 * sequence] = frames
    lattice.extents[2 * sequence + 1] = length
    for column in range(length + 1):
        lattice.column_labels[sequence * lattice.columns + column] = labels[column] if column < length else -1
    size = steps * PLANE
    last = length // LANES
    end_lane = length & (LANES - 1)
    line = job.worker_lines + worker * (3 + lattice.strips) * size
    other = line + size
    beside = line + 2 * size
    alphas = line + 3 * size

    is_bad = False
    _clear(other, steps, -1, 0)
    for number in range(last + 1):
        alpha = alphas + number * size
        strip = Strip(sequence, number, frames, length + 1 - number * LANES)
        _clear(alpha, steps, 0 if number == 0 else -1, 0)  # every path starts in the first strip
        _clear(line, steps, -1, 0)
        is_bad |= _forward(job, strip, alpha, line, other)
        line, other = other, line

    end = alphas + (last * size + (frames + end_lane) * PLANE + end_lane)
    mantissa = end[0]
    exponent = as_integers(end)[LANES] + 0
    if is_bad:
        loss = math.nan
    elif exponent < ZERO // 2:
        loss = math.inf
    else:
        common_delay = -abs(job.delay_penalty) * length * (frames - 1) / 2
        loss = common_delay - math.log(mantissa * 1.0) - exponent * LN_2
    report(job, lattice.sequences, sequence, length, loss)
    if not math.isfinite(loss):
        return

    _clear(other, steps, -1, 0)
    for number in range(last, -1, -1):
        strip = Strip(sequence, number, frames, length + 1 - number * LANES)
        _clear(line, steps, frames + end_lane if number == last else -1, end_lane)
        _clear(beside, steps, -1, 0)
        _backward(job, strip, (mantissa, exponent), alphas + number * size, line, other, beside)
        line, other = other, line
