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
from ctckit.frontends.torch.rnn import definition, layered, onnx, registered
from ctckit.frontends.torch.rnn.registered import addresses_of, allows_tf32, begin, by_input, keeps_half_matrices
from ctckit.rnn import plan
from ctckit.rnn.cuda import tiers
from ctckit.rnn.layer import MATRICES, Bounds, Form, Inputs, Settings, Stack, Wanted
from ctckit.rnn.plan import Results
from ctckit.runtime import checks
from ctckit.runtime.arrays import real_dtype

Tensors = Sequence[Any]  # as `Form` lists them; a state may be None
_FIRST_PARAMETER = 3  # after x, h and c
_MOST_CALLS = 256
# Checked calls that had no lengths and needed no casts. The key is all that their checks looked at.
_calls: dict[Hashable, plan.Call] = {}


def run_stack(given: Tensors, bounds: Bounds, form: Form) -> Tensors:
    """Returns the output, the final h, and c or None, in the dtype of x.

    This chooses among the routes. In the usual one, the whole stack is one plan and one node of autograd's.
    """
    key = None
    resets = bounds.resets
    addresses = gate.dense_addresses([*given, resets]) if bounds.lengths is None else None
    if addresses is not None:
        kinds = [None if each is None else (each.shape, each.dtype, each.device) for each in given]
        key = form, allows_tf32(form), tiers.overrides(), device_of(given[0]), resets is None, *kinds
        known = _calls.get(key)
        if known is not None:
            if resets is not None:
                known = known.with_resets(resets)
            addresses.pop()  # that of the resets, which the call holds
            return _directly(known, given, addresses)
    if gate.is_exported():
        return layered.run(onnx.run_layer, given, bounds, form)

    tensors = _as_kernels_take(given, form)
    if not gate.is_direct(*tensors, resets):
        results = layered.run(_indirectly, tensors, bounds, form)
        return _in_dtype_of(given[0], tensors[0], results)
    call = None if _lacks_a_parameter(tensors) else begin(tensors, bounds, form)
    if call is None or call.folding_pays():
        results = layered.run(_one_layer, tensors, bounds, form)
        return _in_dtype_of(given[0], tensors[0], results)

    tensors = _dense(tensors)
    results = _directly(call, tensors, addresses_of(tensors))
    if key is not None and all(map(operator.is_, tensors, given)):  # none was cast or copied
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        _calls[key] = call.with_resets(None)
    return _in_dtype_of(given[0], tensors[0], results)


def _lacks_a_parameter(tensors: Tensors) -> bool:
    """Says whether one is None, as it is when a module's biases have been removed."""
    for parameter in tensors[_FIRST_PARAMETER:]:  # noqa: SIM110 (`any` takes twice as long)
        if parameter is None:
            return True
    return False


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
    x, _h, _c, _input_weights, hidden_weights, *_ = tensors
    real = torch.float64 if x.dtype == torch.float64 else torch.float32
    computed = x.dtype if x.dtype == real or runs_on_gpu(x) else real
    # Beside float32 activations, the matrices may be halves already.
    matrix_dtype = hidden_weights.dtype if x.dtype == torch.float32 else x.dtype
    parameters = len(tensors) - _FIRST_PARAMETER
    if keeps_half_matrices(x, matrix_dtype):
        kinds = form.kinds * (parameters // len(form.kinds))
        of_parameters = [torch.bfloat16 if kind in MATRICES else real for kind in kinds]
    else:
        of_parameters = [computed] * parameters

    device = x.device
    cast = []
    for tensor, dtype in zip(tensors, [computed, computed, real, *of_parameters], strict=True):
        if tensor is not None and (tensor.dtype != dtype or tensor.device != device):
            tensor = tensor.to(device, dtype)
        cast.append(tensor)
    return cast


def _one_layer(inputs: Inputs, bounds: Bounds, settings: Settings) -> Sequence[Tensor]:
    """Runs one plain layer of a stack that the kernels do not take whole."""
    given, form = inputs.as_stack(settings)
    tensors = _as_kernels_take(given, form)
    call = begin(tensors, bounds, form)
    tensors = _dense(tensors)
    results = _directly(call, tensors, addresses_of(tensors))
    return _in_dtype_of(given[0], tensors[0], results)


def _indirectly(inputs: Inputs, bounds: Bounds, settings: Settings) -> Sequence[Tensor]:
    """Runs one plain layer where torch can see it: as its operator, or for forward-mode derivatives as defined."""
    if not internals.in_forward_mode():
        bounds = bounds._replace(lengths=as_tensor("lengths", bounds.lengths))
        output, h, c, _ = registered.forward(inputs, bounds, settings, operators.saves(*inputs))
        return output, h, c
    tensors, form = inputs.as_stack(settings)
    Stack.of(tensors, NAMES[inputs.x.dtype], form, cached=False)  # which checks the shapes
    if not isinstance(bounds.lengths, Tensor):
        steps, sequences, _ = inputs.x.shape
        lengths = checks.sequence_lengths("lengths", bounds.lengths, sequences, steps, unit="steps")
        bounds = bounds._replace(lengths=lengths)
    return definition.run_layer(inputs, bounds, settings)


def _dense(tensors: Tensors) -> Tensors:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _directly(call: plan.Call, tensors: Tensors, addresses: list[int]) -> Sequence[Tensor]:
    """Runs a checked call on the tensors' addresses, under autograd if a gradient may be asked for."""
    if operators.saves(*tensors):
        output, h, c, _ = _direct_stack(*tensors, (call, addresses))
    else:
        output, h, c, _ = call.forward(addresses, saves=False)
    if h is None:  # for one step it is the output
        h = output
    return output, h, c


class _Direct(torch.autograd.Function):
    """Autograd's node for a whole stack. Its arguments are the tensors, and then the call with their addresses."""

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, (call, addresses) = arguments
        ctx.call = call
        results = call.forward(addresses, saves=True)
        # On the CPU, most of torch's layers let their caller change the output in place.
        output = results.output.clone() if results.output.is_cpu else results.output
        ctx.save_for_backward(*tensors, output, results.saved, *operators.watched(call.bounds))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(
        ctx: Context, d_output: Tensor | None, dh: Tensor | None, dc: Tensor | None, _d_saved: None
    ) -> tuple[Tensor | None, ...]:
        call = ctx.call
        needs = ctx.needs_input_grad[:-1]  # the last argument is the call
        *inputs, output, saved = ctx.saved_tensors[: len(needs) + 2]  # the bounds that follow are only watched
        if d_output is None:
            d_output = torch.zeros_like(output)
        tensors: Tensors = (*inputs, output, saved, d_output, dh, dc)
        addresses = gate.dense_addresses(tensors)
        is_direct = addresses is not None or gate.is_direct(*tensors)
        if torch.is_grad_enabled() or not is_direct:
            return *_through_operators(call, inputs, needs, (d_output, dh, dc)), None
        if addresses is None:
            tensors = _dense(tensors)
            addresses = addresses_of(tensors)
        gradients = call.backward(addresses, Wanted.of(needs))
        return *by_input(call.stack, needs, gradients), None


def _through_operators(call: plan.Call, tensors: Tensors, needs: Sequence[bool], upstream: Tensors) -> Tensors:
    """Runs the stack again where torch can see it, for a backward pass that is watched or is to be differentiated."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each, since one tensor may be given twice, or be computed from another.
        tensors = [each.view_as(each) if needed else each for each, needed in zip(tensors, needs, strict=True)]
        results = layered.run(_indirectly, tensors, call.bounds, call.stack.form)
        used_results = [result for result, weight in zip(results, upstream, strict=True) if weight is not None]
        weights = [weight for weight in upstream if weight is not None]
        variables = list(itertools.compress(tensors, needs))
        gradients = iter(torch.autograd.grad(used_results, variables, weights, create_graph=create_graph))
    return [next(gradients) if needed else None for needed in needs]


_direct_stack = internals.plain_apply(_Direct)
