"""The CTC and transducer losses."""

from typing import Any

import jax
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax import devices
from ctckit.frontends.jax.arguments import Rules, beside, marked
from ctckit.frontends.jax.derivatives import underived
from ctckit.frontends.jax.symbolic import jitted
from ctckit.lattice.targets import Labelling
from ctckit.loss import plan as ctc
from ctckit.loss.options import Options
from ctckit.runtime import checks
from ctckit.transducer import plan as transducer
from ctckit.transducer.options import Options as TransducerOptions

_WITH_ITS_GRADIENT = "a loss that comes with its gradient (differentiate ctc_loss or transducer_loss)"


def _ctc_rules(logits: Array, options: Options) -> Rules:
    sizes = checks.score_sizes("logits", logits.shape, logits.dtype.name, options.batch_first)
    return Rules(*sizes, checks.blank_index(options.blank, sizes[2]), options.max_target_length)


def ctc_loss(logits: Array, labelling: Labelling, options: Options) -> Array:
    with beside(logits):
        return _ctc_loss(logits, _ctc_rules(logits, options).read(labelling), static(options))


def ctc_loss_and_grad(logits: Array, labelling: Labelling, options: Options, posteriors: bool) -> tuple[Array, Array]:
    with beside(logits):
        labelling = _ctc_rules(logits, options).read(labelling)
        return _ctc_loss_and_grad(logits, labelling, static(options), posteriors)


def static(options: Any) -> Any:
    """Returns the options as plain values, which `jit` can take as fixed."""
    for name, value in options._asdict().items():
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} must be a Python value, and cannot be traced")
    return type(options)(*[value.item() if isinstance(value, Array) else value for value in options])


@jitted(first_static=2)
def _ctc_loss(logits: Array, labelling: Labelling, options: Options) -> Array:
    labelling, is_bad = _ctc_rules(logits, options).guarded(labelling)
    (logits,) = devices.varying_as([logits], [logits, *labelling])
    return marked(_ctc(options, logits, labelling), is_bad, jnp.nan)


@jitted(first_static=2)
def _ctc_loss_and_grad(logits: Array, labelling: Labelling, options: Options, posteriors: bool) -> tuple[Array, Array]:
    labelling, is_bad = _ctc_rules(logits, options).guarded(labelling)

    def both(logits: Array) -> tuple[Array, Array]:
        call, view = ctc.checked(devices.current(), logits, labelling, options)
        return call.loss_and_gradient(view, posteriors, dense=True)

    losses, gradient = underived("posteriors" if posteriors else _WITH_ITS_GRADIENT, both, logits)
    return marked(losses, is_bad, jnp.nan), gradient


def _ctc_forward(options: Options, logits: Array, labelling: Labelling, saves: bool = True) -> tuple[Array, Any]:
    call, view = ctc.checked(devices.current(), logits, labelling, options)
    result, saved = call.loss(view, saves)
    return result, (logits, labelling, saved)


def _ctc_backward(options: Options, kept: Any, upstream: Array) -> tuple[Array, None]:
    logits, labelling, saved = kept
    call, view = ctc.checked(devices.current(), logits, labelling, options)
    return call.gradient(view, saved, upstream, dense=True), None


_ctc = jax.custom_vjp(lambda options, logits, labelling: _ctc_forward(options, logits, labelling, False)[0], (0,))
_ctc.defvjp(_ctc_forward, _ctc_backward)


def transducer_loss(logits: Array, timing: Any, labelling: Labelling, options: TransducerOptions) -> Array:
    with beside(logits):
        return _transducer_loss(*_read_transducer(logits, timing, labelling, options), static(options))


def transducer_loss_and_grad(logits: Array, timing: Any, labelling: Labelling, options: TransducerOptions) -> tuple:
    with beside(logits):
        scores, labelling = _read_transducer(logits, timing, labelling, options)
        return _transducer_loss_and_grad(scores, labelling, static(options))


def _transducer_rules(logits: Array, options: TransducerOptions) -> Rules:
    sequences, frames, columns, classes = logits.shape
    return Rules(frames, sequences, classes, checks.blank_index(options.blank, classes), columns - 1)


def _read_transducer(
    logits: Array, timing: Any, labelling: Labelling, options: TransducerOptions
) -> tuple[tuple, Labelling]:
    """Returns the logits with those of the durations, or with None, and the padded targets with their lengths."""
    timing = None if timing is None else jnp.asarray(timing)
    timing_type = None if timing is None else (timing.shape, timing.dtype.name)
    transducer.check_shapes(logits.shape, logits.dtype.name, timing_type, options)
    return (logits, timing), _transducer_rules(logits, options).read(labelling)


@jitted(first_static=2)
def _transducer_loss(scores: tuple, labelling: Labelling, options: TransducerOptions) -> Array:
    labelling, is_bad = _transducer_rules(scores[0], options).guarded(labelling)
    scores = tuple(devices.varying_as(scores, [*scores, *labelling]))
    return marked(_transducer(options, scores, labelling), is_bad, jnp.nan)


@jitted(first_static=2)
def _transducer_loss_and_grad(scores: tuple, labelling: Labelling, options: TransducerOptions) -> tuple[Array, ...]:
    labelling, is_bad = _transducer_rules(scores[0], options).guarded(labelling)

    def both(scores: tuple) -> tuple[Array, ...]:
        losses, kept = _transducer_forward(options, scores, labelling)
        gradients = _transducer_backward(options, kept, None)[0]
        return losses, *gradients[: 2 if options.durations else 1]

    losses, *gradients = underived(_WITH_ITS_GRADIENT, both, scores)
    return marked(losses, is_bad, jnp.nan), *gradients


def _transducer_forward(options: TransducerOptions, scores: tuple, labelling: Labelling) -> tuple[Array, Any]:
    call, views = transducer.checked(devices.current(), scores[0], scores[1], labelling, options)
    result, saved = call.loss(views)
    return result, (scores[0], saved)


def _transducer_backward(options: TransducerOptions, kept: Any, upstream: Array | None) -> tuple[tuple, None]:
    logits, saved = kept
    device = devices.current()
    call = transducer.Call(device, logits.shape, logits.dtype.name, options)
    return (*call.gradients(device.view(logits), saved, upstream), None)[:2], None


_transducer = jax.custom_vjp(
    lambda options, scores, labelling: _transducer_forward(options, scores, labelling)[0], (0,)
)
_transducer.defvjp(_transducer_forward, _transducer_backward)
