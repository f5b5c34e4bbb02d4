"""One optimisation step of the recogniser.

On a GPU the step is a hundred short kernels, and launching them takes far longer than running them. So each
shape of batch is recorded as a CUDA graph the second time it comes, and replayed from then on. Our LSTM and loss
allow that because they read their lengths on the device.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctckit.loss import ctc_loss
from ctckit.recognizer.network import Network
from ctckit.runtime.arrays import round_up

_LABELS_STEP = 64  # targets are padded to a multiple of this, so that they come in few shapes
_MOST_GRAPHS = 256


class TrainingStep:
    def __init__(self, network: Network, weight_decay: float) -> None:
        self._network, self._parameters = network, list(network.parameters())
        device = self._parameters[0].device
        self._graphed = device.type == "cuda" and torch.version.hip is None
        self._fused = device.type in ("cpu", "cuda")
        self._rate = torch.zeros((), device=device if self._graphed else "cpu")
        self._optimizer = torch.optim.AdamW(
            self._parameters, self._rate, (0.9, 0.98), 1e-8, weight_decay, capturable=self._graphed, fused=self._fused
        )
        self._seen: set[tuple[int, ...]] = set()
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, Tensor]]] = {}
        self._memory = torch.cuda.graph_pool_handle() if self._graphed else None

    def __call__(
        self, ink: Tensor, frames: Tensor, targets: Sequence[Sequence[int]], learning_rate: float
    ) -> tuple[Tensor, Tensor]:
        """The loss and the logits, which hold until the next step."""
        self._rate.fill_(learning_rate)
        labels = np.full((len(targets), round_up(max(map(len, targets)), _LABELS_STEP)), -1)
        for row, target in zip(labels, targets, strict=True):
            row[: len(target)] = target
        batch = [ink, frames, torch.from_numpy(labels)]
        shape = *ink.shape, labels.shape[1]
        if shape in self._seen and shape not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.to(ink.device, copy=True) for tensor in batch]
            with torch.cuda.graph(graph, self._memory):
                self._graphs[shape] = graph, inputs, self._run(*inputs)
        if shape not in self._graphs:
            if self._graphed:
                self._seen.add(shape)
            return self._run(*batch)
        graph, inputs, results = self._graphs[shape]
        for recorded, tensor in zip(inputs, batch, strict=True):
            recorded.copy_(tensor, non_blocking=True)
        graph.replay()
        return results

    def _run(self, ink: Tensor, frames: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._network(ink, frames)
        loss = ctc_loss(logits, labels, frames, zero_infinity=True)  # a line squeezed too narrow sits this step out
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=self._fused)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach(), logits.detach()
