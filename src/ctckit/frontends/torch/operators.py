"""Registers functions as torch operators: the way of every call that is not direct.

`torch.library.custom_op` would be shorter, but its first call imports Dynamo, which takes a second.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor

from ctckit.frontends.torch import gate, internals
from ctckit.frontends.torch.devices import DTYPES
from ctckit.frontends.torch.gate import Context
from ctckit.lattice.targets import Labelling, padded_rows
from ctckit.runtime.arrays import Integers
from ctckit.runtime.frontends import refuse_packed
from ctckit.runtime.steps import Output

Function: TypeAlias = Callable[..., Any]  # its arguments and results are those of a schema
Given = TypeVar("Given", Tensor, Tensor | None)
_library = torch.library.Library("ctckit", "FRAGMENT")


class Gradient(NamedTuple):
    """An operator's derivative, as the methods of the same names in an autograd.Function."""

    setup_context: Callable[[Context, Sequence[Any], Any], None]
    backward: Function


def no_second_derivative(name: str) -> Gradient:
    """Returns the gradient for a backward operator. Differentiating that raises, and never gives zeros."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"the second derivative of {name} is not implemented")

    return Gradient(lambda ctx, inputs, output: None, refuse)


def argument_names(schema: str) -> tuple[str, ...]:
    """Returns the names of a schema's arguments, in order."""
    return tuple(re.findall(r"(\w+)(?:=[^,)]*)?[,)]", schema.partition("->")[0]))


def define(schema: str, compute: Function, shapes: Function, gradient: Gradient | None = None) -> Function:
    """Registers an operator, and returns the function that calls it under any tracing and on any device.

    torch runs `compute` on plain tensors, and `shapes` on fake ones.
    """
    name = _library.define(schema)
    operator = getattr(torch.ops.ctckit, name).default
    names = argument_names(schema)

    def on_plain_memory(*arguments: object) -> object:
        plain = [
            gate.admit(argument_name, value) if isinstance(value, Tensor) else value
            for argument_name, value in zip(names, arguments, strict=False)
        ]
        return compute(*plain)

    _library.impl(name, on_plain_memory, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, shapes, lib=_library)
    torch.library.register_vmap(operator, _vmap_rule(operator), lib=_library)
    if gradient is not None:
        torch.library.register_autograd(operator, gradient.backward, setup_context=gradient.setup_context, lib=_library)
        transformed = _as_function(name, operator, gradient)

    def call(*arguments: Any) -> Any:
        tensors = []
        for argument_name, value in zip(names, arguments, strict=False):
            if isinstance(value, Tensor):
                tensors.append(gate.dense(argument_name, value))
        gate.refuse_tangents(name, tensors)
        if gate.lacks_kernels(tensors[0]):
            on_cpu = [gate.via_cpu(each) if isinstance(each, Tensor) else each for each in arguments]
            return _moved(call(*on_cpu), tensors[0].device)
        if gradient is None:
            detached = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
            return operator(*detached)
        if internals.is_under_func_grad(tensors):
            return transformed.apply(*arguments)
        return operator(*arguments)

    return call


def _as_function(name: str, operator: Function, gradient: Gradient) -> Any:
    """Returns the operator and its gradient as an autograd.Function, since torch.func sees no registered gradient."""
    members = {
        "forward": staticmethod(lambda *arguments: operator(*arguments)),
        "setup_context": staticmethod(gradient.setup_context),
        "backward": staticmethod(gradient.backward),
        "generate_vmap_rule": True,
    }
    return type(f"Transformed_{name}", (torch.autograd.Function,), members)


def _moved(results: Any, device: torch.device) -> Any:
    """Returns an operator's one tensor, or its list or tuple of them, on that device."""
    if isinstance(results, Tensor):
        return results.to(device)
    return type(results)([result.to(device) for result in results])


def _vmap_rule(operator: Function) -> Function:
    """Returns a rule for vmap that calls the operator in a loop, and stacks its results along a new first axis."""

    def looped(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple:
        pairs = list(zip(arguments, axes, strict=True))
        results = []
        for index in range(info.batch_size):
            selected = [value.select(axis, index) if isinstance(axis, int) else value for value, axis in pairs]
            results.append(operator(*selected))
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        container = type(results[0])  # a list or a tuple
        stacked = [torch.stack(column) for column in zip(*results, strict=True)]
        return container(stacked), container([0] * len(stacked))

    return looped


def fakes(like: Tensor, outputs: Mapping[str, Output]) -> dict[str, Tensor]:
    """Returns a tensor with no values set for each of a plan's outputs, on the device of `like`."""
    return {name: like.new_empty(shape, dtype=DTYPES[dtype]) for name, (shape, dtype) in outputs.items()}  # type: ignore[arg-type]


def or_empty(like: Tensor, results: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """Returns the results with a tensor of no elements for each None, which an operator cannot return."""
    return tuple([like.new_empty(0, dtype=torch.uint8) if result is None else result for result in results])


def fitting(name: str, tensor: Given, output: Output, like: Tensor) -> Given:
    """Returns the tensor dense, once it is checked to fit.

    An operator may be called with anything, and its kernels would read past the end.
    """
    if tensor is None:
        return tensor
    if (tensor.shape, tensor.dtype, tensor.device) != (output.shape, DTYPES[output.dtype], like.device):
        found = f"{tuple(tensor.shape)}, {tensor.dtype} and on {tensor.device}"
        raise ValueError(f"{name} must be {tuple(output.shape)}, {output.dtype} and on {like.device}, not {found}")
    return tensor.contiguous()


def saves(*tensors: Tensor | None) -> bool:
    """Says whether a gradient may be asked for. A trace must not depend on that, so its backward pass recomputes."""
    wanted = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return wanted and not torch.jit.is_tracing()


def watched(values: Iterable[object]) -> list[Tensor]:
    """Returns the tensors among `values`. Saving them makes autograd refuse a backward pass after they were changed."""
    return [value for value in values if isinstance(value, Tensor) and not value.is_inference()]


def as_tensor(name: str, values: Integers) -> Tensor | None:
    """Returns lengths or labels in the form that an operator takes."""
    if values is None or isinstance(values, Tensor):
        return values
    refuse_packed(name, values)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(list(values))  # as the sizes of tensors are, in a trace
    return torch.tensor(values, device="cpu")


def as_tensors(labelling: Labelling) -> list[Tensor | None]:
    """Returns the targets and both lengths in the form that an operator takes."""
    if labelling.targets is None:
        raise TypeError("targets is missing")
    return [
        as_tensor("targets", padded_rows(labelling.targets)),
        as_tensor("input_lengths", labelling.input_lengths),
        as_tensor("target_lengths", labelling.target_lengths),
    ]
