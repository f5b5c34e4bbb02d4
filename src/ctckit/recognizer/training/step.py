"""One optimisation step of the recogniser.

On a GPU the step is a hundred short kernels, and launching them takes far longer than running them. So each
shape of batch is recorded as a CUDA graph the second time it comes, and replayed from then on. Our LSTM and loss
allow that because they read their lengths on the device.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctckit.loss import ctc_loss
from ctckit.recognizer.models.network import Network
from ctckit.recognizer.training.cluster import data_parallel
from ctckit.runtime.sizes import round_up

_LABELS_STEP = 64  # targets are padded to a multiple of this, so that they come in few shapes
_MOST_GRAPHS = 256
_SCALING = {"loss_scale": "scale", "steps_at_loss_scale": "_growth_tracker"}  # in a checkpoint, and in torch's scaler


def half_type(device: torch.device) -> torch.dtype | None:
    """Returns what mixed precision computes in there, if the device has tensor cores that we use."""
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    capability = torch.cuda.get_device_capability(device)
    if capability >= (8, 0):
        return torch.bfloat16
    if capability >= (7, 5):
        return torch.float16
    return None


class _Recording(NamedTuple):
    """A step as a CUDA graph, with the tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    results: tuple[Tensor, Tensor]


class TrainingStep:
    """Holds a network's optimiser, and takes a step with each call. With `is_shared`, other processes take it too."""

    def __init__(
        self, network: Network, weight_decay: float, mixed_precision: bool = False, is_shared: bool = False
    ) -> None:
        self._network = data_parallel(network) if is_shared else network
        self._names = [name for name, _ in network.named_parameters()]
        self._parameters = list(network.parameters())
        device = self._parameters[0].device
        self._half = half_type(device) if mixed_precision else None
        # Small gradients would round to 0 in float16. With the fused optimiser, scaling never waits for the GPU.
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._half is torch.float16)
        self._graphed = device.type == "cuda" and torch.version.hip is None and not is_shared
        self._fused = device.type in ("cpu", "cuda")
        self._rate = torch.zeros((), device=device if self._graphed else "cpu")
        self._optimizer = torch.optim.AdamW(
            self._parameters,
            lr=self._rate,
            betas=(0.9, 0.98),
            eps=1e-8,
            weight_decay=weight_decay,
            capturable=self._graphed,
            fused=self._fused,
        )
        self._seen: set[tuple[int, ...]] = set()
        self._graphs: dict[tuple[int, ...], _Recording] = {}
        self._stream: torch.cuda.Stream | None = None
        self._memory = torch.cuda.graph_pool_handle() if self._graphed else None

    def __call__(
        self, ink: Tensor, frames: Tensor, targets: Sequence[Sequence[int]], learning_rate: float, weight: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss and the logits, which hold until the next step. `weight` scales a share of a batch."""
        self._rate.fill_(learning_rate)
        label_width = round_up(max(map(len, targets)), _LABELS_STEP)
        labels = np.full((len(targets), label_width), -1)
        for row, target in zip(labels, targets, strict=True):
            row[: len(target)] = target
        batch = [ink, frames, torch.from_numpy(labels)]
        shape = (*ink.shape, label_width)

        if shape in self._seen and shape not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            self._graphs[shape] = self._record(batch, ink.device)
        if shape not in self._graphs:
            if self._graphed:
                self._seen.add(shape)
            return self._run(batch, weight)

        recording = self._graphs[shape]
        for recorded, tensor in zip(recording.inputs, batch, strict=True):
            recorded.copy_(tensor, non_blocking=True)
        recording.graph.replay()
        return recording.results

    def moments(self) -> dict[str, Tensor]:
        """Returns the optimiser's state, by parameter and kind, and the loss scale if there is one."""
        moments = {}
        for name, parameter in zip(self._names, self._parameters, strict=True):
            for kind, value in self._optimizer.state.get(parameter, {}).items():
                moments[f"{name}.{kind}"] = value
        scaling = self._scaler.state_dict()
        if scaling:
            for name, key in _SCALING.items():
                moments[name] = torch.tensor(scaling[key])
        return moments

    def restore(self, moments: dict[str, Tensor]) -> None:
        """Takes back what `moments` returned."""
        scaling = {key: moments[name].item() for name, key in _SCALING.items() if name in moments}
        self._scaler.load_state_dict(self._scaler.state_dict() | scaling)
        if all(name in _SCALING for name in moments):  # no step had been taken
            return
        for name, parameter in zip(self._names, self._parameters, strict=True):
            state = {
                "step": torch.zeros((), device=parameter.device if self._fused else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for kind, value in state.items():
                saved = moments.get(f"{name}.{kind}")
                if saved is None or saved.shape != value.shape:
                    raise ValueError(f"cannot resume: the checkpoint has no usable {kind} for {name}")
                value.copy_(saved)
            self._optimizer.state[parameter] = state

    def _record(self, batch: list[Tensor], device: torch.device) -> _Recording:
        """Records a step for batches of this shape, without taking it."""
        graph = torch.cuda.CUDAGraph()
        inputs = [tensor.to(device, copy=True) for tensor in batch]
        self._stream = self._stream or torch.cuda.Stream(device)
        # A graph is captured on the current device, and by default on a stream of whichever one came first.
        with torch.cuda.device(device), torch.cuda.graph(graph, self._memory, self._stream):
            results = self._run(inputs)
        return _Recording(graph, inputs, results)

    def _run(self, batch: list[Tensor], weight: float = 1.0) -> tuple[Tensor, Tensor]:
        """Takes a step kernel by kernel, and returns the loss and the logits."""
        ink, frames, labels = batch
        precision: contextlib.AbstractContextManager = contextlib.nullcontext()
        if self._half:  # a graph must record the weights' casts, so they are not cached
            precision = torch.autocast(ink.device.type, self._half, cache_enabled=False)
        with precision:
            logits = self._network(ink, frames)
        loss = ctc_loss(logits, labels, frames, zero_infinity=True)  # a line squeezed too narrow sits this step out
        if weight != 1:
            loss = weight * loss
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._parameters, max_norm=1.0, foreach=self._fused)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss.detach(), logits.detach()
