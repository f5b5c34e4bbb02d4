"""What we ask of the CUDA driver from Python, through NVIDIA's bindings. Launches are made by plans, in native code."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

_INTERFACE_VERSION = 12000  # plans call the driver's functions as CUDA 12.0 declares them
_FIRST_WITH_GREEN_CONTEXTS = 12040
_CLUSTER_THREADS = 256  # of each block, when we ask how many clusters fit


class Kernel(NamedTuple):
    """A kernel that is loaded."""

    handle: int  # serves in any context
    function: Any  # serves in the primary context only


def bindings() -> Any:
    """Returns NVIDIA's module for the driver, which only those who use a GPU need to have."""
    from cuda.bindings import driver

    return driver


class Driver:
    """The driver, as it serves one card. `api` has its functions and constants."""

    def __init__(self, index: int) -> None:
        self.api = bindings()
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", index)
        major = self.attribute("COMPUTE_CAPABILITY_MAJOR")
        minor = self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability = 10 * major + minor  # 90 for sm_90
        self.shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")  # the most that a block may ask for
        self._has_green_contexts = self._call("cuDriverGetVersion") >= _FIRST_WITH_GREEN_CONTEXTS
        self._libraries: dict[bytes, Any] = {}
        self._loading = threading.Lock()

    @functools.cached_property
    def primary_context(self) -> int:
        """Returns the context that the frameworks use, unless their user makes another one current."""
        return int(self._call("cuDevicePrimaryCtxRetain", self._device))

    @functools.cached_property
    def _primary_multiprocessors(self) -> int:
        """Counts the primary context's share. MPS fixes that when it makes the context, so we ask only once."""
        with self.in_primary_context():
            return self.attribute("MULTIPROCESSOR_COUNT")

    def attribute(self, name: str) -> int:
        """Returns the card's attribute that cuda.h calls `CU_DEVICE_ATTRIBUTE_` and that name."""
        number = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self._call("cuDeviceGetAttribute", number, self._device)

    def address_of(self, function: str) -> int:
        """Returns where native code can call one of the driver's functions. The null stream is the legacy one."""
        flags = int(self.api.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        address = self._call("cuGetProcAddress", function.encode(), _INTERFACE_VERSION, flags)
        if not address:
            raise RuntimeError(f"the CUDA driver has no {function}; ctckit needs a driver for CUDA 12 or later")
        return int(address)

    def explain(self, function: str, status: int) -> str:
        """Returns the message for a function's status."""
        try:
            _, text = self.api.cuGetErrorString(self.api.CUresult(status))
        except ValueError:  # the driver is newer than the bindings
            text = None
        return f"CUDA driver error {int(status)} in {function}: {(text or b'unknown').decode()}"

    @contextlib.contextmanager
    def in_primary_context(self) -> Iterator[None]:
        """Makes the primary context this thread's current one, for the duration."""
        self._call("cuCtxPushCurrent", self.api.CUcontext(self.primary_context))
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def ensure_context(self) -> int:
        """Returns this thread's context, which becomes the primary one if it had none.

        Autograd's thread may have none, and torch's next cuBLAS call there would warn.
        """
        _, current = self.api.cuCtxGetCurrent()
        context = 0 if current is None else int(current)
        if context:
            return context
        self._call("cuCtxSetCurrent", self.api.CUcontext(self.primary_context))
        return self.primary_context

    def usable_multiprocessors(self, stream: int, context: int) -> int:
        """Counts those that a stream's kernels may use. `context` must be the thread's current one."""
        is_primary = context == self.primary_context
        may_be_green = stream != 0 or not is_primary  # the null stream belongs to the current context
        if may_be_green and self._has_green_contexts:
            green = self._call("cuStreamGetGreenCtx", self.api.CUstream(stream))
            if int(green):
                kind = self.api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
                resource = self._call("cuGreenCtxGetDevResource", green, kind)
                return resource.sm.smCount
        if is_primary:
            return self._primary_multiprocessors
        usable = self.attribute("MULTIPROCESSOR_COUNT")  # MPS lowers this to the current context's percentage
        is_refused, affinity = self.api.cuCtxGetExecAffinity(self.api.CUexecAffinityType.CU_EXEC_AFFINITY_TYPE_SM_COUNT)
        return usable if is_refused else min(usable, affinity.param.smCount.val)

    def load(self, image: bytes, name: str) -> Kernel:
        """Loads a kernel of a compiled program, and lets it have all the shared memory and any size of cluster."""
        attributes = self.api.CUfunction_attribute
        allowances = {attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: self.shared_bytes}
        if self.capability >= 90:
            allowances[attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
        with self._loading, self.in_primary_context():
            if image not in self._libraries:
                no_options: tuple[Any, ...] = [], [], 0
                self._libraries[image] = self._call("cuLibraryLoadData", image, *no_options, *no_options)
            kernel = self._call("cuLibraryGetKernel", self._libraries[image], name.encode())
            for attribute, value in allowances.items():
                self._call("cuKernelSetAttribute", attribute, value, kernel, self._device)
            function = self._call("cuKernelGetFunction", kernel)  # loads its code now, and not in a launch
        return Kernel(int(kernel), function)

    def resident_clusters(self, kernel: Kernel, size: int) -> int:
        """Counts the clusters of `size` blocks that run at once, at one block a multiprocessor; 0 if none can."""
        cluster = self.api.CUlaunchAttribute()
        cluster.id = self.api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = size
        cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
        launch = self.api.CUlaunchConfig()
        launch.gridDimX = size
        launch.blockDimX = _CLUSTER_THREADS
        launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
        launch.sharedMemBytes = self.shared_bytes
        launch.attrs = [cluster]
        launch.numAttrs = 1
        with self.in_primary_context():
            is_refused, count = self.api.cuOccupancyMaxActiveClusters(kernel.function, launch)
        return 0 if is_refused else count

    def _call(self, function: str, *arguments: object) -> Any:
        """Calls a function of the driver, and returns its first result, if it has one."""
        status, *results = getattr(self.api, function)(*arguments)
        if status:
            raise RuntimeError(self.explain(function, status))
        return results[0] if results else None
