"""Loads and launches kernels through the CUDA driver, in the device's primary context."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from ctckit.runtime import cublas, nvrtc
from ctckit.runtime.cuda import UPLOAD, Constants, Gpu, Launch, Program

OLDEST_CAPABILITY = 75


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA driver error: {driver.cuGetErrorString(result[0])[1].decode()}")
    return result[1] if len(result) > 1 else None


class _Functions(dict[str, Any]):
    """A loaded program's kernels by name, each allowed all the shared memory and the largest clusters."""

    def __init__(self, gpu: Gpu, module: Any) -> None:
        self._gpu, self._module = gpu, module

    def __missing__(self, kernel: str) -> Any:
        function = _checked(driver.cuModuleGetFunction(self._module, kernel.encode()))
        settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": self._gpu.shared_bytes}
        if self._gpu.capability >= 90:
            settings["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
        for name, value in settings.items():
            code = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            _checked(driver.cuFuncSetAttribute(function, code, value))
        return self.setdefault(kernel, function)


class DriverGpu(Gpu):
    def __init__(self, index: int, stream: Callable[[], int], blas_handle: Callable[[], int]) -> None:
        _checked(driver.cuInit(0))
        device = _checked(driver.cuDeviceGet(index))

        def attribute(name: str) -> int:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _checked(driver.cuDeviceGetAttribute(code, device))

        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < OLDEST_CAPABILITY:
            raise RuntimeError(f"ctckit needs a GPU of sm_{OLDEST_CAPABILITY} or later, not sm_{self.capability}")
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self._context_handle = int(self._context)
        self._stream, self._blas_handle = stream, blas_handle
        self._loaded: dict[tuple[Program, Constants], _Functions] = {}
        self._resident_clusters: dict[int, int] = {}
        self._loading = threading.Lock()

    def _in_context(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Autograd's threads may have no context yet, and the caller's may be another GPU's."""
        current = int(driver.cuCtxGetCurrent()[1])
        if current == 0:
            _checked(driver.cuCtxSetCurrent(self._context))
        if current in (0, self._context_handle):
            return function(*arguments, **options)
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            return function(*arguments, **options)
        finally:
            driver.cuCtxPopCurrent()

    def _functions(self, program: Program, constants: Constants) -> _Functions:
        with self._loading:
            if (program, constants) not in self._loaded:
                code = nvrtc.cubin(program, constants, self.capability)
                self._loaded[program, constants] = _Functions(self, _checked(driver.cuModuleLoadData(code)))
            return self._loaded[program, constants]

    def launch(self, program: Program, constants: Constants, job: bytes, *launches: Launch) -> None:
        self._in_context(self._launch, program, constants, job, launches)

    def _launch(self, program: Program, constants: Constants, job: bytes, launches: tuple[Launch, ...]) -> None:
        functions = self._loaded.get((program, constants)) or self._functions(program, constants)
        argument = ctypes.c_char_p(job)  # its own address is that of a list of one argument
        arguments, stream = ctypes.addressof(argument), self._stream()
        for launch in launches:
            kernel, blocks, threads, shared_bytes, cluster, cooperative = launch
            shape = functions[kernel], blocks, 1, 1, threads, 1, 1, shared_bytes, stream, arguments
            if cluster > 1:
                result = driver.cuLaunchKernelEx(_cluster_config(launch, stream), functions[kernel], arguments, 0)
            else:
                result = driver.cuLaunchCooperativeKernel(*shape) if cooperative else driver.cuLaunchKernel(*shape, 0)
            if result[0]:
                _checked(result)

    def clear(self, address: int, size: int) -> None:
        _checked(self._in_context(driver.cuMemsetD8Async, address, 0, size, self._stream()))

    def resident_clusters(self, size: int) -> int:
        if self.capability < 90:
            return 0
        if size not in self._resident_clusters:
            function = self._in_context(lambda: self._functions(UPLOAD, (("CAPACITY", 128),))["placeholder"])
            config = _cluster_config(Launch("placeholder", size, 256, self.shared_bytes, size), 0)
            refused, count = self._in_context(driver.cuOccupancyMaxActiveClusters, function, config)
            self._resident_clusters[size] = 0 if refused else count
        return self._resident_clusters[size]

    def multiplier(self, dtype: str, allow_tf32: bool) -> Callable[..., None]:
        return functools.partial(
            self._in_context, cublas.multiply, self._in_context(self._blas_handle), dtype, allow_tf32
        )


@functools.lru_cache(maxsize=256)
def _cluster_config(shape: Launch, stream: int) -> Any:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = shape.cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = shape.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.threads, 1, 1
    config.sharedMemBytes = shape.shared_bytes
    config.hStream = driver.CUstream(stream)
    config.attrs, config.numAttrs = [cluster], 1
    return config
