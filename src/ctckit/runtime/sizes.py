"""Integers that are known only when a plan runs, such as the number of frames or an array's address.

Arithmetic on a `Size` gives another, which remembers how to compute it. So one plan serves every length. The helpers
here also take plain integers, and those that a compiler traces.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, overload

ALIGNMENT = 128  # of each part of a buffer: a cache line on every device
ADD, SUBTRACT, MULTIPLY, DIVIDE, AND, OR, LESS, SMALLER, LARGER, ROOT, GIVEN, LOAD, BLOCK = range(13)
_PYTHON = [f"{{0}} {sign} {{1}}" for sign in ("+", "-", "*", "//", "&", "|", "<")]
_PYTHON += ["{0} if {0} < {1} else {1}", "{1} if {0} < {1} else {0}", "round({0} ** (1 / {1}))"]


def _operator(operation: int, swapped: bool = False) -> Callable[["Size", "Int"], "Int"]:
    def combine(self: "Size", other: "Int") -> "Int":
        if isinstance(other, int) and (operation, other) in ((ADD, 0), (MULTIPLY, 1), (MULTIPLY, 0)):
            return 0 if (operation, other) == (MULTIPLY, 0) else self
        return Size(operation, other, self) if swapped else Size(operation, self, other)

    return combine


class Size:
    """A formula for an integer. With no arguments it is one that each run is given. A comparison gives 0 or 1."""

    def __init__(self, operation: int = GIVEN, *operands: "Int") -> None:
        self.operation = operation
        self.operands = operands

    __add__ = __radd__ = _operator(ADD)
    __mul__ = __rmul__ = _operator(MULTIPLY)
    __and__ = __rand__ = _operator(AND)
    __or__ = __ror__ = _operator(OR)
    __sub__ = _operator(SUBTRACT)
    __rsub__ = _operator(SUBTRACT, swapped=True)
    __floordiv__ = _operator(DIVIDE)
    __rfloordiv__ = _operator(DIVIDE, swapped=True)
    __lt__ = _operator(LESS)
    __gt__ = _operator(LESS, swapped=True)
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError("a Size has no value while its plan is built; use where(), or Steps.when()")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a Size has no value while its plan is built; compare it with < or >")


Int = int | Size
Job = Mapping[str, Int]  # a kernel's integers and addresses, by name


def block(*words: Int) -> Size:
    """Returns the address of these 64-bit words, side by side in the host's memory."""
    return Size(BLOCK, *words)


def where(condition: Int, chosen: Int, otherwise: Int) -> Int:
    """Chooses between two sizes. `condition` is 0 or 1."""
    if isinstance(condition, Size):
        return otherwise + condition * (chosen - otherwise)
    return chosen if condition else otherwise


def smaller(first: Int, second: Int) -> Int:
    if isinstance(first, Size) or isinstance(second, Size):
        return Size(SMALLER, first, second)
    return (first + second - abs(first - second)) // 2  # torch.compile would specialise on a comparison


def larger(first: Int, second: Int) -> Int:
    if isinstance(first, Size) or isinstance(second, Size):
        return Size(LARGER, first, second)
    return first + second - smaller(first, second)


def root(value: Int, degree: int) -> Size:
    """Returns the root of that degree, to the nearest integer."""
    return Size(ROOT, value, degree)


@overload
def ceil_div(count: int, size: int) -> int: ...
@overload
def ceil_div(count: Int, size: Int) -> Int: ...
def ceil_div(count: Int, size: Int) -> Int:
    return (count + (size - 1)) // size


@overload
def round_up(count: int, size: int) -> int: ...
@overload
def round_up(count: Int, size: Int) -> Int: ...
def round_up(count: Int, size: Int) -> Int:
    return ceil_div(count, size) * size


def room_for(parts: Job) -> Int:
    """Returns the bytes of a buffer that holds parts of these sizes, each aligned."""
    return sum(parts.values(), ALIGNMENT * len(parts))


def carve(address: Int, parts: Job) -> dict[str, Int]:
    """Returns the address of each part of such a buffer."""
    addresses = {}
    for name, size in parts.items():
        addresses[name] = address
        address += round_up(size, ALIGNMENT)
    return addresses


class Source(NamedTuple):
    """Python code that works out some shapes."""

    names: list[str]  # of the variables that must hold the given sizes
    statements: list[str]
    shapes: list[str]  # an expression for each, once the statements have run


def as_python(given: Sequence[Size], shapes: Sequence[Sequence[Int]]) -> Source:
    """Writes the formulas of some shapes as Python."""
    names = {size: f"given{index}" for index, size in enumerate(given)}
    statements = list[str]()

    @functools.cache
    def assigned(expression: str) -> str:
        variable = f"value{len(statements)}"
        statements.append(f"{variable} = {expression}")
        return variable

    def name_of(size: Int) -> str:
        if not isinstance(size, Size):
            return str(size)
        if size not in names:
            operands = [name_of(operand) for operand in size.operands]
            names[size] = assigned(_PYTHON[size.operation].format(*operands))
        return names[size]

    tuples = ["(" + "".join(f"{name_of(size)}, " for size in shape) + ")" for shape in shapes]
    return Source([name_of(size) for size in given], statements, tuples)


def values_of(sizes: Sequence[Int], given: Mapping[Size, int]) -> tuple[int, ...]:
    """Works the sizes out from the values of those that are given."""
    source = as_python(list(given), [sizes])
    scope = dict(zip(source.names, given.values(), strict=True))
    exec("; ".join(source.statements), scope)
    return tuple(map(int, eval(source.shapes[0], scope)))
