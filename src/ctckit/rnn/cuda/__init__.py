"""Launches a layer on a GPU: cuBLAS for the large products, and our kernels for the recurrence."""

from ctckit.rnn.cuda.backward import Backward
from ctckit.rnn.cuda.forward import Forward
from ctckit.rnn.cuda.passes import saved_bytes, starting_cells

__all__ = ["Backward", "Forward", "saved_bytes", "starting_cells"]
