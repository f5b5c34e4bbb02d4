"""A CUDA driver and a cuBLAS made of host code, so that the real plans drive the real kernels with no GPU.

The kernels are built by g++ against ptx.cuh here. "Device memory" is torch's CPU memory.
"""

import ctypes
import functools
import re
import struct
import subprocess
import tempfile
import threading
import types
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path

import torch
from cuda.bindings import driver as api

from ctckit.frontends.torch import devices
from ctckit.runtime import cache
from ctckit.runtime.cuda import driver, gpu, nvrtc
from ctckit.runtime.libraries import function_address

_ENTRY = """
extern "C" int launch(void* kernel, void** given, unsigned blocks, unsigned threads, unsigned shared,
                      unsigned cluster, unsigned resident, int reversed) {
  static void *chosen, **arguments;
  chosen = kernel, arguments = given;
  shim::entry = [] {
    if constexpr (sizeof(Values) == 1) ((void (*)(Job))chosen)(*(Job*)arguments[0]);
    else ((void (*)(Job, Values))chosen)(*(Job*)arguments[0], *(Values*)arguments[1]);
  };
  return shim::launch(blocks, threads, shared, cluster, resident, reversed);
}
"""
_FLAGS = "-std=c++20 -w -fPIC -fno-strict-aliasing -fwrapv -ffp-contract=off -U_FORTIFY_SOURCE -I."
_FLAGS += " -fno-gnu-unique"  # or all the libraries would share the first one's inline variables
_RESIDENT_BLOCKS = 3  # of a launch that promises nothing: few, so that a wait for a later block deadlocks
_DATA_TYPES = {0: torch.float32, 1: torch.float64, 2: torch.float16, 14: torch.bfloat16}
CONTEXT, STREAM, HANDLE = 0x1000, 0x2000, 0x3000  # a device's own is this plus its index
GREEN = 0x4000


def _own(*names):
    return {name: Path(__file__).with_name(name).read_bytes() for name in names}


def _built(name, files, *arguments):
    def build():
        with tempfile.TemporaryDirectory() as folder:
            for path, content in files.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(content)
            command = ["g++", *_FLAGS.split(), *arguments, "-o", "built"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            return Path(folder, "built").read_bytes()

    return cache.fetch(f"shim-{name}", (files, arguments, _FLAGS), build)


@functools.cache
def _library(program, constants, edit):
    texts = program.headers | {program.path.name: program.source}
    has_values = any("struct Values" in text for text in texts.values())  # few kernels have this second argument
    texts[program.path.name] += _ENTRY if has_values else "struct Values {};" + _ENTRY
    for name in [name for name in texts if edit and Path(name).name == edit[0]]:
        assert edit[1] in texts[name]
        texts[name] = texts[name].replace(*edit[1:])
    files = {name: text.encode() for name, text in texts.items()} | _own("fibers.h")
    files |= {
        f"runtime/cuda/{name}": text
        for name, text in _own("ptx.cuh", "hopper.cuh").items()
        if f"runtime/cuda/{name}" in files
    }
    files["fibers.o"] = _built("fibers", _own("fibers.h", "fibers.cpp"), "-O2", "-c", "fibers.cpp")
    defines = [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in constants]
    code = _built(program.path.stem, files, "-O1", "-shared", *defines, "fibers.o", "-x", "c++", program.path.name)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.so")).write_bytes(code)
        return ctypes.CDLL(str(path))


def _read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _matrix(address, dtype, stride, rows, columns, transposed=False):
    """Column-major, as cuBLAS takes it."""
    stored = (columns, rows) if transposed else (rows, columns)
    assert stride >= stored[0]
    size = ((stored[1] - 1) * stride + stored[0]) * dtype.itemsize
    tensor = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).as_strided(stored, (1, stride))
    return tensor.T if transposed else tensor


class Driver:
    """Two H100s. Launches take turns between the two orders of warps, unless `orders` says otherwise.

    Each `cu` method is exported as a C function, which plans call. Its docstring spells the types: i is an int, and any
    other a word. `Bindings` has what is called from Python.
    """

    def __init__(self, monkeypatch, capability=90):
        self.properties = {16: 132, 38: 50 << 20, 75: capability // 10, 76: capability % 10, 97: 227 << 10}
        self.orders = (False, True, True)  # three, so that a repeated call swaps its launches' orders
        self.green_multiprocessors = 0  # of the green context that every stream belongs to, if there is one
        self.affinity = 0  # the multiprocessors that MPS gives a context other than the primary one
        self.is_capturing = False  # whether streams say that they are recording a graph; launches run all the same
        self.edit = None  # (file, old text, new text), to try a broken kernel
        self.launches, self._handles, self._error, self._thread = [], [None], b"", threading.local()
        library = types.SimpleNamespace(**{name: self._exported(name) for name in dir(self) if name.startswith("cu")})
        monkeypatch.setattr(gpu, "open_library", lambda *names: library)
        bindings = Bindings(self, library)
        monkeypatch.setattr(driver, "bindings", lambda: bindings)
        monkeypatch.setattr(nvrtc, "image", self._image)

    @property
    def contexts(self):
        """This thread's stack of them."""
        return vars(self._thread).setdefault("contexts", [])

    def _exported(self, name):
        method = getattr(self, name)

        def guarded(*arguments):
            try:
                method(*arguments)
            except Exception as error:
                self._error = f"{type(error).__name__}: {error}".encode()
                return 999
            return 0

        kinds = [c_int if letter == "i" else c_void_p for letter in re.match(r"\w*", method.__doc__)[0]]
        return ctypes.CFUNCTYPE(c_int, *kinds)(guarded)

    def _image(self, program, constants, capability):
        return b"%d" % self._handle(_library(program, constants, self.edit))

    def _handle(self, thing):
        self._handles.append(thing)
        return len(self._handles) - 1

    def _check_owner(self, value, first):
        assert value - first == self.contexts[-1] - CONTEXT, "it belongs to another device than the current context"

    def cuCtxPushCurrent(self, context):
        """p"""
        self.contexts.append(context)

    def cuCtxPopCurrent(self, result):
        """p"""
        c_int64.from_address(result).value = self.contexts.pop()

    def cuMemsetD8Async(self, address, value, size, stream):
        """pipp"""
        self._check_owner(stream, STREAM)
        ctypes.memset(address, value, size)

    def cuTensorMapEncodeTiled(self, result, kind, rank, address, sizes, strides, box, steps, *layout):
        """piipppppiiii"""
        (columns, rows), (stride,), (box_columns, box_rows) = _read("2Q", sizes), _read("Q", strides), _read("2I", box)
        assert (kind, rank, box_columns, _read("2I", steps), layout) == (1, 2, 64, (1, 1), (0, 3, 2, 0))
        assert result % 64 == address % 16 == stride % 16 == 0 and rows > 0 and 0 < columns <= stride // 2
        ctypes.memmove(result, struct.pack("5q", address, rows, columns, stride, box_rows), 40)

    def cuStreamIsCapturing(self, stream, result):
        """pp"""
        c_int.from_address(result).value = self.is_capturing

    def cuMemcpyDtoHAsync(self, result, address, size, stream):
        """pppp"""
        self._check_owner(stream, STREAM)
        ctypes.memmove(result, address, size)

    def cuStreamSynchronize(self, stream):
        """p"""
        assert not self.is_capturing
        self.launches.append("wait")

    def _configuration(self, address):
        blocks, *grid, threads, y, z, shared, stream, attributes, count = _read("7I2PI", address)
        assert blocks > 0 and threads % 32 == 0 and [*grid, y, z] == [1] * 4 and shared <= self.properties[97]
        kind, _, value, *rest = _read("5I", attributes) if count else (0, 0, 0)
        assert (count, kind, rest) in ((0, 0, []), (1, 2, [0, 0]), (1, 4, [1, 1]))
        return blocks, threads, shared, value if kind == 4 else 1, kind == 2, stream

    def cuLaunchKernelEx(self, configuration, function, arguments, extra):
        """pppp"""
        library, context, kernel = self._handles[function]
        *shape, cooperative, stream = self._configuration(configuration)
        self._check_owner(context, CONTEXT)
        self._check_owner(stream, STREAM)
        usable = self.green_multiprocessors or self.affinity or self.properties[16]
        assert not extra and (not cooperative or shape[0] <= usable)
        order, resident = (
            self.orders[len(self.launches) % len(self.orders)],
            shape[0] if cooperative else _RESIDENT_BLOCKS,
        )
        self.launches.append(kernel)
        assert not library.launch(getattr(library, kernel), c_void_p(arguments), *shape, resident, order), (
            f"{kernel} deadlocked"
        )

    def cublasCreate_v2(self, result):
        """p"""
        c_int64.from_address(result).value = HANDLE + self.contexts[-1] - CONTEXT

    def cublasSetStream_v2(self, handle, stream):
        """pp"""

    def cublasSgeam(self, handle, flip_a, flip_b, m, n, alpha, a, a_stride, beta, b, b_stride, c, c_stride):
        """piiiippippipi"""
        self._check_owner(handle, HANDLE)
        assert _read("f", alpha) + _read("f", beta) == (1, 0) and (b, b_stride, flip_b) == (c, c_stride, 0)
        _matrix(c, torch.float32, c_stride, m, n).copy_(_matrix(a, torch.float32, a_stride, m, n, flip_a))

    def cublasGemmEx(self, handle, flip_a, flip_b, m, n, k, alpha, a, a_type, a_stride, b, b_type, b_stride, *rest):
        """piiiiippiipiippiiii"""
        beta, c, c_type, c_stride, compute, _ = rest
        self._check_owner(handle, HANDLE)
        (alpha,), (beta,) = (_read("d" if compute == 70 else "f", factor) for factor in (alpha, beta))
        left = _matrix(a, _DATA_TYPES[a_type], a_stride, m, k, flip_a)
        right = _matrix(b, _DATA_TYPES[b_type], b_stride, k, n, flip_b)
        result, product = _matrix(c, _DATA_TYPES[c_type], c_stride, m, n), alpha * (left.double() @ right.double())
        result.copy_(product + beta * result if beta else product)

    def cublasGemmStridedBatchedEx(self, *arguments):
        """piiiiippiippiipppiipiii"""
        head, beta, (count, *tail) = arguments[:7], arguments[15], arguments[20:]
        for index in range(count):
            a, b, c = (
                (address + index * (stride or 0) * _DATA_TYPES[kind].itemsize, kind, row_stride)
                for address, kind, row_stride, stride in (arguments[first : first + 4] for first in (7, 11, 16))
            )
            self.cublasGemmEx(*head, *a, *b, beta, *c, *tail)


class Bindings:
    """Stands in for `cuda.bindings.driver`, with its real types and constants. A call returns its status first."""

    def __init__(self, card, library):
        self.card, self.library = card, library

    def __getattr__(self, name):
        assert name.startswith("CU"), f"the shim has no {name}"
        return getattr(api, name)

    def cuInit(self, flags):
        return (0,)

    def cuDriverGetVersion(self):
        return 0, 13000

    def cuGetProcAddress(self, name, version, flags):
        return 0, function_address(self.library, name.decode()), 0

    def cuGetErrorString(self, status):
        return 0, self.card._error

    def cuDeviceGet(self, index):
        return 0, [0, 1][index]

    def cuDeviceGetAttribute(self, number, device):
        return 0, self.card.properties[int(number)]

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, api.CUcontext(CONTEXT + device)

    def cuCtxPushCurrent(self, context):
        self.card.contexts.append(int(context))
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, api.CUcontext(self.card.contexts.pop())

    def cuCtxGetCurrent(self):
        return 0, api.CUcontext([0, *self.card.contexts][-1])

    def cuCtxSetCurrent(self, context):
        self.card.contexts[-1:] = [int(context)]
        return (0,)

    def cuStreamGetGreenCtx(self, stream):
        return 0, api.CUgreenCtx(GREEN if self.card.green_multiprocessors else 0)

    def cuGreenCtxGetDevResource(self, green, kind):
        assert (int(green), int(kind)) == (GREEN, 1)
        resource = api.CUdevResource()
        resource.sm.smCount = self.card.green_multiprocessors
        return 0, resource

    def cuCtxGetExecAffinity(self, kind):
        assert int(kind) == 0 and self.card.affinity
        affinity = api.CUexecAffinityParam()
        affinity.param.smCount.val = self.card.affinity
        return 0, affinity

    def cuLibraryLoadData(self, image, *options):
        return 0, (self.card._handles[int(image)], self.card.contexts[-1])

    def cuLibraryGetKernel(self, library, name):
        return 0, api.CUkernel(self.card._handle((*library, name.decode())))

    def cuKernelSetAttribute(self, number, value, kernel, device):
        self.card._check_owner(device, 0)
        return (0,)

    def cuKernelGetFunction(self, kernel):
        return 0, api.CUfunction(int(kernel))

    def cuOccupancyMaxActiveClusters(self, function, configuration):
        return 0, self.card.properties[16] // self.card._configuration(configuration.getPtr())[3]


def open_device(monkeypatch, index=0):
    """torch's CPU tensors now count as that GPU's memory; lists and NumPy arrays are still the host's."""
    current = [0]

    class Switch:
        def __init__(self, chosen):
            self.chosen = chosen

        def __enter__(self):
            current.append(self.chosen)

        def __exit__(self, *error):
            current.pop()

    device = devices.CudaDevice(torch.device("cpu"), gpu.Gpu(index, 13))
    device._index = index
    monkeypatch.setitem(devices._devices, torch.device("cpu"), device)
    monkeypatch.setattr(devices, "_GPU_TYPES", {"cpu"})
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda chosen: STREAM + chosen, raising=False)
    stand_ins = {"current_device": lambda: current[-1], "current_blas_handle": lambda: HANDLE + current[-1]}
    cuda = types.SimpleNamespace(**vars(torch.cuda) | stand_ins | {"device": Switch})
    monkeypatch.setattr(devices, "cuda", cuda)
    return device
