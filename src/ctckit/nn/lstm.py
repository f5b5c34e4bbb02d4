"""LSTM modules with torch's parameters and calling conventions, plus peepholes, activations and lengths."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.types import Device

from ctckit.frontends.torch.gate import dense
from ctckit.frontends.torch.rnn import run_stack
from ctckit.nn.compiling import allow_tracing
from ctckit.rnn.layer import ACTIVATIONS, Activations, Form, Settings
from ctckit.runtime.arrays import Integers
from ctckit.runtime.frontends import refuse_packed

State = tuple[Tensor, Tensor]


def _layout(
    layers: int, bidirectional: bool, bias: bool, peepholes: bool, projects: bool, reverse: bool, *activations: str
) -> tuple[Form, list[str]]:
    """With the parameters' names, in the form's order. A cell has 0 layers."""
    stems = {"input_weights": "weight_ih", "hidden_weights": "weight_hh"}
    stems |= {"input_bias": "bias_ih", "hidden_bias": "bias_hh"} if bias else {}
    stems |= {"peepholes": "weight_peephole"} if peepholes else {}
    stems |= {"projection": "weight_hr"} if projects else {}
    settings = Settings(Activations(*[ACTIVATIONS.index(name) for name in activations]), reverse)
    names = [stem + suffix for suffix in _suffixes(layers, bidirectional) for stem in stems.values()]
    return Form(tuple(stems), 2 if bidirectional else 1, settings, layers == 0), names


_known_layout = functools.cache(_layout)


def _suffixes(layers: int, bidirectional: bool) -> list[str]:
    ends = ["", "_reverse"] if bidirectional else [""]
    return [f"_l{layer}{end}" for layer in range(layers) for end in ends] or [""]


class _Options(torch.nn.Module):
    """What we add to torch's modules. The defaults are on the class, so that `accelerate` need set nothing."""

    hidden_size: int
    input_size: int
    bias: bool
    peepholes = False
    reverse = False
    gate_activation = "sigmoid"
    candidate_activation = "tanh"
    state_activation = "tanh"
    output_gate_activation: str | None = None

    def _configure(self, peepholes: bool, suffixes: list[str], **activations: str | None) -> None:
        for name, value in activations.items():
            if value not in ACTIVATIONS and (name, value) != ("output_gate_activation", None):
                raise ValueError(f"{name} must be one of {', '.join(map(repr, ACTIVATIONS))}, not {value!r}")
            setattr(self, name, value)
        self.peepholes = bool(peepholes)
        for suffix in suffixes if peepholes else []:
            zeros = getattr(self, f"weight_hh{suffix}").new_zeros(3, self.hidden_size)
            self.register_parameter(f"weight_peephole{suffix}", torch.nn.Parameter(zeros))

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        for name, parameter in self.named_parameters():
            if name.startswith("weight_peephole"):
                torch.nn.init.zeros_(parameter)

    def _extras(self) -> list[str]:
        """The settings that torch's module lacks."""
        names = "peepholes", "gate_activation", "candidate_activation", "state_activation", "reverse"
        changed = [name for name in names if getattr(self, name) != getattr(_Options, name)]
        changed += ["output_gate_activation"] if self.output_gate_activation not in (None, self.gate_activation) else []
        return [f"{name}={getattr(self, name)!r}" for name in changed]

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *self._extras()])

    def _stack(self, layers: int, bidirectional: bool, projects: bool) -> tuple[Form, list[Tensor | None]]:
        gate = self.gate_activation
        activations = gate, self.candidate_activation, self.state_activation, self.output_gate_activation or gate
        layout = _layout if torch.compiler.is_dynamo_compiling() else _known_layout
        form, names = layout(layers, bidirectional, self.bias, self.peepholes, projects, self.reverse, *activations)
        # A module finds a parameter only after the usual lookup has raised an exception, which takes microseconds.
        own, replaced = self._parameters, self.__dict__
        return form, [own[name] if name in own and name not in replaced else getattr(self, name) for name in names]

    def _checked_input(self, x: Tensor, weight: Tensor, ranks: tuple[int, int]) -> Tensor:
        """`x` in the dtype that the layer will compute in."""
        if not isinstance(x, Tensor):
            refuse_packed("input", x)
            raise TypeError(f"input must be a torch tensor, not {type(x).__name__}")
        # In a trace sizes are tensors, and the operator checks them at every call.
        if dense("input", x).dim() not in ranks or (not torch.jit.is_tracing() and x.shape[-1] != self.input_size):
            raise ValueError(
                f"input must have {ranks[0]} or {ranks[1]} axes, the last of size {self.input_size}, "
                f"but is shaped {tuple(x.shape)}"
            )
        if (device := x.device) != weight.device:
            raise ValueError(f"input is on {x.device}, but the weights are on {weight.device}")
        kind = "cuda" if x.is_cuda else device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
            return x.to(torch.get_autocast_dtype(kind))
        if x.dtype != weight.dtype or not x.is_floating_point():
            raise ValueError(f"input is {x.dtype}, but the weights are {weight.dtype}; both must be one float type")
        return x


allow_tracing(_Options)


def _check_state(hx: object, hidden_shape: tuple[int, ...], cell_shape: tuple[int, ...]) -> None:
    if not (isinstance(hx, tuple | list) and len(hx) == 2 and isinstance(hx[0], Tensor) and isinstance(hx[1], Tensor)):
        raise TypeError("hx must be a pair of tensors, (h_0, c_0); pass lengths as lengths=")
    is_tracing = torch.jit.is_tracing()
    for name, state, shape in (("h_0", hx[0], hidden_shape), ("c_0", hx[1], cell_shape)):
        if not is_tracing and dense(name, state).shape != shape:
            raise ValueError(f"{name} must be shaped {shape}, not {tuple(state.shape)}")


class LSTM(_Options, torch.nn.LSTM):
    """`torch.nn.LSTM`, with its arguments and its state dict, on ctckit's kernels.

    Args:
        peepholes: Adds `weight_peephole_l{k}[_reverse]`, `(3, hidden_size)` for the input, forget and output
            gates, starting at 0. The output gate looks at the new cell state, the others at the old.
        reverse: Runs a one-directional LSTM from each sequence's last step to its first.
        gate_activation: `"sigmoid"`, `"tanh"`, `"relu"`, `"linear"` or `"hard_sigmoid"`, as are the next three.
        candidate_activation: Applied to the cell's input.
        state_activation: Applied to the cell state on its way out.
        output_gate_activation: None follows `gate_activation`.

    Example:
        >>> lstm = LSTM(4, 8, bidirectional=True, peepholes=True)
        >>> output, (h_n, c_n) = lstm(torch.randn(5, 2, 4), lengths=[5, 3])
        >>> output.shape, bool(output[3:, 1].any())
        (torch.Size([5, 2, 16]), False)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peepholes: bool = False,
        reverse: bool = False,
        gate_activation: str = "sigmoid",
        candidate_activation: str = "tanh",
        state_activation: str = "tanh",
        output_gate_activation: str | None = None,
    ) -> None:
        if reverse and bidirectional:
            raise ValueError("reverse and bidirectional cannot both be set")
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype
        )
        self.reverse = bool(reverse)
        self._configure(
            peepholes,
            _suffixes(num_layers, bidirectional),
            gate_activation=gate_activation,
            candidate_activation=candidate_activation,
            state_activation=state_activation,
            output_gate_activation=output_gate_activation,
        )

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each parameter where it is."""

    def forward(
        self, input: Tensor | PackedSequence, hx: State | None = None, lengths: Integers = None
    ) -> tuple[Any, State]:
        """Returns `output, (h_n, c_n)`, as torch does.

        `lengths` gives each sequence's steps in use, in any order, on any device. Past its length a sequence's
        input is ignored and its output is 0; its final states are those of its last real step.
        """
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("lengths cannot be given with a PackedSequence, which has its own")
            return self._forward_packed(input, hx)
        x = self._checked_input(input, self.weight_ih_l0, (2, 3))  # type: ignore[arg-type]
        if x.dim() == 2:
            self._check_initial_state(hx, ())
            output, (h, c) = self._run(x[:, None], hx and (hx[0][:, None], hx[1][:, None]), lengths)
            return output[:, 0], (h[:, 0], c[:, 0])
        x = x.transpose(0, 1) if self.batch_first else x
        self._check_initial_state(hx, (x.shape[1],))
        output, state = self._run(x, hx, lengths)
        return output.transpose(0, 1) if self.batch_first else output, state

    def _forward_packed(self, packed: PackedSequence, hx: State | None) -> tuple[PackedSequence, State]:
        order, inverse = packed.sorted_indices, packed.unsorted_indices
        x, lengths = pad_packed_sequence(PackedSequence(packed.data, packed.batch_sizes))
        x = self._checked_input(x, self.weight_ih_l0, (2, 3))  # type: ignore[arg-type]
        self._check_initial_state(hx, (x.shape[1],))
        output, state = self._run(x, hx and self.permute_hidden(hx, order), lengths)
        result = PackedSequence(pack_padded_sequence(output, lengths).data, packed.batch_sizes, order, inverse)
        return result, self.permute_hidden(state, inverse)

    def _check_initial_state(self, hx: State | None, batch: tuple[int, ...]) -> None:
        if hx is not None:
            leading = self.num_layers * (2 if self.bidirectional else 1), *batch
            _check_state(hx, (*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size))

    def _run(self, x: Tensor, hx: State | None, lengths: Integers) -> tuple[Tensor, State]:
        form, parameters = self._stack(self.num_layers, self.bidirectional, self.proj_size > 0)
        if not (self.training and self.dropout and self.num_layers > 1):
            output, h, c = run_stack([x, *(hx or (None, None)), *parameters], lengths, form)
            return output, (h, c)
        hiddens, cells, count = [], [], len(form.names)
        for layer in range(self.num_layers):
            rows = slice(layer * form.directions, (layer + 1) * form.directions)
            state = (None, None) if hx is None else (hx[0][rows], hx[1][rows])
            x = functional.dropout(x, self.dropout) if layer else x
            x, h, c = run_stack([x, *state, *parameters[layer * count : (layer + 1) * count]], lengths, form)
            hiddens.append(h)
            cells.append(c)
        return x, (torch.cat(hiddens), torch.cat(cells))


class LSTMCell(_Options, torch.nn.LSTMCell):
    """`torch.nn.LSTMCell` with `LSTM`'s peepholes (`weight_peephole`) and activations.

    A loop over a cell pays for a call at every step; `LSTM` is far quicker wherever it fits.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peepholes: bool = False,
        gate_activation: str = "sigmoid",
        candidate_activation: str = "tanh",
        state_activation: str = "tanh",
        output_gate_activation: str | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._configure(
            peepholes,
            [""],
            gate_activation=gate_activation,
            candidate_activation=candidate_activation,
            state_activation=state_activation,
            output_gate_activation=output_gate_activation,
        )

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        form, parameters = self._stack(0, False, False)
        x = self._checked_input(input, parameters[0], (1, 2))  # type: ignore[arg-type]
        if hx is not None:
            shape = *x.shape[:-1], self.hidden_size
            _check_state(hx, shape, shape)
        tensors = [x, *(hx or (None, None))]
        if x.dim() == 2:
            h, _, c = run_stack(tensors + parameters, None, form)
            return h, c
        h, _, c = run_stack([*[None if each is None else each[None] for each in tensors], *parameters], None, form)
        return h[0], c[0]
