"""Each cell's two operators and their derivatives, and what the direct route shares with them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctckit.frontends.torch import internals, operators
from ctckit.frontends.torch.devices import NAMES, device_of, runs_on_gpu
from ctckit.frontends.torch.gate import Context
from ctckit.frontends.torch.rnn import definition
from ctckit.rnn import plan
from ctckit.rnn.layer import CELLS, Activations, Bounds, Cell, Form, Inputs, Settings, Stack, Wanted
from ctckit.rnn.plan import Gradients, Results
from ctckit.runtime.arrays import real_dtype
from ctckit.runtime.steps import Output

INPUTS = len(Inputs._fields)


def allows_tf32(form: Form) -> bool:
    """Says whether torch's own module would use it. That is cuDNN's for a layer, and else matrix products."""
    by_cudnn = not form.one_step and torch.backends.cudnn.enabled
    return internals.allows_tf32("rnn" if by_cudnn else "matmul")


def keeps_half_matrices(x: Tensor, dtype: torch.dtype) -> bool:
    """Says whether the CPU multiplies the matrices of a layer of that dtype as they are."""
    return plan.multiplies_halves_on_cpu(NAMES[dtype]) and not runs_on_gpu(x)


def begin(tensors: Sequence[Any], bounds: Bounds, form: Form) -> plan.Call:
    device = device_of(tensors[0])
    settings = form.settings
    if device.gpu is not None and settings.allow_tf32 is None and tensors[0].dtype == torch.float32:
        form = Form(*form[:2], Settings(*settings[:2], allows_tf32(form), settings.cell), form.one_step)
    return plan.Call(device, tensors, bounds, form)


def addresses_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def by_input(stack: Stack, needs: Sequence[bool], found: Gradients) -> list[Tensor | None]:
    """Returns a gradient for each of a stack's tensors that needs one."""
    first = (found.dx, found.d_initial_hidden, found.d_initial_cell)
    whole = found.d_parameters
    views = zip(stack.gradient_views, needs[3:], strict=False)
    parameters = [whole.as_strided(*view) if needed else None for view, needed in views]
    return [each if needed else None for each, needed in zip(first, needs, strict=False)] + parameters


def _by_name(inputs: Inputs, settings: Settings, needs: Inputs, found: Gradients) -> Inputs:
    named = {"x": found.dx, "initial_hidden": found.d_initial_hidden, "initial_cell": found.d_initial_cell}
    if Wanted.of(needs).parameters:
        shapes = _described(inputs, settings)[1].layers[0].parameters()
        parts = found.d_parameters.split_with_sizes([math.prod(shape) for shape in shapes.values()])
        named |= {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    return Inputs(*[named[name] if needed else None for name, needed in zip(Inputs._fields, needs, strict=True)])


def forward(inputs: Inputs, bounds: Bounds, settings: Settings, save: bool) -> Results:
    common = (*inputs, bounds.lengths, *settings.activations, settings.reverse)
    cell = settings.cell
    output, h, c, saved = _LAYERS[cell.name](*common, save, settings.allow_tf32, bounds.resets)
    return Results(output, h, c if cell.two_states else None, saved)


def _call_backward(
    inputs: Inputs, bounds: Bounds, settings: Settings, results: Results, upstream: Results, wanted: Wanted
) -> Gradients:
    common = *inputs, bounds.lengths, *settings.activations, settings.reverse
    operator = _GRADIENTS[settings.cell.name]
    dc = upstream.final_cell if settings.cell.two_states else None
    ending = *wanted, settings.allow_tf32, bounds.resets
    return Gradients(*operator(*upstream[:2], dc, results.output, results.saved, *common, *ending))


def _parsed(cell: Cell, arguments: Sequence[Any], flags: int) -> tuple[Inputs, Bounds, Settings, Sequence[bool]]:
    """Parses _ARGUMENTS, then so many flags, and then `allow_tf32` and `resets` unless they are the defaults."""
    lengths, gate, candidate, state, output_gate, reverse, *rest = arguments[INPUTS:]
    allow_tf32, resets, *_ = *rest[flags:], None, None
    settings = Settings(Activations(gate, candidate, state, output_gate), reverse, allow_tf32, cell)
    return Inputs(*arguments[:INPUTS]), Bounds(lengths, resets), settings, rest[:flags]


def _described(inputs: Inputs, settings: Settings) -> tuple[dict[str, int], Stack]:
    tensors, form = inputs.as_stack(settings)
    stack = Stack.of(tensors, NAMES[inputs.x.dtype], form, cached=False)
    return {"steps": inputs.x.shape[0], "sequences": inputs.x.shape[1]}, stack


def _fitting(inputs: Inputs) -> Inputs:
    dtype = NAMES[inputs.x.dtype] if runs_on_gpu(inputs.x) else real_dtype(NAMES[inputs.x.dtype])
    dtypes = dict.fromkeys(Inputs._fields, dtype) | {"initial_cell": real_dtype(dtype)}
    if dtype == "float32" and keeps_half_matrices(inputs.x, inputs.hidden_weights.dtype):
        dtypes |= {name: "bfloat16" for name in Inputs._fields if name.endswith("_weights")}
    return Inputs(
        *[
            t if t is None else operators.fitting(name, t, Output(t.shape, dtypes[name]), inputs.x)
            for name, t in inputs._asdict().items()
        ]
    )


def _fitting_bounds(bounds: Bounds, x: Tensor) -> Bounds:
    if bounds.resets is None:
        return bounds
    return bounds._replace(resets=operators.fitting("resets", bounds.resets, Output(x.shape[:2], "bool"), x))


def _forward(cell: Cell, *arguments: object) -> tuple[Tensor, ...]:
    inputs, bounds, settings, (save,) = _parsed(cell, arguments, 1)
    bounds = _fitting_bounds(bounds, inputs.x)
    tensors, form = _fitting(inputs).as_stack(settings)
    return operators.or_empty(inputs.x, begin(tensors, bounds, form).forward(addresses_of(tensors), save))


def _forward_shapes(cell: Cell, *arguments: object) -> tuple[Tensor, ...]:
    inputs, _, settings, (save,) = _parsed(cell, arguments, 1)
    outputs = plan.outputs(*_described(inputs, settings), save, runs_on_gpu(inputs.x))
    return operators.or_empty(inputs.x, Results(**operators.fakes(inputs.x, outputs)))


def _backward(
    cell: Cell, d_output: Tensor, dh: Tensor, dc: Tensor, output: Tensor, saved: Tensor, *rest: object
) -> tuple:
    inputs, bounds, settings, wanted = _parsed(cell, rest, len(Wanted._fields))
    bounds = _fitting_bounds(bounds, inputs.x)
    tensors, form = _fitting(inputs).as_stack(settings)
    outputs = plan.outputs(*_described(inputs, settings), True, runs_on_gpu(inputs.x))
    results, upstream = (
        Results(**{name: operators.fitting(name, getattr(each, name), outputs[name], inputs.x) for name in outputs})
        for each in (Results(output, None, None, saved), Results(d_output, dh, dc))
    )
    addresses = addresses_of([*tensors, results.output, results.saved, *upstream[:3]])
    found = begin(tensors, bounds, form).backward(addresses, Wanted(*wanted))
    return operators.or_empty(inputs.x, found)


def _backward_shapes(
    cell: Cell, d_output: Tensor, dh: Tensor, dc: Tensor, output: Tensor, saved: Tensor, *rest: object
) -> tuple:
    inputs, _, settings, wanted = _parsed(cell, rest, len(Wanted._fields))
    found = operators.fakes(inputs.x, plan.gradients(*_described(inputs, settings), Wanted(*wanted)))
    return operators.or_empty(inputs.x, Gradients(**found))


def _setup_first(cell: Cell, ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, bounds, ctx.settings, (ctx.has_saved,) = _parsed(cell, inputs, 1)
    ctx.save_for_backward(Results(*output).output, Results(*output).saved, *bounds, *tensors)
    ctx.set_materialize_grads(False)


def _first_derivative(ctx: Context, d_output: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    output, saved, lengths, resets, *tensors = ctx.saved_tensors
    bounds = Bounds(lengths, resets)
    inputs = Inputs(*tensors)
    needs = Inputs(*ctx.needs_input_grad[:INPUTS])
    if not ctx.has_saved:  # under vmap or in a trace, the forward pass cannot see that gradients are wanted
        saved = forward(inputs, bounds, ctx.settings, True).saved
    upstream = Results(torch.zeros_like(output) if d_output is None else d_output, *others)
    results = Results(output, None, None, saved)
    found = _call_backward(inputs, bounds, ctx.settings, results, upstream, Wanted.of(needs))
    return *_by_name(inputs, ctx.settings, needs, found), *[None] * (len(ctx.needs_input_grad) - INPUTS)


def _setup_second(cell: Cell, ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    d_output, dh, dc, _, _, *rest = inputs
    tensors, bounds, ctx.settings, ctx.wanted = _parsed(cell, rest, len(Wanted._fields))
    ctx.save_for_backward(*bounds, d_output, dh, dc, *tensors)


def _second_derivative(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiates the definition, in which the output and the saved bytes follow from the inputs."""
    lengths, resets, d_output, dh, dc, *tensors = ctx.saved_tensors
    inputs = Inputs(*tensors)
    wanted = Wanted(*ctx.wanted)
    present = {name: tensor for name, tensor in inputs._asdict().items() if tensor is not None}
    needs = {
        name: wanted.x if name == "x" else wanted.state if "initial" in name else wanted.parameters for name in present
    }
    needed = Inputs(**dict.fromkeys(Inputs._fields, False) | needs)
    weights = _by_name(inputs, ctx.settings, needed, Gradients(*given))._asdict()

    def weighted_gradients(upstream: dict[int, Tensor], named: dict[str, Tensor]) -> Tensor:
        def results(named: dict[str, Tensor]) -> dict[int, Tensor]:
            every = definition.run_layer(inputs._replace(**named), Bounds(lengths, resets), ctx.settings)
            return {index: every[index] for index in upstream}

        (first,) = torch.func.vjp(results, named)[1](upstream)
        return torch.stack([(first[name] * weights[name]).sum().double() for name in named if needs[name]]).sum()

    upstream = {index: each for index, each in enumerate((d_output, dh, dc)) if each is not None}
    of_upstream, of_inputs = torch.func.grad(weighted_gradients, (0, 1))(upstream, present)
    found = *map(of_upstream.get, range(3)), None, None, *map(of_inputs.get, Inputs._fields)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_REQUIRED = "x", "input_weights", "hidden_weights"
_ARGUMENTS = (
    ", ".join(f"Tensor{'' if name in _REQUIRED else '?'} {name}" for name in (*Inputs._fields, "lengths"))
    + ", int gate, int candidate, int state, int output_gate, bool reverse"
)
_ENDING = "bool? allow_tf32=None, Tensor? resets=None) -> (Tensor, Tensor, Tensor, Tensor)"
# Every cell's operators have one schema. What a cell lacks is None among the arguments, and empty among the results.
_LAYERS = {}
_GRADIENTS = {}
for _cell in CELLS:
    _LAYERS[_cell.name] = operators.define(
        f"{_cell.name}({_ARGUMENTS}, bool save, {_ENDING}",
        functools.partial(_forward, _cell),
        functools.partial(_forward_shapes, _cell),
        operators.Gradient(functools.partial(_setup_first, _cell), _first_derivative),
    )
    _GRADIENTS[_cell.name] = operators.define(
        f"{_cell.name}_backward(Tensor d_output, Tensor? dh, Tensor? dc, Tensor output, Tensor saved, {_ARGUMENTS}, "
        f"bool wants_x, bool wants_weights, bool wants_state, {_ENDING}",
        functools.partial(_backward, _cell),
        functools.partial(_backward_shapes, _cell),
        operators.Gradient(functools.partial(_setup_second, _cell), _second_derivative),
    )
