"""torch's devices: its allocator, thread count, streams and cuBLAS handle."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ctckit.runtime.arrays import NOT_WHOLE, Array, Device, View, round_up
from ctckit.runtime.extras import needs_extra

DTYPES = {str(t).removeprefix("torch."): t for t in vars(torch).values() if isinstance(t, torch.dtype)}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
# Up to this many host integers ride in kernel arguments, which is quicker than pinning a copy.
_MOST_INLINE_INTEGERS = 4000


class TorchDevice(Device):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._templates: dict[Any, torch.Tensor] = {}

    def threads(self) -> int:
        return torch.get_num_threads()

    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        # `new_empty` has no keywords to parse, which makes it about twice as quick as `torch.empty`.
        template = self._templates.get(dtype)
        if template is None:
            template = self._templates[dtype] = torch.empty(0, dtype=DTYPES.get(dtype, dtype), device=self.device)
        tensor = template.new_empty(shape)
        if self.gpu is None and _libc is not None and tensor.nbytes >= 2 * _HUGE_PAGE:
            # Faulting in small pages takes longer than any of our kernels takes to fill them.
            start = round_up(tensor.data_ptr(), mmap.PAGESIZE)
            size = ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE)
            _libc.madvise(ctypes.c_void_p(start), size, mmap.MADV_HUGEPAGE)
        return tensor

    def dtype(self, array: Array) -> str:
        return NAMES[array.dtype]

    def address(self, array: Array | None) -> int:
        return 0 if array is None else array.data_ptr()

    def view(self, array: Array) -> View:
        return View(array.data_ptr(), array.shape, array.stride(), NAMES[array.dtype], array)

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def scratch(self, size: int) -> View:
        memory = self.empty((size,), torch.uint8)
        return View(memory.data_ptr(), (size,), (1,), "uint8", memory)


class CudaDevice(TorchDevice):
    def __init__(self, device: torch.device, gpu: Any) -> None:
        super().__init__(device)
        self.gpu: Any = gpu

    def holds(self, values: object) -> bool:
        return isinstance(values, torch.Tensor) and values.device == self.device

    def dense_integers(self, values: Array) -> Array:
        if values.is_floating_point():
            values = values.clamp(min=-1)  # -inf is padding too
            return values.long().where(values.frac() == 0, NOT_WHOLE).contiguous()
        return (values if values.dtype in (torch.int32, torch.int64) else values.long()).contiguous()

    def integers(self, arrays: Sequence[Array | None]) -> tuple[list[int], list[Any]]:
        """As `Integers` in common.cuh reads them: bit 0 of the address is set for 32-bit values."""
        from_host = [array for array in arrays if isinstance(array, np.ndarray)]
        owners: list[Any] = list(arrays)
        uploaded = 0
        if from_host:
            owners.append(self.upload(np.concatenate(from_host, axis=None, dtype=np.int32)))
            uploaded = owners[-1].data_ptr()
        addresses = []
        for array in arrays:
            if array is None:
                addresses.append(0)
            elif isinstance(array, np.ndarray):
                addresses.append(uploaded | 1)
                uploaded += 4 * array.size
            else:
                addresses.append(array.data_ptr() | (array.dtype == torch.int32))
        return addresses, owners

    def upload(self, values: np.ndarray) -> torch.Tensor:
        """Copies without waiting for the stream, in a way that a CUDA graph can record."""
        large = values.size > _MOST_INLINE_INTEGERS and self.device.type == "cuda"
        if large and not torch.cuda.is_current_stream_capturing():
            return torch.from_numpy(values).pin_memory().to(self.device, non_blocking=True)
        tensor = self.empty((values.size,), torch.int32)
        self.gpu.upload(tensor.data_ptr(), values)
        return tensor


_devices: dict[torch.device, Any] = {}
_GPU_TYPES = {"cuda"}


def runs_on_gpu(device: torch.device) -> bool:
    """Unlike `device_for`, this opens nothing, so a compiler can trace it."""
    return device.type in _GPU_TYPES


def device_for(device: torch.device) -> Any:
    if (known := _devices.get(device)) is not None:
        return known
    return _devices.setdefault(device, _open_cuda(device) if device.type == "cuda" else TorchDevice(device))


def _open_cuda(device: torch.device) -> CudaDevice:
    major = str(torch.version.cuda).split(".")[0]
    with needs_extra(f"cu{major}", "Running on a GPU"):
        from ctckit.runtime.driver import DriverGpu
    index = device.index

    def blas_handle() -> int:
        if torch.cuda.current_device() == index:
            return torch.cuda.current_blas_handle()
        with torch.cuda.device(index):
            return torch.cuda.current_blas_handle()

    # The public spelling, torch.cuda.current_stream, costs more than the launch itself.
    raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
        lambda index: torch.cuda.current_stream(index).cuda_stream
    )
    return CudaDevice(device, DriverGpu(index, functools.partial(raw_stream, index), blas_handle))


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a compiler or a torch.func transform is watching, so that raw addresses are out of reach."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    )


def is_exported() -> bool:
    """Whether torch.onnx.export is running, in either of its two ways, and needs standard operators."""
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def as_tensor(values: Any) -> torch.Tensor | None:
    """Lengths or labels in the form that a registered operator takes."""
    if values is None or isinstance(values, torch.Tensor):
        return values
    return torch.tensor(values)
