"""What `ctckit info` reports."""

import importlib.util
import platform
from collections.abc import Iterator
from importlib import metadata

import ctckit
from ctckit.runtime import cache, files, target, threads
from ctckit.runtime.extras import MissingExtraError


def facts() -> Iterator[tuple[str, str]]:
    """Yields the rows of the report, each a name and a value."""
    yield "ctckit", ctckit.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in ("numpy", "numba", "torch"):
        yield package, metadata.version(package) if importlib.util.find_spec(package) else "not installed"
    gpus = list(_gpus())  # imports torch, whose thread count then applies
    yield "cpu", f"{target.CPU_NAME}: SIMD kernels, {target.LANES} lanes, {threads.available()} threads"
    yield from gpus or [("cuda", "no GPU is available to torch")]
    yield from _opencl_devices()
    yield "cache", _cache()


def _opencl_devices() -> Iterator[tuple[str, str]]:
    if importlib.util.find_spec("pyopencl") is None:
        return
    import pyopencl

    try:
        names = [device.name for platform in pyopencl.get_platforms() for device in platform.get_devices()]
    except pyopencl.Error:
        names = []
    if not names:
        yield "opencl", "no driver"
    for name in names:
        yield "opencl", f"{name}: greedy decoding and masking"


def _gpus() -> Iterator[tuple[str, str]]:
    if importlib.util.find_spec("torch") is None:
        return
    import torch

    for index in range(torch.cuda.device_count()):
        kernels = "no kernels for ROCm; computed on the CPU" if torch.version.hip else _cuda_kernels(index)
        yield f"cuda:{index}", f"{torch.cuda.get_device_name(index)}: {kernels}"
    if torch.backends.mps.is_available():
        yield "mps", "no kernels; computed on the CPU"


def _cuda_kernels(index: int) -> str:
    """Says which kernels that GPU runs, or why it runs none."""
    import torch

    from ctckit.frontends.torch import device_of

    try:
        gpu = device_of(torch.empty(0, device=f"cuda:{index}")).gpu
        from ctckit.runtime.cuda import nvrtc

        compiler = ".".join(map(str, nvrtc.version()))
    except (MissingExtraError, RuntimeError) as error:
        return f"unusable: {error}"
    assert gpu is not None
    clusters = ", with clusters" if gpu.capability >= 90 else ""
    return f"CUDA kernels for sm_{gpu.capability} by NVRTC {compiler}{clusters}"


def _cache() -> str:
    folder = cache.folder()
    if folder is None or files.unwritable(folder):
        return "no writable folder, so every process compiles anew; set CTCKIT_CACHE"
    sizes = [path.stat().st_size for path in folder.glob("*.bin")]
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MB"
