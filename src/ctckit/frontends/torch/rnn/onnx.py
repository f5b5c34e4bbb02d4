"""One layer as ONNX's standard LSTM node, for both of torch.onnx.export's ways of recording a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctckit.frontends.torch.gate import Context
from ctckit.rnn.layer import HARD_SIGMOID, LINEAR, RELU, SIGMOID, TANH, Activations, Inputs, Settings

# ONNX's name, and its alpha and beta if it takes them.
_FUNCTIONS: dict[int, tuple[str, tuple[float, float] | None]] = {
    SIGMOID: ("Sigmoid", None),
    TANH: ("Tanh", None),
    RELU: ("Relu", None),
    LINEAR: ("Affine", (1.0, 0.0)),
    HARD_SIGMOID: ("HardSigmoid", (0.2, 0.5)),
}
_GATE_ORDER = 0, 3, 1, 2  # ONNX's input, output, forget and candidate, among torch's
_PEEPHOLE_ORDER = 0, 2, 1
Attributes = dict[str, Any]  # numbers, texts, and lists of either
_ATTRIBUTE_KINDS = {str: "s", int: "i", float: "f"}


def run_layer(given: Inputs, lengths: Tensor | None, settings: Settings) -> tuple[Tensor, ...]:
    x, weights, (h_0, c_0) = given.x, given.directions(), given[1:3]

    def stacked(name: str, order: Sequence[int]) -> Tensor | None:
        parts = [getattr(direction, name) for direction in weights]
        return None if parts[0] is None else torch.stack([_reordered(part, order) for part in parts])

    biases = [bias for name in ("input_bias", "hidden_bias") if (bias := stacked(name, _GATE_ORDER)) is not None]
    peepholes = stacked("peepholes", _PEEPHOLE_ORDER)
    if lengths is not None:
        lengths = lengths.to(x.device, torch.int32).reshape(-1)
    inputs: list[Any] = [
        x,
        stacked("input", _GATE_ORDER),
        stacked("hidden", _GATE_ORDER),
        torch.cat(biases, 1) if biases else None,
        lengths,
        h_0,
        c_0,
        None if peepholes is None else peepholes.flatten(1),
    ]
    attributes = _attributes(int(weights[0].hidden.shape[-1]), len(weights), settings.activations, settings.reverse)
    if torch.jit.is_tracing():
        output, h, c = _Traced.apply(attributes, *inputs)
    else:
        shapes = _shapes(x, inputs[2])
        output, h, c = torch.onnx.ops.symbolic_multi_out(
            "LSTM", inputs, attributes, dtypes=[x.dtype] * 3, shapes=shapes
        )
    if h_0 is not None and lengths is not None:  # ONNX Runtime gives zeros for length 0
        empty = lengths[:, None] == 0
        h, c = torch.where(empty, h_0, h), torch.where(empty, c_0, c)
    return output.transpose(1, 2).flatten(2), h, c


def _reordered(blocks: Tensor, order: Sequence[int]) -> Tensor:
    size = int(blocks.shape[0]) // len(order)
    return torch.cat([blocks[index * size : (index + 1) * size] for index in order])


def _attributes(units: int, directions: int, activations: Activations, reverse: bool) -> Attributes:
    if activations.output_gate != activations.gate:
        raise ValueError("ONNX's LSTM has one activation for all three gates, so output_gate_activation must match")
    direction = "bidirectional" if directions == 2 else "reverse" if reverse else "forward"
    attributes: Attributes = {"hidden_size": units, "direction": direction}
    if activations != Activations():
        functions = [_FUNCTIONS[kind] for kind in activations[:3]] * directions
        attributes["activations"] = [name for name, _ in functions]
        if pairs := [pair for _, pair in functions if pair]:
            attributes["activation_alpha"], attributes["activation_beta"] = map(list, zip(*pairs, strict=True))
    return attributes


def _shapes(x: Tensor, hidden_weights: Tensor) -> list[list[int]]:
    state = [hidden_weights.shape[0], x.shape[1], hidden_weights.shape[2]]
    return [[x.shape[0], *state], state, state]


class _Traced(torch.autograd.Function):
    """For `dynamo=False`, which runs the model on real tensors but keeps only the shapes of what this returns."""

    @staticmethod
    def forward(ctx: Context, attributes: Attributes, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(inputs[0].new_zeros(shape) for shape in _shapes(inputs[0], inputs[2]))

    @staticmethod
    def symbolic(graph: Any, attributes: Attributes, *inputs: torch.Value | None) -> torch.Value:
        def absent() -> torch.Value:
            constant = graph.op("prim::Constant")
            constant.setType(torch._C.OptionalType.ofTensor())
            return constant

        typed = {
            f"{name}_{_ATTRIBUTE_KINDS[type(value[0] if isinstance(value, list) else value)]}": value
            for name, value in attributes.items()
        }
        return graph.op("LSTM", *[absent() if value is None else value for value in inputs], outputs=3, **typed)
