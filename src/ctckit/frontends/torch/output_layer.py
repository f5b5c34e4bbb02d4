"""The losses that hold their output layer, on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctckit.frontends.torch import gate, internals, loss, transducer
from ctckit.frontends.torch.devices import NAMES, device_of
from ctckit.frontends.torch.scaffold import LABELLING, Arguments, Inputs, Loss
from ctckit.lattice.targets import Labelling
from ctckit.loss import linear
from ctckit.loss.options import Options
from ctckit.output_layer.checks import check_types
from ctckit.output_layer.plan import Call
from ctckit.runtime.steps import Output
from ctckit.transducer import joint
from ctckit.transducer.joint import JointOptions

_SEED_RANGE = 2**31


class _WithLayer(Loss):
    """A loss that holds its output layer. Its inputs begin with the floats, which end with the weight and the bias."""

    floats: tuple[str, ...]  # their names
    call_class: Any

    def checked(self, inputs: Inputs, labelling: Labelling, options: Any) -> tuple[Any, Any]:
        first = inputs[0]
        allow_tf32 = first.is_cuda and first.dtype == torch.float32 and internals.allows_tf32("matmul")
        call = self.call_class(
            device_of(first), self.shapes(inputs), NAMES[first.dtype], labelling, options, allow_tf32
        )
        call.input_types = self._types(inputs)
        return call, self.views(call, inputs)

    def shapes(self, inputs: Inputs) -> list[Sequence[int]]:
        """Returns the shapes, and checks that the floats are alike."""
        floats = dict(zip(self.floats, inputs, strict=False))
        check_types({name: NAMES[each.dtype] for name, each in floats.items()})
        for name, each in floats.items():
            if each.device != inputs[0].device:
                raise ValueError(f"{name} is on {each.device}, but {self.floats[0]} is on {inputs[0].device}")
        return [each.shape for each in floats.values()]

    def views(self, call: Call, inputs: Inputs) -> list:
        """Returns views of the encoder's frames, the predictor's, the weight, the bias and the seed, or None."""
        raise NotImplementedError

    def gradients(self, call: Any, inputs: Inputs, saved: Any, upstream: Tensor, wanted: Sequence[bool] | None) -> list:
        if self._types(inputs) != call.input_types:
            raise RuntimeError("an input has another shape or type than in the forward pass")
        views = self.views(call, inputs)
        if wanted is None:
            return list(call.gradients(views, saved, upstream).values())
        *_, wants_weight, wants_bias = wanted[: len(self.floats)]
        of_weight = wants_weight or wants_bias
        gradients = list(call.gradients(views, saved, upstream, of_weight).values())
        return gradients + [None] * (len(inputs) - len(gradients))

    def gradient_shapes(self, arguments: Arguments) -> list[Sequence[int]]:
        return self.shapes(arguments.inputs)

    def _types(self, inputs: Inputs) -> list:
        return [(each.shape, each.dtype) for each in inputs if each is not None]


class _Joint(_WithLayer):
    """`joint_transducer_loss`, as the scaffold needs it described."""

    floats = "encoder", "predictor", "weight", "bias"
    inputs = *floats, "seed"
    inputs_kept = len(inputs)
    options = JointOptions
    call_class = joint.Call
    _arguments = "Tensor encoder, Tensor predictor, Tensor weight, Tensor bias, str activation"
    _arguments += f", {LABELLING}, {transducer.OPTIONS}, float dropout=0., Tensor? seed=None"
    forward_schema = f"joint_transducer_loss({_arguments}) -> (Tensor, Tensor)"
    backward_schema = f"joint_transducer_loss_backward(Tensor upstream, Tensor saved, {_arguments})"
    backward_schema += " -> (Tensor, Tensor, Tensor, Tensor)"

    def outputs(self, arguments: Arguments) -> dict[str, Output]:
        return joint.outputs(self.shapes(arguments.inputs), NAMES[arguments.inputs[0].dtype], arguments.options)

    def views(self, call: Call, inputs: Inputs) -> list:
        encoder, predictor, weight, bias, seed = inputs
        arrays = [_with_dense_rows(encoder), _with_dense_rows(predictor), weight.contiguous(), bias.contiguous()]
        if not call.layer.has_dropout:
            return [*map(call.device.view, arrays), None]
        if seed is None or (seed.shape, seed.dtype, seed.device) != ((2,), torch.int32, encoder.device):
            raise ValueError(f"dropout needs a seed of two int32 on {encoder.device}")
        return list(map(call.device.view, [*arrays, seed.contiguous()]))


class _LinearCtc(_WithLayer):
    """`linear_ctc_loss`, as the scaffold needs it described."""

    floats = inputs = "hidden", "weight", "bias"
    inputs_kept = len(inputs)
    options = Options
    call_class = linear.Call
    _arguments = f"Tensor hidden, Tensor weight, Tensor bias, {LABELLING}, {loss.OPTIONS}, float delay_penalty"
    forward_schema = f"linear_ctc_loss({_arguments}) -> (Tensor, Tensor)"
    backward_schema = (
        f"linear_ctc_loss_backward(Tensor upstream, Tensor saved, {_arguments}) -> (Tensor, Tensor, Tensor)"
    )

    def checked_for_operator(self, arguments: Arguments) -> tuple[Any, Any]:
        call, views = super().checked_for_operator(arguments)
        call.make_room_for(loss.widest_target(arguments))
        return call, views

    def outputs(self, arguments: Arguments) -> dict[str, Output]:
        shapes = self.shapes(arguments.inputs)
        dtype = NAMES[arguments.inputs[0].dtype]
        return linear.outputs(shapes, dtype, loss.widest_target(arguments), arguments.options)

    def views(self, call: Call, inputs: Inputs) -> list:
        hidden, weight, bias = inputs
        if hidden.dim() == 2:
            hidden = hidden[None]
        elif not call.options.batch_first:
            hidden = hidden.transpose(0, 1)
        view = call.device.view
        return [view(_with_dense_rows(hidden)), None, view(weight.contiguous()), view(bias.contiguous()), None]


_joint = _Joint()
_linear_ctc = _LinearCtc()


def joint_transducer_loss(floats: Sequence[Any], labelling: Labelling, options: JointOptions, key: Any) -> Tensor:
    if key is not None:
        raise TypeError("key is for JAX; with tensors, dropout draws from torch's generator")
    tensors = _prepared(_joint.floats, floats)
    seed = None
    if options.dropout > 0:
        seed = torch.randint(-_SEED_RANGE, _SEED_RANGE - 1, (2,), dtype=torch.int32, device=tensors[0].device)
    return _joint.loss((*tensors, seed), labelling, options)


def linear_ctc_loss(floats: Sequence[Any], labelling: Labelling, options: Options) -> Tensor:
    return _linear_ctc.loss(_prepared(_linear_ctc.floats, floats), labelling, options)


def _prepared(names: Sequence[str], floats: Sequence[Any]) -> list[Tensor]:
    """Returns the floats with zeros for a missing bias, and in the type that autocast would give a linear layer."""
    tensors = list(floats)
    weight, bias = tensors[-2:]
    if bias is None and isinstance(weight, Tensor):
        tensors[-1] = weight.new_zeros(weight.shape[:1])
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        gate.dense(name, tensor)
    kind = tensors[0].device.type
    if not gate.is_autocast_enabled(kind):
        return tensors
    narrow = torch.get_autocast_dtype(kind)
    return [each.to(narrow) if each.is_floating_point() and each.dtype != torch.float64 else each for each in tensors]


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
