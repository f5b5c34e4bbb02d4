"""Every way of dividing a layer over a GPU, forced in turn, and the choice among them."""

import pytest
import torch

from ctckit.rnn.cuda import division
from ctckit.rnn.cuda.division import THROUGH_L2, WITHIN_BLOCK, WITHIN_CLUSTER, Division
from ctckit.runtime.arrays import FLOAT_BYTES
from ctckit.runtime.sizes import ceil_div
from tests.helpers import same_bits
from tests.rnn.cases import assert_exact, make, problem, run


def force(monkeypatch, exchange, block_units, tile):
    def choose(gpu, sequences, units, directions, dtype, tf32, backward):
        blocks = ceil_div(units, block_units)
        plan = Division(backward, FLOAT_BYTES[dtype], exchange, blocks, block_units, tile, gpu.capability < 80)
        at_once = plan.resident_groups(gpu, division.card_of(gpu))
        if not at_once or plan.shared_bytes > gpu.shared_bytes or (dtype != "float16" and gpu.capability < 80):
            pytest.skip("this GPU lacks the tier")
        return plan, at_once

    monkeypatch.setattr(division, "choose", choose)


@pytest.mark.parametrize(
    "dtype, units, exchange, block_units, tile",
    [
        (torch.float16, 100, WITHIN_BLOCK, 128, 8),  # some weights in shared memory
        (torch.float32, 24, WITHIN_BLOCK, 32, 32),
        (torch.bfloat16, 70, WITHIN_CLUSTER, 16, 8),  # half of the warps have no cells
        (torch.float32, 150, WITHIN_CLUSTER, 64, 16),
        (torch.float16, 150, THROUGH_L2, 16, 16),
        (torch.float16, 48, THROUGH_L2, 16, 8),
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
    monkeypatch.setattr(division, "choose", lambda *arguments: (None, 0))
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


@pytest.mark.parametrize("name", division.CARDS)
def test_plans_fit_other_cards(on_gpu, monkeypatch, name):
    monkeypatch.setenv("CTCKIT_PLAN_FOR", name)
    card = division.card_of(on_gpu.gpu, name)

    def plan_for(units, dtype):
        return division.choose(on_gpu.gpu, 50, units, 2, dtype, False, True)

    for plan, at_once in (plan_for(units, "float16") for units in (1, 100, 256, 512)):
        assert plan.shared_bytes <= card.shared_bytes and at_once * plan.blocks <= card.multiprocessors
        assert plan.exchange != WITHIN_CLUSTER or name == "sm_120"
    assert plan_for(8192, "float16")[0] is plan_for(64, "float32")[0] is None
    assert (plan_for(64, "bfloat16")[0] is None) == (card.capability < 80)


@pytest.mark.parametrize("name", division.CARDS)
@pytest.mark.parametrize("units, dtype", [(128, torch.float16), (512, torch.float16), (200, torch.float32)], ids=str)
def test_other_cards_plans_are_right(on_cuda, monkeypatch, name, units, dtype):
    monkeypatch.setenv("CTCKIT_PLAN_FOR", name)
    assert_exact(on_cuda, make(on_cuda, 5, units, dtype, bidirectional=True, peepholes=True), 5, 35, tf32=True)
