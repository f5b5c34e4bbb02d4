"""The CTC and transducer losses."""

import functools
from typing import Any, NoReturn

import jax
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax import devices
from ctckit.frontends.jax.arguments import Rules, beside, marked
from ctckit.lattice.targets import Labelling
from ctckit.loss import plan as ctc
from ctckit.loss.options import Options
from ctckit.runtime import checks
from ctckit.transducer import plan as transducer
from ctckit.transducer.options import Options as TransducerOptions


def _ctc_rules(logits: Array, options: Options) -> Rules:
    sizes = checks.score_sizes("logits", logits.shape, logits.dtype.name, options.batch_first)
    return Rules(*sizes, checks.blank_index(options.blank, sizes[2]), options.max_target_length)


def ctc_loss(logits: Array, labelling: Labelling, options: Options) -> Array:
    with beside(logits):
        return _ctc_loss(logits, _ctc_rules(logits, options).read(labelling), _static(options), None)[0]


def ctc_loss_and_grad(logits: Array, labelling: Labelling, options: Options, posteriors: bool) -> tuple[Array, Array]:
    with beside(logits):
        labelling = _ctc_rules(logits, options).read(labelling)
        logits = jax.lax.stop_gradient(logits) if posteriors else _underived(logits)
        return _ctc_loss(logits, labelling, _static(options), posteriors)


def _refuse_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "a loss that comes with its gradient cannot be differentiated; call ctc_loss or transducer_loss under jax.grad"
    )


_underived = jax.custom_jvp(lambda scores: scores)  # stop_gradient would make a model silently learn nothing
_underived.defjvp(_refuse_derivative)


def _static(options: Any) -> Any:
    for name, value in options._asdict().items():
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} must be a Python value, and cannot be traced")
    return type(options)(*[value.item() if isinstance(value, Array) else value for value in options])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _ctc_loss(logits: Array, labelling: Labelling, options: Options, posteriors: bool | None) -> tuple[Array, Any]:
    """With the gradient or the posteriors, unless that is None."""
    labelling, is_bad = _ctc_rules(logits, options).guarded(labelling)
    if posteriors is None:
        return marked(
            _ctc(options, *devices.varying_as([logits], [logits, *labelling]), labelling), is_bad, jnp.nan
        ), None
    losses, gradient = _ctc_call(options, logits, labelling).loss_and_gradient(posteriors, dense=True)
    return marked(losses, is_bad, jnp.nan), gradient


def _ctc_call(options: Options, logits: Array, labelling: Labelling) -> ctc.Call:
    return ctc.checked(devices.current(), logits, labelling, options)[0]


def _ctc_forward(options: Options, logits: Array, labelling: Labelling) -> tuple[Array, Any]:
    result, saved = _ctc_call(options, logits, labelling).loss(saves=True)
    return result, (logits, labelling, saved)


def _ctc_backward(options: Options, kept: Any, upstream: Array) -> tuple[Array, None]:
    return _ctc_call(options, *kept[:2]).gradient(kept[2], upstream, dense=True), None


_ctc = jax.custom_vjp(lambda options, logits, labelling: _ctc_call(options, logits, labelling).loss()[0], (0,))
_ctc.defvjp(_ctc_forward, _ctc_backward)


def transducer_loss(logits: Array, timing: Any, labelling: Labelling, options: TransducerOptions) -> Array:
    return _begin_transducer(logits, timing, labelling, options, False)[0]


def transducer_loss_and_grad(logits: Array, timing: Any, labelling: Labelling, options: TransducerOptions) -> tuple:
    logits, timing = _underived((logits, timing))
    return _begin_transducer(logits, timing, labelling, options, True)


def _transducer_rules(logits: Array, options: TransducerOptions) -> Rules:
    sequences, frames, columns, classes = logits.shape
    return Rules(frames, sequences, classes, checks.blank_index(options.blank, classes), columns - 1)


def _begin_transducer(
    logits: Array, timing: Any, labelling: Labelling, options: TransducerOptions, both: bool
) -> tuple:
    with beside(logits):
        timing = None if timing is None else jnp.asarray(timing)
        transducer.check_shapes(
            logits.shape, logits.dtype.name, None if timing is None else (timing.shape, timing.dtype.name), options
        )
        rules = _transducer_rules(logits, options)
        return _transducer_loss((logits, timing), rules.read(labelling), _static(options), both)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _transducer_loss(scores: tuple, labelling: Labelling, options: TransducerOptions, both: bool) -> tuple[Array, ...]:
    labelling, is_bad = _transducer_rules(scores[0], options).guarded(labelling)
    if not both:
        return (
            marked(
                _transducer(options, tuple(devices.varying_as(scores, [*scores, *labelling])), labelling),
                is_bad,
                jnp.nan,
            ),
        )
    losses, kept = _transducer_forward(options, scores, labelling)
    gradients = _transducer_backward(options, kept, None)[0]
    return marked(losses, is_bad, jnp.nan), *gradients[: 1 + bool(options.durations)]


def _transducer_forward(options: TransducerOptions, scores: tuple, labelling: Labelling) -> tuple[Array, Any]:
    call, views = transducer.checked(devices.current(), scores[0], scores[1], labelling, options)
    result, saved = call.loss(views)
    return result, (scores[0], saved)


def _transducer_backward(options: TransducerOptions, kept: Any, upstream: Array | None) -> tuple[tuple, None]:
    (logits, saved), device = kept, devices.current()
    call = transducer.Call(device, logits.shape, logits.dtype.name, options)
    return (*call.gradients(saved, device.view(logits), upstream), None)[:2], None


_transducer = jax.custom_vjp(
    lambda options, scores, labelling: _transducer_forward(options, scores, labelling)[0], (0,)
)
_transducer.defvjp(_transducer_forward, _transducer_backward)
