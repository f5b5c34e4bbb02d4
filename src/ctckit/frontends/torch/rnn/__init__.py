"""A stack of recurrent layers on tensors: casts them, picks the route, and hands each its gradient."""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctckit.frontends.torch import gate, internals, operators
from ctckit.frontends.torch.devices import DTYPES, NAMES, device_of, runs_on_gpu
from ctckit.frontends.torch.gate import Context
from ctckit.frontends.torch.operators import as_tensor
from ctckit.frontends.torch.rnn import definition, layered, onnx, registered, stock
from ctckit.frontends.torch.rnn.registered import addresses_of, allows_tf32, begin, by_input, keeps_half_matrices
from ctckit.rnn import plan
from ctckit.rnn.cuda import tiers
from ctckit.rnn.layer import MATRICES, Bounds, Form, Inputs, Settings, Stack, Wanted
from ctckit.rnn.plan import Results
from ctckit.runtime import checks
from ctckit.runtime.arrays import real_dtype

Tensors = Sequence[Any]  # as `Form` lists them; a state may be None
_MOST_CALLS = 256
_calls: dict[Hashable, plan.Call] = {}  # that have no lengths and needed no casts, by all that their checks looked at


def run_stack(given: Tensors, bounds: Bounds, form: Form) -> Tensors:
    """Returns the output, the final h, and c or None, in the dtype of x.

    This chooses among the routes. In the usual one, the whole stack is one plan and one node of autograd's.
    """
    key, resets = None, bounds.resets
    addresses = gate.dense_addresses([*given, resets]) if bounds.lengths is None else None
    if addresses is not None:
        kinds = [None if each is None else (each.shape, each.dtype, each.device) for each in given]
        key = form, allows_tf32(form), tiers.overrides(), device_of(given[0]), resets is None, *kinds
        known = _calls.get(key)
        if known is not None:
            return _directly(known if resets is None else known.with_resets(resets), given, addresses[:-1])
    if gate.is_exported():
        return layered.run(onnx.run_layer, given, bounds, form)

    tensors = _as_kernels_take(given, form)
    if not gate.is_direct(*tensors, resets):
        return _in_dtype_of(given[0], tensors[0], layered.run(_indirectly, tensors, bounds, form))
    lacks_biases = any(parameter is None for parameter in tensors[3:])  # a module's can be removed
    call = None if lacks_biases else begin(tensors, bounds, form)
    if call is None or call.folding_pays():
        return _in_dtype_of(given[0], tensors[0], layered.run(_one_layer, tensors, bounds, form))

    tensors = _dense(tensors)
    results = _whole_stack(call, tensors)
    if key is not None and not call.torch_is_quicker() and all(map(operator.is_, tensors, given)):
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        _calls[key] = call.with_resets(None)
    return _in_dtype_of(given[0], tensors[0], results)


def _whole_stack(call: plan.Call, tensors: Tensors) -> Tensors:
    """Runs a checked call on dense tensors."""
    if call.torch_is_quicker() and not operators.saves(*tensors):
        return stock.run(call, tensors)
    return _directly(call, tensors, addresses_of(tensors))


def _in_dtype_of(given: Tensor, computed_from: Tensor, results: Tensors) -> Tensors:
    """Casts the results back, if the input was cast for the kernels."""
    if computed_from.dtype == given.dtype:
        return results
    return [None if each is None else each.to(given.dtype) for each in results]


def layer_on_gates(tensors: Tensors, lengths: np.ndarray, form: Form) -> tuple[plan.Call, Results]:
    """Runs a layer inside `gate.directly`, on tensors as the kernels take them. The saved bytes are viewed as reals."""
    call = begin(tensors, Bounds(lengths), form)
    tensors = _dense(tensors)
    results = Results(*_direct_stack(*tensors, (call, addresses_of(tensors))))
    saved = results.saved.view(DTYPES[real_dtype(call.stack.dtype)])
    return call, results._replace(final_cell=results.final_cell.detach(), saved=saved)


def _as_kernels_take(tensors: Tensors, form: Form) -> Tensors:
    """Casts the tensors to the dtypes that the kernels take.

    The CPU computes halves in float32, but for the products that it can do in bfloat16. c is never a half.
    """
    x = tensors[0]
    real = torch.float64 if x.dtype == torch.float64 else torch.float32
    device = x.device
    dtypes = [x.dtype if x.dtype == real or runs_on_gpu(x) else real] * len(tensors)
    dtypes[2] = real
    if keeps_half_matrices(x, x.dtype) or (
        real == x.dtype == torch.float32 and keeps_half_matrices(x, tensors[4].dtype)
    ):
        kinds = itertools.cycle(form.kinds)
        dtypes[3:] = [torch.bfloat16 if next(kinds) in MATRICES else real for _ in tensors[3:]]
    pairs = zip(tensors, dtypes, strict=True)
    return [t if t is None or (t.dtype == dtype and t.device == device) else t.to(device, dtype) for t, dtype in pairs]


def _one_layer(inputs: Inputs, bounds: Bounds, settings: Settings) -> Sequence[Tensor]:
    """Runs one plain layer of a stack that the kernels do not take whole."""
    given, form = inputs.as_stack(settings)
    tensors = _as_kernels_take(given, form)
    return _in_dtype_of(given[0], tensors[0], _whole_stack(begin(tensors, bounds, form), _dense(tensors)))


def _indirectly(inputs: Inputs, bounds: Bounds, settings: Settings) -> Sequence[Tensor]:
    if not internals.in_forward_mode():
        bounds = bounds._replace(lengths=as_tensor("lengths", bounds.lengths))
        return registered.forward(inputs, bounds, settings, operators.saves(*inputs))[:3]
    tensors, form = inputs.as_stack(settings)
    x = inputs.x
    Stack.of(tensors, NAMES[x.dtype], form, cached=False)
    if not isinstance(bounds.lengths, Tensor):
        lengths = checks.sequence_lengths("lengths", bounds.lengths, x.shape[1], x.shape[0], unit="steps")
        bounds = bounds._replace(lengths=lengths)
    return definition.run_layer(inputs, bounds, settings)


def _dense(tensors: Tensors) -> Tensors:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _directly(call: plan.Call, tensors: Tensors, addresses: list[int]) -> Sequence[Tensor]:
    saves = operators.saves(*tensors)
    output, h, c, _ = _direct_stack(*tensors, (call, addresses)) if saves else call.forward(addresses, False)
    return output, output if h is None else h, c


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, (call, addresses) = arguments
        ctx.call = call
        results = call.forward(addresses, True)
        # On the CPU, most of torch's layers let their caller change the output in place.
        output = results.output.clone() if results.output.is_cpu else results.output
        ctx.save_for_backward(*tensors, output, results.saved, *operators.watched(call.bounds))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        needs = ctx.needs_input_grad[:-1]
        saved = ctx.saved_tensors[: len(needs) + 2]
        upstream = torch.zeros_like(saved[-2]) if given[0] is None else given[0], *given[1:3]
        tensors: Tensors = *saved, *upstream
        addresses = gate.dense_addresses(tensors)
        if torch.is_grad_enabled() or not (addresses or gate.is_direct(*tensors)):
            return *_through_operators(call, saved[:-2], needs, upstream), None
        if not addresses:
            tensors = _dense(tensors)
            addresses = addresses_of(tensors)
        found = call.backward(addresses, Wanted.of(needs))
        return *by_input(call.stack, needs, found), None


def _through_operators(call: plan.Call, tensors: Tensors, needs: Sequence[bool], upstream: Tensors) -> Tensors:
    """Runs the stack again where torch can see it, for a backward pass that is watched or is to be differentiated."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each, since one tensor may be given twice, or be computed from another.
        tensors = [each.view_as(each) if needed else each for each, needed in zip(tensors, needs, strict=True)]
        results = layered.run(_indirectly, tensors, call.bounds, call.stack.form)
        used, weights = zip(*[pair for pair in zip(results, upstream, strict=True) if pair[1] is not None], strict=True)
        found = iter(torch.autograd.grad(used, list(itertools.compress(tensors, needs)), weights, create_graph=again))
    return [next(found) if needed else None for needed in needs]


_direct_stack = internals.plain_apply(_Direct)
