"""The operations on torch tensors. Importing this registers them all as `torch.ops.ctckit` operators."""

from ctckit.frontends.torch.decoding import forced_align, greedy_decode
from ctckit.frontends.torch.devices import device_of
from ctckit.frontends.torch.gate import dense, directly, in_place, is_direct, to_numpy
from ctckit.frontends.torch.loss import ctc_loss, ctc_loss_and_grad
from ctckit.frontends.torch.output_layer import joint_transducer_loss, linear_ctc_loss
from ctckit.frontends.torch.rnn import layer_on_gates
from ctckit.frontends.torch.sequence import move
from ctckit.frontends.torch.transducer import transducer_loss, transducer_loss_and_grad

__all__ = [
    "ctc_loss",
    "ctc_loss_and_grad",
    "dense",
    "device_of",
    "directly",
    "forced_align",
    "greedy_decode",
    "in_place",
    "is_direct",
    "joint_transducer_loss",
    "layer_on_gates",
    "linear_ctc_loss",
    "move",
    "to_numpy",
    "transducer_loss",
    "transducer_loss_and_grad",
]
