"""Hands a stack's inference to torch, where the cost model says that cuDNN is quicker.

Training stays with us even there, as cuDNN has no second derivative and gains next to nothing.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ctckit.rnn import plan


def run(call: plan.Call, tensors: Sequence[Any]) -> Sequence[Any]:
    """Returns the output, the final h, and c or None."""
    x, h, c, *parameters = tensors
    form = call.stack.form
    layers = call.stack.layers
    leading = len(layers) * form.directions, call.sequences
    h = x.new_zeros(*leading, layers[0].hidden) if h is None else h
    options: dict[str, Any] = {
        "has_biases": "input_bias" in form.kinds,
        "num_layers": len(layers),
        "dropout": 0.0,
        "train": False,
        "bidirectional": form.directions == 2,
        "batch_first": False,
    }
    with warnings.catch_warnings():
        # cuDNN first copies the weights together, which is nothing beside such a layer.
        warnings.filterwarnings("ignore", "RNN module weights are not part of")
        if not form.settings.cell.two_states:
            output, h = torch.gru(x, h, parameters, **options)
            return output, h, None
        c = x.new_zeros(*leading, layers[0].units) if c is None else c
        return torch.lstm(x, (h, c), parameters, **options)
