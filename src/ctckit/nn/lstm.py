"""LSTM modules with torch's parameters and calling conventions, plus peepholes, activations and lengths."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from ctckit.nn.recurrent import Layers, OneStep, Recurrent, suffixes
from ctckit.rnn import layer
from ctckit.rnn.layer import Activations
from ctckit.runtime.arrays import Array, Integers

State = tuple[Tensor, Tensor]


class _Options(Recurrent):
    """What `LSTM` and `LSTMCell` add to torch's modules: peepholes and other activations."""

    _cell = layer.LSTM

    def _configure(self, peepholes: bool, endings: list[str], **activations: Any) -> None:
        """Checks and sets the activations, and with `peepholes` adds a parameter for each ending of torch's names."""
        Activations.named(*activations.values())
        for name, value in activations.items():
            setattr(self, name, value)
        self.peepholes = bool(peepholes)
        if not peepholes:
            return
        for suffix in endings:
            zeros = getattr(self, f"weight_hh{suffix}").new_zeros(3, self.hidden_size)
            self.register_parameter(f"weight_peephole{suffix}", torch.nn.Parameter(zeros))

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        for name, parameter in self.named_parameters():
            if name.startswith("weight_peephole"):
                torch.nn.init.zeros_(parameter)


class LSTM(_Options, Layers, torch.nn.LSTM):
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
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype
        )
        self._set_reverse(reverse)
        self._configure(
            peepholes,
            suffixes(num_layers, bidirectional),
            gate_activation=gate_activation,
            candidate_activation=candidate_activation,
            state_activation=state_activation,
            output_gate_activation=output_gate_activation,
        )

    def forward(
        self, input: Tensor | PackedSequence, hx: State | None = None, lengths: Integers = None, *, resets: Array = None
    ) -> tuple[Any, State]:
        """Returns `output, (h_n, c_n)`, as torch does.

        `lengths` gives each sequence's steps in use, in any order, on any device. Past its length a sequence's
        input is ignored and its output is 0; its final states are those of its last real step.

        `resets` holds booleans, shaped as the input without its last axis. Where one is true a new sequence begins
        from a zero state, in every layer and in both directions.
        """
        output, (h, c) = self._forward(input, hx, lengths, resets)
        return output, (h, c)


class LSTMCell(_Options, OneStep, torch.nn.LSTMCell):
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
        h, c = self._forward(input, hx)
        return h, c
