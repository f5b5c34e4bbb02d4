"""Recurrent layers for JAX, as functions of their weights. ctckit's other functions take JAX arrays as they are."""

from ctckit.frontends.jax.rnn import run_layer
from ctckit.rnn.layer import GRU, LSTM, Activations, Bounds, Settings, Weights
from ctckit.runtime.arrays import Array, Integers

__all__ = ["gru", "lstm"]


def lstm(
    x: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array = None,
    b_hh: Array = None,
    *,
    state: tuple[Array, Array] | None = None,
    lengths: Integers = None,
    resets: Array = None,
    reverse: bool = False,
    batch_first: bool = False,
    peepholes: Array = None,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    state_activation: str = "tanh",
    output_gate_activation: str | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Runs one LSTM layer. Returns `output, (h, c)`. Its options mean what they do for `nn.LSTM`.

    Weights with a leading axis of 2 are the two directions, which run at once. The states then have that axis too, and
    the output has both directions' units side by side.

    Args:
        x: `(T, B, I)`, or `(B, T, I)` with `batch_first`.
        w_ih: `(4 H, I)`, with the gates in torch's order: input, forget, candidate, output.
        w_hh: `(4 H, H)`.
        b_ih: `(4 H,)` or None, as is `b_hh`.
        state: The initial `(h, c)`, each `(B, H)`. None means zeros.
        resets: `(T, B)` booleans, or `(B, T)` with `batch_first`: where a new sequence begins.
        peepholes: `(3, H)`.
    """
    states = (None, None)
    if state is not None:
        is_pair = isinstance(state, tuple | list) and len(state) == 2
        if not is_pair or any(each is None for each in state):
            raise TypeError("state must be a pair of arrays, (h, c)")
        states = state
    activations = Activations.named(gate_activation, candidate_activation, state_activation, output_gate_activation)
    weights = Weights(w_ih, w_hh, b_ih, b_hh, peepholes)
    settings = Settings(activations, bool(reverse), cell=LSTM)
    output, h, c = run_layer(x, weights, states, Bounds(lengths, resets), bool(batch_first), settings)
    return output, (h, c)


def gru(
    x: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array = None,
    b_hh: Array = None,
    *,
    state: Array = None,
    lengths: Integers = None,
    resets: Array = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Array, Array]:
    """Runs one GRU layer, with torch's equations. Returns `output, h`.

    Arguments are `lstm`'s, but with three gates (reset, update, candidate), and `h` alone for the state.
    """
    settings = Settings(Activations(), bool(reverse), cell=GRU)
    weights = Weights(w_ih, w_hh, b_ih, b_hh, peepholes=None)
    output, h = run_layer(x, weights, (state, None), Bounds(lengths, resets), bool(batch_first), settings)
    return output, h
