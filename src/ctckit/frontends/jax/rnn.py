"""One recurrent layer."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax import devices
from ctckit.frontends.jax.arguments import beside, guarded, read_lengths
from ctckit.frontends.jax.symbolic import jitted
from ctckit.rnn import plan
from ctckit.rnn.layer import KINDS, MATRICES, Bounds, Form, Settings, Wanted
from ctckit.runtime import checks
from ctckit.runtime.arrays import real_dtype

# JAX's precisions that TF32 satisfies. Any other, those to come included, gets true float32.
_AT_MOST_TF32 = re.compile(
    r"default|high|bfloat16|tensorfloat32|TF32_TF32_F32|(F16_F16|BF16_BF16)_[A-Z]+\d+|ANY_F8_.*", re.IGNORECASE
)


def allows_tf32(precision: str | None) -> bool:
    """Says whether one of JAX's precisions or presets, by its name, asks for no more than TF32 gives."""
    return precision is None or _AT_MOST_TF32.fullmatch(precision) is not None


def run_layer(
    x: Any, weights: Sequence[Any], states: Sequence[Any], bounds: Bounds, batch_first: bool, settings: Settings
) -> tuple[Array, ...]:
    """`weights` are as KINDS lists them, or None. Returns the output and the cell's one or two states."""
    x, weights, states = jax.tree.map(
        jnp.asarray, (x, list(weights), list(states)), is_leaf=lambda each: hasattr(each, "shape")
    )
    checks.check_floats("x", x.dtype.name)
    if x.ndim != 3:
        raise ValueError(f"x must be shaped {'(B, T, I)' if batch_first else '(T, B, I)'}, not {x.shape}")
    leading = weights[0].shape[:-2]
    if leading not in ((), (2,)) or (leading and settings.reverse):
        raise ValueError(f"w_ih is shaped {weights[0].shape}; it must be a matrix, or without reverse two of them")
    for name, each, axes in zip(("w_ih", "w_hh", "b_ih", "b_hh", "peepholes"), weights, (2, 2, 1, 1, 2), strict=True):
        if each is not None and (each.ndim < axes or each.shape[:-axes] != leading):
            raise ValueError(
                f"{name} must have {axes + len(leading)} axes, beside this w_ih, but is shaped {each.shape}"
            )
    steps, sequences = x.shape[1::-1] if batch_first else x.shape[:2]
    wanted = *leading, sequences, weights[1].shape[-1]
    for each in states:
        if each is not None and each.shape != wanted:
            raise ValueError(f"a state must be shaped {wanted}, not {each.shape}")
    settings = settings._replace(allow_tf32=allows_tf32(jax.default_matmul_precision.value))
    with beside(x):
        lengths = read_lengths("lengths", bounds.lengths, sequences, steps, "steps")
        return _layer(x, weights, states, Bounds(lengths, _checked_resets(bounds.resets, x)), batch_first, settings)


def _checked_resets(given: Any, x: Array) -> Array | None:
    if given is None:
        return None
    resets = jnp.asarray(given)
    if resets.shape != x.shape[:2]:
        raise ValueError(f"resets must be shaped {x.shape[:2]}, as x is, not {resets.shape}")
    if resets.dtype != bool and resets.size != 0:
        raise TypeError(f"resets must hold booleans, not {resets.dtype}; compare it with 0 first")
    return resets


@jitted(first_static=4)
def _layer(x: Array, weights: list, states: list, bounds: Any, batch_first: bool, settings: Settings) -> tuple:
    x = x.swapaxes(0, 1) if batch_first else x
    is_pair = weights[0].ndim == 3
    dtype = jnp.result_type(x, *[each for each in weights if each is not None])
    real = real_dtype(dtype.name)
    computed = dtype if devices.current().gpu else real  # the CPU computes halves in float32
    if (weights[2] is None) != (weights[3] is None):
        weights[2:4] = [jnp.zeros(weights[1].shape[:-1], dtype) if each is None else each for each in weights[2:4]]
    present = {
        kind: each if is_pair else each[None] for kind, each in zip(KINDS, weights, strict=False) if each is not None
    }
    form = Form(tuple(present), 1 + is_pair, settings)
    arrays = [x, *[each if each is None or is_pair else each[None] for each in states]]
    arrays += [each[direction] for direction in range(form.directions) for each in present.values()]
    of_matrices = dtype if plan.multiplies_halves_on_cpu(dtype.name) else computed
    dtypes = [computed, computed, real] + [
        of_matrices if kind in MATRICES else computed for kind in present
    ] * form.directions
    arrays = [None if each is None else each.astype(own) for each, own in zip(arrays, dtypes, strict=True)]
    lengths, is_bad = guarded(bounds.lengths, len(x))
    resets = None if bounds.resets is None else (bounds.resets.T if batch_first else bounds.resets).astype("uint8")
    found = _recur(form, devices.varying_as(arrays, [*arrays, lengths, resets]), Bounds(lengths, resets))
    results = [each for each in found if each is not None]
    output, *finals = results if lengths is None else [jnp.where(is_bad[:, None], jnp.nan, each) for each in results]
    finals = [each if is_pair else each[0] for each in finals]
    return tuple([each.astype(dtype) for each in (output.swapaxes(0, 1) if batch_first else output, *finals)])


def _run(form: Form, arrays: list, bounds: Bounds, saves: bool) -> plan.Results:
    device = devices.current()
    return plan.Call(device, arrays, bounds, form).forward([*map(device.address, arrays)], saves)


def _forward(form: Form, primals: list, bounds: Bounds) -> tuple[tuple, Any]:
    needs = [each is not None and each.perturbed for each in primals]
    arrays, bounds = jax.custom_derivatives.custom_vjp_primal_tree_values((primals, bounds))
    results = _run(form, arrays, bounds, True)
    # As a shape. In the residuals' tree it would go stale: JAX keeps one tree for all derivatives of a jitted function.
    wanted = jnp.zeros((0, *map(int, Wanted.of(needs))))
    return results[:3], (arrays, bounds, results.output, results.saved, wanted)


def _backward(form: Form, kept: Any, given: tuple) -> tuple[list, None]:
    """Gradients that are known to be zero are not read, and those that nothing needs are not made."""
    arrays, bounds, output, saved, flags = kept
    device = devices.current()
    upstream = [None if isinstance(each, jax.custom_derivatives.SymbolicZero) else each for each in given]
    upstream[0] = jnp.zeros_like(output) if upstream[0] is None else upstream[0]
    call = plan.Call(device, arrays, bounds, form)
    wanted = Wanted(*map(bool, flags.shape[1:]))
    found = call.backward([*map(device.address, (*arrays, output, saved, *upstream))], wanted)
    parameters = [
        found.d_parameters[start : start + math.prod(shape)].reshape(shape).astype(array.dtype)
        if wanted.parameters
        else None
        for (shape, _, start), array in zip(call.stack.gradient_views, arrays[3:], strict=True)
    ]
    return [found.dx, found.d_initial_hidden, found.d_initial_cell, *parameters], None


_recur = jax.custom_vjp(lambda form, arrays, bounds: _run(form, arrays, bounds, False)[:3], (0,))
_recur.defvjp(_forward, _backward, symbolic_zeros=True)
