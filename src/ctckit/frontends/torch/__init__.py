"""The operations on torch tensors. Importing this registers them all as `torch.ops.ctckit` operators."""

from ctckit.frontends.torch.decoding import forced_align, greedy_decode
from ctckit.frontends.torch.devices import device_of
from ctckit.frontends.torch.gate import dense, directly, in_place, to_numpy
from ctckit.frontends.torch.loss import ctc_loss, ctc_loss_and_grad
from ctckit.frontends.torch.rnn import layer_on_gates
from ctckit.frontends.torch.sequence import move

__all__ = ["ctc_loss", "ctc_loss_and_grad", "forced_align", "greedy_decode", "layer_on_gates", "move"]
__all__ += ["dense", "device_of", "directly", "in_place", "to_numpy"]
