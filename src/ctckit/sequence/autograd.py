"""The sequence functions under torch's autograd. Each one's gradient is another of them, to any order."""

from typing import Any

import torch
from torch import Tensor

from ctckit.runtime import operators
from ctckit.runtime.tensors import as_tensor, is_exported, is_traced
from ctckit.sequence import dispatch, exporting
from ctckit.sequence.dispatch import LAST, MASK, REVERSE, SPREAD

_TRANSPOSES = {MASK: MASK, REVERSE: REVERSE, LAST: SPREAD, SPREAD: LAST}


def move(x: Tensor, lengths: Any, mode: int, value: float, batch_first: bool, steps: int) -> Tensor:
    if is_exported():
        return exporting.move(x, as_tensor(lengths), mode, value, batch_first)
    if is_traced(x):
        return _traced(x, as_tensor(lengths), mode, value, batch_first, steps)
    if x.requires_grad and torch.is_grad_enabled():
        return _eager_move(x, lengths, mode, value, batch_first, steps, False)
    return dispatch.move(x, lengths, mode, value, batch_first, steps)


def mask_in_place(x: Tensor, lengths: Any, value: float, batch_first: bool) -> Tensor:
    steps = x.shape[1 if batch_first else 0]
    if is_traced(x) or is_exported():
        return x.copy_(move(x, lengths, MASK, value, batch_first, steps))
    if x.requires_grad and torch.is_grad_enabled():
        # Autograd would refuse too, but only once the values were gone.
        if (x if x._base is None else x._base).is_leaf:
            raise ValueError("x is a leaf that requires a gradient, so it cannot be masked in place")
        return _eager_move(x, lengths, MASK, value, batch_first, steps, True)
    torch.autograd.graph.increment_version(x)
    return dispatch.mask_in_place(x, lengths, value, batch_first)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, lengths, ctx.mode, _, ctx.batch_first, ctx.steps = inputs
    ctx.save_for_backward(lengths)


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    gradient = move(upstream, ctx.saved_tensors[0], _TRANSPOSES[ctx.mode], 0, ctx.batch_first, ctx.steps)
    return gradient, None, None, None, None, None


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        lengths: Any,
        mode: int,
        value: float,
        batch_first: bool,
        steps: int,
        inplace: bool,
    ) -> Tensor:
        if inplace:
            result = dispatch.mask_in_place(x, lengths, value, batch_first)
            ctx.mark_dirty(x)
        else:
            result = dispatch.move(x, lengths, mode, value, batch_first, steps)
        _setup_context(ctx, (x, as_tensor(lengths), mode, value, batch_first, steps), result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, upstream), None


_eager_move = operators.plain_apply(_Eager)
_traced = operators.differentiable(
    operators.define(
        "sequence_move(Tensor x, Tensor? lengths, int mode, Scalar value, bool batch_first, SymInt steps) -> Tensor",
        dispatch.move,
        lambda x, lengths, mode, value, *layout: x.new_empty(dispatch.result_shape(x.shape, mode, *layout)),
    ),
    _setup_context,
    _gradients,
)
