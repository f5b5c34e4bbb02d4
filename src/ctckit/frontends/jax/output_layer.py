"""The losses that hold their output layer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax import devices
from ctckit.frontends.jax.arguments import beside, marked, static
from ctckit.frontends.jax.labelling import Rules
from ctckit.frontends.jax.rnn import allows_tf32
from ctckit.frontends.jax.symbolic import jitted
from ctckit.lattice.targets import Labelling
from ctckit.loss import linear
from ctckit.loss.options import Options
from ctckit.output_layer.checks import check_types
from ctckit.output_layer.plan import Call
from ctckit.transducer import joint
from ctckit.transducer.joint import JointOptions


def joint_transducer_loss(floats: Sequence[Any], labelling: Labelling, options: JointOptions, key: Any) -> Array:
    options = static(options)
    seed = None
    if options.dropout > 0:
        if key is None:
            raise ValueError("with JAX arrays, dropout needs a random key")
        seed = jax.random.bits(key, (2,), "uint32").view("int32")
    return _loss_of(("encoder", "predictor", "weight", "bias"), floats, labelling, options, seed)


def linear_ctc_loss(floats: Sequence[Any], labelling: Labelling, options: Options) -> Array:
    return _loss_of(("hidden", "weight", "bias"), floats, labelling, static(options), seed=None)


def _loss_of(names: Sequence[str], floats: Sequence[Any], labelling: Labelling, options: Any, seed: Any) -> Array:
    """Computes either loss. The floats are the layer's one or two inputs, its weight, and its bias or None."""
    with beside(floats[0]):
        *inputs, weight, bias = floats
        inputs = [jnp.asarray(each) for each in inputs]
        weight = jnp.asarray(weight)
        bias = jnp.zeros(weight.shape[:1], weight.dtype) if bias is None else jnp.asarray(bias)
        arrays = (*inputs, weight, bias)
        check_types({name: each.dtype.name for name, each in zip(names, arrays, strict=True)})
        allow_tf32 = weight.dtype == jnp.float32 and allows_tf32(jax.default_matmul_precision.value)
        labelling = _rules(arrays, options).read(labelling)
        return _guarded_loss(arrays, seed, labelling, options, allow_tf32)


def _rules(floats: Sequence[Array], options: Any) -> Rules:
    shapes = [each.shape for each in floats]
    if isinstance(options, JointOptions):
        return Rules.of_transducer(joint.logits_shape(shapes, options), options)
    return Rules.of_ctc(linear.logits_shape(shapes, options), options)


@jitted(first_static=3)
def _guarded_loss(floats: tuple, seed: Any, labelling: Labelling, options: Any, allow_tf32: bool) -> Array:
    labelling, is_bad = _rules(floats, options).guarded(labelling)
    floats = tuple(devices.varying_as(floats, [*floats, seed, *labelling]))
    return marked(_loss(options, allow_tf32, floats, seed, labelling), is_bad, jnp.nan)


def _checked(options: Any, allow_tf32: bool, floats: tuple, seed: Any, labelling: Labelling) -> tuple[Call, list]:
    """Returns the call, and its views of the encoder's frames, the predictor's, the weight, the bias and the seed."""
    device = devices.current()
    view = device.view
    shapes = [each.shape for each in floats]
    dtype = floats[0].dtype.name
    if isinstance(options, JointOptions):
        call: Call = joint.Call(device, shapes, dtype, labelling, options, allow_tf32)
        seed_view = None if seed is None else view(seed)
        return call, [*map(view, floats), seed_view]

    call = linear.Call(device, shapes, dtype, labelling, options, allow_tf32)
    hidden, weight, bias = floats
    if hidden.ndim == 2:
        frames = view(hidden[None])
    elif options.batch_first:
        frames = view(hidden)
    else:
        frames = view(hidden).swapped()
    return call, [frames, None, view(weight), view(bias), None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(options: Any, allow_tf32: bool, floats: tuple, seed: Any, labelling: Labelling) -> Array:
    call, views = _checked(options, allow_tf32, floats, seed, labelling)
    loss, _ = call.loss(views, saves=False)
    return loss


def _forward(options: Any, allow_tf32: bool, *arguments: Any) -> tuple[Array, Any]:
    call, views = _checked(options, allow_tf32, *arguments)
    result, saved = call.loss(views, saves=True)
    return result, (arguments, saved)


def _backward(options: Any, allow_tf32: bool, kept: Any, upstream: Array) -> tuple[tuple, None, None]:
    arguments, saved = kept
    call, views = _checked(options, allow_tf32, *arguments)
    gradients = call.gradients(views, saved, upstream)
    return tuple(gradients.values()), None, None


_loss.defvjp(_forward, _backward)
