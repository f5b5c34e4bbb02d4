"""The transducer loss on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctckit.frontends.torch import gate
from ctckit.frontends.torch.devices import NAMES, device_of, runs_on_gpu
from ctckit.frontends.torch.scaffold import LABELLING, Arguments, Inputs, Loss
from ctckit.lattice.targets import Labelling
from ctckit.runtime.steps import Output
from ctckit.transducer import plan
from ctckit.transducer.options import Options

OPTIONS = (
    "SymInt blank, str reduction, bool zero_infinity, int[] durations, float sigma, float delay_penalty, "
    "float fastemit, bool normalize, float clamp, bool modified=False"
)


class _Transducer(Loss):
    """`transducer_loss`, as the scaffold needs it described."""

    inputs = "logits", "duration_logits"
    inputs_kept = 1
    options = Options
    forward_schema = (
        f"transducer_loss(Tensor logits, Tensor? duration_logits, {LABELLING}, {OPTIONS}) -> (Tensor, Tensor)"
    )
    backward_schema = (
        f"transducer_loss_backward(Tensor upstream, Tensor saved, Tensor logits, {OPTIONS}) -> (Tensor, Tensor)"
    )

    def checked(self, inputs: Inputs, labelling: Labelling, options: Options) -> tuple[plan.Call, plan.Views]:
        logits, duration_logits = inputs
        if duration_logits is not None and duration_logits.device != logits.device:
            raise ValueError(f"duration_logits is on {duration_logits.device}, but logits is on {logits.device}")
        return plan.checked(device_of(logits), logits, duration_logits, labelling, options)

    def checked_for_operator(self, arguments: Arguments) -> tuple[plan.Call, plan.Views]:
        if "targets" in arguments.named:
            return super().checked_for_operator(arguments)
        logits = arguments.inputs[0]  # all else that the gradient needs was saved
        self.outputs(arguments)  # which checks the shapes
        return plan.Call(device_of(logits), logits.shape, NAMES[logits.dtype], arguments.options), []

    def outputs(self, arguments: Arguments) -> dict[str, Output]:
        logits, duration_logits = arguments.inputs
        options = arguments.options
        timing = None if duration_logits is None else (duration_logits.shape, NAMES[duration_logits.dtype])
        is_backward = "duration_logits" not in arguments.named  # that operator has durations, but not their logits
        checked_options = options._replace(durations=()) if is_backward else options
        plan.check_shapes(logits.shape, NAMES[logits.dtype], timing, checked_options)
        kind = plan.Kind.of(NAMES[logits.dtype], logits.shape[3], options)
        return plan.outputs(logits.shape, kind, runs_on_gpu(logits))

    def gradients(self, call: Any, inputs: Inputs, saved: Any, upstream: Tensor, wanted: Sequence[bool] | None) -> list:
        logits = inputs[0]
        gradients = call.gradients(plan.dense_rows(call.device, logits), saved, upstream)
        if not call.kind.durations:
            gradients.append(logits.new_empty(*logits.shape[:3], 0) if wanted is None else None)
        return gradients

    def gradient_shapes(self, arguments: Arguments) -> list[Sequence[int]]:
        shape = arguments.inputs[0].shape
        return [shape, (*shape[:3], len(arguments.options.durations))]


_transducer = _Transducer()


def transducer_loss(logits: Tensor, duration_logits: Tensor | None, labelling: Labelling, options: Options) -> Tensor:
    return _transducer.loss((logits, _tensor_or_none(duration_logits)), labelling, options)


def transducer_loss_and_grad(
    logits: Tensor, duration_logits: Tensor | None, labelling: Labelling, options: Options
) -> tuple[Any, ...]:
    inputs = logits, _tensor_or_none(duration_logits)
    if gate.is_direct(*inputs):
        call, views = _transducer.checked(inputs, labelling, options)
        return call.loss_and_gradients(views)
    with torch.no_grad():
        losses, saved = _transducer.by_operator(inputs, labelling, options, saves=True)
        named = _transducer.named(inputs, labelling, options)
        gradient, duration_gradient = _transducer.gradients_by_operator(named, saved, torch.ones_like(losses))
    if options.durations:
        return losses, gradient, duration_gradient
    return losses, gradient


def _tensor_or_none(duration_logits: object) -> Tensor | None:
    if duration_logits is not None and not isinstance(duration_logits, Tensor):
        raise TypeError(f"duration_logits must be a torch tensor, as logits is, not {type(duration_logits).__name__}")
    return duration_logits
