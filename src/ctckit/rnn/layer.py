"""How a layer and its arrays are described, to its launchers and by the front ends."""

import math
from typing import Generic, NamedTuple, TypeVar

from ctckit.runtime.arrays import Array
from ctckit.runtime.checks import check_floats

ACTIVATIONS = ("sigmoid", "tanh", "relu", "linear", "hard_sigmoid")  # activation.cuh numbers them alike
SIGMOID, TANH, RELU, LINEAR, HARD_SIGMOID, CLAMPED_SIGMOID = range(6)  # the last is Paddle's: x is held to -40..13
SUMMED_ROWS = 7  # of H, that the backward pass adds up for each sequence: the four biases, then the three peepholes
DIRECTION_PREFIXES = "", "second_"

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


class Inputs(NamedTuple):
    """x is (T, B, I), and the states (D, B, H). Each direction's `Weights` follow."""

    x: Array
    initial_hidden: Array
    initial_cell: Array
    input_weights: Array
    hidden_weights: Array
    input_bias: Array = None
    hidden_bias: Array = None
    peepholes: Array = None
    second_input_weights: Array = None
    second_hidden_weights: Array = None
    second_input_bias: Array = None
    second_hidden_bias: Array = None
    second_peepholes: Array = None

    def directions(self) -> list[Weights[Array]]:
        return (
            [Weights(*self[3:8])] if self.second_hidden_weights is None else [Weights(*self[3:8]), Weights(*self[8:])]
        )


class Settings(NamedTuple):
    activations: Activations
    reverse: bool  # of a layer with one direction; the second of two always runs backwards
    allow_tf32: bool | None = None  # None leaves it to the framework's own setting


class Wanted(NamedTuple):
    """Which gradients."""

    x: bool
    parameters: bool
    state: bool


class Layer(NamedTuple):
    """All that a plan depends on."""

    dtype: str
    inputs: int
    width: int  # of x. One direction with no inputs may take x as (T, B, 4H), its own share of the gates.
    units: int
    directions: int
    peepholes: bool
    settings: Settings

    @staticmethod
    def of(inputs: Inputs, dtype: str, settings: Settings) -> "Layer":
        """Checks every shape: a parameter can be replaced by any other, and a traced layer be given any input."""
        check_floats("input", dtype)
        first, *second = directions = inputs.directions()
        if inputs.x.ndim != 3:
            raise ValueError(f"the LSTM's input must have 3 axes, but is shaped {tuple(inputs.x.shape)}")
        (_, sequences, width), units = inputs.x.shape, first.hidden.shape[-1]
        size = 0 if not second and first.input.shape[-1] == 0 and width == 4 * units else width
        shapes = (4 * units, size), (4 * units, units), (4 * units,), (4 * units,), (3, units)
        for weights in directions:
            for name, array, shape in zip(Weights._fields, weights, shapes, strict=True):
                if array is not None and array.shape != shape:
                    raise ValueError(f"the LSTM's {name} weights must be shaped {shape}, not {tuple(array.shape)}")
        present = [[array is not None for array in weights] for weights in directions]
        if (first.input_bias is None) != (first.hidden_bias is None) or present[0] != present[-1]:
            raise ValueError("the LSTM must have both biases or neither, and the same parameters in both directions")
        for name, state in (("h_0", inputs.initial_hidden), ("c_0", inputs.initial_cell)):
            if state is not None and state.shape != (len(directions), sequences, units):
                raise ValueError(f"{name} must be shaped {len(directions), sequences, units}, not {tuple(state.shape)}")
        return Layer(dtype, size, width, units, len(directions), first.peepholes is not None, settings)

    @property
    def is_projected(self) -> bool:
        return self.width != self.inputs

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """Their shapes, in the order of their gradients in memory, which lets one product serve both directions."""
        gates, prefixes = 4 * self.units, DIRECTION_PREFIXES[: self.directions]
        matrices = {"input_weights": (gates, self.inputs), "hidden_weights": (gates, self.units)}
        vectors = {"input_bias": (gates,), "hidden_bias": (gates,), "peepholes": (3, self.units)}
        shapes: dict[str, tuple[int, ...]] = {each + name: matrices[name] for name in matrices for each in prefixes}
        return shapes | {each + name: vectors[name] for each in prefixes for name in vectors}

    def parameter_sizes(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self.parameters().items()}
