"""Paddle's peephole LSTM of 2016: the fused step, the layer, and its weights. docs/from-paddle.md lists what differs.

Gates come as candidate, input, forget, output. The sigmoid's argument is held to -40..13.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ctckit.compat.common import beside, cast, flag, one_of, shaped
from ctckit.rnn import paddle_step, plan
from ctckit.rnn.layer import CLAMPED_SIGMOID, LINEAR, RELU, TANH, Activations, Bounds, Inputs, Settings
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers, is_tensor, real_dtype
from ctckit.runtime.extras import needs_extra
from ctckit.runtime.frontends import device_of, frontend_of

if TYPE_CHECKING:
    from ctckit.nn import LSTM

__all__ = ["LstmCompute", "LstmGrad", "LstmValue", "lstm_layer", "to_lstm"]

_MODES = {"sigmoid": CLAMPED_SIGMOID, "relu": RELU, "tanh": TANH, "linear": LINEAR, "": LINEAR}
_FIELDS = {"active_type": "active_node", "active_gate_type": "active_gate", "active_state_type": "active_state"}


@dataclass
class LstmValue:
    """`hl_lstm_value`. Forward replaces `gate_value` `[B, 4H]` by the activated gates, and writes the next three.

    Those are `[B, H]`, as is `prev_state_value`, for which None means 0. The three peepholes are `[H]`.
    """

    gate_value: Array
    state_value: Array
    state_active_value: Array
    output_value: Array
    check_ig: Array
    check_fg: Array
    check_og: Array
    prev_state_value: Array | None = None


@dataclass
class LstmGrad:
    """`hl_lstm_grad`. Backward overwrites `gate_grad` and `prev_state_grad`, and updates `state_grad` in place.

    It adds to the peepholes' gradients, summed over the rows, and passes over whatever is None.
    """

    gate_grad: Array
    state_grad: Array
    output_grad: Array
    prev_state_grad: Array | None = None
    check_ig_grad: Array | None = None
    check_fg_grad: Array | None = None
    check_og_grad: Array | None = None


class LstmCompute:
    """One elementwise step, in place. The caller has already added the bias and both products into the gates.

    Each activation is `"sigmoid"`, `"tanh"`, `"relu"` or `"linear"` (also spelled `""`).

    Example:
        >>> c, s, h, one = *np.zeros((3, 1)), np.ones(1)
        >>> LstmCompute().forward_one_sequence(LstmValue(np.array([1.0, 0, 0, 0]), c, s, h, one, one, one, one))
        >>> c.round(6).item(), h.round(6).item()
        (1.287829, 0.672919)
    """

    def __init__(self, active_node: str = "tanh", active_gate: str = "sigmoid", active_state: str = "tanh") -> None:
        _activations(active_node, active_gate, active_state)
        self.active_node = active_node
        self.active_gate = active_gate
        self.active_state = active_state

    @classmethod
    def from_config(cls, mapping: Mapping[str, object]) -> "LstmCompute":
        """Reads a layer's `active_type`, `active_gate_type` and `active_state_type`. Other fields are passed over."""
        if not isinstance(mapping, Mapping):
            raise TypeError(f"the configuration must be a mapping, not {type(mapping).__name__}")
        for key in mapping:
            if str(key).startswith("activ") and key not in _FIELDS:
                raise ValueError(f"the configuration has {key!r}; the activations' keys are {', '.join(_FIELDS)}")
        return cls(**{_FIELDS[key]: one_of(key, mapping[key], list(_MODES)) for key in _FIELDS if key in mapping})

    def forward_batch(self, value: LstmValue) -> None:
        self._run(value, None, one_row=False, backward=False)

    def backward_batch(self, value: LstmValue, grad: LstmGrad) -> None:
        """Runs the backward step. `value` must be as the forward step left it."""
        self._run(value, grad, one_row=False, backward=True)

    def forward_one_sequence(self, value: LstmValue) -> None:
        self._run(value, None, one_row=True, backward=False)

    def backward_one_sequence(self, value: LstmValue, grad: LstmGrad) -> None:
        self._run(value, grad, one_row=True, backward=True)

    def _run(self, value: LstmValue, grad: LstmGrad | None, one_row: bool, backward: bool) -> None:
        if not isinstance(value, LstmValue):
            raise TypeError(f"value must be an LstmValue, not {type(value).__name__}")
        if backward and not isinstance(grad, LstmGrad):
            raise TypeError(f"grad must be an LstmGrad, not {type(grad).__name__}")
        buffers = vars(value) | vars(grad) if backward else dict(vars(value))
        activations = _activations(self.active_node, self.active_gate, self.active_state)
        paddle_step.run(buffers, activations, one_row, backward)


def lstm_layer(
    input: Array,
    seq_starts: Integers,
    weight: Array,
    bias: Array,
    h0: Array | None = None,
    c0: Array | None = None,
    *,
    reversed: bool = False,
    active_node: str = "tanh",
    active_gate: str = "sigmoid",
    active_state: str = "tanh",
    allow_tf32: bool = False,
) -> tuple[Array, Array]:
    """Runs `lstmemory`, and returns h and c, each `[M, H]`, at the rows of their inputs.

    As in Paddle, only h has a gradient.

    Args:
        input: `[M, 4H]`, already projected, with the rows of all sequences end to end.
        seq_starts: `[N + 1]` offsets, from 0 to M.
        weight: `[H, 4H]`, which multiplies the previous h.
        bias: `[7H]`: the gates' four biases, then the input, forget and output peepholes. `[4H]` has no peepholes.
        h0: `[N, H]`; None means 0, as for `c0`.
        reversed: Walk each sequence from its last row to its first.
        allow_tf32: Let a GPU multiply float32 on its tensor cores, which is far quicker and keeps three digits.
    """
    activations = _activations(active_node, active_gate, active_state)
    x = shaped("input", input, "MG")
    weight, bias = _parameters(weight, bias)
    units = len(weight)
    starts = _starts(seq_starts, len(x))
    if x.shape[1] != 4 * units:
        raise ValueError(f"input must be shaped [M, {4 * units}], four times the weight's rows, not {list(x.shape)}")
    lengths = np.diff(starts)
    states = [None if state is None else shaped(name, state, "NH") for name, state in (("h0", h0), ("c0", c0))]
    home = device_of(x)
    dtype = device_of(x).dtype(x)
    checks.check_floats("input", dtype)
    for name, array in zip(("weight", "bias", "h0", "c0"), (weight, bias, *states), strict=True):
        if array is not None and device_of(array) is not home:
            raise TypeError(f"{name} must be the same kind of array as input, and on its device")
        if name in ("h0", "c0") and array is not None and tuple(array.shape) != (len(lengths), units):
            raise ValueError(f"{name} must be shaped [{len(lengths)}, {units}], not {list(array.shape)}")
    reverse = flag("reversed", reversed)
    if len(x) == 0:
        return x[:, :units] * 1, x[:, :units] * 1

    run = functools.partial(_run_layer, starts, Settings(activations, reverse, bool(allow_tf32)))
    given = x, weight, bias, *states
    frontend = frontend_of(x)
    hidden, cell = frontend.directly("lstm_layer", run, *given) if frontend else run(*given)
    return beside(x, cast(hidden, dtype)), beside(x, cast(cell, dtype))


def _run_layer(
    starts: np.ndarray, settings: Settings, x: Array, weight: Array, bias: Array, h0: Array, c0: Array
) -> tuple[Array, Array]:
    """Pads the sequences, runs them as a layer that has no input weights, and picks the rows in use."""
    device = device_of(x)
    lengths = np.diff(starts)
    units = len(weight)
    order = _torch_order(len(weight))
    working = device.dtype(x) if device.gpu is not None else real_dtype(device.dtype(x))

    def prepared(array: Array | None, kind: str = working) -> Array | None:
        return None if array is None else device.contiguous(cast(array, kind))

    sequences = np.repeat(np.arange(len(lengths)), lengths)
    steps = np.arange(len(x)) - starts[sequences]
    padded = device.empty((max(lengths), len(lengths), 4 * units), working)
    padded[steps, sequences] = prepared(x[:, order])
    h0, c0 = (None if state is None else state[None] for state in (h0, c0))
    peepholes = bias[4 * units :].reshape(3, units) if len(bias) > 4 * units else None
    no_weights = device.empty((4 * units, 0), working)
    no_bias = beside(x, np.zeros(4 * units))
    weights = map(prepared, (no_weights, weight.T[order], bias[order], no_bias, peepholes))
    arrays, form = Inputs(padded, prepared(h0), prepared(c0, real_dtype(working)), *weights).as_stack(settings)
    frontend = frontend_of(x)
    if frontend is not None:
        call, (output, _, final_cell, saved) = frontend.layer_on_gates(arrays, lengths, form)
    else:
        call = plan.Call(device, arrays, Bounds(lengths), form)
        output, _, final_cell, saved = call.forward([*map(device.address, arrays)], saves=True)
        saved = saved.view(working)
    # A step's c is the one that the next began with.
    following = steps + (-1 if settings.reverse else 1)
    is_last = (following < 0) | (following >= lengths[sequences])
    cells = cast(call.starting_cells(saved, np.where(is_last, steps, following), sequences), working)
    cells[np.flatnonzero(is_last)] = final_cell[0, sequences[is_last]]
    return output[steps, sequences], cells


def to_lstm(
    weight: Array,
    bias: Array,
    input_weight: Array | None = None,
    input_bias: Array | None = None,
    *,
    reversed: bool = False,
    active_node: str = "tanh",
    active_gate: str = "sigmoid",
    active_state: str = "tanh",
) -> "LSTM":
    """Returns a `ctckit.nn.LSTM` with a Paddle layer's `weight` and `bias`, in the weight's dtype and on its device.

    Paddle projects the input in the layer before. Pass that layer's `input_weight` `[I, 4H]` and `input_bias` `[4H]`
    to take it in; without them the module expects the projected input. Its sigmoid is not clamped, which changes a
    gate by at most 2.3e-6.
    """
    with needs_extra("torch", "to_lstm"):
        import torch

        from ctckit.nn import LSTM
    _activations(active_node, active_gate, active_state)
    weight, bias = (array if is_tensor(array) else torch.tensor(array) for array in _parameters(weight, bias))
    units = len(weight)
    order = _torch_order(len(weight))
    projection = torch.eye(4 * units) if input_weight is None else shaped("input_weight", input_weight, "IG")
    shift = torch.zeros(4 * units) if input_bias is None else beside(weight, input_bias).reshape(-1)
    if projection.shape[1] != 4 * units or len(shift) != 4 * units:
        raise ValueError(f"input_weight must be shaped [I, {4 * units}], and input_bias [{4 * units}]")
    lstm = LSTM(
        len(projection),
        units,
        device=weight.device,
        dtype=weight.dtype,
        peepholes=len(bias) > 4 * units,
        reverse=flag("reversed", reversed),
        gate_activation=active_gate or "linear",
        candidate_activation=active_node or "linear",
        state_activation=active_state or "linear",
    )
    parameters = {
        "weight_ih_l0": beside(weight, projection).T[order],
        "weight_hh_l0": weight.T[order],
        "bias_ih_l0": shift[order],
        "bias_hh_l0": bias[order],
    }
    if lstm.peepholes:
        parameters["weight_peephole_l0"] = bias[4 * units :].view(3, -1)
    lstm.load_state_dict(parameters)
    return lstm


def _activations(node: str, gate: str, state: str) -> Activations:
    """Returns our activations for Paddle's names."""
    of_gates = _MODES[one_of("active_gate", gate, list(_MODES))]
    of_candidate = _MODES[one_of("active_node", node, list(_MODES))]
    of_state = _MODES[one_of("active_state", state, list(_MODES))]
    return Activations(gate=of_gates, candidate=of_candidate, state=of_state, output_gate=of_gates)


def _torch_order(units: int) -> np.ndarray:
    """Returns Paddle's column for each of torch's."""
    return np.arange(4 * units).reshape(4, units)[[1, 2, 0, 3]].ravel()


def _parameters(weight: Array, bias: Array) -> tuple[Array, Array]:
    weight = shaped("weight", weight, "HG")
    units = len(weight)
    if units == 0 or weight.shape[1] != 4 * units:
        raise ValueError(f"weight must be shaped [H, 4H], not {list(weight.shape)}")
    is_a_row = getattr(bias, "ndim", 0) == 2 and len(bias) == 1  # as Paddle stores it
    bias = shaped("bias", bias[0] if is_a_row else bias, "G")
    if len(bias) not in (4 * units, 7 * units):
        raise ValueError(f"bias must have 7H = {7 * units} entries, or 4H with no peepholes, not {len(bias)}")
    return weight, bias


def _starts(seq_starts: Integers, rows: int) -> np.ndarray:
    starts = checks.whole_numbers("seq_starts", seq_starts)
    if starts.ndim != 1 or len(starts) == 0 or starts[0] != 0 or starts[-1] != rows or (np.diff(starts) < 0).any():
        raise ValueError(f"seq_starts must rise from 0 to the input's {rows} rows, but is {np.array2string(starts)}")
    return starts
