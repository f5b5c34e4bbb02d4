"""A private name of torch's, Dynamo's or Numba's that goes away may cost speed, and nothing else."""

import ctypes
import importlib.util
import json
import sys
import types

import numba
import pytest
import torch

import ctckit
from ctckit.frontends.torch import gate, internals, operators
from ctckit.nn import compiling
from ctckit.runtime import compiler, numba_pipeline, quick_pipeline, untraced
from ctckit.runtime.cpu.kernel import inline
from tests.helpers import run_python

TORCH_NAMES = [
    "_C._len_torch_dispatch_stack",
    "_C._are_functorch_transforms_active",
    "_C._is_tracing",
    "_C._dispatch_tls_is_dispatch_key_included",
    "DispatchKey",
    "_C._functorch.get_interpreter_stack",
    "_C._functorch.TransformType",
    "_C._get_fp32_precision_getter",
]


def results():
    """Uses each route: direct, transformed, traced and on the host."""
    torch.manual_seed(0)
    lstm, x = ctckit.nn.LSTM(4, 4), torch.randn(5, 2, 4, requires_grad=True)

    def loss(x):
        return ctckit.ctc_loss(ctckit.sequence_reverse(lstm(x, lengths=[5, 3])[0]), [[1], [2]])

    weight = torch.randn(1, 4)
    found = [torch.autograd.grad(loss(x), x)[0], torch.func.grad(loss)(x), torch.vmap(loss)(x[None].detach())]
    found += [ctckit.compat.paddle.lstm_layer(x[:, 0], [0, 5], weight, weight[0])[0]]
    return [*found, torch.tensor(ctckit.BeamDecoder("_abc").decode(x[:, 0])[0].score)]


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_torchs(monkeypatch, name):
    """torch itself needs these names, so they are gone only while ours are looked up."""
    want, (*path, last) = results(), name.split(".")
    with monkeypatch.context() as removal:
        removal.delattr(".".join(["torch", *path, last]))
        without = importlib.util.module_from_spec(internals.__spec__)
        internals.__spec__.loader.exec_module(without)
    for own in ("SEES_WATCHERS", "_is_tracing", "_transforms", "_GRAD", "_precision_of"):
        monkeypatch.setattr(internals, own, getattr(without, own))
    monkeypatch.setattr(gate, "SEES_WATCHERS", without.SEES_WATCHERS)
    assert [getattr(without, own) for own in ("_transforms", "_GRAD", "_precision_of")].count(None) or (
        not without.SEES_WATCHERS or without._is_tracing is torch.jit.is_tracing
    )
    torch.testing.assert_close(results(), want)


def test_torchs_forward_level(monkeypatch):
    want = results()
    monkeypatch.setattr(internals, "forward_ad", types.SimpleNamespace())
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: ctckit.ctc_loss(x, [1]), (torch.ones(2, 3),), (torch.ones(2, 3),))
    torch.testing.assert_close(results(), want)


def test_torchs_base_of_a_view(monkeypatch):
    monkeypatch.setattr(internals, "SEES_VIEWS", False)
    monkeypatch.delattr(internals, "base_of")
    x = torch.ones(3, 2, requires_grad=True)
    ctckit.sequence_mask(2 * x, [3, 1], inplace=True).sum().backward()
    assert x.grad.tolist() == [[2, 2], [2, 0], [2, 0]]
    with pytest.raises(RuntimeError, match="leaf"):
        ctckit.sequence_mask(x[:2], [2, 1], inplace=True)
    assert (x == 1).all()


def test_torchs_raw_stream(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: types.SimpleNamespace(cuda_stream=70 + index))
    assert internals.current_stream(1) == 71


def test_an_operators_argument_names_are_its_schemas():
    call = operators.define("test_names(Tensor a, Tensor? b, int[] c, float d=0.) -> (Tensor, Tensor)", max, max)
    with pytest.raises(TypeError, match="b is a torch"):
        call(torch.ones(1), torch.ones(1).to_sparse(), [1])


@pytest.mark.parametrize("gone", ["VariableBuilder", "wrap_module", "config", "allow_rnn", "patch"])
def test_dynamos(gone):
    def without_it(**names):
        return types.SimpleNamespace(**{name: value for name, value in names.items() if name != gone})

    inner = without_it(wrap_module=len)
    compiling._wrap(without_it(VariableBuilder=inner, config=without_it(allow_rnn=False, patch=None)), int)
    assert getattr(inner, "wrap_module", len) is len


def test_other_code_and_our_layers_run_when_dynamos_method_has_another_name():
    code = """
import torch, torch._dynamo.variables.builder as builder
stock = builder.VariableBuilder.wrap_module
del builder.VariableBuilder.wrap_module
import ctckit.nn
builder.VariableBuilder.wrap_module = stock
lstm, x = ctckit.nn.LSTM(3, 5), torch.randn(2, 1, 3)
torch.optim.SGD(lstm.parameters())
print(torch.allclose(torch.compile(lambda x: lstm(x.sin())[0], backend="eager")(x), lstm(x.sin())[0]))
"""
    assert run_python(code) == "True"


def test_host_code_stays_out_of_a_dynamo_that_has_moved(monkeypatch):
    monkeypatch.setattr(untraced, "_DYNAMO", "torch._no_such_module")
    monkeypatch.delitem(vars(untraced), "dynamo_has_moved", raising=False)
    is_traced = untraced.untraced(lambda x: torch.compiler.is_dynamo_compiling())
    assert not torch.compile(lambda x: is_traced(x + 1), backend="eager")(torch.ones(1))
    del vars(untraced)["dynamo_has_moved"]


def compiled_twice(monkeypatch, tmp_path):
    """Returns what a new kernel makes of 21, and the pipeline that compiled it."""
    monkeypatch.setenv("CTCKIT_CACHE", str(tmp_path))
    helper = inline(lambda number: 2 * number)
    address = compiler.load("twice", __file__, lambda: lambda number: helper(number), numba.int64(numba.int64))
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(21), numba_pipeline._in_use


def test_a_numba_that_we_know_takes_the_quick_pipeline(monkeypatch, tmp_path):
    version = tuple(map(int, numba.__version__.split(".")[:2]))
    wanted = quick_pipeline if version <= numba_pipeline.NEWEST_KNOWN else numba_pipeline.ORDINARY
    assert compiled_twice(monkeypatch, tmp_path) == (42, wanted)


@pytest.mark.parametrize(
    "name",
    [
        "numba.core.codegen.JITCodeLibrary",
        "numba.core.typed_passes.PreLowerStripPhis",
        "numba.core.compiler_machinery.PassManager",
    ],
)
def test_numbas(monkeypatch, tmp_path, name):
    monkeypatch.delattr(name)
    monkeypatch.delitem(sys.modules, quick_pipeline.__name__)
    monkeypatch.delattr(ctckit.runtime, "quick_pipeline")
    assert compiled_twice(monkeypatch, tmp_path) == (42, numba_pipeline.ORDINARY)


def test_numbas_that_is_missed_only_in_a_compilation(monkeypatch, tmp_path):
    monkeypatch.setitem(quick_pipeline._OPTIONS, "_an_option_that_is_gone", True)
    assert compiled_twice(monkeypatch, tmp_path) == (42, numba_pipeline.ORDINARY)


@pytest.mark.parametrize("setting", ["a newer Numba", "NUMBA_DISABLE_JIT"])
def test_real_kernels_compile_and_load_again(tmp_path, setting):
    code = "import numba; numba.__version__ = '0.999.0'\n" if setting == "a newer Numba" else ""
    code += "import ctckit; print(ctckit.ctc_loss_and_grad([[0.0, 0.0]] * 2, [1])[1][0].round(3).tolist())"
    variables = {"CTCKIT_CACHE": str(tmp_path), "NUMBA_DISABLE_JIT": str(int(setting == "NUMBA_DISABLE_JIT"))}
    assert [json.loads(run_python(code, **variables)) for _ in range(2)] == [[0.167, -0.167]] * 2
