"""Greedy decoding, forced alignment and the sequence functions."""

import functools
from typing import Any

import jax
from jax import Array
from jax import numpy as jnp

from ctckit.align import plan as align
from ctckit.frontends.jax import devices
from ctckit.frontends.jax.arguments import as_int32, beside, guarded, is_unread, marked, read_lengths
from ctckit.frontends.jax.derivatives import underived
from ctckit.frontends.jax.labelling import Rules
from ctckit.frontends.jax.symbolic import jitted
from ctckit.greedy import plan as greedy
from ctckit.lattice.targets import Labelling
from ctckit.runtime import checks
from ctckit.runtime.arrays import Integers
from ctckit.runtime.devices import NUMPY
from ctckit.sequence import plan as sequence
from ctckit.sequence.modes import MASK, REVERSE, Move
from ctckit.text.results import Alignment, Tokens

jax.tree_util.register_dataclass(Tokens)
jax.tree_util.register_dataclass(Alignment)


def _sizes(scores: Array, batch_first: bool) -> tuple[int, int, int]:
    return checks.score_sizes("scores", scores.shape, scores.dtype.name, batch_first)


def greedy_decode(scores: Array, lengths: Integers, allowed: Integers, options: greedy.Options) -> list[Array]:
    frames, sequences, classes = _sizes(scores, options.batch_first)
    blank = greedy.blank_of(options, classes, allowed is not None)
    mask = None
    with beside(scores):
        if is_unread(allowed):
            indices = jnp.append(as_int32("allowed", allowed), blank)
            mask = (indices[:, None] == jnp.arange(classes)).any(0)
        elif allowed is not None:
            mask = greedy.allowed_mask(allowed, classes, blank, NUMPY) > 0
        lengths = read_lengths("lengths", lengths, sequences, frames)
        return _greedy(scores, lengths, mask, options)


@jitted(first_static=3)
def _greedy(scores: Array, lengths: Any, mask: Array | None, options: greedy.Options) -> list[Array]:
    frames, _, _ = _sizes(scores, options.batch_first)
    lengths, is_bad = guarded(lengths, frames)
    decode = functools.partial(greedy.decode, devices.current())
    allowed = None  # the mask stands for it
    ids, counts, *rest = underived("confidences", decode, scores, lengths, allowed, options, mask)
    return [ids, marked(counts, is_bad, -1), *rest]


def _rules(scores: Array, options: align.Options) -> Rules:
    frames, sequences, classes = _sizes(scores, options.batch_first)
    return Rules(frames, sequences, classes, options.blank, options.max_target_length, options.wildcard)


def forced_align(scores: Array, labelling: Labelling, options: align.Options) -> list[Array]:
    with beside(scores):
        return _align(scores, _rules(scores, options).read(labelling), options)


@jitted(first_static=2)
def _align(scores: Array, labelling: Labelling, options: align.Options) -> list[Array]:
    labelling, is_bad = _rules(scores, options).guarded(labelling)
    search = functools.partial(align.align, devices.current())
    path, totals, ids, counts, *rest = underived("an alignment's scores", search, scores, labelling, options)
    return [path, marked(totals, is_bad, -jnp.inf), ids, marked(counts, is_bad, -1), *rest]


def move(x: Array, lengths: Integers, how: Move, inplace: bool = False) -> Array:
    """Moves rows in XLA's own operations, which it fuses with their neighbours and can differentiate in every way."""
    if inplace:
        raise TypeError("a JAX array cannot be masked in place")
    sequence.fill_pattern(x.dtype.name, how.value, 0)  # which checks the value
    x = x.swapaxes(0, 1) if how.batch_first else x
    steps, sequences = x.shape[:2]
    trailing = [1] * (x.ndim - 2)
    lengths = read_lengths("lengths", lengths, sequences, steps, "steps")
    counts = jnp.full(sequences, steps) if lengths is None else jnp.clip(lengths, 0, steps)
    counts = counts.reshape(1, sequences, *trailing)
    places = jnp.arange(steps).reshape(steps, 1, *trailing)
    if how.mode == MASK:
        result = jnp.where(places < counts, x, jnp.array(how.value).astype(x.dtype))
    elif how.mode == REVERSE:
        sources = jnp.where(places < counts, counts - 1 - places, places)
        result = jnp.take_along_axis(x, sources, axis=0)
    elif steps == 0:
        return jnp.zeros(x.shape[1:], x.dtype)
    else:
        last = jnp.take_along_axis(x, counts - 1, axis=0)
        return jnp.where(counts > 0, last, jnp.zeros((), x.dtype))[0]
    return result.swapaxes(0, 1) if how.batch_first else result
