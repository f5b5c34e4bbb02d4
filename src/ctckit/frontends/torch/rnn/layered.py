"""A stack as one plain layer after another, which is all that the operators and ONNX know."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ctckit.frontends.torch.operators import as_tensor
from ctckit.rnn.layer import DIRECTION_PREFIXES, Bounds, Form, Inputs, Settings
from ctckit.runtime.arrays import Integers

RunLayer = Callable[[Inputs, Bounds, Settings], Sequence[Tensor]]


def run(run_layer: RunLayer, tensors: Sequence[Any], bounds: Bounds, form: Form) -> Sequence[Any]:
    """Runs a stack with one call of `run_layer` for each layer. Returns the output, the final h, and c or None."""
    x, initial_hidden, initial_cell, *parameters = tensors
    if form.one_step:
        x, initial_hidden, initial_cell = [
            None if each is None else each[None] for each in (x, initial_hidden, initial_cell)
        ]
    names = form.names
    layers = len(parameters) // len(names)
    hiddens = []
    cells = []
    for layer in range(layers):
        h = initial_hidden
        c = initial_cell
        if layers > 1:
            rows = slice(layer * form.directions, (layer + 1) * form.directions)
            h = None if h is None else h[rows]
            c = None if c is None else c[rows]
        first = layer * len(names)
        named = {name: parameters[first + index] for index, name in enumerate(names)}
        projections = [named.pop(name) for name in names if name.endswith("projection")]
        inputs = Inputs(x, h, c, **named)
        if projections:
            x, h, c = _run_projected(run_layer, inputs, projections, bounds, form.settings)
        else:
            x, h, c = run_layer(inputs, bounds, form.settings)
        hiddens.append(h)
        cells.append(c)

    if form.one_step:
        return x[0], h[0], (None if c is None else c[0])
    if layers == 1:
        return x, h, c
    return x, torch.cat(hiddens), (None if c is None else torch.cat(cells))


def _length_column(x: Tensor, lengths: Integers) -> Tensor:
    """Returns each sequence's length, as `(B, 1)` beside x."""
    tensor = as_tensor("lengths", lengths)
    if tensor is None:
        tensor = torch.full((x.shape[1],), x.shape[0], device=x.device)
    return tensor.to(x.device).reshape(-1, 1)


def _step_numbers(x: Tensor) -> Tensor:
    """Returns 0, 1, 2 and so on, as `(T, 1, 1)` beside x."""
    return torch.arange(x.shape[0], device=x.device)[:, None, None]


def _run_projected(
    run_layer: RunLayer, inputs: Inputs, projections: list[Tensor], bounds: Bounds, settings: Settings
) -> Sequence[Tensor]:
    """Runs a layer that projects its h, as a plain layer and then one large product."""
    x = inputs.x
    projections = [projection.to(x.dtype) for projection in projections]
    output, h, c = run_layer(_folded(inputs, projections, bounds, settings), bounds, settings)

    by_direction = zip(output.chunk(len(projections), 2), projections, strict=True)
    output = torch.cat([functional.linear(part, projection) for part, projection in by_direction], 2)
    if bounds.lengths is not None:  # so that the gradient of the padding, which may be NaN, goes nowhere
        in_use = _step_numbers(x) < _length_column(x, bounds.lengths)
        output = output.where(in_use, 0)
    h = h @ torch.stack(projections).transpose(1, 2)
    if inputs.initial_hidden is not None:
        is_empty = _length_column(x, bounds.lengths) == 0
        h = torch.where(is_empty, inputs.initial_hidden.to(h.dtype), h)
    return output.to(c.dtype), h.to(c.dtype), c


def _folded(inputs: Inputs, projections: list[Tensor], bounds: Bounds, settings: Settings) -> Inputs:
    """Returns the inputs of a plain layer, whose recurrent weights have the projections multiplied in.

    No unprojected state gives h_0, so that enters as extra columns of x at each direction's first step.
    """
    x = inputs.x
    directions = inputs.directions()
    folded = inputs._asdict()
    for direction, weights in enumerate(directions):
        prefix = DIRECTION_PREFIXES[direction]
        product = weights.hidden.to(x.dtype) @ projections[direction]
        folded[f"{prefix}hidden_weights"] = product.to(weights.input.dtype)
        if inputs.initial_hidden is None:
            continue
        takes_h_0 = _where_h_0_enters(x, bounds, backwards=direction == 1 or settings.reverse)
        h_0 = inputs.initial_hidden[direction].to(x.dtype)
        x = torch.cat([x, torch.where(takes_h_0, h_0, 0)], 2)
        blocks = [weights.input]
        for other in range(len(directions)):
            blocks.append(weights.hidden if other == direction else torch.zeros_like(weights.hidden))
        folded[f"{prefix}input_weights"] = torch.cat(blocks, 1)

    folded["x"] = x
    folded["initial_hidden"] = None
    if inputs.initial_cell is not None:
        folded["initial_hidden"] = torch.zeros_like(inputs.initial_cell, dtype=x.dtype)
    return Inputs(**folded)


def _where_h_0_enters(x: Tensor, bounds: Bounds, backwards: bool) -> Tensor:
    """Says for each step of each sequence whether a direction starts there from its initial state."""
    if backwards:
        return _step_numbers(x) == _length_column(x, bounds.lengths) - 1
    is_first = _step_numbers(x) == 0
    return is_first if bounds.resets is None else is_first & ~bounds.resets[:, :, None]
