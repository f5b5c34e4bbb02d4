"""The loss under torch's autograd.

Eager calls take the cheapest route there is, a plain Function, because small problems are bound by the host.
Traced calls go through two registered operators.
"""

from typing import Any

import torch
from torch import Tensor

from ctckit.loss import dispatch
from ctckit.loss.arguments import Options, padded_rows, prepare
from ctckit.runtime import checks, operators
from ctckit.runtime.arrays import real_dtype
from ctckit.runtime.tensors import DTYPES, as_tensor, is_traced, runs_on_gpu


def loss(logits: Tensor, targets: Any, input_lengths: Any, target_lengths: Any, options: Options) -> Tensor:
    wants_gradient = logits.requires_grad and torch.is_grad_enabled()
    if is_traced(logits):
        tensors = as_tensor(padded_rows(targets)), as_tensor(input_lengths), as_tensor(target_lengths)
        return _traced_loss(logits, *tensors, *options, wants_gradient)[0]
    if wants_gradient:
        return _eager_loss(logits, (targets, input_lengths, target_lengths, options))
    return dispatch.loss(*prepare(logits, targets, input_lengths, target_lengths, options))


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, arguments: tuple[Any, Any, Any, Options]) -> Tensor:
        view, ctx.batch = prepare(logits, *arguments)
        saved = dispatch.allocate_saved(view, ctx.batch)
        result = dispatch.loss(view, ctx.batch, saved)
        # The GPU reads the caller's labels and lengths again, so autograd must watch them for changes.
        ctx.save_for_backward(logits, saved, *operators.watched(ctx.batch.owners))
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        logits, saved, *_ = ctx.saved_tensors
        batch = ctx.batch

        def compute(logits: Tensor, upstream: Tensor) -> Tensor:
            view = checks.scores_view("logits", logits, batch.device, batch.options.batch_first)
            return dispatch.gradient(view, batch, saved, logits.dtype, upstream)

        return operators.final_gradient("ctc_loss", compute, logits, upstream), None


_eager_loss = operators.plain_apply(_Eager)


def _static_width(targets: Tensor, sequences: int, bound: int | None) -> Any:
    """The room for labels as shapes alone give it; None if only the lengths' values could."""
    if bound is not None:
        return torch.sym_min(targets.shape[-1], bound)
    return targets.shape[-1] if targets.dim() == 2 or sequences == 1 else None


def _sizes(logits: Tensor, options: Options) -> tuple[int, int, int]:
    if logits.dim() not in (2, 3):
        raise ValueError(f"logits must be shaped (T, B, C), (B, T, C) or (T, C), not {tuple(logits.shape)}")
    if logits.dim() == 2:
        return logits.shape[0], 1, logits.shape[1]
    first, second, classes = logits.shape
    return (second, first, classes) if options.batch_first else (first, second, classes)


def _prepare(logits: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *settings: Any) -> Any:
    options = Options(*settings)
    width = _static_width(targets, _sizes(logits, options)[1], options.max_target_length)
    return *prepare(logits, targets, input_lengths, target_lengths, options, width), width is not None


def _forward(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    view, batch, static = _prepare(logits, *arguments[:-1])
    saved = dispatch.allocate_saved(view, batch) if static and arguments[-1] else None
    return dispatch.loss(view, batch, saved), logits.new_empty(0, dtype=torch.uint8) if saved is None else saved


def _forward_shapes(logits: Tensor, targets: Tensor, _: Any, __: Any, *settings: Any) -> tuple[Tensor, Tensor]:
    options, dtype = Options(*settings[:-1]), str(logits.dtype).removeprefix("torch.")
    frames, sequences, classes = _sizes(logits, options)
    width = _static_width(targets, sequences, options.max_target_length)
    size = 0
    if settings[-1] and width is not None:
        size = dispatch.launcher(runs_on_gpu(logits.device)).saved_bytes(frames, sequences, classes, width, dtype)
    shape = (sequences,) if options.reduction == "none" and logits.dim() == 3 else ()
    return logits.new_empty(shape, dtype=DTYPES[real_dtype(dtype)]), logits.new_empty(size, dtype=torch.uint8)


def _backward(upstream: Tensor, saved: Tensor, logits: Tensor, *arguments: Any) -> Tensor:
    view, batch, _ = _prepare(logits, *arguments)
    kept = saved.contiguous() if saved.numel() else None
    return dispatch.gradient(view, batch, kept, logits.dtype, upstream, dense=True)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.settings = inputs[4:-1]


def _gradients(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return _traced_gradient(upstream, *ctx.saved_tensors, *ctx.settings), *[None] * (len(ctx.settings) + 4)


_ARGUMENTS = (
    "Tensor logits, Tensor targets, Tensor? input_lengths, Tensor? target_lengths, SymInt blank, "
    "str reduction, bool zero_infinity, bool batch_first, bool normalize, bool merge_repeated, "
    "SymInt? max_target_length"
)
_traced_loss = operators.differentiable(
    operators.define(f"ctc_loss({_ARGUMENTS}, bool save) -> (Tensor, Tensor)", _forward, _forward_shapes),
    _setup_context,
    _gradients,
)
_traced_gradient = operators.last_derivative(
    operators.define(
        f"ctc_loss_backward(Tensor upstream, Tensor saved, {_ARGUMENTS}) -> Tensor",
        _backward,
        lambda upstream, saved, logits, *_: logits.new_empty(logits.shape),
    ),
    "ctc_loss",
)
