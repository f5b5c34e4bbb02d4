"""torch modules that run on ctckit's kernels."""

from ctckit.nn.loss import CTCLoss
from ctckit.nn.lstm import LSTM, LSTMCell
from ctckit.nn.swap import accelerate

__all__ = ["LSTM", "CTCLoss", "LSTMCell", "accelerate"]
