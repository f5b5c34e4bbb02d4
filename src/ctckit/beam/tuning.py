"""Searches for the language model's weight and the word bonus with the fewest errors."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple


class Weights(NamedTuple):
    """The two values that are tuned."""

    lm_weight: float
    word_bonus: float


_GRID_WEIGHTS = 0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0
_GRID_BONUSES = -2, -1, 0, 0.75, 1.5, 2.5, 4, 6
_STEPS = Weights(0.1, 0.5), Weights(0.05, 0.25)


def best_weights(errors: Callable[[float, float], tuple[int, ...]], present: Weights) -> Weights:
    """Tries a coarse grid, and then finer steps around its best. Of equals, the nearest to the present weights wins."""

    @functools.cache
    def cost(weights: Weights) -> tuple[float, ...]:
        distance = 4 * abs(weights.lm_weight - present.lm_weight) + abs(weights.word_bonus - present.word_bonus)
        return *errors(*weights), distance

    grid = itertools.starmap(Weights, itertools.product(_GRID_WEIGHTS, _GRID_BONUSES))
    best = min([present, *grid], key=cost)
    for step in _STEPS:
        best = min([best, *_neighbours(best, step)], key=cost)
    return Weights(float(best.lm_weight), float(best.word_bonus))


def _neighbours(middle: Weights, step: Weights) -> list[Weights]:
    """Returns the nine points that are at most one step away in each direction."""
    weights = [round(max(middle.lm_weight + sign * step.lm_weight, 0), 3) for sign in (-1, 0, 1)]
    bonuses = [round(middle.word_bonus + sign * step.word_bonus, 3) for sign in (-1, 0, 1)]
    return [Weights(weight, bonus) for weight in weights for bonus in bonuses]
