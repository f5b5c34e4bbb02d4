"""GRU modules with torch's equations, parameters and calling conventions, plus lengths."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from ctckit.nn.recurrent import Layers, OneStep
from ctckit.rnn import layer
from ctckit.runtime.arrays import Array, Integers


class GRU(Layers, torch.nn.GRU):
    """`torch.nn.GRU`, with its arguments and its state dict, on ctckit's kernels.

    Args:
        reverse: Runs a one-directional GRU from each sequence's last step to its first.

    Example:
        >>> output, h_n = GRU(4, 8, bidirectional=True)(torch.randn(5, 2, 4), lengths=[5, 3])
        >>> output.shape, bool(output[3:, 1].any())
        (torch.Size([5, 2, 16]), False)
    """

    _cell = layer.GRU

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reverse: bool = False,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype
        )
        self._set_reverse(reverse)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        lengths: Integers = None,
        *,
        resets: Array = None,
    ) -> tuple[Any, Tensor]:
        """Returns `output, h_n`, as torch does. `lengths` and `resets` mean what they do for `LSTM`."""
        output, (h, _) = self._forward(input, hx, lengths, resets)
        return output, h


class GRUCell(OneStep, torch.nn.GRUCell):
    """`torch.nn.GRUCell`, on ctckit's kernels.

    A loop over a cell pays for a call at every step; `GRU` is far quicker wherever it fits.
    """

    _cell = layer.GRU

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        h, _ = self._forward(input, hx)
        return h
