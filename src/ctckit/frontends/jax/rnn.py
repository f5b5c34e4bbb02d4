"""One recurrent layer."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax import numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ctckit.frontends.jax import devices
from ctckit.frontends.jax.arguments import beside, guarded, read_lengths
from ctckit.frontends.jax.symbolic import jitted
from ctckit.rnn import plan
from ctckit.rnn.layer import KINDS, MATRICES, Bounds, Form, Settings, Wanted, Weights
from ctckit.runtime import checks
from ctckit.runtime.arrays import real_dtype

# JAX's precisions that TF32 satisfies. Any other, those to come included, gets true float32.
_AT_MOST_TF32 = re.compile(
    r"default|high|bfloat16|tensorfloat32|TF32_TF32_F32|(F16_F16|BF16_BF16)_[A-Z]+\d+|ANY_F8_.*", re.IGNORECASE
)

_WEIGHT_AXES = {"w_ih": 2, "w_hh": 2, "b_ih": 1, "b_hh": 1, "peepholes": 2}  # of one direction, as `Weights` lists them


def allows_tf32(precision: str | None) -> bool:
    """Says whether one of JAX's precisions or presets, by its name, asks for no more than TF32 gives."""
    return precision is None or _AT_MOST_TF32.fullmatch(precision) is not None


def run_layer(
    x: Any, weights: Weights, states: Sequence[Any], bounds: Bounds, batch_first: bool, settings: Settings
) -> tuple[Array, ...]:
    """Checks and runs a layer, and returns the output and the cell's one or two final states.

    `states` are the initial h and c, each of which may be None.
    """
    x, weights, states = jax.tree.map(
        jnp.asarray, (x, weights, list(states)), is_leaf=lambda each: hasattr(each, "shape")
    )
    checks.check_floats("x", x.dtype.name)
    if x.ndim != 3:
        raise ValueError(f"x must be shaped {'(B, T, I)' if batch_first else '(T, B, I)'}, not {x.shape}")
    if batch_first:
        sequences, steps, _ = x.shape
    else:
        steps, sequences, _ = x.shape
    _check_axes(weights, states, sequences, settings.reverse)
    settings = settings._replace(allow_tf32=allows_tf32(jax.default_matmul_precision.value))
    with beside(x):
        lengths = read_lengths("lengths", bounds.lengths, sequences, steps, "steps")
        resets = _checked_resets(bounds.resets, x)
        return _layer(x, weights, states, Bounds(lengths, resets), batch_first, settings)


def _check_axes(weights: Weights, states: Sequence[Any], sequences: int, reverse: bool) -> None:
    """Checks that the weights and the states all have an axis for two directions, or that none has."""
    leading = weights.input.shape[:-2]
    if leading not in ((), (2,)) or (leading and reverse):
        raise ValueError(f"w_ih is shaped {weights.input.shape}; it must be a matrix, or without reverse two of them")
    for (name, axes), weight in zip(_WEIGHT_AXES.items(), weights, strict=False):
        if weight is not None and (weight.ndim < axes or weight.shape[:-axes] != leading):
            all_axes = axes + len(leading)
            raise ValueError(f"{name} must have {all_axes} axes, beside this w_ih, but is shaped {weight.shape}")
    state_shape = (*leading, sequences, weights.hidden.shape[-1])
    for state in states:
        if state is not None and state.shape != state_shape:
            raise ValueError(f"a state must be shaped {state_shape}, not {state.shape}")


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
def _layer(x: Array, weights: Weights, states: list, bounds: Any, batch_first: bool, settings: Settings) -> tuple:
    """Runs a checked layer. A sequence whose length is out of range gets NaN."""
    x = x.swapaxes(0, 1) if batch_first else x
    has_one_direction = weights.input.ndim == 2
    if has_one_direction:  # from here on, all have an axis for the directions
        weights, states = jax.tree.map(lambda each: each[None], (weights, states))
    dtype = jnp.result_type(x, *jax.tree.leaves(weights))
    arrays, form = _as_stack(x, weights, states, dtype, settings)

    lengths, is_bad = guarded(bounds.lengths, len(x))
    resets = bounds.resets
    if resets is not None:
        resets = (resets.T if batch_first else resets).astype("uint8")
    arrays = devices.varying_as(arrays, [*arrays, lengths, resets])
    results = [each for each in _recur(form, arrays, Bounds(lengths, resets)) if each is not None]
    if lengths is not None:
        results = [jnp.where(is_bad[:, None], jnp.nan, each) for each in results]

    output, *final_states = results
    if batch_first:
        output = output.swapaxes(0, 1)
    if has_one_direction:
        final_states = [state[0] for state in final_states]
    return tuple(each.astype(dtype) for each in (output, *final_states))


def _as_stack(x: Array, weights: Weights, states: list, dtype: Any, settings: Settings) -> tuple[list, Form]:
    """Returns a layer's arrays as `Form` lists them, in the types that the kernels take for `dtype`, and the form."""
    if (weights.input_bias is None) != (weights.hidden_bias is None):  # the kernels take both or neither
        missing = "input_bias" if weights.input_bias is None else "hidden_bias"
        weights = weights._replace(**{missing: jnp.zeros(weights.hidden.shape[:-1], dtype)})
    by_kind = {kind: weight for kind, weight in zip(KINDS, weights, strict=True) if weight is not None}
    form = Form(tuple(by_kind), directions=len(weights.input), settings=settings)

    real = real_dtype(dtype.name)
    computed = dtype if devices.current().gpu else real  # the CPU computes halves in float32
    of_matrices = dtype if plan.multiplies_halves_on_cpu(dtype.name) else computed
    h, c = states
    arrays = [x.astype(computed), None if h is None else h.astype(computed), None if c is None else c.astype(real)]
    for direction in range(form.directions):
        for kind, weight in by_kind.items():
            arrays.append(weight[direction].astype(of_matrices if kind in MATRICES else computed))
    return arrays, form


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(form: Form, arrays: list, bounds: Bounds) -> tuple:
    """Returns the output, the final h, and c or None."""
    output, h, c, _ = _run(form, arrays, bounds, saves=False)
    return output, h, c


def _run(form: Form, arrays: list, bounds: Bounds, saves: bool) -> plan.Results:
    device = devices.current()
    addresses = [device.address(each) for each in arrays]
    return plan.Call(device, arrays, bounds, form).forward(addresses, saves)


class _Kept(NamedTuple):
    """What the forward pass leaves for the backward one."""

    arrays: list
    bounds: Bounds
    output: Array
    saved: Array
    # An empty array, whose shape after its first axis is `Wanted`. As a part of the tree that would go stale, since JAX
    # keeps one tree for all derivatives of a jitted function.
    wanted_as_shape: Array


def _forward(form: Form, primals: list, bounds: Bounds) -> tuple[tuple, _Kept]:
    wanted = Wanted.of([each is not None and each.perturbed for each in primals])
    wanted_as_shape = jnp.zeros((0, *map(int, wanted)))
    arrays, bounds = custom_vjp_primal_tree_values((primals, bounds))
    output, h, c, saved = _run(form, arrays, bounds, saves=True)
    return (output, h, c), _Kept(arrays, bounds, output, saved, wanted_as_shape)


def _backward(form: Form, kept: _Kept, upstream: tuple) -> tuple[list, None]:
    """Returns the arrays' gradients. Those known to be zero are not read, and those that nothing needs are not made."""
    d_output, dh, dc = [None if isinstance(each, SymbolicZero) else each for each in upstream]
    if d_output is None:
        d_output = jnp.zeros_like(kept.output)
    wanted = Wanted(*map(bool, kept.wanted_as_shape.shape[1:]))
    device = devices.current()
    call = plan.Call(device, kept.arrays, kept.bounds, form)
    addresses = [device.address(each) for each in (*kept.arrays, kept.output, kept.saved, d_output, dh, dc)]
    gradients = call.backward(addresses, wanted)

    _x, _h, _c, *parameters = kept.arrays
    by_array = [gradients.dx, gradients.d_initial_hidden, gradients.d_initial_cell]
    for parameter, (shape, _, start) in zip(parameters, call.stack.gradient_views, strict=True):
        if wanted.parameters:
            flat = gradients.d_parameters[start : start + math.prod(shape)]
            by_array.append(flat.reshape(shape).astype(parameter.dtype))
        else:
            by_array.append(None)
    return by_array, None


_recur.defvjp(_forward, _backward, symbolic_zeros=True)
