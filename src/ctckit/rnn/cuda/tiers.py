"""Chooses how a GPU runs a layer's recurrence, by a model of what each way costs."""

import functools
import math
from typing import NamedTuple

from ctckit.rnn.cuda.division import (
    HALVES,
    SCALED,
    SPLIT,
    TF32,
    THREADS,
    THROUGH_L2,
    WITHIN_BLOCK,
    WITHIN_CLUSTER,
    Card,
    Division,
    candidates,
    card_of,
)
from ctckit.rnn.layer import LINEAR, RELU, Layer, Stack
from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.environment import setting
from ctckit.runtime.sizes import ceil_div

# Nanoseconds for a round, and for each kilobyte received, by exchange and by whether the pass is the backward one.
_EXCHANGE_COSTS = {
    (WITHIN_BLOCK, False): (200, 0),
    (WITHIN_BLOCK, True): (250, 0),
    (WITHIN_CLUSTER, False): (160, 76),
    (WITHIN_CLUSTER, True): (320, 37),
    (THROUGH_L2, False): (790, 12),
    (THROUGH_L2, True): (690, 37),
}


class Tier(NamedTuple):
    tf32: bool  # whether cuBLAS may use it
    division: Division | None = None  # None is stepwise
    least_steps: int = 0  # fewer go stepwise all the same


class Cost(NamedTuple):
    """In nanoseconds."""

    start: float
    step: float

    def of(self, steps: int) -> float:
        return self.start + steps * self.step


def choose(gpu: Gpu, stack: Stack, sequences: int, backward: bool) -> Tier:
    """The number of steps has no say in the kernels, so that a new one never has to wait for the compiler."""
    return _choose(gpu, setting("CTCKIT_PLAN_FOR"), stack, sequences, backward)


@functools.lru_cache(maxsize=1024)
def _choose(gpu: Gpu, name: str | None, stack: Stack, sequences: int, backward: bool) -> Tier:
    card, layer = card_of(gpu, name), stack.layers[0]
    tf32, stepwise = _has_tf32(card, layer), stepwise_cost(card, layer, sequences)
    division, cost = (None, stepwise) if stack.form.one_step else quickest(gpu, card, layer, sequences, backward)
    if cost.step >= stepwise.step:
        return Tier(tf32)
    least = math.ceil((cost.start - stepwise.start) / (stepwise.step - cost.step))
    return Tier(tf32, division, 0 if least < 2 else 1 << (least - 1).bit_length())  # few values, so few plans


def folding_pays(gpu: Gpu, layer: Layer, steps: int, sequences: int) -> bool:
    card = card_of(gpu, setting("CTCKIT_PLAN_FOR"))
    folded = quickest(gpu, card, layer._replace(projection=0), sequences, False)[1]
    return 200_000 + folded.of(steps) < stepwise_cost(card, layer, sequences).of(steps)


def _has_tf32(card: Card, layer: Layer) -> bool:
    return layer.dtype == "float32" and bool(layer.settings.allow_tf32) and card.capability >= 80


def operand_formats(card: Card, layer: Layer, backward: bool) -> list[int]:
    """Those that are exact enough, and that the card has."""
    if layer.dtype == "float64" or layer.projection:
        return []
    if layer.dtype == "float16" or (layer.dtype == "bfloat16" and card.capability >= 80):
        return [HALVES]
    activations, tf32 = layer.settings.activations, _has_tf32(card, layer)
    can_scale = backward or not {activations.output_gate, activations.state} & {RELU, LINEAR}  # h is then at most 1
    return [TF32] * tf32 + [SCALED if tf32 or layer.dtype == "bfloat16" else SPLIT] * can_scale


@functools.lru_cache(maxsize=1024)
def quickest(gpu: Gpu, card: Card, layer: Layer, sequences: int, backward: bool) -> tuple[Division | None, Cost]:
    options = [
        (division, persistent_cost(gpu, division, layer.directions, sequences))
        for operands in operand_formats(card, layer, backward)
        for division in candidates(gpu, card, layer.units, operands, backward)
    ]
    return min(options, key=lambda option: option[1].of(100), default=(None, Cost(0, math.inf)))


def persistent_cost(gpu: Gpu, division: Division, directions: int, sequences: int) -> Cost:
    latency, per_kilobyte = _EXCHANGE_COSTS[division.exchange, division.backward]
    work = (1.5 if division.operands == SPLIT else 1) * division.fragments * division.sequences
    work += 10 * division.shared_fragments + 60 * division.streamed_fragments
    work += 220 * division.block_units * division.sequences / THREADS
    work += 100 * (division.backward and division.operands in (SCALED, SPLIT))
    step = latency + per_kilobyte * division.received_bytes / 1024 + work
    waves = ceil_div(directions * ceil_div(sequences, division.sequences), division.resident_groups(gpu))
    return Cost(waves * (5000 + 200 * division.fragments), waves * step)


def stepwise_cost(card: Card, layer: Layer, sequences: int) -> Cost:
    weights = layer.directions * layer.units * (4 * layer.hidden + layer.projection)
    rate = 2000 if FLOAT_BYTES[layer.dtype] == 2 else 1000 if _has_tf32(card, layer) else 150
    step = 9000 + 6000 * bool(layer.projection) + weights * max(sequences, 64) / (rate * card.multiprocessors)
    return Cost(0, step)
