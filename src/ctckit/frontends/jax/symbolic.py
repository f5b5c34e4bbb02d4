"""Lets JAX work out a call's shapes when some sizes are symbols, as Keras does for every layer.

A plan is made for known sizes. So the call is traced with a number in place of each symbol, and its results' sizes
are turned back. Such results have no values: compiling a program that needs them raises.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive
from jax.interpreters import mlir

_FIRST_STAND_IN = 101  # three of these, multiplied, stay within every limit of size


def _refuse_to_compile(*_: object) -> NoReturn:
    raise NotImplementedError("ctckit's kernels take symbolic sizes to find shapes, but are compiled for known ones")


_unknown_value = Primitive("ctckit_unknown_value")
_unknown_value.def_abstract_eval(lambda: jax.core.ShapedArray((), np.float32))
_unknown_value.def_impl(_refuse_to_compile)
mlir.register_lowering(_unknown_value, _refuse_to_compile)


def is_symbolic(size: Any) -> bool:
    """Says whether a size, which may also be None, is one of JAX's symbols or an expression in them."""
    return is_symbolic_dim(size)


def jitted(first_static: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns `jax.jit` for a function whose results' sizes are fixed or are those of its arguments.

    The arguments from `first_static` on are plain values, and those before it hold arrays.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def for_any_sizes(*arguments: Any) -> Any:
            arrays = arguments[:first_static]
            static = arguments[first_static:]
            sizes = [size for each in jax.tree.leaves(arrays) for size in each.shape]
            if any(map(is_symbolic, sizes)):
                return _shaped_results(lambda *given: function(*given, *static), arrays, sizes)
            return function(*arguments)

        count = len(inspect.signature(function).parameters)
        return jax.jit(for_any_sizes, static_argnums=range(first_static, count))

    return decorate


def _shaped_results(function: Callable[..., Any], arrays: Sequence[Any], sizes: Sequence[Any]) -> Any:
    """Returns arrays that have the shapes and types of the function's results, but no values."""
    # An odd number that no argument has cannot be mistaken for another size, or for two directions' units.
    unused = (number for number in itertools.count(_FIRST_STAND_IN, 2) if number not in sizes)
    stand_ins: dict[Any, int] = {}
    for size in sizes:
        if is_symbolic(size) and size not in stand_ins:
            stand_ins[size] = next(unused)
    symbols = {number: symbol for symbol, number in stand_ins.items()}

    def with_numbers(array: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct([stand_ins.get(size, size) for size in array.shape], array.dtype)

    results = jax.eval_shape(function, *jax.tree.map(with_numbers, arrays))
    # As a product with the arguments, so that no gradient can be compiled either.
    value = _unknown_value.bind() * sum(each.sum().astype("float32") for each in jax.tree.leaves(arrays))

    def with_symbols(result: jax.ShapeDtypeStruct) -> Array:
        return jnp.broadcast_to(value.astype(result.dtype), [symbols.get(size, size) for size in result.shape])

    return jax.tree.map(with_symbols, results)
