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
    sequence: int
    number: int
    frames: int
    columns: int  # in use, from this strip's first


@inline
def _at(line: Pointer, step: int) -> Value:
    return load_value(line, step * LANES)


@inline
def _put(line: Pointer, step: int, value: Value) -> None:
    store_value(line, step * LANES, value)


@noinline
def _clear(line: Pointer, steps: int, step_of_one: int, lane_of_one: int) -> None:
    """Clears to probability 0, but for a 1 in that lane if the step is not negative."""
    for step in range(steps):
        _put(line, step, zero(line))
    if step_of_one >= 0:
        as_integers(line)[step_of_one * PLANE + LANES + lane_of_one] = 0


@inline
def _in_use(strip: Strip, step: int, like: Pointer) -> Vector:
    lanes = lane_numbers(splat(like, 0))
    return (lanes > step - strip.frames) & (lanes < min(step + 1, strip.columns))


@noinline
def _weigh_arcs(own: Pointer, duration_count: int, strip: Strip, step: int) -> bool:
    """Turns a record's logarithms and logits into Values. Returns whether a score was NaN or +inf."""
    in_use = _in_use(strip, step, own)
    reciprocal = where(in_use, load(own + (SOFTMAX + LANES)), 1)
    store(own + (SOFTMAX + LANES), reciprocal)
    for plane in (BLANK, LABEL):
        rest, power = load_value(own + plane, 0)
        mantissa, more = split_exp(where(in_use, rest, 0))
        store_value(own + plane, 0, normalized((mantissa * reciprocal, where(in_use, power + more, ZERO))))
    top = splat(own, -math.inf)
    total = splat(own, 0)
    end = DURATIONS + duration_count * PLANE
    for plane in range(DURATIONS, end, PLANE):
        top = maximum(where(in_use, load(own + plane), 0), top)
    shift = where(top == -math.inf, 0, top)
    for plane in range(DURATIONS, end, PLANE):
        total += exp_negative(where(in_use, load(own + plane), 0) - shift)
    for plane in range(DURATIONS, end, PLANE):
        score = where(in_use, load(own + plane), 0) - shift
        mantissa, power = split_exp(where(score > LOWEST_SCORE, score, 0))
        weight = mantissa / maximum(total, 1), where(score > LOWEST_SCORE, power, ZERO)
        store_value(own + plane, 0, normalized(weight))
    return any_lane(reciprocal + total != reciprocal + total)


@inline
def _moved(job: Sweep, own: Pointer, value: Value, move: int) -> Value:
    return times(value, load_value(own + (DURATIONS + move * PLANE), 0)) if job.lattice.duration_count else value


@inline
def _arriving(step: int, leaving: Pointer, left_before: Pointer) -> Value:
    """Returns what labels bring to each node of a step."""
    below = _at(left_before, step + LANES - 1)
    passed = _at(leaving, step - 1) if step else zero(leaving)
    return shift_up(below[0], passed[0]), shift_up(below[1], passed[1])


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
    """`leaving` gathers what labels carry to the next column; `left_before` is the last strip's."""
    is_bad = False
    steps = strip.frames + min(strip.columns, LANES) - 1
    for step in range(steps):
        own = record(job.lattice, strip.sequence, strip.number, step)
        is_bad |= _weigh_arcs(own, job.lattice.duration_count, strip, step)
        arriving = _arriving(step, leaving, left_before)  # none past the last frame, where only a blank may
        value = normalized(add(_at(alpha, step), choose(_in_use(strip, step, own), arriving, zero(own))))
        _put(alpha, step, value)
        blank = times(value, load_value(own + BLANK, 0))
        label = times(value, load_value(own + LABEL, 0))
        for move in range(max(job.lattice.duration_count, 1)):
            stays = step + job.moves[2 * move]
            leaves = step + job.moves[2 * move + 1]
            if stays > step:
                _put(alpha, stays, add(_at(alpha, stays), _moved(job, own, blank, move)))
            _put(leaving, leaves, add(_at(leaving, leaves), _moved(job, own, label, move)))
    if job.modified:
        _put(alpha, steps, add(_at(alpha, steps), _arriving(steps, leaving, left_before)))
    return is_bad


@inline
def _plain(value: Value) -> Vector:
    number = shrunk(value[0], value[1])
    return where(number > full_like(number, NEGLIGIBLE_FLOAT64 if is_double(number) else NEGLIGIBLE_FLOAT32), number, 0)


@noinline
def _backward(
    job: Sweep, strip: Strip, total: tuple[float, int], alpha: Pointer, beta: Pointer, after: Pointer, beside: Pointer
) -> None:
    """`after` is the next strip's beta. `beside` gets, for each node, beta of the next column."""
    count = job.lattice.duration_count
    steps = strip.frames + min(strip.columns, LANES) - 1
    _put(beside, steps, _beta_beside(job, strip, steps, beta, after))
    for step in range(steps - 1, -1, -1):
        own = record(job.lattice, strip.sequence, strip.number, step)
        in_use = _in_use(strip, step, own)
        _put(beside, step, _beta_beside(job, strip, step, beta, after))
        mantissa, exponent = _at(alpha, step)
        before = mantissa * (1 / total[0]), where(in_use, exponent - total[1], ZERO)
        blank = load_value(own + BLANK, 0)
        label = load_value(own + LABEL, 0)
        value = zero(own)
        blank_share = label_share = splat(own, 0)
        for move in range(max(count, 1)):
            stays = step + job.moves[2 * move]
            leaves = step + job.moves[2 * move + 1]
            by_blank = _moved(job, own, times(blank, _at(beta, stays) if stays > step else zero(own)), move)
            by_label = _moved(job, own, times(label, _at(beside, leaves)), move)
            value = add(value, add(by_blank, by_label))
            shares = _plain(times(before, by_blank)), _plain(times(before, by_label)) * (1 + job.fastemit)
            blank_share = blank_share + shares[0]
            label_share = label_share + shares[1]
            if count:
                plane = own + (DURATIONS + move * PLANE)
                store(plane, _plain(load_value(plane, 0)))
                store(plane + LANES, shares[0] + shares[1])
        _put(beta, step, choose(in_use, normalized(value), _at(beta, step)))
        visits = blank_share + label_share
        store(own + BLANK, blank_share)
        store(own + LABEL, label_share)
        store(own + (SOFTMAX + LANES), load(own + (SOFTMAX + LANES)) * visits * job.lattice.normalize)
        for offset in range(DURATIONS, DURATIONS + count * PLANE, PLANE):
            store(own + offset, load(own + offset) * visits - load(own + (offset + LANES)))


@Kernel
def sweep_nodes(job: Sweep, sequence: int, worker: int) -> None:
    lattice, steps = job.lattice, job.line_steps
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
        _clear(alpha, steps, -number, 0)
        _clear(line, steps, -1, 0)
        is_bad |= _forward(job, strip, alpha, line, other)
        line, other = other, line
    end = alphas + (last * size + (frames + end_lane) * PLANE + end_lane)
    total = end[0], as_integers(end)[LANES] + 0
    loss = -abs(job.delay_penalty) * length * (frames - 1) / 2 - math.log(total[0] * 1.0) - total[1] * LN_2
    loss = math.nan if is_bad else math.inf if total[1] < ZERO // 2 else loss
    report(job, lattice.sequences, sequence, length, loss)

    _clear(other, steps, -1, 0)
    for number in range(last if math.isfinite(loss) else -1, -1, -1):
        strip = Strip(sequence, number, frames, length + 1 - number * LANES)
        _clear(line, steps, frames + end_lane if number == last else -1, end_lane)
        _clear(beside, steps, -1, 0)
        _backward(job, strip, total, alphas + number * size, line, other, beside)
        line, other = other, line
