"""The passes over a tile of logits: to each node's picks and softmax, and to their slopes."""

import math
from typing import NamedTuple

from ctckit.output_layer.cpu.job import NO_CLASS, TASK_ROWS, Nodes, Picks, Tile, chosen_by, node_at, output_of, place_of
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.exponential import exp_negative, row_exp_sum, row_maximum
from ctckit.runtime.cpu.kernel import Kernel, Reals, Scores, inline
from ctckit.runtime.cpu.memory import clear, load, load_first, splat, store
from ctckit.runtime.cpu.simd import lane_numbers, where
from ctckit.runtime.target import LANES


class Logits(NamedTuple):
    """A tile of logits, as the product has left them: without the bias."""

    listed: Nodes
    picks_of: Picks
    tile: Tile
    bias: Scores
    logits: Reals
    logits_stride: int


class Reading(NamedTuple):
    """The job of the forward pass over a tile."""

    made: Logits
    normalize: int
    picked: Reals


class Slopes(NamedTuple):
    """The job of the backward pass over a tile."""

    made: Logits
    upstream: Reals
    upstream_stride: int
    bias_sums: Reals  # a row for each task


@inline
def _with_bias(job: Logits, row: int) -> Pointer:
    """Adds the bias to a row of logits, and returns the row."""
    logits = job.logits + row * job.logits_stride
    bias = job.bias + job.tile.first_class
    count = job.tile.chunk_outputs
    whole = count - count % LANES
    for first in range(0, whole, LANES):
        store(logits + first, load(logits + first) + load(bias + first))
    if whole < count:
        store(logits + whole, load(logits + whole) + load_first(bias + whole, count - whole, 0))
    return logits


@inline
def _chunk_classes(job: Logits) -> int:
    """Counts the chunk's outputs that are inside the softmax."""
    return max(min(job.tile.chunk_outputs, job.picks_of.classes - job.tile.first_class), 0)


@inline
def _read_row(job: Reading, node: int, logits: Pointer) -> None:
    """Takes a node's logits in this chunk into its softmax's sum and its picks.

    After the last chunk, the picks become log-probabilities.
    """
    picks = job.made.picks_of
    tile = job.made.tile
    classes = _chunk_classes(job.made)
    softmax = picks.softmax + 2 * node
    is_last = tile.first_class + tile.chunk_outputs == picks.outputs
    earlier_top = softmax[0] * 1.0 if tile.first_class else -math.inf  # a product with 1.0 is a float64
    earlier_sum = softmax[1] * 1.0 if tile.first_class else 0.0
    top = max(row_maximum(logits, classes) * 1.0, earlier_top)
    softmax[0] = 0 if top == -math.inf else top
    shift = softmax[0]
    chunk_sum = row_exp_sum(logits, classes, shift, logits + job.made.logits_stride)
    total = chunk_sum + earlier_sum * math.exp(earlier_top - shift)
    softmax[1] = 1 if is_last and total == 0 else total
    if not is_last:
        softmax[0] = top

    picked = job.picked + node * picks.record
    chosen = chosen_by(job.made.listed, picks, node)
    log_sum = math.log(softmax[1] * 1.0)
    for entry in range(picks.record):
        output = output_of(picks, chosen, entry)
        if 0 <= output - tile.first_class < tile.chunk_outputs:
            picked[entry] = logits[output - tile.first_class]
        elif output == NO_CLASS:
            picked[entry] = -math.inf
        if is_last and entry < picks.picks:
            if job.normalize:
                picked[entry] = picked[entry] * 1.0 - shift - log_sum
            else:
                picked[entry] = picked[entry] + 0 * total  # a NaN anywhere in the row still reaches the loss


@Kernel
def read_logits(job: Reading, task: int, worker: int) -> None:
    """Reads TASK_ROWS rows of the tile."""
    for row in range(task * TASK_ROWS, (task + 1) * TASK_ROWS):
        node = node_at(job.made.listed, job.made.tile.first_row + row)
        if node >= 0:
            _read_row(job, node, _with_bias(job.made, row))


@inline
def _write_row(job: Slopes, node: int, logits: Pointer) -> None:
    """Replaces a node's logits with their slopes.

    The logits have the forward pass's bits, so the softmax's part and the coefficient can just be added.
    """
    picks = job.made.picks_of
    tile = job.made.tile
    classes = _chunk_classes(job.made)
    sequence = place_of(job.made.listed, node).sequence
    upstream = job.upstream[sequence * job.upstream_stride]
    shift = splat(logits, picks.softmax[2 * node])
    factor = splat(logits, picks.softmax[2 * node + 1] * upstream)
    for first in range(0, tile.chunk_width, LANES):
        slopes = exp_negative(load(logits + first) - shift) * factor
        store(logits + first, where(lane_numbers(slopes) < classes - first, slopes, 0))
    coefficients = picks.coefficients + node * picks.record
    chosen = chosen_by(job.made.listed, picks, node)
    for entry in range(picks.record):
        place = output_of(picks, chosen, entry) - tile.first_class
        if 0 <= place < tile.chunk_outputs:
            logits[place] += coefficients[entry] * upstream


@Kernel
def make_slopes(job: Slopes, task: int, worker: int) -> None:
    """Turns TASK_ROWS rows of logits into slopes, and adds them to the task's own sums for the bias."""
    made = job.made
    tile = made.tile
    sums = job.bias_sums + task * tile.chunk_width
    for row in range(task * TASK_ROWS, (task + 1) * TASK_ROWS):
        node = node_at(made.listed, tile.first_row + row)
        logits = _with_bias(made, row)
        if node < 0:
            clear(logits, tile.chunk_width)
            continue
        _write_row(job, node, logits)
        for first in range(0, tile.chunk_width, LANES):
            store(sums + first, load(sums + first) + load(logits + first))


class Bias(NamedTuple):
    """The sums that `make_slopes` has left, and the gradient that they become."""

    tile: Tile
    bias_sums: Reals
    bias_sum_rows: int
    bias_gradient: Scores


@Kernel
def finish_bias(job: Bias, task: int, worker: int) -> None:
    """Adds up the bias's gradient for TASK_ROWS outputs."""
    for column in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, job.tile.chunk_outputs)):
        total = 0.0
        for row in range(job.bias_sum_rows):
            total += job.bias_sums[row * job.tile.chunk_width + column]
        job.bias_gradient[job.tile.first_class + column] = total
