"""What the recurrent modules share: torch's calling conventions, with lengths, over any kind of cell."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ctckit.frontends.torch.gate import dense, is_autocast_enabled, is_plain
from ctckit.frontends.torch.internals import in_forward_mode, is_watched
from ctckit.frontends.torch.rnn import run_stack
from ctckit.nn.compiling import allow_tracing, refuse_script
from ctckit.rnn.layer import ACTIVATIONS, Activations, Bounds, Cell, Form, Settings
from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.frontends import refuse_packed

States = Sequence[Any]  # h and c, each a tensor or None
# A cell's step on the CPU packs the weights: fewer rows do not repay that, and with more, torch's product is as good.
_OWN_BATCHES = range(8, 65)
_LEAST_OWN_UNITS = 256


def _layout(
    cell: Cell,
    layers: int,
    bidirectional: bool,
    bias: bool,
    peepholes: bool,
    projects: bool,
    reverse: bool,
    *activations: str,
) -> tuple[Form, list[str]]:
    """Returns a module's form, and its parameters' names in the form's order. A module of one step has 0 layers."""
    stems = {"input_weights": "weight_ih", "hidden_weights": "weight_hh"}  # torch's name for each kind
    if bias:
        stems["input_bias"] = "bias_ih"
        stems["hidden_bias"] = "bias_hh"
    if peepholes:
        stems["peepholes"] = "weight_peephole"
    if projects:
        stems["projection"] = "weight_hr"
    names = [stem + suffix for suffix in suffixes(layers, bidirectional) for stem in stems.values()]
    numbered = Activations(*[ACTIVATIONS.index(name) for name in activations])
    settings = Settings(numbered, reverse, cell=cell)
    directions = 2 if bidirectional else 1
    return Form(tuple(stems), directions, settings, one_step=layers == 0), names


_known_layout = functools.cache(_layout)


def suffixes(layers: int, bidirectional: bool) -> list[str]:
    """Returns how torch's names of parameters end, for each layer and direction. A module of one step has 0 layers."""
    if layers == 0:
        return [""]
    ends = ["", "_reverse"] if bidirectional else [""]
    return [f"_l{layer}{end}" for layer in range(layers) for end in ends]


class Recurrent(torch.nn.Module):
    """What we add to torch's modules. The defaults are on the class, so that `accelerate` need set nothing."""

    _cell: Cell
    hidden_size: int
    input_size: int
    bias: bool
    peepholes = False
    reverse = False
    gate_activation = "sigmoid"
    candidate_activation = "tanh"
    state_activation = "tanh"
    output_gate_activation: str | None = None
    __prepare_scriptable__ = refuse_script

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":  # torch's quantisers set this on every module, and then pass over types they do not know
            advice = "call ctckit.restore(model) first if it is to be quantised"
            warnings.warn(f"torch does not quantise ctckit's {type(self).__name__}; {advice}", stacklevel=2)
        super().__setattr__(name, value)

    def _extras(self) -> list[str]:
        """Returns the settings that torch's module lacks."""
        names = "peepholes", "gate_activation", "candidate_activation", "state_activation", "reverse"
        changed = [name for name in names if getattr(self, name) != getattr(Recurrent, name)]
        if self.output_gate_activation not in (None, self.gate_activation):
            changed.append("output_gate_activation")
        return [f"{name}={getattr(self, name)!r}" for name in changed]

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *self._extras()])

    def _form_and_parameters(self, layers: int, bidirectional: bool, projects: bool) -> tuple[Form, list[Any]]:
        """Returns the module as `run_stack` takes it."""
        gate = self.gate_activation
        activations = gate, self.candidate_activation, self.state_activation, self.output_gate_activation or gate
        layout = _layout if torch.compiler.is_dynamo_compiling() else _known_layout
        form, names = layout(
            self._cell, layers, bidirectional, self.bias, self.peepholes, projects, self.reverse, *activations
        )
        # A module finds a parameter only after the usual lookup has raised an exception, which takes microseconds.
        registered = getattr(self, "_parameters", {})
        replaced = self.__dict__
        parameters = []
        for name in names:
            if name in registered and name not in replaced:
                parameters.append(registered[name])
            else:
                parameters.append(getattr(self, name))
        return form, parameters

    def _checked_input(self, x: Tensor, weight: Tensor, ranks: tuple[int, int]) -> Tensor:
        """Returns `x` in the dtype that the layer will compute in."""
        if not isinstance(x, Tensor):
            refuse_packed("input", x)
            raise TypeError(f"input must be a torch tensor, not {type(x).__name__}")
        # In a trace sizes are tensors, and the operator checks them at every call.
        if dense("input", x).dim() not in ranks or (not torch.jit.is_tracing() and x.shape[-1] != self.input_size):
            raise ValueError(
                f"input must have {ranks[0]} or {ranks[1]} axes, the last of size {self.input_size}, "
                f"but is shaped {tuple(x.shape)}"
            )
        device = x.device
        if device != weight.device:
            raise ValueError(f"input is on {x.device}, but the weights are on {weight.device}")
        kind = "cuda" if x.is_cuda else device.type
        if is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
            return x.to(torch.get_autocast_dtype(kind))
        if x.dtype != weight.dtype or not x.is_floating_point():
            raise ValueError(f"input is {x.dtype}, but the weights are {weight.dtype}; both must be one float type")
        return x

    def _checked_states(self, hx: Any, leading: tuple[int, ...], h_size: int) -> States:
        """Returns torch's `hx` as h and c, either of which may be None. `leading` is all axes but their last."""
        if hx is None:
            return None, None
        if self._cell.two_states:
            is_pair = isinstance(hx, tuple | list) and len(hx) == 2
            if not (is_pair and isinstance(hx[0], Tensor) and isinstance(hx[1], Tensor)):
                raise TypeError("hx must be a pair of tensors, (h_0, c_0); pass lengths as lengths=")
            h, c = hx
        else:
            if not isinstance(hx, Tensor):
                raise TypeError("hx must be a tensor, h_0; pass lengths as lengths=")
            h = hx
            c = None
        if not torch.jit.is_tracing():
            _check_shape("h_0", h, (*leading, h_size))
            if c is not None:
                _check_shape("c_0", c, (*leading, self.hidden_size))
        return h, c


allow_tracing(Recurrent)


def _check_shape(name: str, state: Tensor, shape: tuple[int, ...]) -> None:
    if dense(name, state).shape != shape:
        raise ValueError(f"{name} must be shaped {shape}, not {tuple(state.shape)}")


def _indexed(tensors: States, index: object) -> States:
    """Returns each tensor at that index. None stays None."""
    return [None if each is None else each[index] for each in tensors]


def _in_order(states: States, order: Tensor | None) -> States:
    """Returns the states with their sequences in a PackedSequence's order, if it has one."""
    if order is None:
        return states
    return [None if state is None else state.index_select(1, order) for state in states]


def _checked_resets(resets: Array, x: Tensor, batch_first: bool) -> Tensor:
    """Checks the resets, and returns them as dense `(T, B)` booleans beside x."""
    resets = dense("resets", resets) if isinstance(resets, Tensor) else torch.tensor(resets, device="cpu")
    if not torch.jit.is_tracing() and resets.shape != x.shape[:-1]:
        raise ValueError(f"resets must be shaped {tuple(x.shape[:-1])}, as the input is, not {tuple(resets.shape)}")
    if resets.dtype != torch.bool and resets.numel():
        raise TypeError(f"resets must hold booleans, not {resets.dtype}; compare it with 0 first")
    resets = resets.to(x.device, torch.bool)
    if x.dim() == 2:
        resets = resets[:, None]
    elif batch_first:
        resets = resets.T
    return resets.contiguous()


class Layers(Recurrent):
    """What `LSTM` and `GRU` share: a stack of layers over whole sequences."""

    batch_first: bool
    bidirectional: bool
    dropout: float
    num_layers: int
    proj_size: int

    def _set_reverse(self, reverse: bool) -> None:
        if reverse and self.bidirectional:
            raise ValueError("reverse and bidirectional cannot both be set")
        self.reverse = bool(reverse)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each parameter where it is."""

    def _forward(
        self, input: Tensor | PackedSequence, hx: object, lengths: Integers, resets: Array
    ) -> tuple[Any, States]:
        """Runs any form of input that torch takes. Returns the output in the same form, and the final h and c."""
        form, parameters = self._form_and_parameters(self.num_layers, self.bidirectional, projects=self.proj_size > 0)
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("lengths cannot be given with a PackedSequence, which has its own")
            if resets is not None:
                raise ValueError("resets cannot be given with a PackedSequence; pass a padded input and lengths")
            return self._forward_packed(input, hx, form, parameters)
        x = self._checked_input(input, parameters[0], ranks=(2, 3))
        if resets is not None:
            resets = _checked_resets(resets, x, self.batch_first)
        bounds = Bounds(lengths, resets)
        if x.dim() == 2:  # one sequence, which runs as a batch of one
            states = [None if state is None else state[:, None] for state in self._initial_states(hx)]
            output, final_states = self._run(x[:, None], states, bounds, form, parameters)
            return output[:, 0], [None if state is None else state[:, 0] for state in final_states]
        if self.batch_first:
            x = x.transpose(0, 1)
        output, final_states = self._run(x, self._initial_states(hx, x.shape[1]), bounds, form, parameters)
        if self.batch_first:
            output = output.transpose(0, 1)
        return output, final_states

    def _forward_packed(
        self, packed: PackedSequence, hx: object, form: Form, parameters: list[Any]
    ) -> tuple[PackedSequence, States]:
        order = packed.sorted_indices
        inverse = packed.unsorted_indices
        x, lengths = pad_packed_sequence(PackedSequence(packed.data, packed.batch_sizes))
        x = self._checked_input(x, parameters[0], ranks=(2, 3))
        states = _in_order(self._initial_states(hx, x.shape[1]), order)
        output, final_states = self._run(x, states, Bounds(lengths), form, parameters)
        rows = pack_padded_sequence(output, lengths).data
        return PackedSequence(rows, packed.batch_sizes, order, inverse), _in_order(final_states, inverse)

    def _initial_states(self, hx: object, *batch: int) -> States:
        leading = self.num_layers * (2 if self.bidirectional else 1), *batch
        return self._checked_states(hx, leading, self.proj_size or self.hidden_size)

    def _run(
        self, x: Tensor, states: States, bounds: Bounds, form: Form, parameters: list[Any]
    ) -> tuple[Tensor, States]:
        """Runs `(T, B, I)` through all layers: in one call, or one at a time if dropout acts between them."""
        if not (self.training and self.dropout and self.num_layers > 1):
            output, h, c = run_stack([x, *states, *parameters], bounds, form)
            return output, (h, c)
        hiddens = []
        cells = []
        per_layer = len(form.names)
        for layer in range(self.num_layers):
            layer_states = _indexed(states, slice(layer * form.directions, (layer + 1) * form.directions))
            layer_parameters = parameters[layer * per_layer : (layer + 1) * per_layer]
            if layer > 0:
                x = functional.dropout(x, self.dropout)
            x, h, c = run_stack([x, *layer_states, *layer_parameters], bounds, form)
            hiddens.append(h)
            cells.append(c)
        return x, (torch.cat(hiddens), None if c is None else torch.cat(cells))


class OneStep(Recurrent):
    """What `LSTMCell` and `GRUCell` share: a single step."""

    def _by_torch(self, input: Tensor, hx: Any) -> Any:
        """Returns the new h and c from torch's own cell, or None if the step is ours.

        One step is mostly bound by the host, where torch's C++ beats our Python.
        """
        if type(input) is not Tensor or input.dim() != 2 or is_watched() or in_forward_mode():
            return None
        if not input.is_cuda and not self._torch_suits_the_cpu(input):
            return None
        two_states = self._cell.two_states
        named = getattr(self, "_parameters", {})
        activations = self.gate_activation, self.candidate_activation, self.state_activation
        if self.peepholes or self.output_gate_activation or activations != ("sigmoid", "tanh", "tanh"):
            return None
        try:
            if hx is None:
                zeros = input.new_zeros((input.shape[0], self.hidden_size))
                hx = (zeros, zeros) if two_states else zeros
            weights: Any = named["weight_ih"], named["weight_hh"], named["bias_ih"], named["bias_hh"]
            if not two_states:
                return torch.gru_cell(input, hx, *weights), None
            c = hx[1]
            # torch's products check that their operands have memory, but c enters none.
            return torch.lstm_cell(input, hx, *weights) if is_plain(c) else None
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError):
            return None  # a replaced weight, or a mistake that our own checks word better

    def _torch_suits_the_cpu(self, input: Tensor) -> bool:
        """Says whether torch should take this step on the CPU.

        It should not for halves, which it rounds after every operation, nor where our product is the quicker.
        """
        if not input.is_cpu or input.itemsize < 4 or torch.is_autocast_enabled("cpu"):
            return False
        return self.hidden_size < _LEAST_OWN_UNITS or input.shape[0] not in _OWN_BATCHES or torch.is_grad_enabled()

    def _forward(self, input: Tensor, hx: object) -> States:
        states = self._by_torch(input, hx)
        if states is not None:
            return states
        form, parameters = self._form_and_parameters(layers=0, bidirectional=False, projects=False)
        x = self._checked_input(input, parameters[0], ranks=(1, 2))
        tensors = [x, *self._checked_states(hx, x.shape[:-1], self.hidden_size)]
        if x.dim() == 2:
            h, _, c = run_stack(tensors + parameters, Bounds(), form)  # one step's output is its h
            return h, c
        batch_of_one = _indexed(tensors, None)
        h, _, c = run_stack([*batch_of_one, *parameters], Bounds(), form)
        return _indexed((h, c), 0)
