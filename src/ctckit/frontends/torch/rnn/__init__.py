"""One recurrent layer on tensors: casts them, picks the route, and hands each its gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctckit.frontends.torch import gate, operators
from ctckit.frontends.torch.devices import DTYPES, NAMES, runs_on_gpu
from ctckit.frontends.torch.gate import Context
from ctckit.frontends.torch.operators import as_tensor
from ctckit.frontends.torch.rnn import definition, onnx, registered
from ctckit.frontends.torch.rnn.registered import INPUTS, begin, by_input, wanted_of
from ctckit.rnn import plan
from ctckit.rnn.layer import Inputs, Layer, Settings
from ctckit.rnn.plan import Results
from ctckit.runtime import checks
from ctckit.runtime.arrays import Integers, real_dtype


def run_layer(inputs: Inputs, lengths: Integers, settings: Settings) -> Sequence[Tensor]:
    """The output `(T, B, D * H)` and the final h and c `(D, B, H)`, in the dtype of x."""
    x = inputs.x
    if gate.is_exported():
        return onnx.run_layer(inputs, as_tensor("lengths", lengths), settings)
    inputs = _as_kernels_take(inputs)
    if gate.is_direct(*inputs):
        results = _directly(inputs, lengths, settings, operators.saves(*inputs))[1]
    elif gate.in_forward_mode():
        Layer.of(inputs, NAMES[x.dtype], settings)
        if not isinstance(lengths, Tensor):
            lengths = checks.sequence_lengths("lengths", lengths, x.shape[1], x.shape[0], unit="steps")
        results = Results(*definition.run_layer(inputs, as_tensor("lengths", lengths), settings))
    else:
        results = registered.forward(inputs, as_tensor("lengths", lengths), settings, operators.saves(*inputs))
    return results[:3] if inputs.x.dtype == x.dtype else [result.to(x.dtype) for result in results[:3]]


def projected_layer(inputs: Inputs, lengths: np.ndarray, settings: Settings) -> tuple[plan.Call, Results]:
    """Inside `gate.directly`, on tensors as the kernels take them. The saved bytes are viewed as reals."""
    call, results = _directly(inputs, lengths, settings, True)
    saved = results.saved.view(DTYPES[real_dtype(call.layer.dtype)])
    return call, results._replace(final_cell=results.final_cell.detach(), saved=saved)


def _as_kernels_take(inputs: Inputs) -> Inputs:
    """The CPU computes halves in float32, and the cell state is never a half."""
    real, device = torch.promote_types(inputs.x.dtype, torch.float32), inputs.x.device
    working = inputs.x.dtype if runs_on_gpu(inputs.x) else real
    dtypes = [real if name == "initial_cell" else working for name in Inputs._fields]
    pairs = zip(inputs, dtypes, strict=True)
    return Inputs(
        *[t if t is None or (t.dtype == dtype and t.device == device) else t.to(device, dtype) for t, dtype in pairs]
    )


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _directly(inputs: Inputs, lengths: Integers, settings: Settings, saves: bool) -> tuple[plan.Call, Results]:
    inputs = Inputs(*_dense(inputs))
    call = begin(inputs, lengths, settings)
    return call, Results(*_direct_layer(*inputs, call)) if saves else call.forward(inputs, False)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, ctx.call = Inputs(*arguments[:INPUTS]), arguments[INPUTS]
        results = ctx.call.forward(inputs, True)
        ctx.save_for_backward(results.output, results.saved, *inputs, *operators.watched([ctx.call.lengths]))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        (output, saved, *tensors), call, needs = ctx.saved_tensors, ctx.call, Inputs(*ctx.needs_input_grad[:INPUTS])
        inputs, results = Inputs(*tensors[:INPUTS]), Results(output, None, None, saved)
        upstream = Results(torch.zeros_like(output) if given[0] is None else given[0], *given[1:3])
        if torch.is_grad_enabled() or not gate.is_direct(*upstream, output, saved, *inputs):
            lengths = as_tensor("lengths", call.lengths)
            found = registered.backward(inputs, lengths, call.layer.settings, results, upstream, wanted_of(needs))
        else:
            found = call.backward(Inputs(*_dense(inputs)), results, Results(*_dense(upstream)), wanted_of(needs))
        return *by_input(call.layer, needs, found), None


_direct_layer = operators.plain_apply(_Direct)
