"""How a stack of layers and its arrays are described, to its launchers and by the front ends."""

import functools
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.checks import check_floats
from ctckit.runtime.sizes import round_up

ACTIVATIONS = ("sigmoid", "tanh", "relu", "linear", "hard_sigmoid")  # activation.cuh numbers them alike
SIGMOID, TANH, RELU, LINEAR, HARD_SIGMOID, CLAMPED_SIGMOID = range(6)  # the last is Paddle's: x is held to -40..13
SAVED_GATES = 4  # values that a unit keeps at each step for the backward pass, besides the old c
DIRECTION_PREFIXES = "", "second_"
KINDS = "input_weights", "hidden_weights", "input_bias", "hidden_bias", "peepholes", "projection"  # of parameters
MATRICES = "input_weights", "hidden_weights", "projection"
_HIDDEN_WEIGHTS = KINDS.index("hidden_weights")
_GRADIENT_ALIGNMENT = 64  # elements; cuBLAS is slow on matrices that start just anywhere

T = TypeVar("T")


class Cell(NamedTuple):
    """All that the recurrence knows of a kind of cell. Its arithmetic is in `cells/`, under its name."""

    name: str
    gates: int  # blocks of rows in each matrix of weights
    two_states: bool  # whether the caller sees c. If not, c is h itself, kept in full precision.
    two_dz: bool  # whether W_ih x and W_hh h are used apart, and so have biases and gradients of their own
    peephole_rows: int

    @property
    def summed_rows(self) -> int:
        """Counts the rows that the backward pass sums for each sequence: dz's for the biases, then the peepholes'."""
        dz_rows = 2 * self.gates if self.two_dz else self.gates
        return dz_rows + self.peephole_rows


LSTM = Cell("lstm", gates=4, two_states=True, two_dz=False, peephole_rows=3)
GRU = Cell("gru", gates=3, two_states=False, two_dz=True, peephole_rows=0)
CELLS = LSTM, GRU


class Activations(NamedTuple):
    """The numbers of an LSTM's activation functions."""

    gate: int = SIGMOID
    candidate: int = TANH
    state: int = TANH
    output_gate: int = SIGMOID

    @classmethod
    def named(cls, gate: str, candidate: str, state: str, output_gate: str | None) -> "Activations":
        """Checks and numbers the names that a user gave. The output gate's is by default the other gates'."""
        if output_gate is None:
            output_gate = gate
        names = gate, candidate, state, output_gate
        for role, name in zip(cls._fields, names, strict=True):
            if name not in ACTIVATIONS:
                raise ValueError(f"{role}_activation must be one of {', '.join(map(repr, ACTIVATIONS))}, not {name!r}")
        return cls(*map(ACTIVATIONS.index, names))


class Weights(NamedTuple, Generic[T]):
    """One direction's parameters, in torch's shapes and its order of gates."""

    input: T
    hidden: T
    input_bias: T | None
    hidden_bias: T | None
    peepholes: T | None
    projection: T | None = None


class Inputs(NamedTuple):
    """One layer with no projection. x is (T, B, I), the states (D, B, H). Each direction's `Weights` follow."""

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
        """Returns the parameters of each direction that the layer has."""
        first = Weights(self.input_weights, self.hidden_weights, self.input_bias, self.hidden_bias, self.peepholes)
        if self.second_hidden_weights is None:
            return [first]
        second = Weights(
            self.second_input_weights,
            self.second_hidden_weights,
            self.second_input_bias,
            self.second_hidden_bias,
            self.second_peepholes,
        )
        return [first, second]

    def as_stack(self, settings: "Settings") -> "tuple[list[Array], Form]":
        """Returns the layer as a stack of one: its arrays, and the `Form` that says how to read them."""
        directions = self.directions()
        in_first = [array is not None for array in directions[0]]
        in_last = [array is not None for array in directions[-1]]
        if (self.input_bias is None) != (self.hidden_bias is None) or in_first != in_last:
            raise ValueError("a layer must have both biases or neither, and the same parameters in both directions")
        kinds = tuple(kind for kind, is_there in zip(KINDS, in_first, strict=False) if is_there)
        parameters = [array for weights in directions for array in weights if array is not None]
        return [self.x, self.initial_hidden, self.initial_cell, *parameters], Form(kinds, len(directions), settings)


class Settings(NamedTuple):
    """All that decides what a layer computes, besides its arrays."""

    activations: Activations
    reverse: bool  # of a layer with one direction; the second of two always runs backwards
    allow_tf32: bool | None = None  # None leaves it to the framework's own setting
    cell: Cell = LSTM
    # A `Call` works these two out from its arrays.
    has_resets: bool = False
    has_half_matrices: bool = False  # on the CPU: they are bfloat16, and all else is float32


class Bounds(NamedTuple):
    """Where a batch's sequences end, and where new ones begin within its rows."""

    lengths: Integers = None
    resets: Array = None  # (T, B) booleans, dense and beside x


class Wanted(NamedTuple):
    """Which gradients a backward pass has to compute."""

    x: bool
    parameters: bool
    state: bool

    @classmethod
    def of(cls, needs: Sequence[bool]) -> "Wanted":
        """Works out which gradients are wanted, from whether each of a stack's arrays needs one."""
        x, initial_hidden, initial_cell, *parameters = needs
        return cls(x=x, parameters=any(parameters), state=initial_hidden or initial_cell)


class Form(NamedTuple):
    """How to read a stack's arrays: x, the initial h and c or None, then the parameters by layer, direction and kind.

    x is (T, B, I), and the states (L * D, B, H). With `one_step`, as for a cell, they lack their first axis.
    """

    kinds: tuple[str, ...]
    directions: int
    settings: Settings
    one_step: bool = False

    @property
    def names(self) -> list[str]:
        """Returns the names of one layer's parameters."""
        return [prefix + kind for prefix in DIRECTION_PREFIXES[: self.directions] for kind in self.kinds]


class Layer(NamedTuple):
    """The sizes and settings of one layer of a stack."""

    dtype: str
    inputs: int
    width: int  # of x. An LSTM of one direction and no inputs may take x as (T, B, 4H), its own share of the gates.
    units: int
    projection: int  # the size of h, if it is projected, and else 0
    directions: int
    peepholes: bool
    settings: Settings

    @property
    def takes_gates(self) -> bool:
        """Whether x is the input's share of the gates, already multiplied."""
        return self.width != self.inputs

    @property
    def hidden(self) -> int:
        """The size of h."""
        return self.projection or self.units

    @property
    def cell(self) -> Cell:
        return self.settings.cell

    @property
    def gates(self) -> int:
        """Counts the gates of one direction's units together."""
        return self.cell.gates * self.units

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of all parameters that the layer might have.

        They are in the order of their gradients in memory, which lets one product serve both directions.
        """
        gates = self.gates
        prefixes = DIRECTION_PREFIXES[: self.directions]
        matrices = {
            "input_weights": (gates, self.inputs),
            "hidden_weights": (gates, self.hidden),
            "projection": (self.projection, self.units),
        }
        vectors = {"input_bias": (gates,), "hidden_bias": (gates,), "peepholes": (self.cell.peephole_rows, self.units)}
        shapes: dict[str, tuple[int, ...]] = {}
        for kind in matrices:
            for prefix in prefixes:
                shapes[prefix + kind] = matrices[kind]
        for prefix in prefixes:
            for kind in vectors:
                shapes[prefix + kind] = vectors[kind]
        return shapes


class Stack:
    """Layers that each feed the next: all that a plan depends on. It is known by its identity."""

    def __init__(self, dtype: str, form: Form, width: int, *shapes: Sequence[int]) -> None:
        """Takes the width of x and the shapes of the parameters.

        It checks every shape: a parameter can be replaced by any other, and a traced layer be given any input.
        """
        check_floats("input", dtype)
        self.dtype = dtype
        self.form = form
        self.layers: list[Layer] = []
        self.gradient_size = 0
        self.gradient_offsets = list[dict[str, int]]()
        self.gradient_views = list[tuple]()  # for each parameter its shape, strides and offset

        names = form.names
        projection, units = _projection_and_units(form, shapes)
        peepholes = "peepholes" in form.kinds
        may_take_gates = form.settings.cell == LSTM and form.directions == 1
        for first in range(0, len(shapes), len(names)):
            layer_shapes = dict(zip(names, shapes[first:], strict=False))
            takes_gates = may_take_gates and layer_shapes["input_weights"][-1] == 0 and width == 4 * units
            inputs = 0 if takes_gates else width
            layer = Layer(dtype, inputs, width, units, projection, form.directions, peepholes, form.settings)
            self._add_layer(layer, layer_shapes)
            width = form.directions * layer.hidden

        self.fields = ["x", "initial_hidden", "initial_cell"]
        self.fields += [f"{index}.{name}" for index in range(len(self.layers)) for name in names]

    def _add_layer(self, layer: Layer, shapes: dict[str, Sequence[int]]) -> None:
        """Checks the shapes of a layer's parameters, and places their gradients after those of the earlier layers."""
        wanted = layer.parameters()
        offsets = {}
        end = round_up(self.gradient_size, _GRADIENT_ALIGNMENT)
        for name, shape in wanted.items():
            offsets[name] = end
            end = end + math.prod(shape)
        for name, actual in shapes.items():
            shape = wanted[name]
            if tuple(actual) != shape:
                kind = name.removeprefix(DIRECTION_PREFIXES[1]).removesuffix("_weights")
                cell = layer.cell.name.upper()
                raise ValueError(f"the {cell}'s {kind} weights must be shaped {shape}, not {tuple(actual)}")
            strides = (*shape[1:], 1)
            self.gradient_views.append((shape, strides, offsets[name]))
        self.layers.append(layer)
        self.gradient_offsets.append(offsets)
        self.gradient_size = end

    def __repr__(self) -> str:
        return f"Stack({self.form}, {self.layers})"

    @staticmethod
    def of(arrays: Sequence[Array], dtype: str, form: Form, cached: bool = True) -> "Stack":
        """Checks the arrays' shapes, and returns their stack. A compiler's symbolic sizes cannot be `cached`."""
        x, initial_hidden, initial_cell, *parameters = arrays
        shape = x.shape
        if len(shape) != (2 if form.one_step else 3):
            raise ValueError(f"a recurrent layer's input must have 3 axes, but is shaped {tuple(shape)}")
        make_stack = _known_stack if cached else Stack
        stack = make_stack(dtype, form, shape[-1], *[parameter.shape for parameter in parameters])
        if initial_cell is not None and not form.settings.cell.two_states:
            raise ValueError(f"a {form.settings.cell.name.upper()} has no c_0")
        leading = () if form.one_step else (len(stack.layers) * form.directions,)
        layer = stack.layers[0]
        for name, state, size in (("h_0", initial_hidden, layer.hidden), ("c_0", initial_cell, layer.units)):
            if state is not None and state.shape != (*leading, shape[-2], size):
                raise ValueError(f"{name} must be shaped {(*leading, shape[-2], size)}, not {tuple(state.shape)}")
        return stack


def _projection_and_units(form: Form, shapes: Sequence[Sequence[int]]) -> tuple[int, int]:
    """Reads those two sizes from the first layer's parameters. Every other shape follows from them."""
    if "projection" in form.kinds:
        projection, units = shapes[form.kinds.index("projection")]
    else:
        projection = 0
        units = shapes[_HIDDEN_WEIGHTS][-1]
    cell = form.settings.cell
    hidden_shape = tuple(shapes[_HIDDEN_WEIGHTS])
    if not projection and hidden_shape[0] != cell.gates * units:
        raise ValueError(
            f"the {cell.name.upper()}'s hidden weights must be shaped ({cell.gates} * H, H), not {hidden_shape}"
        )
    return projection, units


_known_stack = functools.lru_cache(maxsize=1024)(Stack)
