"""LSTM modules with torch's parameters and calling conventions, plus peepholes, activations and lengths."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.types import Device

from ctckit.frontends.torch.gate import dense
from ctckit.frontends.torch.operators import as_tensor
from ctckit.frontends.torch.rnn import run_layer
from ctckit.nn.compiling import allow_tracing
from ctckit.rnn.layer import ACTIVATIONS, Activations, Inputs, Settings, Weights
from ctckit.runtime.arrays import Integers
from ctckit.runtime.frontends import refuse_packed

State = tuple[Tensor, Tensor]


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

    def _layer(
        self, x: Tensor, lengths: Integers, state: State | None, weights: list[Weights[Tensor]]
    ) -> Sequence[Tensor]:
        output_gate = self.output_gate_activation or self.gate_activation
        names = self.gate_activation, self.candidate_activation, self.state_activation, output_gate
        settings = Settings(Activations(*[ACTIVATIONS.index(name) for name in names]), self.reverse)
        return run_layer(Inputs(x, *(state or (None, None)), *itertools.chain(*weights)), lengths, settings)

    def _weights(self, suffix: str) -> Weights[Tensor]:
        return Weights(
            getattr(self, f"weight_ih{suffix}"),
            getattr(self, f"weight_hh{suffix}"),
            getattr(self, f"bias_ih{suffix}") if self.bias else None,
            getattr(self, f"bias_hh{suffix}") if self.bias else None,
            getattr(self, f"weight_peephole{suffix}") if self.peepholes else None,
        )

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
        if x.device != weight.device:
            raise ValueError(f"input is on {x.device}, but the weights are on {weight.device}")
        kind = x.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
            return x.to(torch.get_autocast_dtype(kind))
        if x.dtype != weight.dtype or not x.is_floating_point():
            raise ValueError(f"input is {x.dtype}, but the weights are {weight.dtype}; both must be one float type")
        return x


allow_tracing(_Options)


def _check_state(hx: object, hidden_shape: tuple[int, ...], cell_shape: tuple[int, ...]) -> None:
    if not (isinstance(hx, tuple | list) and len(hx) == 2 and all(isinstance(state, Tensor) for state in hx)):
        raise TypeError("hx must be a pair of tensors, (h_0, c_0); pass lengths as lengths=")
    for name, state, shape in (("h_0", hx[0], hidden_shape), ("c_0", hx[1], cell_shape)):
        if not torch.jit.is_tracing() and tuple(dense(name, state).shape) != shape:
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
            [suffix for layer in range(num_layers) for suffix in self._suffixes(layer)],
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

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _run(self, x: Tensor, hx: State | None, lengths: Integers) -> tuple[Tensor, State]:
        hiddens, cells = [], []
        for layer in range(self.num_layers):
            suffixes = self._suffixes(layer)
            rows = slice(layer * len(suffixes), (layer + 1) * len(suffixes))
            state = None if hx is None else (hx[0][rows], hx[1][rows])
            if layer > 0 and self.dropout:
                x = functional.dropout(x, self.dropout, self.training)
            weights = [self._weights(suffix) for suffix in suffixes]
            if self.proj_size:
                x, h, c = self._run_projected(x, lengths, state, weights, suffixes)
            else:
                x, h, c = self._layer(x, lengths, state, weights)
            hiddens.append(h)
            cells.append(c)
        if self.num_layers == 1:
            return x, (hiddens[0], cells[0])
        return x, (torch.cat(hiddens), torch.cat(cells))

    def _run_projected(
        self, x: Tensor, lengths: Integers, state: State | None, weights: list[Weights[Tensor]], suffixes: list[str]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Folds the projection into the recurrent weights, which leaves a plain layer and one large product."""
        projections = [getattr(self, f"weight_hr{suffix}") for suffix in suffixes]
        folded = [w._replace(hidden=w.hidden @ p) for w, p in zip(weights, projections, strict=True)]
        inner_state = None
        if state is not None:
            # No unprojected state gives h_0, so it enters as extra inputs at each direction's first step.
            steps, sequences, _ = x.shape
            given = as_tensor("lengths", lengths)
            counts = torch.full((sequences,), steps, device=x.device) if given is None else given.to(x.device)
            counts, times = counts.reshape(-1, 1), torch.arange(steps, device=x.device)[:, None, None]
            for direction, (own, h) in enumerate(zip(weights, state[0].unbind(), strict=True)):
                first = counts - 1 if direction or self.reverse else 0
                x = torch.cat([x, torch.where(times == first, h.to(x.dtype), 0)], 2)
                extra = [own.hidden if other is own else torch.zeros_like(own.hidden) for other in weights]
                folded[direction] = folded[direction]._replace(input=torch.cat([own.input, *extra], 1))
            inner_state = torch.zeros_like(state[1]), state[1]
        output, h, c = self._layer(x, lengths, inner_state, folded)
        halves = output.chunk(len(weights), 2)
        output = torch.cat([functional.linear(half, p) for half, p in zip(halves, projections, strict=True)], 2)
        h = h @ torch.stack(projections).transpose(1, 2)
        return output, h if state is None else torch.where(counts == 0, state[0].to(h.dtype), h), c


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
        x = self._checked_input(input, self.weight_ih, (1, 2))
        shape = *x.shape[:-1], self.hidden_size
        if hx is not None:
            _check_state(hx, shape, shape)
            hx = hx[0].reshape(1, -1, self.hidden_size), hx[1].reshape(1, -1, self.hidden_size)
        x = x.reshape(1, -1, self.input_size)
        _, h, c = self._layer(x, None, hx, [self._weights("")])
        return h.reshape(shape), c.reshape(shape)
