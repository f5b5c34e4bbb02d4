"""The losses that hold their output layer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax import devices
from ctckit.frontends.jax.arguments import Rules, beside, marked
from ctckit.frontends.jax.losses import static
from ctckit.frontends.jax.rnn import allows_tf32
from ctckit.frontends.jax.symbolic import jitted
from ctckit.lattice.targets import Labelling
from ctckit.loss import linear
from ctckit.loss.options import Options
from ctckit.output_layer.checks import check_types
from ctckit.output_layer.plan import Call
from ctckit.runtime import checks
from ctckit.transducer import joint
from ctckit.transducer.joint import JointOptions


def joint_transducer_loss(floats: Sequence[Any], labelling: Labelling, options: JointOptions, key: Any) -> Array:
    options = static(options)
    if options.dropout > 0 and key is None:
        raise ValueError("with JAX arrays, dropout needs a random key")
    seed = jax.random.bits(key, (2,), "uint32").view("int32") if options.dropout > 0 else None
    return _loss_of(("encoder", "predictor", "weight", "bias"), floats, seed, labelling, options)


def linear_ctc_loss(floats: Sequence[Any], labelling: Labelling, options: Options) -> Array:
    return _loss_of(("hidden", "weight", "bias"), floats, None, labelling, static(options))


def _loss_of(names: Sequence[str], floats: Sequence[Any], seed: Any, labelling: Labelling, options: Any) -> Array:
    with beside(floats[0]):
        *arrays, bias = floats
        arrays = [jnp.asarray(each) for each in arrays]
        arrays.append(jnp.zeros(arrays[-1].shape[:1], arrays[-1].dtype) if bias is None else jnp.asarray(bias))
        check_types({name: each.dtype.name for name, each in zip(names, arrays, strict=True)})
        allow_tf32 = arrays[0].dtype == jnp.float32 and allows_tf32(jax.default_matmul_precision.value)
        return _guarded_loss(tuple(arrays), seed, _rules(arrays, options).read(labelling), options, allow_tf32)


def _rules(floats: Sequence[Array], options: Any) -> Rules:
    shapes = [each.shape for each in floats]
    if isinstance(options, JointOptions):
        sequences, frames, columns, classes = joint.logits_shape(shapes, options)
        return Rules(frames, sequences, classes, checks.blank_index(options.blank, classes), columns - 1)
    frames, sequences, classes = linear.logits_shape(shapes, options)
    return Rules(frames, sequences, classes, checks.blank_index(options.blank, classes), options.max_target_length)


@jitted(first_static=3)
def _guarded_loss(floats: tuple, seed: Any, labelling: Labelling, options: Any, allow_tf32: bool) -> Array:
    labelling, is_bad = _rules(floats, options).guarded(labelling)
    floats = tuple(devices.varying_as(floats, [*floats, seed, *labelling]))
    return marked(_loss(options, allow_tf32, floats, seed, labelling), is_bad, jnp.nan)


def _checked(options: Any, allow_tf32: bool, floats: tuple, seed: Any, labelling: Labelling) -> tuple[Call, list]:
    device = devices.current()
    kind = joint.Call if isinstance(options, JointOptions) else linear.Call
    call = kind(device, [each.shape for each in floats], floats[0].dtype.name, labelling, options, allow_tf32)
    if call.layer.is_joint:
        return call, [*map(device.view, floats), None if seed is None else device.view(seed)]
    hidden = device.view(floats[0][None] if floats[0].ndim == 2 else floats[0])
    is_time_major = floats[0].ndim == 3 and not options.batch_first
    return call, [hidden.swapped() if is_time_major else hidden, None, *map(device.view, floats[1:]), None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(options: Any, allow_tf32: bool, floats: tuple, seed: Any, labelling: Labelling) -> Array:
    call, views = _checked(options, allow_tf32, floats, seed, labelling)
    return call.loss(views, False)[0]


def _forward(options: Any, allow_tf32: bool, *arguments: Any) -> tuple[Array, Any]:
    call, views = _checked(options, allow_tf32, *arguments)
    result, saved = call.loss(views, True)
    return result, (arguments, saved)


def _backward(options: Any, allow_tf32: bool, kept: Any, upstream: Array) -> tuple[tuple, None, None]:
    arguments, saved = kept
    call, views = _checked(options, allow_tf32, *arguments)
    return tuple(call.gradients(views, saved, upstream).values()), None, None


_loss.defvjp(_forward, _backward)
