"""Results that have no derivative here. Asking for one raises, where `stop_gradient` would silently give 0."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values


def underived(what: str, function: Callable[..., Any], scores: Any, *others: Any) -> Any:
    """Returns `function(scores, *others)`. Its results may be reported beside a gradient, but none may flow through."""
    results = function(jax.lax.stop_gradient(scores), *others)

    def guarded(result: Array) -> Array:
        return _guard(what, scores, result) if jax.numpy.issubdtype(result.dtype, jax.numpy.floating) else result

    return jax.tree.map(guarded, results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _guard(what: str, scores: Any, result: Array) -> Array:
    """Returns the result, tied to the scores so that a gradient which reaches it raises."""
    return result


def _forward(what: str, scores: Any, result: Any) -> tuple[Array, None]:
    return custom_vjp_primal_tree_values(result), None


def _backward(what: str, _: None, upstream: Any) -> tuple[None, None]:
    if not isinstance(upstream, SymbolicZero):
        advice = "to use them as constants, pass the scores through jax.lax.stop_gradient first"
        raise NotImplementedError(f"the gradient of {what} is not implemented; {advice}")
    return None, None


_guard.defvjp(_forward, _backward, symbolic_zeros=True)
