"""The definitions of one direction of an LSTM and a GRU, and of their gradients: slow, obvious, float64."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.rnn.layer import Weights


class _Activation(NamedTuple):
    """An activation function and its derivative."""

    function: Callable
    derivative: Callable  # in terms of the function's output


_ACTIVATIONS = {
    "sigmoid": _Activation(lambda x: 0.5 + 0.5 * np.tanh(0.5 * x), lambda y: y * (1 - y)),
    "clamped_sigmoid": _Activation(lambda x: 1 / (1 + np.exp(-np.clip(x, -40, 13))), lambda y: y * (1 - y)),
    "tanh": _Activation(np.tanh, lambda y: 1 - y * y),
    "relu": _Activation(lambda x: np.maximum(x, 0), lambda y: 1.0 * (y > 0)),
    "linear": _Activation(lambda x: x, np.ones_like),
    "hard_sigmoid": _Activation(lambda x: np.clip(0.2 * x + 0.5, 0, 1), lambda y: 0.2 * ((y > 0) & (y < 1))),
}


def run(
    x: np.ndarray,
    weights: Weights[np.ndarray],
    h: np.ndarray,
    c: np.ndarray,
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh", "sigmoid"),
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Callable]:
    """Runs an LSTM forwards over one sequence `(T, I)`; reverse its steps to run it backwards.

    `activations` names those of the gates, the candidate, the state and the output gate. Returns the outputs,
    the final h and c, and a function from those three's gradients to the gradients of x, weights, h and c.
    """
    gate, candidate, state, output_gate = (_ACTIVATIONS[name].function for name in activations)
    d_gate, d_candidate, d_state, d_output_gate = (_ACTIVATIONS[name].derivative for name in activations)
    bias = sum(part for part in (weights.input_bias, weights.hidden_bias) if part is not None)
    peep_i, peep_f, peep_o = np.zeros((3, len(c))) if weights.peepholes is None else weights.peepholes
    projection = np.eye(len(c)) if weights.projection is None else weights.projection
    outputs = np.empty((len(x), len(h)))
    history = []
    for step, row in enumerate(x):
        z_i, z_f, z_g, z_o = np.split(weights.input @ row + weights.hidden @ h + bias, 4)
        i = gate(z_i + peep_i * c)
        f = gate(z_f + peep_f * c)
        g = candidate(z_g)
        new_c = f * c + i * g
        o = output_gate(z_o + peep_o * new_c)
        history.append((h, c, i, f, g, o, new_c))
        h = projection @ (o * state(new_c))
        c = new_c
        outputs[step] = h

    def gradients(d_outputs: np.ndarray, dh: np.ndarray, dc: np.ndarray) -> tuple:
        dx = np.zeros_like(x)
        d_input = np.zeros_like(weights.input)
        d_hidden = np.zeros_like(weights.hidden)
        d_bias = np.zeros(4 * len(dc))
        d_peepholes = np.zeros((3, len(dc)))
        d_projection = np.zeros_like(projection)
        for step in reversed(range(len(x))):
            old_h, old_c, i, f, g, o, new_c = history[step]
            d_projection += np.outer(dh + d_outputs[step], o * state(new_c))
            dh = (dh + d_outputs[step]) @ projection
            dz_o = dh * state(new_c) * d_output_gate(o)
            dc = dc + dh * o * d_state(state(new_c)) + dz_o * peep_o
            dz_i = dc * g * d_gate(i)
            dz_f = dc * old_c * d_gate(f)
            dz_g = dc * i * d_candidate(g)
            dz = np.concatenate([dz_i, dz_f, dz_g, dz_o])
            dx[step] = dz @ weights.input
            d_input += np.outer(dz, x[step])
            d_hidden += np.outer(dz, old_h)
            d_bias += dz
            d_peepholes += [dz_i * old_c, dz_f * old_c, dz_o * new_c]
            dh = dz @ weights.hidden
            dc = dc * f + dz_i * peep_i + dz_f * peep_f
        return dx, Weights(d_input, d_hidden, d_bias, d_bias, d_peepholes, d_projection), dh, dc

    return outputs, h, c, gradients


def run_gru(x: np.ndarray, weights: Weights[np.ndarray], h: np.ndarray) -> tuple[np.ndarray, np.ndarray, Callable]:
    """Runs a GRU as `run` does an LSTM, with no c. The gates are reset, update and candidate."""
    sigmoid, d_sigmoid = _ACTIVATIONS["sigmoid"]
    input_bias = 0 if weights.input_bias is None else weights.input_bias
    hidden_bias = 0 if weights.hidden_bias is None else weights.hidden_bias
    outputs = np.empty((len(x), len(h)))
    history = []
    for step, row in enumerate(x):
        x_r, x_u, x_n = np.split(weights.input @ row + input_bias, 3)
        h_r, h_u, h_n = np.split(weights.hidden @ h + hidden_bias, 3)
        r = sigmoid(x_r + h_r)
        u = sigmoid(x_u + h_u)
        n = np.tanh(x_n + r * h_n)
        history.append((h, r, u, n, h_n))
        h = (1 - u) * n + u * h
        outputs[step] = h

    def gradients(d_outputs: np.ndarray, dh: np.ndarray) -> tuple:
        dx = np.zeros_like(x)
        d_input = np.zeros_like(weights.input)
        d_hidden = np.zeros_like(weights.hidden)
        d_input_bias, d_hidden_bias = np.zeros((2, 3 * len(dh)))
        for step in reversed(range(len(x))):
            old_h, r, u, n, h_n = history[step]
            dh = dh + d_outputs[step]
            dz_n = dh * (1 - u) * (1 - n * n)
            dz_r = dz_n * h_n * d_sigmoid(r)
            dz_u = dh * (old_h - n) * d_sigmoid(u)
            dz = np.concatenate([dz_r, dz_u, dz_n])
            hidden_dz = np.concatenate([dz_r, dz_u, dz_n * r])
            dx[step] = dz @ weights.input
            d_input += np.outer(dz, x[step])
            d_hidden += np.outer(hidden_dz, old_h)
            d_input_bias += dz
            d_hidden_bias += hidden_dz
            dh = dh * u + hidden_dz @ weights.hidden
        return dx, Weights(d_input, d_hidden, d_input_bias, d_hidden_bias, None), dh

    return outputs, h, gradients
