"""Each cell's two operators and their derivatives, and what the direct route shares with them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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

_INPUTS = len(Inputs._fields)


def allows_tf32(form: Form) -> bool:
    """Says whether torch's own module would use it. That is cuDNN's for a layer, and else matrix products."""
    by_cudnn = not form.one_step and torch.backends.cudnn.enabled
    return internals.allows_tf32("rnn" if by_cudnn else "matmul")


def keeps_half_matrices(x: Tensor, dtype: torch.dtype) -> bool:
    """Says whether the CPU multiplies the matrices of a layer of that dtype as they are."""
    return plan.multiplies_halves_on_cpu(NAMES[dtype]) and not runs_on_gpu(x)


def begin(tensors: Sequence[Any], bounds: Bounds, form: Form) -> plan.Call:
    """Checks a stack's tensors, and returns its call. Unless the form says, torch's setting decides on TF32."""
    device = device_of(tensors[0])
    settings = form.settings
    if device.gpu is not None and settings.allow_tf32 is None and tensors[0].dtype == torch.float32:
        settings = Settings(settings.activations, settings.reverse, allows_tf32(form), settings.cell)
        form = Form(form.kinds, form.directions, settings, form.one_step)
    return plan.Call(device, tensors, bounds, form)


def addresses_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def by_input(stack: Stack, needs: Sequence[bool], gradients: Gradients) -> list[Tensor | None]:
    """Returns a gradient for each of a stack's tensors that needs one, and None for the others."""
    needs_x, needs_h, needs_c, *parameter_needs = needs
    results = [
        gradients.dx if needs_x else None,
        gradients.d_initial_hidden if needs_h else None,
        gradients.d_initial_cell if needs_c else None,
    ]
    flat = gradients.d_parameters
    for view, needed in zip(stack.gradient_views, parameter_needs, strict=False):
        results.append(flat.as_strided(*view) if needed else None)
    return results


def _by_name(inputs: Inputs, settings: Settings, needs: Inputs, gradients: Gradients) -> Inputs:
    """Returns a gradient for each of one layer's inputs that needs one, and None for the others."""
    named = {"x": gradients.dx, "initial_hidden": gradients.d_initial_hidden, "initial_cell": gradients.d_initial_cell}
    if Wanted.of(needs).parameters:
        _, stack = _job_and_stack(inputs, settings)
        shapes = stack.layers[0].parameters()
        parts = gradients.d_parameters.split_with_sizes([math.prod(shape) for shape in shapes.values()])
        for (name, shape), part in zip(shapes.items(), parts, strict=True):
            named[name] = part.view(shape)
    return Inputs(*[named[name] if needed else None for name, needed in zip(Inputs._fields, needs, strict=True)])


def forward(inputs: Inputs, bounds: Bounds, settings: Settings, save: bool) -> Results:
    """Calls the cell's forward operator."""
    operator = _LAYERS[settings.cell.name]
    output, h, c, saved = operator(*_flattened(inputs, bounds, settings, flags=(save,)))
    return Results(output, h, c if settings.cell.two_states else None, saved)


class _Arguments(NamedTuple):
    """The arguments that both operators take. The backward one has five tensors before them."""

    inputs: Inputs
    bounds: Bounds
    settings: Settings
    flags: Sequence[bool]  # the forward operator's `save`, or the backward one's `Wanted`


def _flattened(inputs: Inputs, bounds: Bounds, settings: Settings, flags: Sequence[bool]) -> tuple:
    """Returns the arguments in the order of the schemas."""
    return *inputs, bounds.lengths, *settings.activations, settings.reverse, *flags, settings.allow_tf32, bounds.resets


def _parsed(cell: Cell, arguments: Sequence[Any], flag_count: int) -> _Arguments:
    """Undoes `_flattened`. torch leaves out `allow_tf32` and `resets` where they are the defaults."""
    lengths, gate, candidate, state, output_gate, reverse, *rest = arguments[_INPUTS:]
    flags = rest[:flag_count]
    optional = rest[flag_count:]
    allow_tf32 = optional[0] if optional else None
    resets = optional[1] if len(optional) > 1 else None
    settings = Settings(Activations(gate, candidate, state, output_gate), reverse, allow_tf32, cell)
    return _Arguments(Inputs(*arguments[:_INPUTS]), Bounds(lengths, resets), settings, flags)


def _job_and_stack(inputs: Inputs, settings: Settings) -> tuple[dict[str, int], Stack]:
    """Checks a layer's shapes, which may be symbols, and returns what the shapes of its results follow from."""
    tensors, form = inputs.as_stack(settings)
    stack = Stack.of(tensors, NAMES[inputs.x.dtype], form, cached=False)
    return {"steps": inputs.x.shape[0], "sequences": inputs.x.shape[1]}, stack


def _outputs(inputs: Inputs, settings: Settings, saves: bool) -> dict[str, Output]:
    """Describes the forward operator's results."""
    job, stack = _job_and_stack(inputs, settings)
    return plan.outputs(job, stack, saves, runs_on_gpu(inputs.x))


def _fitting(inputs: Inputs) -> Inputs:
    """Returns the inputs dense, once each is checked to have the type that the kernels take, and x's device."""
    x = inputs.x
    dtype = NAMES[x.dtype] if runs_on_gpu(x) else real_dtype(NAMES[x.dtype])
    has_half_matrices = dtype == "float32" and keeps_half_matrices(x, inputs.hidden_weights.dtype)

    def fitted(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        wanted = dtype
        if name == "initial_cell":
            wanted = real_dtype(dtype)
        elif has_half_matrices and name.endswith("_weights"):
            wanted = "bfloat16"
        return operators.fitting(name, tensor, Output(tensor.shape, wanted), x)

    return Inputs(*map(fitted, Inputs._fields, inputs))


def _fitting_bounds(bounds: Bounds, x: Tensor) -> Bounds:
    if bounds.resets is None:
        return bounds
    return bounds._replace(resets=operators.fitting("resets", bounds.resets, Output(x.shape[:2], "bool"), x))


def _forward(cell: Cell, *arguments: object) -> tuple[Tensor, ...]:
    inputs, bounds, settings, (save,) = _parsed(cell, arguments, flag_count=1)
    bounds = _fitting_bounds(bounds, inputs.x)
    tensors, form = _fitting(inputs).as_stack(settings)
    results = begin(tensors, bounds, form).forward(addresses_of(tensors), save)
    return operators.or_empty(inputs.x, results)


def _forward_shapes(cell: Cell, *arguments: object) -> tuple[Tensor, ...]:
    inputs, _, settings, (save,) = _parsed(cell, arguments, flag_count=1)
    results = operators.fakes(inputs.x, _outputs(inputs, settings, save))
    return operators.or_empty(inputs.x, Results(**results))


def _backward(
    cell: Cell, d_output: Tensor, dh: Tensor, dc: Tensor, output: Tensor, saved: Tensor, *rest: object
) -> tuple:
    inputs, bounds, settings, wanted = _parsed(cell, rest, flag_count=len(Wanted._fields))
    x = inputs.x
    bounds = _fitting_bounds(bounds, x)
    tensors, form = _fitting(inputs).as_stack(settings)
    outputs = _outputs(inputs, settings, saves=True)

    def fitted(name: str, tensor: Tensor) -> Tensor | None:
        """Checks a tensor against the forward result of that name. A GRU has no `final_cell`."""
        return operators.fitting(name, tensor, outputs[name], x) if name in outputs else None

    kept = fitted("output", output), fitted("saved", saved)
    upstream = fitted("output", d_output), fitted("final_hidden", dh), fitted("final_cell", dc)
    addresses = addresses_of([*tensors, *kept, *upstream])
    gradients = begin(tensors, bounds, form).backward(addresses, Wanted(*wanted))
    return operators.or_empty(x, gradients)


def _backward_shapes(
    cell: Cell, d_output: Tensor, dh: Tensor, dc: Tensor, output: Tensor, saved: Tensor, *rest: object
) -> tuple:
    inputs, _, settings, wanted = _parsed(cell, rest, flag_count=len(Wanted._fields))
    job, stack = _job_and_stack(inputs, settings)
    gradients = operators.fakes(inputs.x, plan.gradients(job, stack, Wanted(*wanted)))
    return operators.or_empty(inputs.x, Gradients(**gradients))


def _setup_first(cell: Cell, ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    arguments = _parsed(cell, inputs, flag_count=1)
    results = Results(*output)
    ctx.settings = arguments.settings
    (ctx.has_saved,) = arguments.flags
    ctx.save_for_backward(results.output, results.saved, *arguments.bounds, *arguments.inputs)
    ctx.set_materialize_grads(False)


def _first_derivative(
    ctx: Context, d_output: Tensor | None, dh: Tensor | None, dc: Tensor | None, _d_saved: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Differentiates the forward operator, by calling the backward one."""
    output, saved, lengths, resets, *tensors = ctx.saved_tensors
    settings = ctx.settings
    bounds = Bounds(lengths, resets)
    inputs = Inputs(*tensors)
    needs = Inputs(*ctx.needs_input_grad[:_INPUTS])
    if not ctx.has_saved:  # under vmap or in a trace, the forward pass cannot see that gradients are wanted
        saved = forward(inputs, bounds, settings, save=True).saved
    if d_output is None:
        d_output = torch.zeros_like(output)
    if not settings.cell.two_states:
        dc = None
    operator = _GRADIENTS[settings.cell.name]
    arguments = _flattened(inputs, bounds, settings, flags=Wanted.of(needs))
    gradients = Gradients(*operator(d_output, dh, dc, output, saved, *arguments))
    return _for_every_argument(ctx, _by_name(inputs, settings, needs, gradients))


def _setup_second(cell: Cell, ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    d_output, dh, dc, _output, _saved, *rest = inputs
    arguments = _parsed(cell, rest, flag_count=len(Wanted._fields))
    ctx.settings = arguments.settings
    ctx.wanted = Wanted(*arguments.flags)
    ctx.save_for_backward(*arguments.bounds, d_output, dh, dc, *arguments.inputs)


def _second_derivative(ctx: Context, *d_gradients: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiates the backward operator by way of the definition.

    There the output and the saved bytes follow from the inputs, so they get no gradient of their own.
    """
    lengths, resets, d_output, dh, dc, *tensors = ctx.saved_tensors
    inputs = Inputs(*tensors)
    present = {name: tensor for name, tensor in inputs._asdict().items() if tensor is not None}
    needs = Inputs(*[name in present and _is_wanted(name, ctx.wanted) for name in Inputs._fields])
    weights = _by_name(inputs, ctx.settings, needs, Gradients(*d_gradients))._asdict()

    def weighted_gradients(upstream: dict[int, Tensor], named: dict[str, Tensor]) -> Tensor:
        """Returns the sum of all first derivatives, each times its own upstream gradient."""

        def results(named: dict[str, Tensor]) -> dict[int, Tensor]:
            every = definition.run_layer(inputs._replace(**named), Bounds(lengths, resets), ctx.settings)
            return {index: every[index] for index in upstream}

        _, pull_back = torch.func.vjp(results, named)  # type: ignore[misc]
        (first,) = pull_back(upstream)
        terms = [(first[name] * weights[name]).sum().double() for name in named if getattr(needs, name)]
        return torch.stack(terms).sum()

    upstream = {index: each for index, each in enumerate((d_output, dh, dc)) if each is not None}
    of_upstream, of_inputs = torch.func.grad(weighted_gradients, argnums=(0, 1))(upstream, present)
    gradients = [of_upstream.get(index) for index in range(3)]
    gradients += [None, None]  # of the output and the saved bytes
    gradients += [of_inputs.get(name) for name in Inputs._fields]
    return _for_every_argument(ctx, gradients)


def _is_wanted(name: str, wanted: Wanted) -> bool:
    """Says whether the gradient of the input of that name is among the wanted."""
    if name == "x":
        return wanted.x
    return wanted.state if name.startswith("initial_") else wanted.parameters


def _for_every_argument(ctx: Context, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Returns the gradients of an operator's first arguments, and None for each of the rest."""
    return tuple(gradients) + (None,) * (len(ctx.needs_input_grad) - len(gradients))


_REQUIRED = "x", "input_weights", "hidden_weights"
_TENSORS = ", ".join(f"Tensor {name}" if name in _REQUIRED else f"Tensor? {name}" for name in Inputs._fields)
_ARGUMENTS = f"{_TENSORS}, Tensor? lengths, int gate, int candidate, int state, int output_gate, bool reverse"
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
