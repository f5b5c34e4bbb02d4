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
    x, *states = tensors[:3]
    parameters = tensors[3:]
    names = form.names
    if form.one_step:
        x, *states = (None if each is None else each[None] for each in (x, *states))
    hiddens = []
    cells = []
    count = len(parameters) // len(names)
    for layer in range(count):
        rows = slice(layer * form.directions, (layer + 1) * form.directions)
        h, c = (state if state is None or count == 1 else state[rows] for state in states)
        named = {name: parameters[layer * len(names) + index] for index, name in enumerate(names)}
        projections = [named.pop(name) for name in names if name.endswith("projection")]
        inputs = Inputs(x, h, c, **named)
        if projections:
            x, h, c = _folded(run_layer, inputs, projections, bounds, form.settings)
        else:
            x, h, c = run_layer(inputs, bounds, form.settings)
        hiddens.append(h)
        cells.append(c)
    if form.one_step:
        return x[0], h[0], None if c is None else c[0]
    return (x, h, c) if count == 1 else (x, torch.cat(hiddens), None if c is None else torch.cat(cells))


def _counts(x: Tensor, lengths: Integers) -> Tensor:
    given = as_tensor("lengths", lengths)
    return (torch.full((x.shape[1],), x.shape[0], device=x.device) if given is None else given.to(x.device)).reshape(
        -1, 1
    )


def _folded(
    run_layer: RunLayer, inputs: Inputs, projections: list[Tensor], bounds: Bounds, settings: Settings
) -> Sequence[Tensor]:
    """Multiplies the projection into the recurrent weights, which leaves a plain layer and one large product."""
    x = inputs.x
    weights = inputs.directions()
    changes = {}
    lengths = bounds.lengths
    projections = [projection.to(x.dtype) for projection in projections]
    for direction, own in enumerate(weights):
        prefix = DIRECTION_PREFIXES[direction]
        changes[f"{prefix}hidden_weights"] = (own.hidden.to(x.dtype) @ projections[direction]).to(own.input.dtype)
        if inputs.initial_hidden is not None:
            # No unprojected state gives h_0, so it enters as extra inputs at each direction's first step.
            first = _counts(x, lengths) - 1 if direction or settings.reverse else 0
            is_first = torch.arange(x.shape[0], device=x.device)[:, None, None] == first
            if bounds.resets is not None and not (direction or settings.reverse):
                is_first = is_first & ~bounds.resets[:, :, None]
            x = torch.cat([x, torch.where(is_first, inputs.initial_hidden[direction].to(x.dtype), 0)], 2)
            extra = [
                own.hidden if other == direction else torch.zeros_like(own.hidden) for other in range(len(weights))
            ]
            changes[f"{prefix}input_weights"] = torch.cat([own.input, *extra], 1)
    zeros = None if inputs.initial_cell is None else torch.zeros_like(inputs.initial_cell, dtype=x.dtype)
    output, h, c = run_layer(Inputs(**inputs._asdict() | changes | {"x": x, "initial_hidden": zeros}), bounds, settings)
    halves = output.chunk(len(weights), 2)
    output = torch.cat([functional.linear(half, p) for half, p in zip(halves, projections, strict=True)], 2)
    if lengths is not None:  # so that the gradient of the padding, which may be NaN, goes nowhere
        output = output.where(torch.arange(x.shape[0], device=x.device)[:, None, None] < _counts(x, lengths), 0)
    h = h @ torch.stack(projections).transpose(1, 2)
    if inputs.initial_hidden is not None:
        h = torch.where(_counts(x, lengths) == 0, inputs.initial_hidden.to(h.dtype), h)
    return output.to(c.dtype), h.to(c.dtype), c
