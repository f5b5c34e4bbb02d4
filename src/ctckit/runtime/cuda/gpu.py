"""One GPU, through the CUDA driver: loads kernels, and writes launches into plans."""

import contextlib
import copy
import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p

import numpy as np

from ctckit.runtime.arrays import Matrix
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program
from ctckit.runtime.sizes import Int, Job, block, ceil_div, round_up, where
from ctckit.runtime.steps import UPLOAD_BYTES, Steps

OLDEST_CAPABILITY = 75
UPLOAD = Program(__file__, "upload.cu")
UPLOAD_CONSTANTS = (("CAPACITY", UPLOAD_BYTES // 4),)
# cuda.h's numbers for the attributes of a device, a function and a launch.
_MULTIPROCESSORS = 16
_L2_BYTES = 38
_MAJOR = 75
_MINOR = 76
_SHARED_BYTES_OPT_IN = 97
_MOST_DYNAMIC_SHARED_BYTES = 8
_LARGE_CLUSTERS_ALLOWED = 14
_COOPERATIVE = 2
_CLUSTER_SIZE = 4
_MULTIPROCESSOR_RESOURCE = 1
_MULTIPROCESSOR_AFFINITY = 0
_RESOURCE_COUNT, _RESOURCE_INTEGERS = 24, 256  # a CUdevResource as integers: where smCount is, and ample room
_SIXTEEN_BITS, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 1, 3, 2  # of a tensor map
_MAP_BYTES = 128
_MAP_ALIGNMENT = 64
_BOX_COLUMNS = 64
_HIGH = 1 << 32  # two 32-bit fields share a word


class UnsupportedGpuError(RuntimeError):
    """The card is older than any that the kernels compile for."""


def open_library(on_linux: str, on_windows: str) -> ctypes.CDLL:
    return ctypes.CDLL(on_windows if sys.platform == "win32" else on_linux)


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), c_void_p).value or 0


def _configuration(launch: Launch, stream: Int, attribute: Int) -> list[Int]:
    """Returns the words of a CUlaunchConfig, with one attribute or none."""
    sizes = launch.blocks + _HIGH, 1 + launch.threads * _HIGH, 1 + _HIGH, launch.shared_bytes
    return [*sizes, stream, attribute, launch.cooperative or launch.cluster > 1]


def _attribute(launch: Launch) -> list[int]:
    """Returns the words of a CUlaunchAttribute."""
    return [_COOPERATIVE, 1, *[0] * 7] if launch.cooperative else [_CLUSTER_SIZE, launch.cluster + _HIGH, 1, *[0] * 6]


class Gpu:
    def __init__(self, index: int, cuda_major: int) -> None:
        """`cuda_major` is the version of CUDA that the framework was built for."""
        self._cuda_major = cuda_major
        self._device = c_int()
        self._context = c_void_p()
        self._driver = open_library("libcuda.so.1", "nvcuda.dll")
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), index)
        self.capability = 10 * self._property(_MAJOR) + self._property(_MINOR)  # 90 for sm_90
        if self.capability < OLDEST_CAPABILITY:
            raise UnsupportedGpuError(
                f"ctckit's kernels need a GPU of sm_{OLDEST_CAPABILITY} (Turing) or later, "
                f"and cuda:{index} is sm_{self.capability}"
            )
        self.multiprocessors, self.l2_bytes = self._property(_MULTIPROCESSORS), self._property(_L2_BYTES)
        self.shared_bytes = self._property(_SHARED_BYTES_OPT_IN)  # the most that a block may ask for
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self._has_green_contexts = hasattr(self._driver, "cuStreamGetGreenCtx")  # from CUDA 12.4
        self._parts: dict[int, Gpu] = {}
        self._library = functools.cache(self._load)
        self._loading = threading.Lock()
        self.resident_clusters = functools.cache(self._resident_clusters)

    @functools.cached_property
    def cublas(self) -> ctypes.CDLL:
        """Opens cuBLAS by the name that the framework was linked against, since another version may be loaded too."""
        return open_library(f"libcublas.so.{self._cuda_major}", f"cublas64_{self._cuda_major}.dll")

    @contextlib.contextmanager
    def issuing(self, steps: Steps) -> Iterator[None]:
        """Surrounds a plan's steps. It enters the context, and first copies the run's uploads to the device."""
        # The caller's context may be another GPU's.
        self._step(
            steps, "cuCtxPushCurrent_v2", where(steps.cuda_context > 0, steps.cuda_context, self._context.value or 0)
        )
        steps.uploaded = steps.scratch({"uploads": steps.upload_bytes})["uploads"]
        with steps.repeat(ceil_div(steps.upload_bytes, UPLOAD_BYTES)) as index:
            start = index * UPLOAD_BYTES
            job = block(steps.uploaded + start, (steps.upload_bytes - start) // 4)
            launch = Launch("upload", UPLOAD_BYTES // 4 // WARP, WARP)
            self._launch(steps, UPLOAD, UPLOAD_CONSTANTS, block(job, steps.uploads + start), launch)
        yield
        steps.call(function_address(self._driver, "cuCtxPopCurrent_v2"), block(0))

    def launch(
        self, steps: Steps, program: Program, constants: Constants, job: Job, *launches: Launch, maps: Int = 0
    ) -> None:
        """Kernels of one program, in order, on the same job. Fields that `job` lacks are 0.

        `maps` is what `tensor_maps` returned, for kernels that take those too.
        """
        words = block(*[job.get(name, 0) for name in program.fields])
        for launch in launches:
            with steps.when(launch.blocks):
                self._launch(steps, program, constants, block(words, maps), launch)

    def tensor_maps(self, steps: Steps, box_rows: int, *matrices: tuple[Matrix, Int, Int]) -> Int:
        """Returns the address of a TensorMap (hopper.cuh) for each matrix of halves, with its rows and columns."""
        words = (_MAP_BYTES * len(matrices) + _MAP_ALIGNMENT) // 8
        maps = round_up(steps.now(block(*[0] * words)), _MAP_ALIGNMENT)
        for index, (matrix, rows, columns) in enumerate(matrices):
            shape = 2, matrix.address, block(columns, rows), block(2 * matrix.row_stride)
            box = block(_BOX_COLUMNS + box_rows * _HIGH), block(1 + _HIGH)
            layout = 0, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES, 0
            self._step(steps, "cuTensorMapEncodeTiled", maps + index * _MAP_BYTES, _SIXTEEN_BITS, *shape, *box, *layout)
        return maps

    def clear(self, steps: Steps, address: Int, size: Int) -> None:
        with steps.when(size):
            self._step(steps, "cuMemsetD8Async", address, 0, size, steps.stream)

    def fetch(self, steps: Steps, address: Int, otherwise: Int, is_wanted: Int) -> Int:
        """Returns the int64 at that address, for which the host waits; or `otherwise`, as it must in a CUDA graph."""
        capture_status = steps.now(block(0))
        value = steps.now(block(otherwise))
        with steps.when(is_wanted):
            self._step(steps, "cuStreamIsCapturing", steps.stream, capture_status)
            with steps.when(1 - steps.load(capture_status)):
                self._step(steps, "cuMemcpyDtoHAsync_v2", value, address, 8, steps.stream)
                self.wait(steps)
        return steps.load(value)

    def wait(self, steps: Steps) -> None:
        """Makes the host wait for all that the stream has been given."""
        self._step(steps, "cuStreamSynchronize", steps.stream)

    def ensure_context(self) -> int:
        """Makes sure that this thread has a context.

        Autograd's may have none, and get one here, or else torch's next cuBLAS call would warn.
        """
        current = c_void_p()
        self._driver.cuCtxGetCurrent(byref(current))
        if not current:
            current = self._context
            self._call("cuCtxSetCurrent", current)
        return current.value or 0

    def part_for(self, stream: int, context: int) -> "Gpu":
        """Returns the card as the stream's kernels have it. A green context or MPS can give them only a part.

        `context` is the thread's current one, or 0 if that belongs to another GPU.
        """
        if not context:
            with self.current():
                return self.part_for(stream, self._context.value or 0)
        usable = self._usable_multiprocessors(stream, context)
        if usable >= self.multiprocessors:
            return self
        if usable not in self._parts:
            part = copy.copy(self)
            part.multiprocessors = usable
            part.resident_clusters = functools.cache(lambda size: 0)  # its multiprocessors need not be neighbours
            self._parts[usable] = part
        return self._parts[usable]

    def _usable_multiprocessors(self, stream: int, context: int) -> int:
        green = c_void_p()
        if self._has_green_contexts:
            self._call("cuStreamGetGreenCtx", c_void_p(stream), byref(green))
        if green:
            resource = (c_int * _RESOURCE_INTEGERS)()
            self._call("cuGreenCtxGetDevResource", green, resource, _MULTIPROCESSOR_RESOURCE)
            return resource[_RESOURCE_COUNT]
        usable = self._property(_MULTIPROCESSORS)  # MPS lowers this to the current context's percentage
        if context != self._context.value:
            affinity = (c_int * 2)()  # its kind and its count, if the context was made with one
            is_refused = self._driver.cuCtxGetExecAffinity(affinity, _MULTIPROCESSOR_AFFINITY)
            return usable if is_refused else min(usable, affinity[1])
        return usable

    def _launch(self, steps: Steps, program: Program, constants: Constants, arguments: Int, launch: Launch) -> None:
        attribute = block(*_attribute(launch)) if launch.cooperative or launch.cluster > 1 else 0
        configuration = block(*_configuration(launch, steps.stream, attribute))
        kernel, _ = self._kernel(program, constants, launch.kernel)
        self._step(steps, "cuLaunchKernelEx", configuration, kernel.value or 0, arguments, 0)

    def _step(self, steps: Steps, name: str, *arguments: Int) -> None:
        steps.call(function_address(self._driver, name), *arguments, explain=functools.partial(self._explain, name))

    def _explain(self, name: str, status: int) -> str:
        text = c_char_p()
        self._driver.cuGetErrorString(status, byref(text))
        return f"CUDA driver error {status} in {name}: {(text.value or b'unknown').decode()}"

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._driver, name)(*arguments)
        if status:
            raise RuntimeError(self._explain(name, status))

    def _property(self, number: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), number, self._device)
        return value.value

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _load(self, program: Program, constants: Constants) -> c_void_p:
        from ctckit.runtime.cuda import nvrtc

        image = nvrtc.image(program, constants, self.capability)
        no_options = (None, None, 0)
        library = c_void_p()
        self._call("cuLibraryLoadData", byref(library), image, *no_options, *no_options)
        return library

    def _kernel(self, program: Program, constants: Constants, name: str) -> tuple[c_void_p, c_void_p]:
        """Returns the kernel's handle for any context, and for the primary one.

        It may have all shared memory and any cluster.
        """
        with self._loading, self.current():
            library = self._library(program, constants)
            kernel = c_void_p()
            self._call("cuLibraryGetKernel", byref(kernel), library, name.encode())
            self._call("cuKernelSetAttribute", _MOST_DYNAMIC_SHARED_BYTES, self.shared_bytes, kernel, self._device)
            if self.capability >= 90:
                self._call("cuKernelSetAttribute", _LARGE_CLUSTERS_ALLOWED, 1, kernel, self._device)
            function = c_void_p()
            self._call("cuKernelGetFunction", byref(function), kernel)  # loads it now, not in a launch
        return kernel, function

    def _resident_clusters(self, size: int) -> int:
        """Returns how many clusters of `size` blocks run at once, at one block a multiprocessor; 0 if none can."""
        if self.capability < 90:
            return 0
        launch = Launch("placeholder", size, 256, self.shared_bytes, size)
        function = self._kernel(UPLOAD, UPLOAD_CONSTANTS, launch.kernel)[1]
        attribute = np.array(_attribute(launch))
        configuration = struct.pack("7q", *_configuration(launch, 0, attribute.ctypes.data))
        with self.current():
            count = c_int()
            refused = self._driver.cuOccupancyMaxActiveClusters(byref(count), function, configuration)
        return 0 if refused else count.value
