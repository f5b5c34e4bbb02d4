"""One LSTM layer under torch's autograd: allocates, picks the launcher, and routes the gradients.

Tensors go everywhere in the order of `layer.INPUTS`: x, the initial h and c, then each direction's `Weights`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctckit.lstm import exporting
from ctckit.lstm.layer import INPUTS, UNPROJECTED, VECTORS, Activations, Layer, Weights, launcher
from ctckit.runtime import checks, operators
from ctckit.runtime.arrays import FLOAT_BYTES, lacks_kernels, real_dtype
from ctckit.runtime.tensors import DTYPES, NAMES, as_tensor, device_for, is_exported, is_traced, runs_on_gpu

_TENSORS = len(INPUTS)
_FORWARD_BUFFERS = *INPUTS, "output", "final_hidden", "final_cell", "saved"
_BACKWARD_BUFFERS = (
    *("d_output", "d_final_hidden", "d_final_cell", "output", "saved", *INPUTS),
    *("dx", "d_input_weights", "d_initial_hidden", "d_initial_cell"),
)


def run_layer(
    x: Tensor,
    lengths: Any,
    state: tuple[Tensor, Tensor] | None,
    weights: Sequence[Weights[Tensor]],
    activations: Activations,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """The output `(T, B, D * H)` and the final h and c `(D, B, H)` for `x` `(T, B, I)`, all in its dtype."""
    if is_exported():
        return exporting.run_layer(x, as_tensor(lengths), state, weights, activations, reverse)
    dtype, home = x.dtype, x.device
    place = torch.device("cpu") if lacks_kernels(x) else home
    real = torch.float64 if dtype == torch.float64 else torch.float32
    working = dtype if runs_on_gpu(place) else real
    given = x, *(state or (None, None)), *weights[0], *(weights[1] if len(weights) == 2 else [None] * 5)
    tensors, save = [], False
    for name, tensor in zip(INPUTS, given, strict=True):
        if tensor is not None:
            wanted = real if name == "initial_cell" else working
            if tensor.dtype != wanted or tensor.device != place:
                tensor = tensor.to(place, wanted)
            tensor, save = tensor.contiguous(), save or tensor.requires_grad
        tensors.append(tensor)
    save = save and torch.is_grad_enabled()
    if is_traced(x):
        results = _traced_layer(*tensors, as_tensor(lengths), *activations, reverse, save)
    else:
        layer = _checked_layer(tensors, lengths, activations, reverse)
        results = _eager_layer(*tensors, layer) if save else _forward(layer, tensors, False)
    if working == dtype and place == home:
        return results[:3]
    return tuple([result.to(home, dtype) for result in results[:3]])


def _cudnn_may_use_tf32() -> bool:
    """Read from `fp32_precision`, because the older `allow_tf32` raises once the two kinds are mixed."""
    backends: Any = torch.backends
    for scope in (backends.cudnn.rnn, backends.cudnn, backends):
        if (precision := scope.fp32_precision) != "none":
            return precision == "tf32"
    return False


def _sizes(tensors: Sequence[Any]) -> tuple[int, int, int, int, int]:
    steps, sequences, inputs = tensors[0].shape
    return steps, sequences, inputs, tensors[4].shape[-1], 1 if tensors[8] is None else 2


def _checked_layer(tensors: Sequence[Any], lengths: Any, activations: Activations, reverse: bool) -> Layer:
    device, dtype = device_for(tensors[0].device), NAMES[tensors[0].dtype]
    steps, sequences, inputs, units, _ = sizes = _sizes(tensors)
    if dtype not in FLOAT_BYTES:
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, not {dtype}")
    # A parameter can be replaced by one of any shape, and the kernels would read past its end.
    shapes = (4 * units, inputs), (4 * units, units), (4 * units,), (4 * units,), (3, units)
    for name, tensor, shape in zip(Weights._fields * 2, tensors[3:], shapes * 2, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"the LSTM's {name} weights must be shaped {shape}, not {tuple(tensor.shape)}")
    present = [tensor is not None for tensor in tensors]
    if present[5] != present[6] or (present[8] and present[3:8] != present[8:]):
        raise ValueError("the LSTM must have both biases or neither, and the same parameters in both directions")
    lengths = checks.sequence_lengths("lengths", lengths, sequences, steps, device, "steps")
    if device.gpu is not None and isinstance(lengths, np.ndarray):
        lengths = device.upload(lengths.astype(np.int32))  # once, for both passes
    allow_tf32 = device.gpu is not None and dtype == "float32" and _cudnn_may_use_tf32()
    return Layer(device, dtype, sizes, lengths, activations, reverse, allow_tf32)


def _addresses(names: Sequence[str], tensors: Sequence[Tensor | None]) -> dict[str, int]:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    return dict(zip(names, addresses, strict=True), **UNPROJECTED)


def _allocate_outputs(empty: Any, sizes: Sequence[int], dtype: str, on_gpu: bool, save: bool) -> tuple[Any, ...]:
    steps, sequences, _, units, directions = sizes
    size = launcher(on_gpu).saved_bytes(steps, sequences, units, directions, dtype) if save else 0
    state = directions, sequences, units
    output = empty((steps, sequences, directions * units), dtype)
    return output, empty(state, dtype), empty(state, dtype), empty((size,), "uint8") if save else None


def _forward(layer: Layer, tensors: Sequence[Any], save: bool) -> tuple[Any, ...]:
    on_gpu = layer.device.gpu is not None
    results = _allocate_outputs(layer.device.empty, layer.sizes, layer.dtype, on_gpu, save)
    if layer.sizes[1]:
        launcher(on_gpu).forward(layer, _addresses(_FORWARD_BUFFERS, (*tensors, *results)))
    return results


def _allocate_gradients(empty: Any, sizes: Sequence[int], dtype: str, wanted: Sequence[bool]) -> tuple[Any, ...]:
    """For x, for all the parameters end to end, and for the initial h and c."""
    steps, sequences, inputs, units, directions = sizes
    wants_x, wants_weights, wants_state = wanted
    return (
        empty((steps, sequences, inputs), dtype) if wants_x else None,
        empty((directions * units * (4 * inputs + 4 * units + VECTORS),), dtype) if wants_weights else None,
        empty((directions, sequences, units), dtype) if wants_state else None,
        empty((directions, sequences, units), real_dtype(dtype)) if wants_state else None,
    )


def _backward(layer: Layer, wanted: Sequence[bool], *given: Any) -> tuple[Any, ...]:
    """Takes the three upstream gradients, the output, the saved bytes and the layer's tensors."""
    _, sequences, inputs, units, directions = layer.sizes
    results = _allocate_gradients(layer.device.empty, layer.sizes, layer.dtype, wanted)
    if sequences:
        upstream = [None if tensor is None else tensor.contiguous() for tensor in given[:3]]
        job = _addresses(_BACKWARD_BUFFERS, (*upstream, *given[3:], *results))
        column_bytes = wanted[1] * directions * 4 * units * FLOAT_BYTES[layer.dtype]
        job["d_hidden_weights"] = job["d_input_weights"] + column_bytes * inputs
        job["d_vectors"] = job["d_hidden_weights"] + column_bytes * units
        launcher(layer.device.gpu is not None).backward(layer, job)
    elif wanted[1]:
        results[1].zero_()
    return results


def _route(ctx: Any, upstream: Sequence[Tensor | None], compute: Any) -> list[Tensor | None]:
    """A gradient, or None, for each of the layer's tensors. `compute(wanted, *tensors)` acts as `_backward`."""
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    wanted = needs[0], any(needs[3:_TENSORS]), needs[1] or needs[2]
    d_output = torch.zeros_like(saved[0]) if upstream[0] is None else upstream[0]
    dx, d_weights, dh, dc = compute(wanted, d_output, upstream[1], upstream[2], *saved)
    gradients = [dx, dh, dc]
    if wanted[1]:
        _, _, inputs, units, directions = _sizes(saved[2:])
        gates = 4 * units
        counts = [gates * inputs] * directions + [gates * units] * directions + [gates, gates, 3 * units] * directions
        parts = d_weights.split_with_sizes(counts)
        for direction in range(directions):
            *biases, peepholes = parts[2 * directions + 3 * direction :][:3]
            matrices = parts[direction].view(gates, inputs), parts[directions + direction].view(gates, units)
            gradients += *matrices, *biases, peepholes.view(3, units) if needs[7 + 5 * direction] else None
    return [gradients[index] if needs[index] else None for index in range(_TENSORS)]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, ctx.layer = arguments
        results = _forward(ctx.layer, tensors, True)
        ctx.save_for_backward(results[0], results[3], *tensors, *operators.watched([ctx.layer.lengths]))
        ctx.set_materialize_grads(False)
        return results[:3]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        def compute(wanted: Sequence[bool], *given: Any) -> Any:
            return operators.final_gradient("LSTM", _backward, ctx.layer, wanted, *given[: 5 + _TENSORS])

        return *_route(ctx, upstream, compute), None


_eager_layer = operators.plain_apply(_Eager)


def _unpack(arguments: Sequence[Any]) -> tuple[list[Any], Layer]:
    """From an operator's arguments: the tensors, the lengths, the four activations and `reverse`."""
    tensors = [None if tensor is None else tensor.contiguous() for tensor in arguments[:_TENSORS]]
    lengths, *activations, reverse = arguments[_TENSORS : _TENSORS + 6]
    return tensors, _checked_layer(tensors, lengths, Activations(*activations), reverse)


def _all_present(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an absent result has no elements."""
    return tuple([like.new_empty(0, dtype=torch.uint8) if result is None else result for result in results])


def _fake_empty(like: Tensor) -> Any:
    return lambda shape, dtype: like.new_empty(shape, dtype=DTYPES[dtype])


def _forward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, layer = _unpack(arguments)
    return _all_present(_forward(layer, tensors, arguments[-1]), tensors[0])


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    x, save = arguments[0], arguments[-1]
    results = _allocate_outputs(_fake_empty(x), _sizes(arguments), NAMES[x.dtype], runs_on_gpu(x.device), save)
    return _all_present(results, x)


def _backward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, layer = _unpack(arguments[5:])
    kept = [tensor.contiguous() for tensor in arguments[3:5]]
    return _all_present(_backward(layer, arguments[-3:], *arguments[:3], *kept, *tensors), tensors[0])


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    x = arguments[5]
    return _all_present(_allocate_gradients(_fake_empty(x), _sizes(arguments[5:]), NAMES[x.dtype], arguments[-3:]), x)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(output[0], output[3], *inputs[: _TENSORS + 1])
    ctx.settings, ctx.saved_any = inputs[_TENSORS + 1 : -1], inputs[-1]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    def compute(wanted: Sequence[bool], *given: Any) -> Any:
        # Under vmap, the forward pass cannot see that its inputs want gradients.
        saved = given[4] if ctx.saved_any else _traced_layer(*given[5:], *ctx.settings, True)[3]
        return _traced_gradients(*given[:4], saved, *given[5:], *ctx.settings, *wanted)

    return *_route(ctx, upstream, compute), *[None] * 7


_ARGUMENTS = (
    ", ".join(f"Tensor{'' if name in ('x', *INPUTS[3:5]) else '?'} {name}" for name in (*INPUTS, "lengths"))
    + ", int gate, int candidate, int state, int output_gate, bool reverse"
)
_RESULTS = "(Tensor, Tensor, Tensor, Tensor)"
_traced_layer: Any = operators.differentiable(
    operators.define(f"lstm({_ARGUMENTS}, bool save) -> {_RESULTS}", _forward_operator, _forward_shapes),
    _setup_context,
    _gradients,
)
_traced_gradients: Any = operators.last_derivative(
    operators.define(
        f"lstm_backward(Tensor d_output, Tensor? dh, Tensor? dc, Tensor output, Tensor saved, {_ARGUMENTS}, "
        f"bool wants_x, bool wants_weights, bool wants_state) -> {_RESULTS}",
        _backward_operator,
        _backward_shapes,
    ),
    "LSTM",
)
