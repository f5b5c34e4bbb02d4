"""What the LSTM's launchers are given."""

from typing import Any, Generic, NamedTuple, TypeVar

from ctckit.runtime.arrays import Device

ACTIVATIONS = ("sigmoid", "tanh", "relu", "linear", "hard_sigmoid")  # activation.cuh numbers them alike
SIGMOID, TANH, RELU, LINEAR, HARD_SIGMOID, CLAMPED_SIGMOID = range(6)  # the last is Paddle's: x is held to -40..13
SUMS = 7  # rows of H that backward adds up for each sequence: the four biases, then the three peepholes
VECTORS = 11  # rows of H that become of them: the biases twice over, then the peepholes
_WEIGHTS = "input_weights", "hidden_weights", "input_bias", "hidden_bias", "peepholes"
INPUTS = "x", "initial_hidden", "initial_cell", *_WEIGHTS, *(f"second_{name}" for name in _WEIGHTS)
UNPROJECTED = {"projected": 0, "d_projected": 0}

T = TypeVar("T")


class Activations(NamedTuple):
    gate: int = SIGMOID
    candidate: int = TANH
    state: int = TANH
    output_gate: int = SIGMOID


class Weights(NamedTuple, Generic[T]):
    """One direction's parameters, in torch's shapes and its gate order: input, forget, candidate, output."""

    input: T
    hidden: T
    input_bias: T | None
    hidden_bias: T | None
    peepholes: T | None


class Layer(NamedTuple):
    """A checked call. Each pass also gets the addresses of dense buffers, by these names; 0 stands for absent.

    Both passes:  `x` (T, B, I); `initial_hidden` and `initial_cell` (D, B, H); each direction's `Weights`, as in
                  `INPUTS`; `output` (T, B, D * H); `saved`, the launcher's own bytes, absent for inference.
    Forward:      `final_hidden` and `final_cell` (D, B, H).
    Backward:     `d_output`, `d_final_hidden` and `d_final_cell` in; `dx`, `d_initial_hidden`, `d_initial_cell`,
                  `d_input_weights` (D, 4H, I), `d_hidden_weights` (D, 4H, H) and `d_vectors` out. The last holds,
                  for each direction, the gradients of the two biases and the peepholes.

    A layer of one direction may have I = 0 and take `projected` (T, B, 4H), the input's share of the gates, in
    place of `x` and the input weights. Backward then writes `d_projected`.

    All are of `dtype`, except that the initial cell state and its gradient are never halves.
    """

    device: Device
    dtype: str
    sizes: tuple[int, int, int, int, int]  # T, B, I, H and D
    lengths: Any  # as `checks.sequence_lengths` returns them
    activations: Activations
    reverse: bool  # of a layer with one direction; the second of two always runs backwards
    allow_tf32: bool


def launcher(on_gpu: bool) -> Any:
    if on_gpu:
        import ctckit.lstm.cuda as cuda

        return cuda
    import ctckit.lstm.cpu as cpu

    return cpu
