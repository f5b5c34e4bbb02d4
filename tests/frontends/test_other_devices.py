"""Tensors on a device that has no kernels, as MPS, XPU and ROCm are, go by way of the CPU.

torch's lazy device stands in for those. It has autograd and no memory that we can read, and it needs no hardware.
"""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import ctckit
from ctckit.frontends.torch import gate

TARGETS, LENGTHS = [[1, 2], [3]], [6, 4]
LSTM = ctckit.nn.LSTM(5, 3)


def through_lstm(x):
    weights = {name: weight.detach().to(x.device) for name, weight in LSTM.named_parameters()}
    return torch.func.functional_call(LSTM, weights, (x,), {"lengths": LENGTHS})[0]


CALLS = {
    "ctc_loss": lambda x: ctckit.ctc_loss(x, TARGETS, LENGTHS),
    "transducer_loss": lambda x: ctckit.transducer_loss(
        x.transpose(0, 1)[:, :, None].repeat(1, 1, 3, 1), TARGETS, LENGTHS
    ),
    "linear_ctc_loss": lambda x: ctckit.linear_ctc_loss(x, torch.eye(4, 5).to(x.device), None, TARGETS, LENGTHS),
    "sequence_reverse": lambda x: ctckit.sequence_reverse(x, LENGTHS),
    "greedy_decode": lambda x: ctckit.greedy_decode(x, LENGTHS).ids,
    "forced_align": lambda x: ctckit.forced_align(x, TARGETS, LENGTHS).path,
    "lstm": through_lstm,
}


@pytest.fixture(scope="session")
def other_device():
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy")


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_come_back_on_the_callers_device(other_device, name):
    gate._warn_of_detour.cache_clear()
    here = torch.randn(6, 2, 5, generator=torch.Generator(), requires_grad=True)
    there = here.detach().to(other_device).requires_grad_()
    with pytest.warns(UserWarning, match="no kernels for lazy devices"):
        got = CALLS[name](there)
    want = CALLS[name](here)
    assert got.device.type == "lazy"
    torch.testing.assert_close(got.cpu(), want)
    if want.requires_grad:
        got.square().sum().backward()
        want.square().sum().backward()
        assert there.grad.device.type == "lazy"
        torch.testing.assert_close(there.grad.cpu(), here.grad)


def test_rocm_is_such_a_device_though_it_calls_itself_cuda(monkeypatch):
    gate._warn_of_detour.cache_clear()
    with FakeTensorMode():
        tensor = torch.empty(3, device="cuda")
        monkeypatch.setattr(torch.version, "hip", None)
        assert gate.via_cpu(tensor) is tensor
        monkeypatch.setattr(torch.version, "hip", "7.0")
        with pytest.warns(UserWarning, match="no kernels for ROCm"):
            assert gate.via_cpu(tensor).is_cpu
