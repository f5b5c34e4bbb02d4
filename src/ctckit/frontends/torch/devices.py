"""torch's devices: its allocator, thread count, streams and cuBLAS handle."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, cuda

from ctckit.frontends.torch import gate, internals
from ctckit.runtime import threads
from ctckit.runtime.arrays import NOT_WHOLE, Array, View
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device, RunContext, int32_at, uploaded_at
from ctckit.runtime.extras import needs_extra

NAMES = {each: str(each).removeprefix("torch.") for each in vars(torch).values() if isinstance(each, torch.dtype)}
DTYPES = {name: dtype for dtype, name in NAMES.items()}
# Up to this many host integers ride in kernel arguments, which is quicker than pinning a copy.
_MOST_INLINE_INTEGERS = 4096


class TorchDevice(Device):
    """torch's CPU, and all that its GPUs share with it."""

    address_of = staticmethod(Tensor.data_ptr)
    takes_bare_sizes = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.allocator = functools.cache(self.allocator)  # type: ignore[method-assign]

    def context(self) -> RunContext:
        count = torch.get_num_threads()
        return 0, 0, count, *threads.whole_team(count)

    def allocator(self, dtype: str) -> Callable[[Sequence[int]], Tensor]:
        # `new_empty` has no keywords to parse, which makes it about twice as quick as `torch.empty`.
        return torch.empty(0, dtype=DTYPES[dtype], device=self.device).new_empty

    def dtype(self, array: Tensor) -> str:
        return NAMES[array.dtype]

    def view(self, array: Tensor) -> View:
        # A NamedTuple's own constructor is Python code, and takes twice as long.
        return tuple.__new__(View, (array.data_ptr(), array.shape, array.stride(), NAMES[array.dtype], array))

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def dense_labelling(self, labels: Any, input_lengths: Any, target_lengths: Any) -> list[int] | None:
        if not type(labels) is type(input_lengths) is type(target_lengths) is Tensor:
            return None
        tensors = labels, input_lengths, target_lengths
        addresses = gate.addresses_if_dense(tensors)
        if addresses is None:
            return None
        if not labels.dtype is input_lengths.dtype is target_lengths.dtype is torch.int64:
            for index, each in enumerate(tensors):
                if each.dtype is torch.int32 and self.holds(each):
                    addresses[index] = int32_at(addresses[index])
                elif each.dtype is not torch.int64:
                    return None
        place = input_lengths.device
        lie_together = target_lengths.device == place and (input_lengths.is_cpu or place == self.device)
        return addresses if labels.device == self.device and lie_together else None


class CudaDevice(TorchDevice):
    """One of torch's NVIDIA GPUs."""

    gpu: Gpu
    is_host = False

    def __init__(self, device: torch.device, gpu: Gpu) -> None:
        super().__init__(device)
        self.gpu = gpu
        self._index = device.index

    def context(self) -> RunContext:
        # torch works in the thread's context. A green one, or PyCUDA's, has a default stream of its own.
        cuda_context = self.gpu.ensure_context() if cuda.current_device() == self._index else 0
        return internals.current_stream(self._index), cuda_context, 1, 0, 0

    def usable_gpu(self) -> Gpu:
        stream, cuda_context, *_ = self.context()
        return self.gpu.part_for(stream, cuda_context)

    def blas_handle(self) -> int:
        if cuda.current_device() != self._index:
            with cuda.device(self._index):
                return self.blas_handle()
        self.gpu.ensure_context()
        return cuda.current_blas_handle()

    def mailbox(self, size: int) -> np.ndarray:
        # torch keeps pinned memory for later calls, so no page has to be faulted in.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda").numpy()

    def fetched(self, array: Tensor) -> np.ndarray:
        return torch.from_numpy(self.mailbox(len(array))).copy_(array).numpy()

    def holds(self, values: object) -> bool:
        return isinstance(values, Tensor) and values.device == self.device

    def dense_integers(self, name: str, values: Tensor) -> Tensor:
        values = gate.admit(name, values)
        if values.is_floating_point():
            values = values.clamp(min=-1)  # -inf is padding too
            values = values.long().where(values.frac() == 0, NOT_WHOLE)
        elif values.dtype not in (torch.int64, torch.int32):
            values = values.long()
        return values.contiguous()

    def place(self, job: dict[str, int], integers: dict[str, Array | None]) -> bytes:
        """Adds the integers' addresses to the job. Those on the host become int32, and few enough go in the uploads."""
        uploads = b""
        for name, array in integers.items():
            if array is None:
                job[name] = 0
                continue
            if isinstance(array, np.ndarray):
                array = array.astype(np.int32)
                if array.size <= _MOST_INLINE_INTEGERS or self.device.type != "cuda" or self._is_capturing():
                    job[name] = uploaded_at(len(uploads), is_int32=True)
                    uploads += array.tobytes()
                    continue
                array = torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)
                integers[name] = array  # so that the caller keeps it alive
            job[name] = int32_at(array.data_ptr()) if array.dtype is torch.int32 else array.data_ptr()
        return uploads

    def _is_capturing(self) -> bool:
        with cuda.device(self._index):
            return cuda.is_current_stream_capturing()


_devices: dict[torch.device, TorchDevice] = {}
_GPU_TYPES = {"cuda"}


def runs_on_gpu(tensor: Tensor) -> bool:
    """Says whether the CUDA kernels would take this tensor.

    Unlike `device_of`, this opens nothing, so a compiler can trace it.
    """
    return tensor.device.type in _GPU_TYPES and not gate.lacks_kernels(tensor)


def device_of(tensor: Tensor) -> TorchDevice:
    """Returns our device for the tensor's, and opens it the first time."""
    device = _devices.get(tensor.device)
    if device is None:
        device = _devices.setdefault(tensor.device, _open(tensor))  # of two threads, the first one's is kept
    return device


def _open(tensor: Tensor) -> TorchDevice:
    if not runs_on_gpu(tensor):
        return TorchDevice(tensor.device)
    major = int(str(torch.version.cuda).split(".")[0])
    gpu = Gpu(tensor.device.index, major)
    with needs_extra(f"cu{major}", "Running on a GPU"):
        import ctckit.runtime.cuda.nvrtc  # noqa: F401
    return CudaDevice(tensor.device, gpu)
