"""Fixtures: the devices that a test runs on, poisoned memory, and the real data."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ctckit import cli
from ctckit.frontends.torch import devices, gate, rnn
from ctckit.output_layer import tiling
from ctckit.rnn.cuda import precompile
from ctckit.runtime import plan
from ctckit.runtime.devices import Device
from tests.helpers import Target, optional, unavailable

DATA = Path(os.environ.get("CTCKIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
os.environ |= {"JAX_NUM_CPU_DEVICES": "2", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# The CUDA kernels run on the GPU where there is one, and through the host shim elsewhere.
GPU = "cuda" if torch.cuda.is_available() else "shim"


def pytest_addoption(parser):
    parser.addoption("--every-utterance", action="store_true", help="give the real models all the shared speech")


def pytest_report_header():
    return f"CUDA kernels run on: {torch.cuda.get_device_name() if GPU == 'cuda' else 'the host shim'}"


def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: item.get_closest_marker("slow") is None
    )  # so that no worker is left with one at the end


def open_target(name, monkeypatch):
    if name != "shim":
        device = torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")
        return Target(name, device, devices.device_of(torch.empty(0, device=device)).gpu)
    if sys.platform != "linux" or shutil.which("g++") is None:
        unavailable("the host shim needs Linux and g++")
    shim = optional("tests.shim")
    driver = shim.Driver(monkeypatch)
    return Target(name, torch.device("cpu"), shim.open_device(monkeypatch).gpu, driver)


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


def poisoned(allocator):
    """Every result and workspace starts as 0xFF bytes: NaN, or -1, wherever a kernel forgot to write."""

    def for_dtype(device, dtype):
        allocate = allocator(device, dtype)

        def poison(*shape):
            array = allocate(*shape)
            byte, flat = 0xEE if dtype == "int64" else 0xFF, array.reshape(-1)
            flat.view(torch.uint8).fill_(byte) if torch.is_tensor(flat) else flat.view(np.uint8).fill(byte)
            return array

        return poison

    return for_dtype


def poisoned_again(allocator):
    """A small workspace is kept from call to call."""

    def for_device(device):
        allocate = allocator(device)

        def poison(size):
            workspace = allocate(size)
            workspace[:size] = 0xFF
            return workspace

        return poison if device.is_host else allocate

    return for_device


def gated(method):
    """No tensor's address is taken unless it is plain memory."""

    def take(*arguments):
        assert gate.is_plain(arguments[-1])
        return method(*arguments)

    return take


Device.allocator, devices.TorchDevice.allocator = map(poisoned, (Device.allocator, devices.TorchDevice.allocator))
Device.workspace_allocator = poisoned_again(Device.workspace_allocator)
precompile.MOST_AT_ONCE = 1  # a test needs only its own kernels
devices.TorchDevice.view = gated(devices.TorchDevice.view)
devices.TorchDevice.address_of = staticmethod(gated(devices.TorchDevice.address_of))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def tune(monkeypatch):
    """Sets something that plans are built from, until the test ends."""

    def change(owner, name, value):
        monkeypatch.setattr(owner, name, value)
        forget()

    def forget():
        plan.plan_for.cache_clear()
        rnn._calls.clear()

    yield change
    forget()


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


@pytest.fixture
def tile_bytes(request, tune):
    """Bounds an output layer's tiles by the test's parameter."""
    tune(tiling, "TILE_BYTES", dict.fromkeys(tiling.TILE_BYTES, (request.param, request.param)))
