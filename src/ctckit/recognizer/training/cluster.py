"""The processes that `torchrun` started, or else this one alone."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

_PATIENCE = datetime.timedelta(hours=12)  # one process may still be preparing its data when the others are ready


@dataclass(frozen=True)
class Cluster:
    """This process's device, and its place among the processes that work together."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        """Says whether this is the first process, which alone writes and prints."""
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Returns every process's value, in order."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def agree(self, value: Any) -> Any:
        """Returns the first process's value."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def on_first(self, function: Callable[[], Any]) -> Any:
        """Runs the function in the first process alone, and gives every process its result, or its ValueError."""
        result = None
        if self.is_first:
            try:
                result = function()
            except ValueError as error:
                result = error
        result = self.agree(result)
        if isinstance(result, ValueError):
            raise result
        return result


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Cluster]:
    """Joins the processes that `torchrun` started, if it did. A GPU with no number becomes this process's own."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield Cluster(device)
        return
    backend = "gloo"
    gpus = torch.cuda.device_count()
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
            has_own_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus  # NCCL refuses to share one
            if has_own_gpu and distributed.is_nccl_available():
                backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, timeout=_PATIENCE)
    yield Cluster(device, distributed.get_rank(), distributed.get_world_size())
    # Not after an error: the others may be waiting for this process, and only its end releases them.
    distributed.barrier()
    distributed.destroy_process_group()


class _SumOverProcesses(torch.autograd.Function):
    """Sums a tensor over all processes, and its gradient too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _SumOverProcesses.apply(upstream)


class JointBatchNorm(torch.nn.BatchNorm2d):
    """Trains on the statistics of all processes' lines together. torch's SyncBatchNorm does not run on the CPU."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
        variance = variance.double()
        mean = mean.double()
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        values_a_channel = x.numel() // len(mean)
        count, total, squares = _SumOverProcesses.apply(moments * values_a_channel)
        mean = total / count
        variance = squares / count - (total / count) ** 2
        with torch.no_grad():
            self.running_mean.lerp_(mean.float(), self.momentum)
            self.running_var.lerp_((variance * count / (count - 1)).float(), self.momentum)
            self.num_batches_tracked += 1
        scale = self.weight * (variance + self.eps).rsqrt().float()
        shift = self.bias - scale * mean.float()
        return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


def data_parallel(network: torch.nn.Module) -> torch.nn.Module:
    """Wraps the network in DistributedDataParallel, such that a step equals one process's on the joint batch."""
    for module in network.modules():
        if type(module) is torch.nn.BatchNorm2d:
            module.__class__ = JointBatchNorm
    return torch.nn.parallel.DistributedDataParallel(network)
