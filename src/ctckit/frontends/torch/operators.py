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
    """As the methods of the same names in an autograd.Function."""

    setup_context: Callable[[Context, Sequence[Any], Any], None]
    backward: Function


def no_second_derivative(name: str) -> Gradient:
    """Returns the gradient for a backward operator. Differentiating that raises, and never gives zeros."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"the second derivative of {name} is not implemented")

    return Gradient(lambda ctx, inputs, output: None, refuse)


def argument_names(schema: str) -> tuple[str, ...]:
    return tuple(re.findall(r"(\w+)(?:=[^,)]*)?[,)]", schema.partition("->")[0]))


def define(schema: str, compute: Function, shapes: Function, gradient: Gradient | None = None) -> Function:
    """Runs `compute` on plain tensors and `shapes` on fake ones. Returns the way to call it under any tracing."""
    name = _library.define(schema)
    operator = getattr(torch.ops.ctckit, name).default
    names = argument_names(schema)

    def admitted(*arguments: object) -> object:
        return compute(
            *[gate.admit(n, a) if isinstance(a, Tensor) else a for n, a in zip(names, arguments, strict=False)]
        )

    _library.impl(name, admitted, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, shapes, lib=_library)
    torch.library.register_vmap(
        operator, lambda info, axes, *given: _looped(operator, info.batch_size, axes, given), lib=_library
    )
    if gradient is not None:
        torch.library.register_autograd(operator, gradient.backward, setup_context=gradient.setup_context, lib=_library)
        # torch.func does not see a registered gradient; it needs the same rule as a Function.
        methods = {"forward": lambda *arguments: operator(*arguments), **gradient._asdict()}
        members = {method: staticmethod(function) for method, function in methods.items()}
        transformed: Any = type(
            f"Transformed_{name}", (torch.autograd.Function,), members | {"generate_vmap_rule": True}
        )

    def call(*arguments: Any) -> Any:
        tensors = [gate.dense(n, each) for n, each in zip(names, arguments, strict=False) if isinstance(each, Tensor)]
        gate.refuse_tangents(name, tensors)
        if gate.lacks_kernels(tensors[0]):
            results = call(*[gate.via_cpu(each) if isinstance(each, Tensor) else each for each in arguments])
            return _moved(results, tensors[0].device)
        if gradient is None:
            return operator(*[each.detach() if isinstance(each, Tensor) else each for each in arguments])
        return transformed.apply(*arguments) if internals.is_under_func_grad(tensors) else operator(*arguments)

    return call


def _moved(results: Any, device: torch.device) -> Any:
    """Returns an operator's one tensor, or its list or tuple of them, on that device."""
    if isinstance(results, Tensor):
        return results.to(device)
    return type(results)([result.to(device) for result in results])


def _looped(operator: Function, count: int, axes: Sequence[int | None], arguments: Sequence[Any]) -> tuple:
    """Serves as vmap's rule, by calling the operator in a loop."""
    pairs = list(zip(arguments, axes, strict=True))
    results = [
        operator(*[each.select(axis, index) if isinstance(axis, int) else each for each, axis in pairs])
        for index in range(count)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    stacked = type(results[0])(torch.stack(column) for column in zip(*results, strict=True))
    return stacked, type(stacked)(0 for _ in stacked)


def fakes(like: Tensor, outputs: Mapping[str, Output]) -> dict[str, Tensor]:
    return {name: like.new_empty(shape, dtype=DTYPES[dtype]) for name, (shape, dtype) in outputs.items()}  # type: ignore[arg-type]


def or_empty(like: Tensor, results: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an absent result has no elements."""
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
    if labelling.targets is None:
        raise TypeError("targets is missing")
    labelling = Labelling(padded_rows(labelling.targets), *labelling[1:])
    return [as_tensor(name, values) for name, values in zip(Labelling._fields, labelling, strict=True)]
