"""Checks an output layer's inputs by their shapes and types."""

from collections.abc import Mapping, Sequence

from ctckit.runtime import checks


def check_types(dtypes: Mapping[str, str]) -> None:
    """Checks that the first of the named inputs holds floats, and that the others have its type."""
    (first, dtype), *others = dtypes.items()
    checks.check_floats(first, dtype)
    for name, other in others:
        if other != dtype:
            raise ValueError(f"{name} is {other}, but {first} is {dtype}")


def count_classes(weight: Sequence[int], bias: Sequence[int], units: int, extras: int) -> int:
    """Checks the shapes of the weight and the bias, and returns the number of classes.

    The weight has a row for each class, and then the extras.
    """
    if len(weight) != 2 or weight[1] != units or weight[0] <= extras:
        rows = f"C + {extras} durations" if extras else "C"
        raise ValueError(f"weight must be shaped ({rows}, {units}) with C > 0, not {tuple(weight)}")
    if tuple(bias) != (weight[0],):
        raise ValueError(f"bias must be shaped ({weight[0]},), not {tuple(bias)}")
    if not 0 < units <= checks.LARGEST_AXIS:
        raise ValueError(f"the hidden values must be 1 to {checks.LARGEST_AXIS} wide, not {units}")
    return weight[0] - extras
