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
    """An operator's arguments, sorted by their kind. `named` has them all."""

    inputs: Inputs
    labelling: Labelling  # of None where the schema has none
    options: Any
    named: Mapping[str, Any]


class Loss:
    """One loss on tensors. A subclass names its arguments, and says how its plans are checked and run.

    The forward operator returns the loss and the bytes that the backward one needs. The backward operator takes
    `upstream`, `saved` and any of the forward one's arguments, and returns the inputs' gradients in order.
    """

    inputs: ClassVar[tuple[str, ...]]  # their names
    options: ClassVar[Any]  # a NamedTuple, whose fields are named as in the schemas
    forward_schema: ClassVar[str]
    backward_schema: ClassVar[str]
    inputs_kept: ClassVar[int]  # how many of the first inputs the backward pass reads
    reads_labels_again: ClassVar = False  # in the backward pass, from the caller's own tensors

    def checked(self, inputs: Inputs, labelling: Labelling, options: Any) -> tuple[Any, Any]:
        """Returns a call, which holds no input, and the views of the inputs that its forward pass reads."""
        raise NotImplementedError

    def checked_for_operator(self, arguments: Arguments) -> tuple[Any, Any]:
        """Returns what `checked` does, for a call whose results must have exactly the shapes of `outputs`."""
        return self.checked(arguments.inputs, arguments.labelling, arguments.options)

    def outputs(self, arguments: Arguments) -> dict[str, Output]:
        """Returns the shapes of `result` and of any `saved`, from the arguments' shapes alone."""
        raise NotImplementedError

    def gradients(self, call: Any, inputs: Inputs, saved: Any, upstream: Tensor, wanted: Sequence[bool] | None) -> list:
        """Returns the inputs' gradients. `wanted` is None in the operator, which needs them all, and dense."""
        raise NotImplementedError

    def gradient_shapes(self, arguments: Arguments) -> list[Sequence[int]]:
        """Returns the shapes of the backward operator's results."""
        return [each.shape for each in arguments.inputs]

    def __init__(self) -> None:
        name = self.forward_schema.partition("(")[0]
        self._forward_names = operators.argument_names(self.forward_schema)
        self._backward_names = operators.argument_names(self.backward_schema)
        self._shared_names = [each for each in self._backward_names if each not in ("upstream", "saved")]
        gradient = operators.Gradient(self._setup_context, self._differentiate)
        self._forward = operators.define(self.forward_schema, self._run_forward, self._forward_shapes, gradient)
        self._backward = operators.define(
            self.backward_schema, self._run_backward, self._backward_shapes, operators.no_second_derivative(name)
        )

    def loss(self, inputs: Inputs, labelling: Labelling, options: Any) -> Tensor:
        """Computes the loss, directly if it can, and else by the forward operator."""
        if not gate.is_direct(*inputs):
            result, _ = self.by_operator(inputs, labelling, options, operators.saves(*inputs))
            return result
        checked = self.checked(inputs, labelling, options)
        if torch.is_grad_enabled():
            for each in inputs:
                if each is not None and each.requires_grad:
                    return _apply_directly(self, checked, *inputs)
        call, views = checked
        result, _ = call.loss(views, saves=False)
        return result

    def by_operator(self, inputs: Inputs, labelling: Labelling, options: Any, saves: bool) -> tuple[Tensor, Tensor]:
        """Calls the forward operator, and returns the loss and the saved bytes."""
        named = self.named(inputs, labelling, options)
        named["save"] = saves
        return self._forward(*[named[name] for name in self._forward_names])

    def gradients_by_operator(self, named: Mapping[str, Any], saved: Tensor, upstream: Tensor) -> list[Tensor | None]:
        """Calls the backward operator, and returns a gradient or None for each input."""
        named = {**named, "saved": saved, "upstream": upstream}
        results = self._backward(*[named[name] for name in self._backward_names])
        gradients: list[Tensor | None] = [results] if isinstance(results, Tensor) else list(results)
        return gradients + [None] * (len(self.inputs) - len(gradients))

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
        results = call.loss(views, saves="saved" in self.outputs(arguments))
        return operators.or_empty(arguments.inputs[0], results)

    def _forward_shapes(self, *values: Any) -> tuple[Tensor, ...]:
        arguments = self.arguments(self._forward_names, values)
        results = operators.fakes(arguments.inputs[0], self.outputs(arguments))
        return operators.or_empty(arguments.inputs[0], (results["result"], results.get("saved")))

    def _run_backward(self, upstream: Tensor, saved: Tensor, *values: Any) -> Any:
        has_saved = saved.numel() > 0
        arguments = self.arguments(("save", *self._shared_names), (has_saved, *values))
        call, _ = self.checked_for_operator(arguments)
        outputs = self.outputs(arguments)
        like = arguments.inputs[0]
        kept = operators.fitting("saved", saved, outputs["saved"], like) if "saved" in outputs else None
        weights = operators.fitting("upstream", upstream, outputs["result"], like)
        return _one_or_several(self.gradients(call, arguments.inputs, kept, weights, wanted=None))

    def _backward_shapes(self, *values: Any) -> Any:
        arguments = self.arguments(self._backward_names, values)
        return _one_or_several([arguments.inputs[0].new_empty(shape) for shape in self.gradient_shapes(arguments)])

    def _setup_context(self, ctx: Context, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
        """Keeps the forward operator's saved bytes, and those of its arguments that the backward one takes."""
        named = dict(zip(self._forward_names, inputs, strict=True))
        ctx.given_inputs = [name for name in self.inputs if named[name] is not None]
        needed = {name: named[name] for name in self._shared_names}
        ctx.tensor_names = [name for name, value in needed.items() if isinstance(value, Tensor)]
        ctx.others = {name: value for name, value in needed.items() if name not in ctx.tensor_names}
        _, saved = output
        ctx.save_for_backward(saved, *[needed[name] for name in ctx.tensor_names])

    def _differentiate(self, ctx: Context, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """Returns a gradient or None for each argument of the forward operator."""
        saved, *tensors = ctx.saved_tensors
        named = ctx.others | dict(zip(ctx.tensor_names, tensors, strict=True))
        gradients = self.gradients_by_operator(named, saved, upstream)
        by_name = dict(zip(self.inputs, gradients, strict=True))
        names = self._forward_names[: len(ctx.needs_input_grad)]
        return tuple([by_name[name] if name in ctx.given_inputs else None for name in names])


def _one_or_several(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class _Direct(torch.autograd.Function):
    """Autograd's node for a direct call."""

    @staticmethod
    def forward(ctx: Context, loss: Loss, checked: tuple[Any, Any], *inputs: Tensor | None) -> Tensor:
        call, views = checked
        result, saved = call.loss(views, saves=True)
        ctx.loss_and_call = loss, call
        kept = inputs[: loss.inputs_kept]
        labels: Sequence[Tensor] = ()
        if loss.reads_labels_again and call.batch.held:
            labels = operators.watched(call.batch.held.values())
        ctx.save_for_backward(saved, *kept, *labels)
        return result

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        loss, call = ctx.loss_and_call
        wanted = ctx.needs_input_grad[2:]  # `loss` and `checked` come first, and their gradients are None
        saved, *inputs = ctx.saved_tensors[: 1 + loss.inputs_kept]
        if not torch.is_grad_enabled() and gate.is_direct(upstream, saved, *inputs):
            return None, None, *loss.gradients(call, inputs, saved, upstream, wanted)

        # This pass is watched, or is to be differentiated, so it takes the operator.
        inputs += [None] * (len(loss.inputs) - len(inputs))
        named = loss.named(inputs, call.batch.labelling(call.device), call.options)
        named["max_target_length"] = call.batch.job["width"]  # so that the operator expects these saved bytes
        (saved,) = operators.or_empty(upstream, [saved])
        gradients = loss.gradients_by_operator(named, saved, upstream)
        return None, None, *[each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)]


_apply_directly = internals.plain_apply(_Direct)
