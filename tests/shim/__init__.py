"""A GPU made of host code: the real launchers drive the real CUDA kernels, built by g++ against ptx.cuh here."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

from ctckit.runtime import cache
from ctckit.runtime.cuda import Gpu
from ctckit.runtime.tensors import DTYPES

_ENTRY = """
extern "C" int launch(void (*kernel)(Job), const char* bytes, unsigned blocks, unsigned threads,
                      unsigned shared, unsigned cluster, unsigned resident, int reversed) {
  static Job job;
  static void (*chosen)(Job);
  memcpy(&job, bytes, sizeof job), chosen = kernel;
  shim::entry = [] { chosen(job); };
  return shim::launch(blocks, threads, shared, cluster, resident, reversed);
}
"""
_FLAGS = "-std=c++20 -O1 -w -shared -fPIC -fno-strict-aliasing -fwrapv -ffp-contract=off -U_FORTIFY_SOURCE"
_RESIDENT_BLOCKS = 3  # of a launch that promises nothing: few, so that a wait for a later block deadlocks


@functools.cache
def _library(program, constants, edit):
    files = program.headers | {"ptx.cuh": Path(__file__).with_name("ptx.cuh").read_text()}
    files["main.cpp"] = program.source + _ENTRY
    if edit is not None:
        name, old, new = edit
        name = "main.cpp" if name == program.path.name else name
        if name in files:
            assert old in files[name]
            files[name] = files[name].replace(old, new)
    defines = [f"-D{name}={int(value) if isinstance(value, bool) else value}" for name, value in constants]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.so")

        def build():
            for name, text in files.items():
                Path(folder, name).write_text(text)
            command = ["g++", *_FLAGS.split(), *defines, "main.cpp", "-o", "built.so"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            return Path(folder, "built.so").read_bytes()

        output.write_bytes(cache.fetch(f"shim-{program.path.stem}", (files, defines, _FLAGS), build))
        return ctypes.CDLL(str(output))


def _matrix(matrix, rows, columns, dtype):
    address, row_stride, transposed = matrix
    stored = (columns, rows) if transposed else (rows, columns)
    size = ((stored[0] - 1) * row_stride + stored[1]) * dtype.itemsize
    flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
    tensor = flat.as_strided(stored, (row_stride, 1))
    return tensor.T if transposed else tensor


class HostGpu(Gpu):
    """Looks like an H100. Launches take turns between the two orders of warps, unless `orders` says otherwise."""

    capability, multiprocessors, shared_bytes = 90, 132, 227 << 10

    def __init__(self):
        self.orders = (False, True, True)  # three, so that a repeated call swaps its launches' orders
        self.edit = None  # (file, old text, new text), to try a broken kernel
        self.launches = []

    def launch(self, program, constants, job, *launches):
        library = _library(program, constants, self.edit)
        for launch in launches:
            assert launch.blocks > 0 and launch.threads % 32 == 0 and launch.shared_bytes <= self.shared_bytes
            assert not launch.cooperative or launch.blocks <= self.multiprocessors
            resident = launch.blocks if launch.cooperative else _RESIDENT_BLOCKS
            order = self.orders[len(self.launches) % len(self.orders)]
            self.launches.append(launch.kernel)
            if library.launch(getattr(library, launch.kernel), job, *launch[1:5], resident, order):
                raise RuntimeError(f"{launch.kernel} deadlocked")

    def clear(self, address, size):
        ctypes.memset(address, 0, size)

    def resident_clusters(self, size):
        return self.multiprocessors // size if self.capability >= 90 else 0

    def multiplier(self, dtype, allow_tf32):
        kind = DTYPES[dtype]

        def multiply(c, a, b, sizes, add=False, wide=False):
            rows, columns, depth = sizes
            result = _matrix(c, rows, columns, torch.promote_types(kind, torch.float32) if wide else kind)
            product = _matrix(a, rows, depth, kind).double() @ _matrix(b, depth, columns, kind).double()
            result.copy_(product + result if add else product)

        return multiply
