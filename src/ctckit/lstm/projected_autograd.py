"""`projected.py` under torch's autograd."""

from typing import Any

import torch
from torch import Tensor

from ctckit.lstm import projected
from ctckit.lstm.layer import Layer
from ctckit.runtime import operators


class Projected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        output, final_cell, saved = projected.forward(layer, tensors)
        ctx.layer = layer
        ctx.save_for_backward(output, saved, *tensors)
        ctx.mark_non_differentiable(final_cell, saved)
        ctx.set_materialize_grads(False)
        return output, final_cell, saved

    @staticmethod
    def backward(ctx: Any, d_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        def compute(d_output: Tensor, output: Tensor, saved: Tensor, *tensors: Tensor | None) -> Any:
            return tuple(projected.backward(ctx.layer, tensors, output, saved, d_output.contiguous()))

        if d_output is None:
            return (None,) * len(ctx.needs_input_grad)
        gradients = None, *operators.final_gradient("lstm_layer", compute, d_output, *ctx.saved_tensors)
        return tuple(
            gradient if needed else None for gradient, needed in zip(gradients, ctx.needs_input_grad, strict=True)
        )
