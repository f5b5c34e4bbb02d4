"""The CTC and transducer losses.

Each has three layers: a function that reads the arguments, a jitted one that guards against bad values, and a
`custom_vjp` that records the plans.
"""

import functools
from typing import Any, NamedTuple

import jax
from jax import Array
from jax import numpy as jnp

from ctckit.frontends.jax import devices
from ctckit.frontends.jax.arguments import beside, marked, static
from ctckit.frontends.jax.derivatives import underived
from ctckit.frontends.jax.labelling import Rules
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
    return Rules.of_ctc(sizes, options)


def ctc_loss(logits: Array, labelling: Labelling, options: Options) -> Array:
    with beside(logits):
        labelling = _ctc_rules(logits, options).read(labelling)
        return _ctc_loss(logits, labelling, static(options))


def ctc_loss_and_grad(logits: Array, labelling: Labelling, options: Options, posteriors: bool) -> tuple[Array, Array]:
    with beside(logits):
        labelling = _ctc_rules(logits, options).read(labelling)
        return _ctc_loss_and_grad(logits, labelling, static(options), posteriors)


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

    what = "posteriors" if posteriors else _WITH_ITS_GRADIENT
    losses, gradient = underived(what, both, logits)
    return marked(losses, is_bad, jnp.nan), gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ctc(options: Options, logits: Array, labelling: Labelling) -> Array:
    loss, _ = _ctc_forward(options, logits, labelling, saves=False)
    return loss


def _ctc_forward(options: Options, logits: Array, labelling: Labelling, saves: bool = True) -> tuple[Array, Any]:
    call, view = ctc.checked(devices.current(), logits, labelling, options)
    result, saved = call.loss(view, saves)
    return result, (logits, labelling, saved)


def _ctc_backward(options: Options, kept: Any, upstream: Array) -> tuple[Array, None]:
    logits, labelling, saved = kept
    call, view = ctc.checked(devices.current(), logits, labelling, options)
    return call.gradient(view, saved, upstream, dense=True), None


_ctc.defvjp(_ctc_forward, _ctc_backward)


class _Scores(NamedTuple):
    """A transducer's logits, or their gradients."""

    logits: Array
    duration_logits: Array | None = None  # only TDT has them


def transducer_loss(logits: Array, duration_logits: Any, labelling: Labelling, options: TransducerOptions) -> Array:
    with beside(logits):
        scores = _read_scores(logits, duration_logits, options)
        labelling = Rules.of_transducer(logits.shape, options).read(labelling)
        return _transducer_loss(scores, labelling, static(options))


def transducer_loss_and_grad(
    logits: Array, duration_logits: Any, labelling: Labelling, options: TransducerOptions
) -> tuple[Array, ...]:
    with beside(logits):
        scores = _read_scores(logits, duration_logits, options)
        labelling = Rules.of_transducer(logits.shape, options).read(labelling)
        return _transducer_loss_and_grad(scores, labelling, static(options))


def _read_scores(logits: Array, duration_logits: Any, options: TransducerOptions) -> _Scores:
    """Checks the shapes and types of both kinds of logits, and returns them as JAX's arrays."""
    timing = None
    if duration_logits is not None:
        duration_logits = jnp.asarray(duration_logits)
        timing = duration_logits.shape, duration_logits.dtype.name
    transducer.check_shapes(logits.shape, logits.dtype.name, timing, options)
    return _Scores(logits, duration_logits)


@jitted(first_static=2)
def _transducer_loss(scores: _Scores, labelling: Labelling, options: TransducerOptions) -> Array:
    labelling, is_bad = Rules.of_transducer(scores.logits.shape, options).guarded(labelling)
    scores = _Scores(*devices.varying_as(scores, [*scores, *labelling]))
    return marked(_transducer(options, scores, labelling), is_bad, jnp.nan)


@jitted(first_static=2)
def _transducer_loss_and_grad(scores: _Scores, labelling: Labelling, options: TransducerOptions) -> tuple[Array, ...]:
    labelling, is_bad = Rules.of_transducer(scores.logits.shape, options).guarded(labelling)

    def both(scores: _Scores) -> tuple[Array, ...]:
        call, views = transducer.checked(devices.current(), scores.logits, scores.duration_logits, labelling, options)
        return call.loss_and_gradients(views)

    losses, *gradients = underived(_WITH_ITS_GRADIENT, both, scores)
    return marked(losses, is_bad, jnp.nan), *gradients


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _transducer(options: TransducerOptions, scores: _Scores, labelling: Labelling) -> Array:
    loss, _ = _transducer_forward(options, scores, labelling)
    return loss


def _transducer_forward(options: TransducerOptions, scores: _Scores, labelling: Labelling) -> tuple[Array, Any]:
    call, views = transducer.checked(devices.current(), scores.logits, scores.duration_logits, labelling, options)
    result, saved = call.loss(views)
    return result, (scores.logits, saved)


def _transducer_backward(options: TransducerOptions, kept: Any, upstream: Array) -> tuple[_Scores, None]:
    logits, saved = kept
    device = devices.current()
    call = transducer.Call(device, logits.shape, logits.dtype.name, options)
    gradients = call.gradients(device.view(logits), saved, upstream)
    return _Scores(*gradients), None


_transducer.defvjp(_transducer_forward, _transducer_backward)
