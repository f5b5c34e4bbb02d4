"""The sequence functions in torch's own operators, which is what an ONNX graph can hold."""

import torch
from torch import Tensor

from ctckit.sequence.dispatch import MASK, REVERSE


def move(x: Tensor, lengths: Tensor | None, mode: int, value: float, batch_first: bool) -> Tensor:
    time_axis = int(batch_first)
    trailing = [1] * (x.dim() - 2)
    steps = torch.arange(x.shape[time_axis], device=x.device).reshape(*[1] * time_axis, -1, *[1] * (1 - time_axis))
    steps = steps.reshape(*steps.shape, *trailing)
    counts = steps.max() + 1 if lengths is None else lengths.to(x.device, torch.int64)
    counts = counts.reshape(-1, 1, *trailing) if batch_first else counts.reshape(1, -1, *trailing)
    if mode == MASK:
        return x.masked_fill(steps >= counts, value)
    if mode == REVERSE:
        return x.gather(time_axis, torch.where(steps < counts, counts - 1 - steps, steps).expand_as(x))
    last = (counts - 1).clamp(min=0).expand_as(x.narrow(time_axis, 0, 1))
    return x.gather(time_axis, last).masked_fill(counts == 0, 0).squeeze(time_axis)
