"""The CTC loss on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctckit.frontends.torch import gate, operators
from ctckit.frontends.torch.devices import NAMES, device_of, runs_on_gpu
from ctckit.frontends.torch.scaffold import LABELLING, Arguments, Inputs, Loss
from ctckit.lattice.reduction import NONE, reduction_number
from ctckit.lattice.targets import Labelling
from ctckit.loss import plan
from ctckit.loss.options import Options
from ctckit.runtime import checks
from ctckit.runtime.arrays import View
from ctckit.runtime.steps import Output

OPTIONS = (
    "SymInt blank, str reduction, bool zero_infinity, bool batch_first, bool normalize, bool merge_repeated, "
    "SymInt? max_target_length"
)
PENALTY = "float delay_penalty=0."
_ARGUMENTS = f"Tensor logits, {LABELLING}, {OPTIONS}"


def widest_target(arguments: Arguments) -> int:
    """Returns the room for a target's labels, from shapes alone."""
    labels = arguments.named["targets"].shape[-1]
    bound = arguments.options.max_target_length
    return labels if bound is None else torch.sym_min(labels, bound)


class _Ctc(Loss):
    """`ctc_loss`, as the scaffold needs it described."""

    inputs = ("logits",)
    options = Options
    forward_schema = f"ctc_loss({_ARGUMENTS}, bool save, bool as_torch=False, {PENALTY}) -> (Tensor, Tensor)"
    backward_schema = (
        f"ctc_loss_backward(Tensor upstream, Tensor saved, {_ARGUMENTS}, bool as_torch=False, {PENALTY}) -> Tensor"
    )
    inputs_kept = 1
    reads_labels_again = True

    def checked(self, inputs: Inputs, labelling: Labelling, options: Options) -> tuple[plan.Call, View]:
        (logits,) = inputs
        return plan.checked(device_of(logits), logits, labelling, options)

    def checked_for_operator(self, arguments: Arguments) -> tuple[plan.Call, View]:
        call, view = super().checked_for_operator(arguments)
        if "saved" in self.outputs(arguments):
            call.batch.job["width"] = widest_target(arguments)
        return call, view

    def outputs(self, arguments: Arguments) -> dict[str, Output]:
        (logits,) = arguments.inputs
        options = arguments.options
        dtype = NAMES[logits.dtype]
        on_gpu = runs_on_gpu(logits)
        frames, sequences, classes = checks.score_sizes("logits", logits.shape, dtype, options.batch_first)
        job = {"frames": frames, "sequences": sequences, "classes": classes, "width": widest_target(arguments)}
        # Targets that are end to end would need room for all their labels in each sequence.
        is_bounded = options.max_target_length is not None or arguments.named["targets"].dim() == 2 or sequences == 1
        saves = arguments.named.get("save", False) and is_bounded and plan.can_save(job, dtype, on_gpu)
        one_each = reduction_number(options.reduction) == NONE and logits.dim() == 3
        return plan.outputs(job, dtype, one_each, saves, on_gpu)

    def gradients(self, call: Any, inputs: Inputs, saved: Any, upstream: Tensor, wanted: Sequence[bool] | None) -> list:
        logits = inputs[0]
        view = None
        if not call.has_read(logits.data_ptr(), logits.stride()):  # autograd may have recomputed or offloaded them
            view = checks.scores_view("logits", logits, call.device, call.options.batch_first)
        return [call.gradient(view, saved, upstream, dense=wanted is None)]


_ctc = _Ctc()


def ctc_loss(logits: Tensor, labelling: Labelling, options: Options) -> Tensor:
    return _ctc.loss((logits,), labelling, options)


def ctc_loss_and_grad(logits: Tensor, labelling: Labelling, options: Options, posteriors: bool) -> Sequence[Tensor]:
    if gate.is_direct(logits):
        call, view = plan.checked(device_of(logits), logits, labelling, options)
        return call.loss_and_gradient(view, posteriors)
    named = _ctc.named((logits,), labelling, options)
    named["posteriors"] = posteriors
    return _loss_and_grad(*[named[name] for name in _LOSS_AND_GRAD_NAMES])


def _run_loss_and_grad(*values: Any) -> tuple[Tensor, Tensor]:
    arguments = _ctc.arguments(_LOSS_AND_GRAD_NAMES, values)
    call, view = _ctc.checked(arguments.inputs, arguments.labelling, arguments.options)
    return call.loss_and_gradient(view, arguments.named["posteriors"], dense=True)


def _loss_and_grad_shapes(logits: Tensor, *values: Any) -> tuple[Tensor, Tensor]:
    outputs = _ctc.outputs(_ctc.arguments(_LOSS_AND_GRAD_NAMES, (logits, *values)))
    return operators.fakes(logits, outputs)["result"], logits.new_empty(logits.shape)


_LOSS_AND_GRAD_SCHEMA = (
    f"ctc_loss_and_grad({_ARGUMENTS}, bool as_torch, bool posteriors, {PENALTY}) -> (Tensor, Tensor)"
)
_LOSS_AND_GRAD_NAMES = operators.argument_names(_LOSS_AND_GRAD_SCHEMA)
_loss_and_grad = operators.define(_LOSS_AND_GRAD_SCHEMA, _run_loss_and_grad, _loss_and_grad_shapes)
