"""Every way of dividing a layer over a GPU, forced in turn, and the choice among them."""

import pytest
import torch

from ctckit.lstm import cuda_plan
from ctckit.lstm.cuda_plan import THROUGH_L2, WITHIN_BLOCK, WITHIN_CLUSTER, Plan
from ctckit.runtime.arrays import FLOAT_BYTES, ceil_div
from tests.helpers import same_bits
from tests.lstm.cases import assert_exact, make, problem, run
from tests.shim import HostGpu


def force(monkeypatch, exchange, block_units, tile):
    def choose(gpu, sequences, units, directions, dtype, tf32, backward):
        plan = Plan(backward, FLOAT_BYTES[dtype], exchange, ceil_div(units, block_units), block_units, tile)
        if not plan.resident_groups(gpu) or (dtype != "float16" and gpu.capability < 80):
            pytest.skip("this GPU lacks the tier")
        return plan

    monkeypatch.setattr(cuda_plan, "choose", choose)


@pytest.mark.parametrize(
    "dtype, units, exchange, block_units, tile",
    [
        (torch.float16, 100, WITHIN_BLOCK, 128, 8),  # some weights in shared memory
        (torch.float32, 24, WITHIN_BLOCK, 32, 32),
        (torch.bfloat16, 70, WITHIN_CLUSTER, 16, 8),  # half of the warps have no cells
        (torch.float32, 150, WITHIN_CLUSTER, 64, 16),
        (torch.float16, 150, THROUGH_L2, 16, 16),
        (torch.bfloat16, 100, THROUGH_L2, 32, 32),
        (torch.float32, 270, THROUGH_L2, 32, 8),  # a long h: four tiles a warp
    ],
    ids=str,
)
def test_forced_plan(on_gpu, monkeypatch, dtype, units, exchange, block_units, tile):
    force(monkeypatch, exchange, block_units, tile)
    assert_exact(on_gpu, make(on_gpu, 5, units, dtype, bidirectional=True, peepholes=True), 6, tile + 3, tf32=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_stepwise_tier(on_gpu, monkeypatch, dtype):
    monkeypatch.setattr(cuda_plan, "choose", lambda *arguments: None)
    assert_exact(on_gpu, make(on_gpu, 9, 37, dtype, bidirectional=True, peepholes=True), 6, 5, tf32=True)


def test_polling_blocks_are_launched_in_waves_that_fit(on_gpu, monkeypatch):
    force(monkeypatch, THROUGH_L2, 16, 16)
    monkeypatch.setattr(on_gpu.gpu, "multiprocessors", 33)
    assert_exact(on_gpu, make(on_gpu, 5, 150, torch.float16, bidirectional=True, peepholes=True), 3, 20)


@pytest.mark.parametrize("exchange", [WITHIN_CLUSTER, THROUGH_L2])
def test_shares_the_gpu_with_other_streams(on_cuda, monkeypatch, exchange):
    force(monkeypatch, exchange, 16, 8)
    module = make(on_cuda, 16, 256, torch.float16, bidirectional=True)
    arguments = problem(on_cuda, module, 300, 32)  # 128 blocks, so that no two launches fit at once
    want, busy, results = run(module, *arguments), torch.randn(4096, 4096, device=on_cuda.device), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 3:
        with torch.cuda.stream(stream):
            busy @ busy
            results.append(run(module, *arguments))
    torch.cuda.synchronize()
    assert all(all(map(same_bits, got.values(), want.values())) for got in results)


@pytest.mark.parametrize(
    "capability, multiprocessors, kilobytes", [(75, 40, 64), (80, 108, 163), (89, 128, 99), (120, 170, 99)]
)
def test_plans_fit_other_cards(capability, multiprocessors, kilobytes):
    gpu = HostGpu()
    gpu.capability, gpu.multiprocessors, gpu.shared_bytes = capability, multiprocessors, kilobytes << 10
    for units in (1, 100, 256, 512):
        plan = cuda_plan.choose(gpu, 50, units, 2, "float16", False, True)
        assert plan.shared_bytes <= gpu.shared_bytes and plan.blocks <= multiprocessors
        assert plan.exchange != WITHIN_CLUSTER or capability >= 90
    assert cuda_plan.choose(gpu, 50, 8192, 2, "float16", False, True) is None
    assert cuda_plan.choose(gpu, 50, 64, 2, "float32", False, True) is None
    assert (cuda_plan.choose(gpu, 50, 64, 2, "bfloat16", False, True) is None) == (capability < 80)
