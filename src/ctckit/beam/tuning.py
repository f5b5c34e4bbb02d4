"""Searches for the language model's weight and the word bonus with the fewest errors."""

import functools
import itertools
from collections.abc import Callable

Weights = tuple[float, float]
_GRID = list(itertools.product((0, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0), (-2, -1, 0, 0.75, 1.5, 2.5, 4, 6)))
_STEPS = (0.1, 0.5), (0.05, 0.25)


def best_weights(errors: Callable[[float, float], tuple[int, ...]], present: Weights) -> Weights:
    """Tries a coarse grid, and then finer steps around its best. Of equals, the nearest to the present weights wins."""

    @functools.cache
    def cost(weights: Weights) -> tuple[float, ...]:
        return *errors(*weights), 4 * abs(weights[0] - present[0]) + abs(weights[1] - present[1])

    best = min([present, *_GRID], key=cost)
    for weight_step, bonus_step in _STEPS:
        moves = itertools.product((-weight_step, 0, weight_step), (-bonus_step, 0, bonus_step))
        best = min([best, *[(round(max(best[0] + a, 0), 3), round(best[1] + b, 3)) for a, b in moves]], key=cost)
    return float(best[0]), float(best[1])
