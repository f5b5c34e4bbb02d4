"""One layer as ONNX's standard LSTM or GRU nodes, for both of torch.onnx.export's ways of recording a model.

Runtimes pass over what they lack without a word: OpenVINO a node's peepholes, and with a dynamic number of steps its
lengths. The nodes are therefore written so that such a runtime is either right or refuses them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctckit.frontends.torch.gate import Context
from ctckit.frontends.torch.operators import as_tensor
from ctckit.frontends.torch.sequence import move
from ctckit.rnn.layer import (
    GRU,
    HARD_SIGMOID,
    LINEAR,
    LSTM,
    RELU,
    SIGMOID,
    TANH,
    Activations,
    Bounds,
    Cell,
    Inputs,
    Settings,
    Weights,
)
from ctckit.sequence.modes import LAST, MASK, REVERSE, Move


class _Function(NamedTuple):
    """An activation as ONNX names it, with the parameters that it takes."""

    name: str
    alpha: float | None = None
    beta: float | None = None


_FUNCTIONS = {
    SIGMOID: _Function("Sigmoid"),
    TANH: _Function("Tanh"),
    RELU: _Function("Relu"),
    LINEAR: _Function("Affine", 1.0, 0.0),
    HARD_SIGMOID: _Function("HardSigmoid", 0.2, 0.5),
}
# The same functions by names that OpenVINO refuses, for a node whose peepholes it would drop.
_BESIDE_PEEPHOLES = _FUNCTIONS | {TANH: _Function("ScaledTanh", 1.0, 1.0), RELU: _Function("LeakyRelu", 0.0)}
_NO_CLIP = 1e30  # it changes no value, but OpenVINO runs a node that has a clip in a way that keeps to the lengths
# ONNX's gates among torch's: input, output, forget and candidate; update, reset and candidate.
_GATE_ORDERS = {LSTM: (0, 3, 1, 2), GRU: (1, 0, 2)}
_PEEPHOLE_ORDER = 0, 2, 1
# Which of a node's results are wanted.
_ALL_RESULTS = slice(None)
_OUTPUT = slice(0, 1)
_FINAL_CELL = slice(2, 3)
Attributes = dict[str, Any]  # numbers, texts, and lists of either
_ATTRIBUTE_KINDS = {str: "s", int: "i", float: "f"}


def run_layer(inputs: Inputs, bounds: Bounds, settings: Settings) -> tuple[Any, ...]:
    """Returns the output, the final h, and c or None."""
    if bounds.resets is not None:
        raise NotImplementedError("ONNX's recurrent layers have no resets, so this call cannot be exported")
    lengths = as_tensor("lengths", bounds.lengths)
    if lengths is None:
        output, hidden, *cell = _node(inputs, settings, _ALL_RESULTS)
        return _side_by_side(output), hidden, (cell[0] if cell else None)
    lengths = lengths.to(inputs.x.device, torch.int32).reshape(-1)
    outputs = []
    hiddens = []
    for direction, weights in enumerate(inputs.directions()):
        output, hidden = _as_forward_node(inputs, direction, weights, lengths, settings)
        outputs.append(output)
        hiddens.append(hidden)
    final_hidden = _kept_if_empty(inputs.initial_hidden, torch.stack(hiddens), lengths)
    final_cell = None
    if settings.cell.two_states:
        # c is not in the output, so it takes a node with lengths. The exporter drops that unless c is used.
        (final_cell,) = _node(inputs, settings, _FINAL_CELL, lengths)
        final_cell = _kept_if_empty(inputs.initial_cell, final_cell, lengths)
    return torch.cat(outputs, 2), final_hidden, final_cell


def _as_forward_node(
    inputs: Inputs, direction: int, weights: Weights[Tensor], lengths: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Returns one direction's output and final h. A forward node meets the padding last, so it needs no lengths."""

    def moved(values: Tensor, mode: int) -> Tensor:
        return move(values, lengths, Move(mode, value=0, batch_first=False))

    def of_direction(state: Tensor | None) -> Tensor | None:
        return None if state is None else state[direction : direction + 1]

    is_reversed = direction == 1 or settings.reverse
    x = moved(inputs.x, REVERSE) if is_reversed else inputs.x
    h = of_direction(inputs.initial_hidden)
    c = of_direction(inputs.initial_cell)
    forwards = Inputs(
        x, h, c, weights.input, weights.hidden, weights.input_bias, weights.hidden_bias, weights.peepholes
    )
    (output,) = _node(forwards, settings._replace(reverse=False), _OUTPUT)
    output = moved(_side_by_side(output), MASK)
    in_order = moved(output, REVERSE) if is_reversed else output
    return in_order, moved(output, LAST)


def _kept_if_empty(initial: Tensor | None, final: Tensor, lengths: Tensor) -> Tensor:
    """Gives a sequence of length 0 its initial state, in place of zeros."""
    return final if initial is None else torch.where(lengths[:, None] == 0, initial, final)


def _side_by_side(output: Tensor) -> Tensor:
    """Turns a node's (T, D, B, H) into (T, B, D * H)."""
    return output.transpose(1, 2).flatten(2)


def _node(inputs: Inputs, settings: Settings, wanted: slice, lengths: Tensor | None = None) -> Sequence[Tensor]:
    """Records one node, and returns those that are wanted of its output, its final h, and an LSTM's final c."""
    x = inputs.x
    weights = inputs.directions()
    cell = settings.cell
    order = _GATE_ORDERS[cell]

    def stacked(name: str, order: Sequence[int]) -> Any:
        """Returns one kind of parameter of all directions, with its gates in ONNX's order, or None."""
        parts = [getattr(direction, name) for direction in weights]
        return None if parts[0] is None else torch.stack([_reordered(part, order) for part in parts])

    biases = [stacked("input_bias", order), stacked("hidden_bias", order)]
    biases = [bias for bias in biases if bias is not None]
    peepholes = stacked("peepholes", _PEEPHOLE_ORDER)
    input_weights = stacked("input", order)
    hidden_weights = stacked("hidden", order)
    joined_biases = torch.cat(biases, 1) if biases else None
    operands = [x, input_weights, hidden_weights, joined_biases, lengths, inputs.initial_hidden]
    if cell.two_states:
        operands.append(inputs.initial_cell)
    if cell.peephole_rows:
        operands.append(None if peepholes is None else peepholes.flatten(1))

    units = int(weights[0].hidden.shape[-1])
    attributes = _attributes(units, len(weights), settings, has_peepholes=peepholes is not None)
    if lengths is not None:
        attributes["clip"] = _NO_CLIP
    if torch.jit.is_tracing():
        results = _Traced.apply(cell, attributes, wanted, *operands)
        return [results] if isinstance(results, Tensor) else results
    shapes = _result_shapes(cell, x, hidden_weights)
    dtypes = [x.dtype] * len(shapes)
    results = torch.onnx.ops.symbolic_multi_out(cell.name.upper(), operands, attributes, dtypes=dtypes, shapes=shapes)
    return results[wanted]


def _reordered(blocks: Tensor, order: Sequence[int]) -> Tensor:
    """Returns the gates' equal blocks of rows in another order."""
    size = int(blocks.shape[0]) // len(order)
    return torch.cat([blocks[index * size : (index + 1) * size] for index in order])


def _attributes(units: int, directions: int, settings: Settings, has_peepholes: bool) -> Attributes:
    activations = settings.activations
    if activations.output_gate != activations.gate:
        raise ValueError("ONNX's LSTM has one activation for all three gates, so output_gate_activation must match")
    direction = "bidirectional"
    if directions == 1:
        direction = "reverse" if settings.reverse else "forward"
    attributes: Attributes = {"hidden_size": units, "direction": direction}
    if settings.cell == GRU:
        attributes["linear_before_reset"] = 1  # torch's form: the reset gate acts after W_hh
    if activations != Activations() or has_peepholes:
        names = _BESIDE_PEEPHOLES if has_peepholes else _FUNCTIONS
        functions = [names[activations.gate], names[activations.candidate], names[activations.state]] * directions
        attributes["activations"] = [function.name for function in functions]
        for parameter in ("alpha", "beta"):
            values = [getattr(each, parameter) for each in functions if getattr(each, parameter) is not None]
            if values:
                attributes[f"activation_{parameter}"] = values
    return attributes


def _result_shapes(cell: Cell, x: Tensor, hidden_weights: Tensor) -> list[list[int]]:
    state = [hidden_weights.shape[0], x.shape[1], hidden_weights.shape[2]]  # (D, B, H)
    output = [x.shape[0], *state]
    return [output, state, state] if cell.two_states else [output, state]


def _one_or_all(results: Sequence[Any]) -> Any:
    """Unwraps a single result, since the tracing exporter fails on a tuple that nothing uses."""
    return results[0] if len(results) == 1 else tuple(results)


class _Traced(torch.autograd.Function):
    """Records a node for `dynamo=False`, which runs the model but keeps only the shapes of what `forward` returns."""

    @staticmethod
    def forward(ctx: Context, cell: Cell, attributes: Attributes, wanted: slice, *inputs: Tensor) -> Any:
        x, _input_weights, hidden_weights, *_ = inputs
        results = [x.new_zeros(shape) for shape in _result_shapes(cell, x, hidden_weights)]
        return _one_or_all(results[wanted])

    @staticmethod
    def symbolic(graph: Any, cell: Cell, attributes: Attributes, wanted: slice, *inputs: torch.Value | None) -> Any:
        def absent() -> torch.Value:
            constant = graph.op("prim::Constant")
            constant.setType(torch.OptionalType.ofTensor())
            return constant

        typed = {}  # this exporter reads an attribute's type from the end of its name
        for name, value in attributes.items():
            element = value[0] if isinstance(value, list) else value
            typed[f"{name}_{_ATTRIBUTE_KINDS[type(element)]}"] = value
        operands = [absent() if value is None else value for value in inputs]
        results = graph.op(cell.name.upper(), *operands, outputs=3 if cell.two_states else 2, **typed)
        return _one_or_all(results[wanted])
