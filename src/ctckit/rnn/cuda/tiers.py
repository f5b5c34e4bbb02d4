"""Chooses how a GPU runs a layer's recurrence, from what the card has and what each way costs."""

import functools
import math
from typing import NamedTuple

from ctckit.rnn.cuda import costs, large, wide
from ctckit.rnn.cuda.costs import Cost
from ctckit.rnn.cuda.division import HALVES, SCALED, SPLIT, TF32, Card, candidates, card_of
from ctckit.rnn.cuda.programs import AnyDivision
from ctckit.rnn.layer import LINEAR, RELU, Layer, Stack
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.environment import setting

_USUAL_STEPS = 100


class Tier(NamedTuple):
    """How one pass of a stack is run."""

    tf32: bool  # whether cuBLAS may use it
    division: AnyDivision | None = None  # None is stepwise
    least_steps: int = 0  # fewer go stepwise all the same
    one_step: bool = False  # a forward pass of one step, all in one kernel
    least_cublas_rows: int = 0  # forwards: with fewer, one_step.cu multiplies the input
    transposes_rows: bool = False  # backwards: Hopper's quick TF32 products need an operand whose depth is dense
    transposes_weights: bool = False  # forwards, stepwise: true float32 is multiplied faster from such a copy


class Overrides(NamedTuple):
    """The environment variables that a choice depends on."""

    card: str | None
    tf32: str | None


def overrides() -> Overrides:
    return Overrides(setting("CTCKIT_PLAN_FOR"), setting("NVIDIA_TF32_OVERRIDE"))


def choose(gpu: Gpu, stack: Stack, steps: int, sequences: int, backward: bool) -> Tier:
    """Returns the quickest tier for a pass.

    Beyond one, the number of steps has no say in the kernels, so a new length never waits for the compiler.
    """
    repays_a_copy = costs.transposing_weights_pays(steps, sequences)
    return _choose(gpu, overrides(), stack, steps == 1, repays_a_copy, sequences, backward)


@functools.lru_cache(maxsize=1024)
def _choose(
    gpu: Gpu, overridden: Overrides, stack: Stack, one_step: bool, repays_a_copy: bool, sequences: int, backward: bool
) -> Tier:
    card = card_of(gpu, overridden.card)
    layer = _with_tf32_settled(card, max(stack.layers, key=lambda each: each.inputs))
    tf32 = _has_tf32(card, layer)
    if one_step:
        is_plain = not (backward or layer.projection or stack.layers[0].takes_gates)
        return Tier(tf32, one_step=is_plain and costs.one_step_pays(card, layer, sequences))
    division, cost = quickest(gpu, card, layer, sequences, backward)
    gain = costs.stepwise(card, layer, sequences, backward, tf32).step - cost.step
    tier = Tier(tf32, transposes_rows=backward and tf32 and card.capability == 90)
    is_true_float32_forward = layer.dtype == "float32" and not tf32 and not backward
    if is_true_float32_forward and not stack.layers[0].takes_gates:
        least_rows = costs.least_cublas_rows(card, layer)
        if sequences < least_rows:  # or else the kernel would be compiled for nothing
            tier = tier._replace(least_cublas_rows=least_rows)
    if gain <= 0:
        return tier._replace(transposes_weights=is_true_float32_forward and repays_a_copy)
    least = math.ceil(cost.start / gain)
    least = 0 if least <= 2 else 1 << round(math.log2(least))  # few values, so few plans
    return tier._replace(division=division, least_steps=least)


def folding_pays(gpu: Gpu, layer: Layer, steps: int, sequences: int) -> bool:
    """Says whether a layer is quicker with its projection multiplied into the recurrent weights."""
    card = card_of(gpu, overrides().card)
    layer = _with_tf32_settled(card, layer)
    _, folded = quickest(gpu, card, layer._replace(projection=0), sequences, backward=True)
    thin = costs.stepwise(card, layer, sequences, backward=True, tf32=_has_tf32(card, layer))
    division, resident = quickest(gpu, card, layer, sequences, backward=True)
    folding = costs.FOLDING_BESIDE_LARGE if isinstance(division, large.LargeDivision) else costs.FOLDING
    return folding + folded.of(steps) < min(thin.of(steps), resident.of(steps))


def _has_tf32(card: Card, layer: Layer) -> bool:
    is_allowed = bool(layer.settings.allow_tf32) and overrides().tf32 != "0"  # which binds all NVIDIA's libraries
    return layer.dtype == "float32" and is_allowed and card.capability >= 80


def _with_tf32_settled(card: Card, layer: Layer) -> Layer:
    """Writes into the layer whether it gets TF32. `quickest` remembers by the layer, and not by the environment."""
    return layer._replace(settings=layer.settings._replace(allow_tf32=_has_tf32(card, layer)))


def _operand_formats(card: Card, layer: Layer, backward: bool) -> list[int]:
    """Returns the formats that are exact enough, and that the card has."""
    if layer.dtype == "float64" or layer.projection:
        return []
    if layer.dtype == "float16" or (layer.dtype == "bfloat16" and card.capability >= 80):
        return [HALVES]
    activations = layer.settings.activations
    tf32 = _has_tf32(card, layer)
    can_scale = backward or not {activations.output_gate, activations.state} & {RELU, LINEAR}  # h then cannot grow
    formats = [TF32] if tf32 else []
    if can_scale:
        formats.append(SCALED if tf32 or layer.dtype == "bfloat16" else SPLIT)
    return formats


def _is_in_quads(layer: Layer) -> bool:
    """Says whether the kernels that work on four values at a time can run the layer."""
    return layer.units % 4 == layer.projection % 4 == 0 and not layer.takes_gates


@functools.lru_cache(maxsize=1024)
def quickest(gpu: Gpu, card: Card, layer: Layer, sequences: int, backward: bool) -> tuple[AnyDivision | None, Cost]:
    """Returns the quickest division that keeps the weights on the chip, and its cost. It is None if none fits."""
    options: dict[AnyDivision, Cost] = {}
    for operands in _operand_formats(card, layer, backward):
        for division in candidates(gpu, card, layer.units, layer.cell.gates, operands, backward):
            options[division] = costs.persistent(division, layer.directions, sequences, division.resident_groups(gpu))
    if gpu.capability == card.capability == 90 and _is_in_quads(layer):
        is_of_halves = layer.dtype in ("float16", "bfloat16")
        if is_of_halves:
            for large_division in large.candidates(card, layer, backward):
                options[large_division] = costs.large(large_division, layer.directions, sequences)
        # Without a projection, floats are as quick in persistent.cu, which holds them as scaled halves.
        if is_of_halves or (layer.projection and _has_tf32(card, layer)):
            for wide_division in wide.candidates(card, layer, backward):
                options[wide_division] = costs.wide(wide_division, layer.directions, sequences)
    if not options:
        return None, Cost(0, math.inf)
    best = min(options, key=lambda division: options[division].of(_USUAL_STEPS))
    return best, options[best]
