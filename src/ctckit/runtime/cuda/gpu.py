"""One GPU as launchers see it: its limits, and the launches and other calls of the driver that go into plans."""

import contextlib
import copy
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ctckit.runtime.arrays import Matrix
from ctckit.runtime.cuda.driver import Driver, Kernel, bindings
from ctckit.runtime.cuda.program import WARP, Constants, Launch, Program
from ctckit.runtime.sizes import Int, Job, block, ceil_div, round_up, where
from ctckit.runtime.steps import UPLOAD_BYTES, Steps

OLDEST_CAPABILITY = 75
UPLOAD = Program(__file__, "upload.cu")
UPLOAD_CONSTANTS = (("CAPACITY", UPLOAD_BYTES // 4),)
_ATTRIBUTE_WORDS = 9  # of a CUlaunchAttribute
_MAP_BYTES = 128
_MAP_ALIGNMENT = 64
_BOX_COLUMNS = 64


class UnsupportedGpuError(RuntimeError):
    """The card is older than any that the kernels compile for."""


class MappedMatrix(NamedTuple):
    """A matrix that Hopper's copy engine is to read. It is measured in 16-bit words, whatever its values are."""

    matrix: Matrix
    rows: Int
    columns: Int


def open_library(on_linux: str, on_windows: str) -> ctypes.CDLL:
    return ctypes.CDLL(on_windows if sys.platform == "win32" else on_linux)


def _pair(first: Int, second: Int) -> Int:
    """Returns the word that holds two neighbouring 32-bit fields of a C struct."""
    return first + second * (1 << 32)


def _has_attribute(launch: Launch) -> bool:
    return launch.cooperative or launch.cluster > 1


def _configuration(launch: Launch, stream: Int, attribute: Int) -> list[Int]:
    """Returns the words of a CUlaunchConfig. They are written by hand because a plan's sizes are still symbols."""
    grid_and_block = _pair(launch.blocks, 1), _pair(1, launch.threads), _pair(1, 1)
    return [*grid_and_block, launch.shared_bytes, stream, attribute, _has_attribute(launch)]


def _attribute(launch: Launch) -> list[Int]:
    """Returns the words of the launch's CUlaunchAttribute."""
    kinds = bindings().CUlaunchAttributeID
    words: list[Int]
    if launch.cooperative:
        words = [int(kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE), 1]
    else:
        words = [int(kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), _pair(launch.cluster, 1), 1]
    return words + [0] * (_ATTRIBUTE_WORDS - len(words))


class Gpu:
    """A card, or the part of it that a stream may use. `cuda_major` is the CUDA that the framework was built for."""

    def __init__(self, index: int, cuda_major: int) -> None:
        self._cuda_major = cuda_major
        self._driver = Driver(index)
        self.capability = self._driver.capability
        if self.capability < OLDEST_CAPABILITY:
            raise UnsupportedGpuError(
                f"ctckit's kernels need a GPU of sm_{OLDEST_CAPABILITY} (Turing) or later, "
                f"and cuda:{index} is sm_{self.capability}"
            )
        self.multiprocessors = self._driver.attribute("MULTIPROCESSOR_COUNT")
        self.l2_bytes = self._driver.attribute("L2_CACHE_SIZE")
        self.shared_bytes = self._driver.shared_bytes
        self.current = self._driver.in_primary_context
        self.ensure_context = self._driver.ensure_context
        self.resident_clusters = functools.cache(self._resident_clusters)
        self._image = functools.cache(self._compile)
        self._address_of = functools.cache(self._driver.address_of)
        self._parts: dict[int, Gpu] = {}

    @functools.cached_property
    def cublas(self) -> ctypes.CDLL:
        """Opens cuBLAS by the name that the framework was linked against, since another version may be loaded too."""
        return open_library(f"libcublas.so.{self._cuda_major}", f"cublas64_{self._cuda_major}.dll")

    def part_for(self, stream: int, context: int) -> "Gpu":
        """Returns the card as the stream's kernels have it. A green context or MPS can give them only a part.

        `context` is the thread's current one, or 0 if that belongs to another GPU.
        """
        if not context:
            with self.current():
                return self.part_for(stream, self._driver.primary_context)
        usable = self._driver.usable_multiprocessors(stream, context)
        if usable >= self.multiprocessors:
            return self
        if usable not in self._parts:
            part = copy.copy(self)
            part.multiprocessors = usable
            part.resident_clusters = functools.cache(lambda size: 0)  # its multiprocessors need not be neighbours
            self._parts[usable] = part
        return self._parts[usable]

    @contextlib.contextmanager
    def issuing(self, steps: Steps) -> Iterator[None]:
        """Surrounds a plan's steps. It enters the context, and first copies the run's uploads to the device."""
        # A run brings no context if the caller's is another GPU's.
        context = where(steps.cuda_context > 0, steps.cuda_context, self._driver.primary_context)
        self._step(steps, "cuCtxPushCurrent", context)
        steps.uploaded = steps.scratch({"uploads": steps.upload_bytes})["uploads"]
        with steps.repeat(ceil_div(steps.upload_bytes, UPLOAD_BYTES)) as index:
            start = index * UPLOAD_BYTES
            job = block(steps.uploaded + start, (steps.upload_bytes - start) // 4)
            launch = Launch("upload", UPLOAD_BYTES // 4 // WARP, WARP)
            self._launch(steps, UPLOAD, UPLOAD_CONSTANTS, block(job, steps.uploads + start), launch)
        yield
        steps.call(self._address_of("cuCtxPopCurrent"), block(0))

    def launch(
        self,
        steps: Steps,
        program: Program,
        constants: Constants,
        job: Job,
        *launches: Launch,
        maps: Int = 0,
        **fields: Int,
    ) -> None:
        """Launches kernels of one program, in order, on the same job.

        `fields` are set for these launches alone. `maps` is what `tensor_maps` returned, for kernels that take those.
        """
        words = block(*program.words_of(job, fields))
        for launch in launches:
            with steps.when(launch.blocks):
                self._launch(steps, program, constants, block(words, maps), launch)

    def tensor_maps(self, steps: Steps, box_rows: int, *matrices: MappedMatrix) -> Int:
        """Returns the address of an array with a TensorMap (hopper.cuh) for each matrix."""
        api = self._driver.api
        sixteen_bits = int(api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16)
        layout = (
            int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
            int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        room = [0] * ((_MAP_BYTES * len(matrices) + _MAP_ALIGNMENT) // 8)
        maps = round_up(steps.now(block(*room)), _MAP_ALIGNMENT)
        for index, (matrix, rows, columns) in enumerate(matrices):
            place = maps + index * _MAP_BYTES
            axes = 2
            sizes = block(columns, rows)
            row_bytes = block(2 * matrix.row_stride)
            box = block(_pair(_BOX_COLUMNS, box_rows))
            element_strides = block(_pair(1, 1))
            shape = axes, matrix.address, sizes, row_bytes, box, element_strides
            self._step(steps, "cuTensorMapEncodeTiled", place, sixteen_bits, *shape, *layout)
        return maps

    def clear(self, steps: Steps, address: Int, size: Int) -> None:
        """Sets that many bytes to 0."""
        with steps.when(size):
            self._step(steps, "cuMemsetD8Async", address, 0, size, steps.stream)

    def fetch(self, steps: Steps, address: Int, otherwise: Int, is_wanted: Int) -> Int:
        """Returns the int64 at that address, for which the host waits; or `otherwise`, as it must in a CUDA graph."""
        capture_status = steps.now(block(0))
        value = steps.now(block(otherwise))
        with steps.when(is_wanted):
            self._step(steps, "cuStreamIsCapturing", steps.stream, capture_status)
            with steps.when(1 - steps.load(capture_status)):
                self._step(steps, "cuMemcpyDtoHAsync", value, address, 8, steps.stream)
                self.wait(steps)
        return steps.load(value)

    def wait(self, steps: Steps) -> None:
        """Makes the host wait for all that the stream has been given."""
        self._step(steps, "cuStreamSynchronize", steps.stream)

    def _launch(self, steps: Steps, program: Program, constants: Constants, arguments: Int, launch: Launch) -> None:
        attribute = block(*_attribute(launch)) if _has_attribute(launch) else 0
        configuration = block(*_configuration(launch, steps.stream, attribute))
        kernel = self._kernel(program, constants, launch.kernel)
        self._step(steps, "cuLaunchKernelEx", configuration, kernel.handle, arguments, 0)

    def _step(self, steps: Steps, function: str, *arguments: Int) -> None:
        """Writes down a call of one of the driver's functions."""
        explain = functools.partial(self._driver.explain, function)
        steps.call(self._address_of(function), *arguments, explain=explain)

    def _compile(self, program: Program, constants: Constants) -> bytes:
        from ctckit.runtime.cuda import nvrtc

        return nvrtc.image(program, constants, self.capability)

    def _kernel(self, program: Program, constants: Constants, name: str) -> Kernel:
        return self._driver.load(self._image(program, constants), name)

    def _resident_clusters(self, size: int) -> int:
        """Counts the clusters of `size` blocks that run at once, at one block a multiprocessor; 0 if none can."""
        if self.capability < 90:
            return 0
        return self._driver.resident_clusters(self._kernel(UPLOAD, UPLOAD_CONSTANTS, "placeholder"), size)
