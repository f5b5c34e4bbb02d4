"""Machines that we cannot try: a second GPU, cards that are too new or too old, and two versions of cuBLAS."""

import contextlib
import ctypes
import subprocess
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ctckit
from ctckit.frontends.torch import devices
from ctckit.recognizer import recognizer
from ctckit.recognizer.models.network import Architecture, Network
from ctckit.recognizer.training import step
from ctckit.runtime.cuda import gpu, program
from ctckit.runtime.cuda.program import Launch
from tests.helpers import Target, optional, run_python
from tests.loss.cases import ragged
from tests.rnn.cases import assert_exact, make


@pytest.fixture
def shim(on_shim):
    return optional("tests.shim")


@pytest.mark.parametrize("current", [[], [0]], ids=["no context", "the first GPU's"])
def test_the_second_gpu_gets_its_own_context_stream_and_handle(on_shim, shim, monkeypatch, current):
    second = Target("shim", on_shim.device, shim.open_device(monkeypatch, 1).gpu)
    on_shim.driver.contexts[:] = before = [shim.CONTEXT + index for index in current]
    case = ragged(9, 2, 5, 3)
    assert ctckit.ctc_loss(case.logits, *case[1:], reduction="none").tolist() == pytest.approx(case.exact()[0])
    assert on_shim.driver.contexts == before and "upload" in on_shim.driver.launches
    assert_exact(second, make(second, 3, 5, torch.float64), 3, 2)
    assert on_shim.driver.contexts == (before or [shim.CONTEXT + 1])  # cuBLAS needs one, so a thread with none keeps it


def test_each_thread_is_left_with_the_current_gpus_context(on_shim, shim):
    def contexts_after_a_call():
        ctckit.greedy_decode(torch.zeros(2, 1, 3))
        return on_shim.driver.contexts

    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(contexts_after_a_call).result() == [shim.CONTEXT]


OTHER_CONTEXTS = {
    "green": "from torch.cuda.green_contexts import GreenContext\n"
    "(kept := GreenContext.create(num_sms=16, device_id=0)).set_context()",
    "as PyCUDA makes": "assert not ctypes.CDLL('libcuda.so.1').cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0)",
}


@pytest.mark.parametrize("kind", OTHER_CONTEXTS)
def test_kernels_wait_for_torchs_work_in_another_context(on_cuda, kind):
    if kind == "green" and not optional("torch.cuda.green_contexts").SUPPORTED:
        pytest.skip("this torch has no green contexts")
    code = f"""
import ctypes, torch, ctckit
torch.cuda.synchronize()
{OTHER_CONTEXTS[kind]}
x, lengths = torch.zeros(9, 2, 4, device="cuda"), torch.tensor([9, 9], device="cuda")
for value in (1, 2, 3):
    torch.cuda._sleep(100_000_000)
    last = ctckit.sequence_last(x.fill_(value), lengths)
    print(last.sum().item())
"""
    assert run_python(code).split() == ["8.0", "16.0", "24.0"]


@pytest.mark.parametrize("limit", ["green", "percentage", "affinity"])
def test_a_layer_fits_the_part_of_the_card_that_it_is_given(on_shim, shim, limit):
    layer, driver = make(on_shim, 3, 96, torch.float16, bidirectional=True), on_shim.driver
    x = torch.randn(12, 40, 3).half()
    with torch.no_grad():
        want = layer(x)[0]  # the same call on the whole card comes first, as its plan is remembered
        if limit == "green":
            driver.green_multiprocessors = 3
        else:  # MPS gives each context its share as it is made
            driver.properties[16], driver.affinity = (3, 132) if limit == "percentage" else (132, 3)
            driver.contexts.append(shim.CONTEXT + 0x100)
            driver._check_owner = lambda *_: None
        part = devices.device_of(x).usable_gpu()
        assert part.multiprocessors == 3 and part.resident_clusters(2) == 0
        torch.testing.assert_close(layer(x)[0], want, atol=2e-3, rtol=0)


def test_the_null_stream_is_green_only_in_a_green_context(on_shim, shim):
    on_shim.driver.properties[16] = 40  # the primary context's percentage
    on_shim.driver.green_multiprocessors = 3
    assert on_shim.gpu.part_for(0, shim.CONTEXT).multiprocessors == 40
    assert on_shim.gpu.part_for(0, shim.CONTEXT + 0x100).multiprocessors == 3


@pytest.mark.parametrize("way", ["set_context()", "a stream"])
def test_a_large_layer_trains_in_a_green_context(on_cuda, way):
    if not optional("torch.cuda.green_contexts").SUPPORTED:
        pytest.skip("this torch has no green contexts")
    code = f"""
import torch, ctckit
from torch.cuda.green_contexts import GreenContext
# `set_context` does not reach autograd's own thread, whose work would not wait for this one's, even in torch's layers.
torch.autograd.set_multithreading_enabled({way != "set_context()"})
def gradients():
    torch.cuda._sleep(100_000_000)
    return [torch.autograd.grad(layer(x)[0].float().square().sum(), x)[0] for layer in layers]
layers = [ctckit.nn.LSTM(64, units, bidirectional=True).cuda().half() for units in (128, 512)]
x = torch.randn(50, 32, 64, device="cuda", dtype=torch.half, requires_grad=True)
want = gradients()
torch.cuda.synchronize()
green = GreenContext.create(num_sms=16, device_id=0)
{"green.set_context()" if way == "set_context()" else "torch.cuda.set_stream(green.Stream())"}
print(max(float((got - each).norm() / each.norm()) for got, each in zip(gradients(), want)))
"""
    assert float(run_python(code)) < 5e-3


def test_a_failed_launch_is_explained_and_leaves_the_context_as_it_was(on_shim, shim):
    on_shim.driver.contexts[:] = before = [shim.CONTEXT + 1, shim.CONTEXT]
    on_shim.driver.properties[97] = 0  # no launch may now have shared memory
    with pytest.raises(RuntimeError, match="CUDA driver error 999 in cuLaunchKernelEx: AssertionError"):
        ctckit.ctc_loss(torch.zeros(2, 1, 3), [[1]])
    assert on_shim.driver.contexts == before and on_shim.driver.launches == ["upload", "read_rows"]


def test_a_training_step_is_captured_on_its_own_device(monkeypatch):
    current, captures = ["another"], []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen)
        yield
        current.pop()

    def graph(graph, pool=None, stream=None):
        captures.append((current[-1], stream))
        return contextlib.nullcontext()

    training = step.TrainingStep(Network(Architecture(8, (2, 2, 2), 2), 3), 0.0)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: f"a stream of {device}")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: types.SimpleNamespace(replay=lambda: None))
    training._graphed = True
    for _ in range(2):
        training(torch.rand(1, 32, 8), torch.tensor([8]), [[1]], 0.01)
    assert captures == [(torch.device("cpu"), "a stream of cpu")]


@pytest.mark.parametrize(
    "known, capability, want",
    [
        ([75, 80, 86, 90, 100, 120], 90, "sm_90"),
        ([75, 80, 86, 90, 100, 120], 103, "sm_100"),
        ([75, 80, 86, 90, 100, 120], 121, "sm_120"),
        ([75, 80, 86, 90, 100, 120], 110, "compute_100"),
        ([75, 80, 86, 90], 120, "compute_90"),
        ([75, 80, 86, 87, 89, 90, 100, 101, 120], 103, "sm_100"),  # as NVRTC 12.8 lists them; 101 is a Tegra
        ([75, 80, 86, 87, 89, 90, 100, 101, 120], 87, "sm_87"),
        ([75, 80, 86, 87, 90, 100, 110], 120, "compute_100"),
    ],
)
def test_a_card_that_nvrtc_does_not_know(monkeypatch, known, capability, want):
    nvrtc = optional("ctckit.runtime.cuda.nvrtc")
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, known))
    assert nvrtc.architecture(capability) == want
    image = nvrtc.image(gpu.UPLOAD, gpu.UPLOAD_CONSTANTS, capability)
    is_ptx = f".target sm_{want.partition('_')[2]}".encode() in image and image.endswith(b"\0")
    assert image.startswith(b"\x7fELF") if want.startswith("sm") else is_ptx


def test_a_card_that_is_too_old(shim, monkeypatch):
    shim.Driver(monkeypatch, capability=70)
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setattr(devices, "Gpu", lambda index, major: gpu.Gpu(0, major))
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    x = torch.zeros(2, 1, 3)
    for call in (ctckit.greedy_decode, ctckit.sequence_last, ctckit.nn.LSTM(3, 2), lambda x: ctckit.ctc_loss(x, [[1]])):
        with pytest.raises(RuntimeError, match=r"sm_75 \(Turing\) or later, and cuda:0 is sm_70"):
            call(x)
    with pytest.raises(ValueError, match="is sm_70; choose the device cpu"):
        recognizer.pick_device(None)


def test_the_cublas_that_torch_was_built_for_is_used(shim, tmp_path):
    for major in (12, 13):
        (tmp_path / "stub.c").write_text(f"int cublasGemmEx() {{ return {major}; }}")
        name = f"libcublas.so.{major}"
        subprocess.run(["gcc", "-shared", f"-Wl,-soname,{name}", "stub.c", "-o", name], cwd=tmp_path, check=True)
    code = f"""
import ctypes
from ctckit.runtime.cuda.gpu import Gpu
loaded = [ctypes.CDLL(r"{tmp_path}/libcublas.so.%d" % major, ctypes.RTLD_GLOBAL) for major in (13, 12)]
for major in (12, 13):
    gpu = Gpu.__new__(Gpu)
    gpu._cuda_major = major
    print(gpu.cublas.cublasGemmEx())
"""
    assert run_python(code).split() == ["12", "13"]


@pytest.mark.parametrize("launch", [Launch("", 5, 64, 9), Launch("", 8, 32, 0, 4), Launch("", 2, 32, cooperative=True)])
def test_launches_are_laid_out_as_nvidias_bindings_read_them(launch):
    driver = optional("cuda.bindings.driver")
    attribute = (ctypes.c_int64 * 9)(*gpu._attribute(launch))
    words = (ctypes.c_int64 * 7)(*gpu._configuration(launch, 77, ctypes.addressof(attribute)))
    config = driver.CUlaunchConfig(_ptr=ctypes.addressof(words))
    shape = [getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
    assert shape == [launch.blocks, 1, 1, launch.threads, 1, 1] and config.sharedMemBytes == launch.shared_bytes
    assert int(config.hStream) == 77 and config.numAttrs == (launch.cooperative or launch.cluster > 1)
    found = driver.CUlaunchAttribute(_ptr=ctypes.addressof(attribute))
    if launch.cooperative:
        assert found.id.name.endswith("_COOPERATIVE") and found.value.cooperative == 1
    else:
        size = found.value.clusterDim
        assert found.id.name.endswith("_CLUSTER_DIMENSION") and (size.x, size.y, size.z) == (launch.cluster, 1, 1)


def test_a_misspelt_field_of_a_job_is_an_error(tmp_path):
    (tmp_path / "a.cu").write_text("struct Job { long long rows, columns, spare; };")
    own = program.Program(tmp_path / "launcher.py", "a.cu", optional="spare")
    assert own.words_of({"rows": 1, "columns": 2, "for another kernel": 9}, {"rows": 3}) == [3, 2, 0]
    with pytest.raises(KeyError, match="cu was given no columns"):
        own.words_of({"rows": 1, "colums": 2}, {})
    with pytest.raises(KeyError, match="cu has no field spear"):
        own.words_of({"rows": 1, "columns": 2}, {"spear": 3})


def test_a_job_comes_from_what_is_included_and_is_checked_by_the_compiler(tmp_path, monkeypatch):
    nvrtc = optional("ctckit.runtime.cuda.nvrtc")
    monkeypatch.setattr(program, "_PACKAGE", tmp_path)
    jobs = {"first": "long long a;", "second": "long long b, c;  // d;\n float* e;", "narrow": "int f, g;"}
    for name, fields in jobs.items():
        (tmp_path / f"{name}.cuh").write_text(f"struct Job {{ {fields} }};\n")
        (tmp_path / f"{name}.cu").write_text(f'#include "{name}.cuh"\n')
    second, narrow = (program.Program(tmp_path / "launcher.py", f"{name}.cu") for name in ("second", "narrow"))
    assert second.fields == ["b", "c", "e"] and nvrtc.compile_program(second, (), 80)[0]
    with pytest.raises(RuntimeError, match="static assertion failed"):
        nvrtc.compile_program(narrow, (), 80)
