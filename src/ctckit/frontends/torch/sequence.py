"""The sequence functions on tensors. Each one's gradient is another of them, to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctckit.frontends.torch import gate, internals, operators
from ctckit.frontends.torch.devices import device_of
from ctckit.frontends.torch.gate import Context
from ctckit.frontends.torch.operators import as_tensor
from ctckit.runtime.arrays import Integers
from ctckit.sequence import plan
from ctckit.sequence.modes import LAST, MASK, REVERSE, SPREAD, Move

_TRANSPOSES = {MASK: MASK, REVERSE: REVERSE, LAST: SPREAD, SPREAD: LAST}


def move(x: Tensor, lengths: Integers, how: Move, inplace: bool = False) -> Tensor:
    """Masks or reverses each sequence, or takes its last step, by the cheapest route that the call allows."""
    if not gate.is_direct(x):
        lengths = as_tensor("lengths", lengths)
        result = _in_onnx_operators(x, lengths, how) if gate.is_exported() else _move(x, lengths, *how)
        return x.copy_(result) if inplace else result
    if x.requires_grad and torch.is_grad_enabled():
        if inplace and not internals.SEES_VIEWS:
            return x.copy_(move(x, lengths, how))  # which refuses a leaf before it writes
        # Autograd would refuse too, but only once the values were gone.
        if inplace and internals.base_of(x).is_leaf:
            raise ValueError("x is a leaf that requires a gradient, so it cannot be masked in place")
        return _direct_move(x, lengths, how, inplace)
    if inplace:
        torch.autograd.graph.increment_version(x)
        return plan.mask_in_place(device_of(x), x, lengths, how)
    return plan.move(device_of(x), x, lengths, how)


def _setup_context(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    x, lengths, *fields = inputs
    how = Move(*fields)
    ctx.transpose = Move(_TRANSPOSES[how.mode], 0, how.batch_first, how.steps_of(x.shape))
    ctx.save_for_backward(lengths)


def _gradients(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
    (lengths,) = ctx.saved_tensors
    of_the_others = [None] * (len(ctx.needs_input_grad) - 1)
    return move(upstream, lengths, ctx.transpose), *of_the_others


class _Direct(torch.autograd.Function):
    """Autograd's node for a direct call."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, lengths: Integers, how: Move, inplace: bool) -> Tensor:
        if inplace:
            result = plan.mask_in_place(device_of(x), x, lengths, how)
            ctx.mark_dirty(x)
        else:
            result = plan.move(device_of(x), x, lengths, how)
        _setup_context(ctx, (x, as_tensor("lengths", lengths), *how), result)
        return result

    backward = staticmethod(_gradients)


def _in_onnx_operators(x: Tensor, lengths: Tensor | None, how: Move) -> Tensor:
    """Computes `move` in torch's own operations, which the ONNX exporters know."""
    time_axis = int(how.batch_first)
    trailing = [1] * (x.dim() - 2)
    steps = torch.arange(x.shape[time_axis], device=x.device)
    steps = steps.reshape(1, -1) if how.batch_first else steps.reshape(-1, 1)
    steps = steps.reshape(*steps.shape, *trailing)
    counts = steps.max() + 1 if lengths is None else lengths.to(x.device, torch.int64)
    counts = counts.reshape(-1, 1, *trailing) if how.batch_first else counts.reshape(1, -1, *trailing)
    if how.mode == MASK:
        return x.masked_fill(steps >= counts, how.value)
    if how.mode == REVERSE:
        sources = torch.where(steps < counts, counts - 1 - steps, steps)
        return x.gather(time_axis, sources.expand_as(x))
    last = (counts - 1).clamp(min=0).expand_as(x.narrow(time_axis, 0, 1))
    return x.gather(time_axis, last).masked_fill(counts == 0, 0).select(time_axis, 0)  # a squeeze becomes an If


_direct_move = internals.plain_apply(_Direct)
_move = operators.define(
    "sequence_move(Tensor x, Tensor? lengths, int mode, Scalar value, bool batch_first, SymInt steps) -> Tensor",
    lambda x, lengths, *how: plan.move(device_of(x), x, lengths, Move(*how)),
    lambda x, lengths, *how: x.new_empty(Move(*how).result_shape(x.shape)),
    operators.Gradient(_setup_context, _gradients),
)
