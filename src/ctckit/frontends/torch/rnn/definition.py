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
    gate, candidate, state, output_gate = (_ACTIVATIONS[kind] for kind in settings.activations)
    z_input, z_forget, z_candidate, z_output = (z + hidden_z).chunk(4, -1)
    if peepholes is not None:
        z_input = z_input + peepholes[0] * c
        z_forget = z_forget + peepholes[1] * c
    c = gate(z_forget) * c + gate(z_input) * candidate(z_candidate)
    return output_gate(z_output if peepholes is None else z_output + peepholes[2] * c) * state(c), c


def _gru(z: Tensor, hidden_z: Tensor, c: Tensor, *_: object) -> tuple[Tensor, ...]:
    x_reset, x_update, x_candidate = z.chunk(3, -1)
    h_reset, h_update, h_candidate = hidden_z.chunk(3, -1)
    candidate = torch.tanh(x_candidate + torch.sigmoid(x_reset + h_reset) * h_candidate)
    return (candidate + torch.sigmoid(x_update + h_update) * (c - candidate),) * 2


_STEPS: dict[Cell, Callable[..., tuple[Tensor, ...]]] = {LSTM: _lstm, GRU: _gru}  # each returns h and c


def run_layer(inputs: Inputs, bounds: Bounds, settings: Settings) -> tuple[Any, ...]:
    """A length out of range makes its sequence NaN, as on the GPU."""
    lengths = as_tensor("lengths", bounds.lengths)
    resets = bounds.resets
    dtype = inputs.x.dtype
    steps, sequences, _ = inputs.x.shape
    inputs = Inputs(*[None if each is None else each.to(torch.promote_types(dtype, torch.float32)) for each in inputs])
    counts = (torch.tensor(steps) if lengths is None else lengths).to(inputs.x.device).reshape(-1, 1)
    in_use = torch.arange(steps, device=counts.device)[:, None, None] < counts
    x = inputs.x.where(in_use, 0)
    zeros = inputs.x.new_zeros(sequences, inputs.hidden_weights.shape[1])

    def one_direction(direction: int, weights: Weights[Tensor]) -> tuple[Tensor, ...]:
        h, c = (zeros if state is None else state[direction] for state in (inputs.initial_hidden, inputs.initial_cell))
        gates = x @ weights.input.T if x.shape[2] == weights.input.shape[1] else x
        gates = gates if weights.input_bias is None else gates + weights.input_bias
        c = c if settings.cell.two_states else h
        outputs = [zeros] * steps
        by_step = gates.unbind()
        backwards = bool(direction or settings.reverse)
        for step in reversed(range(steps)) if backwards else range(steps):
            if resets is not None and step + backwards < steps:
                is_fresh = resets[step + backwards, :, None] & in_use[step + backwards]
                h = h.where(~is_fresh, 0)
                c = c.where(~is_fresh, 0)
            hidden_z = functional.linear(h, weights.hidden, weights.hidden_bias)
            new_h, new_c = _STEPS[settings.cell](by_step[step], hidden_z, c, weights.peepholes, settings)
            h = new_h.where(in_use[step], h)
            c = new_c.where(in_use[step], c)
            outputs[step] = new_h.where(in_use[step], 0)
        return torch.stack([zeros, *outputs])[1:], h, c

    with torch.autocast(x.device.type if not x.is_meta else "cpu", enabled=False):
        outputs, hiddens, cells = zip(*[one_direction(*each) for each in enumerate(inputs.directions())], strict=True)
    results = torch.cat(outputs, 2), torch.stack(hiddens), torch.stack(cells)
    output, h, c = (result.where((counts >= 0) & (counts <= steps), torch.nan).to(dtype) for result in results)
    return output, h, c if settings.cell.two_states else None
