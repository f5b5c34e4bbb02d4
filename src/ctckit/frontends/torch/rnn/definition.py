"""A layer in torch's own operations, a step at a time. It is slow, and can be differentiated in every way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ctckit.frontends.torch.operators import as_tensor
from ctckit.rnn.layer import (
    CLAMPED_SIGMOID,
    GRU,
    HARD_SIGMOID,
    LINEAR,
    LSTM,
    RELU,
    SIGMOID,
    TANH,
    Bounds,
    Cell,
    Inputs,
    Settings,
    Weights,
)

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    SIGMOID: torch.sigmoid,
    TANH: torch.tanh,
    RELU: torch.relu,
    LINEAR: lambda x: x,
    HARD_SIGMOID: lambda x: (0.2 * x + 0.5).clamp(0, 1),
    CLAMPED_SIGMOID: lambda x: torch.sigmoid(x + (x.clamp(-40, 13) - x).detach()),  # Paddle's slope ignores the clamp
}


def _lstm(z: Tensor, hidden_z: Tensor, c: Tensor, peepholes: Tensor | None, settings: Settings) -> tuple[Tensor, ...]:
    """Returns an LSTM's next h and c, from the input's and the old h's shares of its gates."""
    gate, candidate, state, output_gate = (_ACTIVATIONS[kind] for kind in settings.activations)
    z_input, z_forget, z_candidate, z_output = (z + hidden_z).chunk(4, -1)
    if peepholes is not None:
        z_input = z_input + peepholes[0] * c
        z_forget = z_forget + peepholes[1] * c
    c = gate(z_forget) * c + gate(z_input) * candidate(z_candidate)
    if peepholes is not None:
        z_output = z_output + peepholes[2] * c
    return output_gate(z_output) * state(c), c


def _gru(z: Tensor, hidden_z: Tensor, c: Tensor, *_: object) -> tuple[Tensor, ...]:
    """Returns a GRU's next h and c, which are the same, from the input's and the old h's shares of its gates."""
    x_reset, x_update, x_candidate = z.chunk(3, -1)
    h_reset, h_update, h_candidate = hidden_z.chunk(3, -1)
    candidate = torch.tanh(x_candidate + torch.sigmoid(x_reset + h_reset) * h_candidate)
    h = candidate + torch.sigmoid(x_update + h_update) * (c - candidate)
    return h, h


_STEPS: dict[Cell, Callable[..., tuple[Tensor, ...]]] = {LSTM: _lstm, GRU: _gru}  # each returns h and c


def run_layer(inputs: Inputs, bounds: Bounds, settings: Settings) -> tuple[Any, ...]:
    """Returns the output, the final h, and c or None. A length out of range makes its sequence NaN, as on the GPU."""
    dtype = inputs.x.dtype
    device = inputs.x.device
    steps, _, _ = inputs.x.shape
    real = torch.promote_types(dtype, torch.float32)
    inputs = Inputs(*[None if each is None else each.to(real) for each in inputs])
    lengths = as_tensor("lengths", bounds.lengths)
    if lengths is None:
        lengths = torch.tensor(steps)
    lengths = lengths.to(device).reshape(-1, 1)
    in_use = torch.arange(steps, device=device)[:, None, None] < lengths
    inputs = inputs._replace(x=inputs.x.where(in_use, 0))

    with torch.autocast("cpu" if inputs.x.is_meta else device.type, enabled=False):
        by_direction = [
            _run_direction(inputs, direction, weights, in_use, bounds.resets, settings)
            for direction, weights in enumerate(inputs.directions())
        ]
    outputs, hiddens, cells = zip(*by_direction, strict=True)
    results = torch.cat(outputs, 2), torch.stack(hiddens), torch.stack(cells)
    is_valid = (lengths >= 0) & (lengths <= steps)
    output, h, c = [result.where(is_valid, torch.nan).to(dtype) for result in results]
    return output, h, (c if settings.cell.two_states else None)


def _run_direction(
    inputs: Inputs, direction: int, weights: Weights[Tensor], in_use: Tensor, resets: Tensor | None, settings: Settings
) -> tuple[Tensor, ...]:
    """Returns one direction's output, final h and final c. `in_use` says for each step which sequences have it."""
    x = inputs.x
    steps, sequences, width = x.shape
    zeros = x.new_zeros(sequences, inputs.hidden_weights.shape[1])
    h = zeros if inputs.initial_hidden is None else inputs.initial_hidden[direction]
    c = zeros if inputs.initial_cell is None else inputs.initial_cell[direction]
    if not settings.cell.two_states:
        c = h
    takes_gates = width != weights.input.shape[1]  # x is then the input's share of the gates already
    gates = x if takes_gates else x @ weights.input.T
    if weights.input_bias is not None:
        gates = gates + weights.input_bias
    gates_by_step = gates.unbind()

    outputs = [zeros] * steps
    backwards = direction == 1 or settings.reverse
    for step in reversed(range(steps)) if backwards else range(steps):
        # A reset is at a sequence's first step. Going backwards, the state starts anew once that is behind.
        reset_step = step + 1 if backwards else step
        if resets is not None and reset_step < steps:
            is_fresh = resets[reset_step, :, None] & in_use[reset_step]
            h = h.where(~is_fresh, 0)
            c = c.where(~is_fresh, 0)
        hidden_z = functional.linear(h, weights.hidden, weights.hidden_bias)
        new_h, new_c = _STEPS[settings.cell](gates_by_step[step], hidden_z, c, weights.peepholes, settings)
        h = new_h.where(in_use[step], h)
        c = new_c.where(in_use[step], c)
        outputs[step] = new_h.where(in_use[step], 0)
    output = torch.stack([zeros, *outputs])[1:]  # torch cannot stack an empty list, as it is with no steps
    return output, h, c
