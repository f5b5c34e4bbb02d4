"""Registers functions as torch operators, for torch.compile and torch.func.

`torch.library.custom_op` would be shorter, but its first call imports Dynamo, which takes a second.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

_library = torch.library.Library("ctckit", "FRAGMENT")


def define(schema: str, compute: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """An operator that runs `compute` on real tensors and `shapes` on fake ones. vmap loops over it."""
    name = schema[: schema.index("(")]
    _library.define(schema)
    _library.impl(name, compute, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.ctckit, name).default
    torch.library.register_fake(operator, shapes, lib=_library)

    def mapped(info: Any, axes: Any, *arguments: Any) -> Any:
        def pick(value: Any, axis: Any, index: int) -> Any:
            if isinstance(value, list):
                return [pick(item, item_axis, index) for item, item_axis in zip(value, axis, strict=True)]
            return value if axis is None else value.select(axis, index)

        results = [operator(*pick(list(arguments), axes, index)) for index in range(info.batch_size)]
        if isinstance(results[0], torch.Tensor):
            return torch.stack(results), 0
        stacked = type(results[0])(torch.stack(column) for column in zip(*results, strict=True))
        return stacked, type(stacked)(0 for _ in stacked)

    torch.library.register_vmap(operator, mapped, lib=_library)
    return operator


def differentiable(operator: Any, setup_context: Callable[..., None], backward: Callable[..., Any]) -> Any:
    """Gives an operator its gradient, and returns the way to call it under any kind of tracing."""
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)
    # torch.func does not see a registered gradient; it needs the same rule as a Function.
    transformed: Any = type(
        f"Transformed_{operator.__name__.split('.')[0]}",
        (torch.autograd.Function,),
        {
            "generate_vmap_rule": True,
            "forward": staticmethod(lambda *arguments: operator(*arguments)),
            "setup_context": staticmethod(setup_context),
            "backward": staticmethod(backward),
        },
    )

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
            return operator(*arguments)
        return transformed.apply(*arguments)

    return call


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(f"the second derivative of {name} is not implemented")


def last_derivative(operator: Any, name: str) -> Any:
    """Like `differentiable`, for a backward operator: differentiating it raises and never gives zeros."""
    return differentiable(operator, lambda ctx, inputs, output: None, lambda ctx, *gradients: _refuse(name))


class _FinalGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[..., Any], *tensors: Any) -> Any:
        ctx.operation = name
        return compute(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        _refuse(ctx.operation)


def final_gradient(name: str, compute: Callable[..., Any], *tensors: Any) -> Any:
    """`compute(*tensors)` inside an eager backward pass, such that differentiating the result raises.

    torch's `once_differentiable` looks only at the upstream gradient, and lets a gradient penalty through.
    """
    return _FinalGradient.apply(name, compute, *tensors) if torch.is_grad_enabled() else compute(*tensors)


def plain_apply(function: Any) -> Any:
    """A Function's `apply`, less the Python wrapper that only torch.func needs. For calls that are not traced."""
    return super(torch.autograd.Function, function).apply


def watched(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among `values`. Saving them makes autograd refuse a backward pass after they were changed."""
    return [value for value in values if isinstance(value, torch.Tensor) and not value.is_inference()]
