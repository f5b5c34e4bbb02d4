"""One layer as ONNX's standard LSTM or GRU node, for both of torch.onnx.export's ways of recording a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctckit.frontends.torch.gate import Context
from ctckit.rnn.layer import GRU, HARD_SIGMOID, LINEAR, LSTM, RELU, SIGMOID, TANH, Activations, Cell, Inputs, Settings

# ONNX's name, and its alpha and beta if it takes them.
_FUNCTIONS: dict[int, tuple[str, tuple[float, float] | None]] = {
    SIGMOID: ("Sigmoid", None),
    TANH: ("Tanh", None),
    RELU: ("Relu", None),
    LINEAR: ("Affine", (1.0, 0.0)),
    HARD_SIGMOID: ("HardSigmoid", (0.2, 0.5)),
}
# ONNX's gates among torch's: input, output, forget and candidate; update, reset and candidate.
_GATE_ORDERS = {LSTM: (0, 3, 1, 2), GRU: (1, 0, 2)}
_PEEPHOLE_ORDER = 0, 2, 1
Attributes = dict[str, Any]  # numbers, texts, and lists of either
_ATTRIBUTE_KINDS = {str: "s", int: "i", float: "f"}


def run_layer(given: Inputs, lengths: Tensor | None, settings: Settings) -> tuple[Any, ...]:
    x, weights, cell = given.x, given.directions(), settings.cell
    initial, order = given[1 : 2 + cell.two_states], _GATE_ORDERS[cell]

    def stacked(name: str, order: Sequence[int]) -> Tensor | None:
        parts = [getattr(direction, name) for direction in weights]
        return None if parts[0] is None else torch.stack([_reordered(part, order) for part in parts])

    biases = [bias for name in ("input_bias", "hidden_bias") if (bias := stacked(name, order)) is not None]
    peepholes = stacked("peepholes", _PEEPHOLE_ORDER)
    if lengths is not None:
        lengths = lengths.to(x.device, torch.int32).reshape(-1)
    inputs: list[Any] = [
        x,
        stacked("input", order),
        stacked("hidden", order),
        torch.cat(biases, 1) if biases else None,
        lengths,
        *initial,
        *[None if peepholes is None else peepholes.flatten(1)] * bool(cell.peephole_rows),
    ]
    attributes = _attributes(int(weights[0].hidden.shape[-1]), len(weights), settings)
    if torch.jit.is_tracing():
        output, *final = _Traced.apply(cell, attributes, *inputs)
    else:
        shapes = _shapes(cell, x, inputs[2])
        output, *final = torch.onnx.ops.symbolic_multi_out(
            cell.name.upper(), inputs, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
    if initial[0] is not None and lengths is not None:  # ONNX Runtime gives zeros for length 0
        final = [torch.where(lengths[:, None] == 0, *pair) for pair in zip(initial, final, strict=True)]
    return output.transpose(1, 2).flatten(2), final[0], final[1] if cell.two_states else None


def _reordered(blocks: Tensor, order: Sequence[int]) -> Tensor:
    size = int(blocks.shape[0]) // len(order)
    return torch.cat([blocks[index * size : (index + 1) * size] for index in order])


def _attributes(units: int, directions: int, settings: Settings) -> Attributes:
    activations, reverse = settings.activations, settings.reverse
    if activations.output_gate != activations.gate:
        raise ValueError("ONNX's LSTM has one activation for all three gates, so output_gate_activation must match")
    direction = "bidirectional" if directions == 2 else "reverse" if reverse else "forward"
    attributes: Attributes = {"hidden_size": units, "direction": direction}
    if settings.cell == GRU:
        attributes["linear_before_reset"] = 1  # torch's form: the reset gate acts after W_hh
    if activations != Activations():
        functions = [_FUNCTIONS[kind] for kind in activations[:3]] * directions
        attributes["activations"] = [name for name, _ in functions]
        if pairs := [pair for _, pair in functions if pair]:
            attributes["activation_alpha"], attributes["activation_beta"] = map(list, zip(*pairs, strict=True))
    return attributes


def _shapes(cell: Cell, x: Tensor, hidden_weights: Tensor) -> list[list[int]]:
    state = [hidden_weights.shape[0], x.shape[1], hidden_weights.shape[2]]
    return [[x.shape[0], *state], *[state] * (1 + cell.two_states)]


class _Traced(torch.autograd.Function):
    """For `dynamo=False`, which runs the model on real tensors but keeps only the shapes of what this returns."""

    @staticmethod
    def forward(ctx: Context, cell: Cell, attributes: Attributes, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(inputs[0].new_zeros(shape) for shape in _shapes(cell, inputs[0], inputs[2]))

    @staticmethod
    def symbolic(graph: Any, cell: Cell, attributes: Attributes, *inputs: torch.Value | None) -> torch.Value:
        def absent() -> torch.Value:
            constant = graph.op("prim::Constant")
            constant.setType(torch._C.OptionalType.ofTensor())
            return constant

        typed = {
            f"{name}_{_ATTRIBUTE_KINDS[type(value[0] if isinstance(value, list) else value)]}": value
            for name, value in attributes.items()
        }
        given = [absent() if value is None else value for value in inputs]
        return graph.op(cell.name.upper(), *given, outputs=2 + cell.two_states, **typed)
