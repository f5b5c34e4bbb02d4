"""Fixtures: the devices that a test runs on, poisoned memory, and the real data."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ctckit import cli
from ctckit.runtime import arrays, tensors
from tests.helpers import Target, optional, unavailable
from tests.shim import HostGpu

DATA = Path(os.environ.get("CTCKIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
# The CUDA kernels run on the GPU where there is one, and through the host shim elsewhere.
GPU = "cuda" if torch.cuda.is_available() else "shim"


def pytest_report_header():
    return f"CUDA kernels run on: {torch.cuda.get_device_name() if GPU == 'cuda' else 'the host shim'}"


def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: item.get_closest_marker("slow") is None
    )  # so that no worker is left with one at the end


def open_target(name, monkeypatch):
    if name != "shim":
        device = torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")
        return Target(name, device, tensors.device_for(device).gpu)
    if sys.platform != "linux" or shutil.which("g++") is None:
        unavailable("the host shim needs Linux and g++")
    # torch's CPU tensors now count as the GPU's memory; lists and NumPy arrays are still the host's.
    device, gpu = torch.device("cpu"), HostGpu()
    monkeypatch.setitem(tensors._devices, device, tensors.CudaDevice(device, gpu))
    monkeypatch.setattr(tensors, "_GPU_TYPES", {"cpu"})
    return Target(name, device, gpu)


@pytest.fixture(params=["cpu", GPU])
def on(request, monkeypatch):
    """Each kind of kernel in turn."""
    return open_target(request.param, monkeypatch)


@pytest.fixture(params=[GPU])
def on_gpu(request, monkeypatch):
    return open_target(request.param, monkeypatch)


@pytest.fixture(params=sorted({"cpu", GPU} - {"shim"}))
def on_hardware(request, monkeypatch):
    """For what is too large for the shim, or is about torch more than about the kernels."""
    return open_target(request.param, monkeypatch)


@pytest.fixture(params=["cuda"])
def on_cuda(request, monkeypatch):
    if GPU != "cuda":
        pytest.skip("needs a GPU")
    return open_target("cuda", monkeypatch)


@pytest.fixture
def on_shim(monkeypatch):
    return open_target("shim", monkeypatch)


@pytest.fixture(scope="session")
def queue():
    """An OpenCL queue: on a GPU if there is one, else on PoCL."""
    pyopencl = optional("pyopencl")
    try:
        devices = [device for platform in pyopencl.get_platforms() for device in platform.get_devices()]
    except pyopencl.Error:
        devices = []
    if not devices:
        unavailable("there is no OpenCL driver; Debian's is pocl-opencl-icd")
    device = max(devices, key=lambda device: bool(device.type & pyopencl.device_type.GPU))
    return pyopencl.CommandQueue(pyopencl.Context([device]))


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Every result and workspace starts as 0xFF bytes: NaN, or -1, wherever a kernel forgot to write."""
    torch.manual_seed(0)
    numpy_empty, torch_empty = arrays.Device.empty, tensors.TorchDevice.empty

    def poisoned_array(self, shape, dtype):
        array = numpy_empty(self, shape, dtype)
        array.reshape(-1).view(np.uint8).fill(0xFF if array.dtype != np.int64 else 0xEE)
        return array

    def poisoned_tensor(self, shape, dtype):
        tensor = torch_empty(self, shape, dtype)
        tensor.view(-1).view(torch.uint8).fill_(0xFF if tensor.dtype != torch.int64 else 0xEE)
        return tensor

    monkeypatch.setattr(arrays.Device, "empty", poisoned_array)
    monkeypatch.setattr(tensors.TorchDevice, "empty", poisoned_tensor)


@pytest.fixture
def threads():
    """Sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def real_data():
    def find(name):
        if not (DATA / name).exists():
            (pytest.skip if os.environ.get("CTCKIT_TEST_WITHOUT_DATA") else unavailable)(
                f"{name} is not under CTCKIT_TEST_DATA"
            )
        return DATA / name

    return find


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, checks its exit status, and returns what it printed."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["ctckit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        captured = capsys.readouterr()
        assert ending.value.code == status, captured.err
        return captured

    return run
