"""Moves an existing model onto ctckit's kernels."""

from typing import TypeVar

import torch

from ctckit.nn.compiling import allow_tracing
from ctckit.nn.loss import CTCLoss
from ctckit.nn.lstm import LSTM

Model = TypeVar("Model", bound=torch.nn.Module)


def accelerate(model: Model) -> Model:
    """Turns every `torch.nn.LSTM` and `torch.nn.CTCLoss` in `model` into ours, in place, and returns `model`.

    Each module stays the same object, so its parameters, its hooks and any optimiser carry on. Subclasses are
    left alone, since they may compute something else, and a call of `F.ctc_loss` cannot be reached.

    Example:
        >>> type(accelerate(torch.nn.Sequential(torch.nn.LSTM(4, 8)))[0])
        <class 'ctckit.nn.lstm.LSTM'>
    """
    for module in model.modules():
        if type(module) is torch.nn.LSTM:
            allow_tracing()
            module.__class__ = LSTM
        elif type(module) is torch.nn.CTCLoss:
            module.__class__ = CTCLoss
    return model
