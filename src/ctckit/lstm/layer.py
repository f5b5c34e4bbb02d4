"""What the LSTM's launchers are given."""

from typing import Any, Generic, NamedTuple, TypeVar

from ctckit.runtime.arrays import Device, View, address_of

ACTIVATIONS = ("sigmoid", "tanh", "relu", "linear", "hard_sigmoid")  # cell.cuh numbers them alike
SIGMOID, TANH, RELU, LINEAR, HARD_SIGMOID = range(5)
SUMS = 7  # rows of H that backward adds up for each sequence: the four biases, then the three peepholes
_WEIGHT_FIELDS = [
    direction + name
    for direction in ("", "second_")
    for name in ("input_weights", "hidden_weights", "input_bias", "hidden_bias", "peepholes")
]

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
    """A checked call. Every view is dense, and of `x`'s dtype but for the cell states, which are never half."""

    device: Device
    x: View  # (T, B, I)
    weights: list[Weights[View]]
    initial_hidden: View | None  # (D, B, H)
    initial_cell: View | None
    lengths: Any  # as `checks.sequence_lengths` returns them
    activations: Activations
    reverse: bool  # of a layer with one direction; the second of two always runs backwards
    allow_tf32: bool

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """T, B, I, H and D."""
        steps, sequences, inputs = self.x.shape
        return steps, sequences, inputs, self.weights[0].hidden.shape[1], len(self.weights)

    def job(self) -> dict[str, int]:
        """The fields that every kernel's job shares."""
        job = {
            "steps": self.x.shape[0],
            "sequences": self.x.shape[1],
            "reverse": self.reverse,
            "initial_hidden": address_of(self.initial_hidden),
            "initial_cell": address_of(self.initial_cell),
        }
        job.update(zip(_WEIGHT_FIELDS, map(address_of, (*self.weights[0], *self.weights[-1])), strict=True))
        return job


class Outputs(NamedTuple):
    """A layer's results, or the gradients that arrive for them, of which the last two may be absent."""

    output: View  # (T, B, D * H)
    hidden: View | None  # (D, B, H)
    cell: View | None

    def job(self, prefix: str = "") -> dict[str, int]:
        names = "output", "final_hidden", "final_cell"
        return {prefix + name: address_of(view) for name, view in zip(names, self, strict=True)}


class Gradients(NamedTuple):
    x: View | None
    input_weights: View | None  # (D, 4H, I); absent, with the next, when the weights are frozen
    hidden_weights: View | None  # (D, 4H, H)
    sums: View  # (B, D, SUMS * H), never half
    initial_hidden: View | None
    initial_cell: View | None

    def job(self) -> dict[str, int]:
        names = "dx", "d_input_weights", "d_hidden_weights", "sums", "d_initial_hidden", "d_initial_cell"
        return dict(zip(names, map(address_of, self), strict=True))
