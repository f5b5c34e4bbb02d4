"""torch modules that run on ctckit's kernels."""

from ctckit.nn.gru import GRU, GRUCell
from ctckit.nn.loss import CTCLoss, TransducerLoss
from ctckit.nn.lstm import LSTM, LSTMCell
from ctckit.nn.swap import accelerate, patch_torch, restore

__all__ = ["GRU", "LSTM", "CTCLoss", "GRUCell", "LSTMCell", "TransducerLoss", "accelerate", "patch_torch", "restore"]
