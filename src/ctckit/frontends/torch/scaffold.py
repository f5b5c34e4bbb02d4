"""What every loss on tensors shares: the direct call, the two registered operators, and autograd's part in both.

A direct call takes the cheapest route there is, a plain Function, since the host is its bound. Any other goes through
the operators. Their arguments are found by name in their schemas, which are fixed: exported programs hold them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ctckit.frontends.torch import gate, internals, operators
from ctckit.frontends.torch.gate import Context
from ctckit.lattice.targets import Labelling
from ctckit.runtime.steps import Output

Inputs = Sequence[Any]  # a loss's tensors, of which the first is never None
LABELLING = "Tensor targets, Tensor? input_lengths, Tensor? target_lengths"


class Arguments(NamedTuple):
    """Those of an operator, by their kind."""

    inputs: Inputs
    labelling: Labelling  # of None where the schema has none
    options: Any
    named: Mapping[str, Any]


class Loss:
    """A subclass names its arguments, and says how its plans are checked and run.

    The forward operator returns the loss and the bytes that the backward one needs. The backward operator takes
    `upstream`, `saved` and any of the forward one's arguments, and returns the inputs' gradients in order.
    """

    inputs: ClassVar[tuple[str, ...]]
    options: ClassVar[Any]  # a NamedTuple, whose fields are named as in the schemas
    forward_schema: ClassVar[str]
    backward_schema: ClassVar[str]
    inputs_kept: ClassVar[int]  # how many of the first inputs the backward pass reads
    reads_labels_again: ClassVar = False  # in the backward pass, from the caller's own tensors

    def checked(self, inputs: Inputs, labelling: Labelling, options: Any) -> tuple[Any, Any]:
        """Returns a call, which holds no input, and the views of the inputs that its forward pass reads."""
        raise NotImplementedError

    def checked_for_operator(self, arguments: Arguments) -> tuple[Any, Any]:
        """Returns the same, for results that are exactly those of `outputs`."""
        return self.checked(arguments.inputs, arguments.labelling, arguments.options)

    def outputs(self, arguments: Arguments) -> dict[str, Output]:
        """Returns the shapes of `result` and of any `saved`, from the arguments' shapes alone."""
        raise NotImplementedError

    def gradients(self, call: Any, inputs: Inputs, saved: Any, upstream: Tensor, wanted: Sequence[bool] | None) -> list:
        """Returns one for each input that has one. `wanted` is None in the operator, which needs all, and dense."""
        raise NotImplementedError

    def gradient_shapes(self, arguments: Arguments) -> list[Sequence[int]]:
        return [each.shape for each in arguments.inputs]

    def __init__(self) -> None:
        name = self.forward_schema.partition("(")[0]
        self._forward_names = operators.argument_names(self.forward_schema)
        self._backward_names = operators.argument_names(self.backward_schema)
        gradient = operators.Gradient(self._setup_context, self._differentiate)
        self._forward = operators.define(self.forward_schema, self._run_forward, self._forward_shapes, gradient)
        self._backward = operators.define(
            self.backward_schema, self._run_backward, self._backward_shapes, operators.no_second_derivative(name)
        )

    def loss(self, inputs: Inputs, labelling: Labelling, options: Any) -> Tensor:
        if not gate.is_direct(*inputs):
            return self.by_operator(inputs, labelling, options, operators.saves(*inputs))[0]
        checked = self.checked(inputs, labelling, options)
        if torch.is_grad_enabled():
            for each in inputs:
                if each is not None and each.requires_grad:
                    return _apply_directly(self, checked, *inputs)
        call, views = checked
        return call.loss(views, False)[0]

    def by_operator(self, inputs: Inputs, labelling: Labelling, options: Any, saves: bool) -> tuple[Tensor, Tensor]:
        """Returns the loss and the saved bytes."""
        named = self.named(inputs, labelling, options)
        named["save"] = saves
        return self._forward(*[named[name] for name in self._forward_names])

    def gradients_by_operator(self, named: Mapping[str, Any], saved: Tensor, upstream: Tensor) -> list[Tensor | None]:
        named = {**named, "saved": saved, "upstream": upstream}
        found = self._backward(*[named[name] for name in self._backward_names])
        gradients = [found] if isinstance(found, Tensor) else list(found)
        return [gradients[index] if index < len(gradients) else None for index in range(len(self.inputs))]

    def named(self, inputs: Inputs, labelling: Labelling, options: Any) -> dict[str, Any]:
        """Returns the arguments as an operator takes them."""
        names = *self.inputs, *Labelling._fields, *self.options._fields
        return dict(zip(names, (*inputs, *operators.as_tensors(labelling), *options), strict=True))

    def arguments(self, names: Sequence[str], values: Sequence[Any]) -> Arguments:
        """Sorts an operator's arguments. torch leaves out the last ones if they are the defaults."""
        named = dict(zip(names, values, strict=False))
        options = self.options(**{name: named[name] for name in self.options._fields if name in named})
        labelling = Labelling(*map(named.get, Labelling._fields))
        return Arguments([named.get(name) for name in self.inputs], labelling, options, named)

    def _run_forward(self, *values: Any) -> tuple[Tensor, ...]:
        arguments = self.arguments(self._forward_names, values)
        call, views = self.checked_for_operator(arguments)
        return operators.or_empty(arguments.inputs[0], call.loss(views, "saved" in self.outputs(arguments)))

    def _forward_shapes(self, *values: Any) -> tuple[Tensor, ...]:
        arguments = self.arguments(self._forward_names, values)
        results = operators.fakes(arguments.inputs[0], self.outputs(arguments))
        return operators.or_empty(arguments.inputs[0], (results["result"], results.get("saved")))

    def _run_backward(self, upstream: Tensor, saved: Tensor, *values: Any) -> Any:
        arguments = self.arguments(("save", *self._backward_names[2:]), (saved.numel() > 0, *values))
        call, _ = self.checked_for_operator(arguments)
        outputs = self.outputs(arguments)
        like = arguments.inputs[0]
        kept = operators.fitting("saved", saved, outputs["saved"], like) if "saved" in outputs else None
        weights = operators.fitting("upstream", upstream, outputs["result"], like)
        return _one_or_several(self.gradients(call, arguments.inputs, kept, weights, None))

    def _backward_shapes(self, *values: Any) -> Any:
        arguments = self.arguments(self._backward_names, values)
        return _one_or_several([arguments.inputs[0].new_empty(shape) for shape in self.gradient_shapes(arguments)])

    def _setup_context(self, ctx: Context, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
        named = dict(zip(self._forward_names, inputs, strict=True))
        ctx.given_inputs = [name for name in self.inputs if named[name] is not None]
        needed = {name: named[name] for name in self._backward_names[2:]}
        ctx.tensor_names = [name for name, value in needed.items() if isinstance(value, Tensor)]
        ctx.others = {name: value for name, value in needed.items() if name not in ctx.tensor_names}
        ctx.save_for_backward(output[1], *[needed[name] for name in ctx.tensor_names])

    def _differentiate(self, ctx: Context, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved, *tensors = ctx.saved_tensors
        named = ctx.others | dict(zip(ctx.tensor_names, tensors, strict=True))
        found = dict(zip(self.inputs, self.gradients_by_operator(named, saved, upstream), strict=True))
        names = self._forward_names[: len(ctx.needs_input_grad)]
        return tuple([found[name] if name in ctx.given_inputs else None for name in names])


def _one_or_several(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, loss: Loss, checked: tuple[Any, Any], *inputs: Tensor | None) -> Tensor:
        call, views = checked
        result, saved = call.loss(views, True)
        ctx.loss_and_call = loss, call
        kept = inputs[: loss.inputs_kept]
        labels = operators.watched(call.batch.held.values()) if loss.reads_labels_again and call.batch.held else ()
        ctx.save_for_backward(saved, *kept, *labels)
        return result

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        loss, call = ctx.loss_and_call
        wanted = ctx.needs_input_grad[2:]
        saved, *inputs = ctx.saved_tensors[: 1 + loss.inputs_kept]
        if not torch.is_grad_enabled() and gate.is_direct(upstream, saved, *inputs):
            return None, None, *loss.gradients(call, inputs, saved, upstream, wanted)
        inputs += [None] * (len(loss.inputs) - len(inputs))
        named = loss.named(inputs, call.batch.labelling(call.device), call.options)
        named["max_target_length"] = call.batch.job["width"]  # so that the operator expects these saved bytes
        found = loss.gradients_by_operator(named, *operators.or_empty(upstream, [saved]), upstream)
        return None, None, *[each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


_apply_directly = internals.plain_apply(_Direct)
