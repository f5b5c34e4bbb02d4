"""One LSTM layer under torch's autograd: allocates, picks the launcher, and routes the gradients.

The operators take their tensors in one order: x, lengths, initial h, initial c, then each direction's `Weights`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctckit.lstm.layer import SUMS, Activations, Gradients, Layer, Outputs, Weights
from ctckit.runtime import checks, operators
from ctckit.runtime.arrays import lacks_kernels
from ctckit.runtime.tensors import as_tensor, device_for, is_traced, runs_on_gpu
from ctckit.sequence import sequence_mask

_TENSORS = 14
_NO_WEIGHTS = (None,) * 5


def run_layer(
    x: Tensor,
    lengths: Any,
    state: tuple[Tensor, Tensor] | None,
    weights: Sequence[Weights[Tensor]],
    activations: Activations,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output `(T, B, D * H)` and the final h and c `(D, B, H)` for `x` `(T, B, I)`, all in its dtype."""
    dtype, home = x.dtype, x.device
    place = torch.device("cpu") if lacks_kernels(x) else home
    real = torch.promote_types(dtype, torch.float32)
    on_gpu = runs_on_gpu(place)
    working = dtype if on_gpu else real

    def ready(tensor: Tensor | None, dtype: torch.dtype = working) -> Any:
        if tensor is not None and (tensor.dtype != dtype or tensor.device != place):
            tensor = tensor.to(place, dtype)
        return None if tensor is None else tensor.contiguous()

    if lengths is not None and on_gpu:
        # cuBLAS reads the padding, where a NaN would reach the weights' gradient.
        x = sequence_mask(x, lengths)
    hidden, cell = state or (None, None)
    first, second = weights[0], weights[1] if len(weights) == 2 else _NO_WEIGHTS
    tensors = [ready(x), as_tensor(lengths), ready(hidden), ready(cell, real), *map(ready, (*first, *second))]
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if is_traced(x):
        results = _traced_layer(*tensors, *activations, reverse, save)
    elif save:
        results = _Eager.apply(*tensors, (*activations, reverse))
    else:
        results = _forward(*tensors, *activations, reverse, False)
    if working == dtype and place == home:
        return results[0], results[1], results[2] if real == dtype else results[2].to(dtype)
    return results[0].to(home, dtype), results[1].to(home, dtype), results[2].to(home, dtype)


def _launcher(on_gpu: bool) -> Any:
    if on_gpu:
        import ctckit.lstm.cuda as cuda

        return cuda
    import ctckit.lstm.cpu as cpu

    return cpu


def _cudnn_may_use_tf32() -> bool:
    """Read from `fp32_precision`, because the older `allow_tf32` raises once the two kinds are mixed."""
    backends: Any = torch.backends
    for scope in (backends.cudnn.rnn, backends.cudnn, backends):
        if scope.fp32_precision != "none":
            return scope.fp32_precision == "tf32"
    return False


def _views(device: Any, tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else device.view(tensor.contiguous()) for tensor in tensors]


def _check_shapes(weights: list[Weights[Any]], inputs: int) -> None:
    """A parameter can be replaced by one of any shape, and the kernels would read past its end."""
    units = weights[0].hidden.shape[-1]
    shapes = (4 * units, inputs), (4 * units, units), (4 * units,), (4 * units,), (3, units)
    for direction in weights:
        for name, view, shape in zip(Weights._fields, direction, shapes, strict=True):
            if view is not None and view.shape != shape:
                raise ValueError(f"the LSTM's {name} weights must be shaped {shape}, not {tuple(view.shape)}")


def _layer(x: Tensor, lengths: Tensor | None, *rest: Any) -> Layer:
    device = device_for(x.device)
    views = _views(device, (x, *rest[:12]))
    weights = [Weights(*views[start : start + 5]) for start in (3, 8) if views[start] is not None]
    _check_shapes(weights, x.shape[2])
    checked = checks.sequence_lengths("lengths", lengths, x.shape[1], x.shape[0], device, "steps")
    allow_tf32 = device.gpu is not None and x.dtype == torch.float32 and _cudnn_may_use_tf32()
    return Layer(
        device,
        views[0],
        weights,
        views[1],
        views[2],
        checked,
        Activations(*rest[12:16]),
        rest[16],
        allow_tf32,
    )


def _allocate_outputs(empty: Any, on_gpu: bool, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    x, units, directions = arguments[0], arguments[5].shape[1], 1 if arguments[9] is None else 2
    steps, sequences, _ = x.shape
    size = 0
    if arguments[-1]:
        dtype = str(x.dtype).removeprefix("torch.")
        size = _launcher(on_gpu).saved_bytes(steps, sequences, units, directions, dtype)
    return (
        empty((steps, sequences, directions * units), dtype=x.dtype),
        empty((directions, sequences, units), dtype=x.dtype),
        empty((directions, sequences, units), dtype=torch.promote_types(x.dtype, torch.float32)),
        empty((size,), dtype=torch.uint8),
    )


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    layer = _layer(*arguments)
    on_gpu = layer.device.gpu is not None
    results = _allocate_outputs(layer.device.empty, on_gpu, arguments)
    if layer.x.shape[1]:
        *outputs, saved = _views(layer.device, results)
        _launcher(on_gpu).forward(layer, Outputs(*outputs), saved if arguments[-1] else None)
    return results


def _allocate_gradients(empty: Any, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The fields of `Gradients`; one that is not wanted has no elements."""
    x, units, directions = arguments[0], arguments[5].shape[1], 1 if arguments[9] is None else 2
    _, sequences, inputs = x.shape
    wants_x, wants_weights, wants_state = arguments[-3:]
    real = torch.promote_types(x.dtype, torch.float32)
    return (
        empty(x.shape if wants_x else (0,), dtype=x.dtype),
        empty((directions, 4 * units * wants_weights, inputs), dtype=x.dtype),
        empty((directions, 4 * units * wants_weights, units), dtype=x.dtype),
        empty((sequences, directions, SUMS * units), dtype=real),
        empty((directions * wants_state, sequences, units), dtype=x.dtype),
        empty((directions * wants_state, sequences, units), dtype=real),
    )


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    """Takes the three upstream gradients, the output and the saved bytes, then what the layer took."""
    layer = _layer(*arguments[5:])
    results = _allocate_gradients(layer.device.empty, arguments[5:])
    if layer.x.shape[1]:
        *upstream, output, saved = _views(layer.device, arguments[:5])
        gradients = Gradients(
            *_views(layer.device, [result if result.numel() else None for result in results])
        )
        _launcher(layer.device.gpu is not None).backward(layer, output, saved, Outputs(*upstream), gradients)
    else:
        results[1].zero_(), results[2].zero_()
    return results


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(output[0], output[3], *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS : _TENSORS + 5]
    ctx.set_materialize_grads(False)


def _route(ctx: Any, upstream: Sequence[Tensor | None], compute: Any) -> list[Tensor | None]:
    """A gradient, or None, for each of the layer's tensors."""
    output, saved, *tensors = ctx.saved_tensors
    needs = ctx.needs_input_grad
    wanted = needs[0], any(needs[index] for index in (4, 5, 9, 10)), needs[2] or needs[3]
    d_output = torch.zeros_like(output) if upstream[0] is None else upstream[0]
    dx, d_input, d_hidden, sums, dh, dc = compute(
        d_output, *upstream[1:3], output, saved, *tensors, *ctx.settings, *wanted
    )
    units = d_hidden.shape[2]
    totals = sums.sum(0).to(output.dtype)
    biases, peepholes = totals.split([4 * units, 3 * units], 1)
    # The two biases must not share their gradient's memory: it is scaled and clipped in place.
    columns = d_input, d_hidden, biases, biases.clone(), peepholes.unflatten(1, (3, units))
    gradients = [dx, None, dh, dc]
    for direction in zip(*[column.unbind() for column in columns], strict=True):
        gradients += direction
    return [gradients[index] if needs[index] else None for index in range(_TENSORS)]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        inputs = *arguments[:_TENSORS], *arguments[_TENSORS], True
        results = _forward(*inputs)
        _setup_context(ctx, inputs, results)
        return results[:3]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_route(
            ctx, upstream, lambda *given: operators.final_gradient("LSTM", _backward, *given)
        ), None


_ARGUMENTS = (
    "Tensor x, Tensor? lengths, Tensor? h, Tensor? c, "
    "Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, Tensor? peepholes, "
    "Tensor? w_ih_2, Tensor? w_hh_2, Tensor? b_ih_2, Tensor? b_hh_2, Tensor? peepholes_2, "
    "int gate, int candidate, int state, int output_gate, bool reverse"
)
_traced_layer = operators.differentiable(
    operators.define(
        f"lstm({_ARGUMENTS}, bool save) -> (Tensor, Tensor, Tensor, Tensor)",
        _forward,
        lambda *arguments: _allocate_outputs(
            arguments[0].new_empty, runs_on_gpu(arguments[0].device), arguments
        ),
    ),
    _setup_context,
    lambda ctx, *upstream: (*_route(ctx, upstream, _traced_gradients), *[None] * 6),
)
_traced_gradients = operators.last_derivative(
    operators.define(
        f"lstm_backward(Tensor d_output, Tensor? dh, Tensor? dc, Tensor output, Tensor saved, {_ARGUMENTS}, "
        "bool wants_x, bool wants_weights, bool wants_state) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
        _backward,
        lambda *arguments: _allocate_gradients(arguments[0].new_empty, arguments[5:]),
    ),
    "LSTM",
)
