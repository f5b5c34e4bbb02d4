"""Every way of dividing a layer over a GPU, forced in turn, and the choice among them."""

import itertools

import pytest
import torch

from ctckit.rnn.cuda import division, tiers
from ctckit.rnn.cuda.division import HALVES, SCALED, SPLIT, TF32, THROUGH_L2, WITHIN_BLOCK, WITHIN_CLUSTER, Division
from ctckit.rnn.layer import Activations, Form, Settings, Stack
from ctckit.runtime.sizes import ceil_div
from tests.helpers import same_bits
from tests.rnn.cases import assert_exact, make, problem, run


def force(monkeypatch, exchange, block_units, tile, operands=HALVES, **card):
    """Returns the divisions that have been used."""
    used = []

    def choose(gpu, stack, steps, sequences, backward):
        blocks, own_card = ceil_div(stack.layers[0].units, block_units), division.card_of(gpu)._replace(**card)
        used.append(Division(backward, operands, exchange, blocks, block_units, tile, own_card))
        needs_ampere = operands == TF32 or (operands, stack.dtype) == (HALVES, "bfloat16")
        if not used[-1].resident_groups(gpu) or (needs_ampere and gpu.capability < 80):
            pytest.skip("this GPU lacks the tier")
        return tiers.Tier(bool(stack.form.settings.allow_tf32), used[-1])

    monkeypatch.setattr(tiers, "choose", choose)
    return used


@pytest.mark.parametrize(
    "dtype, operands, units, exchange, block_units, tile",
    [
        (torch.float16, HALVES, 100, WITHIN_BLOCK, 128, 8),  # some weights in shared memory
        (torch.float32, TF32, 24, WITHIN_BLOCK, 32, 32),
        (torch.float32, SPLIT, 40, WITHIN_BLOCK, 64, 16),
        (torch.bfloat16, HALVES, 70, WITHIN_CLUSTER, 16, 8),  # half of the warps have no cells
        (torch.float32, SPLIT, 40, WITHIN_CLUSTER, 16, 8),
        (torch.float32, SCALED, 150, WITHIN_CLUSTER, 64, 16),
        (torch.float16, HALVES, 150, THROUGH_L2, 16, 16),
        (torch.bfloat16, SCALED, 48, THROUGH_L2, 16, 8),
        (torch.bfloat16, HALVES, 100, THROUGH_L2, 32, 32),
        (torch.float32, SPLIT, 70, THROUGH_L2, 32, 32),
        (torch.float32, TF32, 270, THROUGH_L2, 32, 8),  # a long h: four tiles a warp
    ],
    ids=str,
)
def test_forced_plan(on_gpu, monkeypatch, dtype, operands, units, exchange, block_units, tile):
    force(monkeypatch, exchange, block_units, tile, operands)
    module = make(on_gpu, 5, units, dtype, bidirectional=True, peepholes=True)
    assert_exact(on_gpu, module, 6, tile + 3, tf32=operands != SPLIT)


@pytest.mark.parametrize(
    "dtype, operands, units, exchange, block_units",
    [(torch.float32, SPLIT, 100, WITHIN_BLOCK, 128), (torch.float16, HALVES, 360, THROUGH_L2, 64)],
    ids=str,
)
def test_weights_that_do_not_fit_are_streamed(on_gpu, monkeypatch, dtype, operands, units, exchange, block_units):
    used = force(monkeypatch, exchange, block_units, 8, operands, shared_bytes=64 << 10)
    assert_exact(on_gpu, make(on_gpu, 5, units, dtype, bidirectional=True), 3, 9)
    assert all(each.streamed_fragments for each in used) and any(each.shared_fragments for each in used)


@pytest.mark.parametrize("operands", [SCALED, SPLIT])
@pytest.mark.parametrize("weights, state, gradient", [(1e-12, 1e12, 1e-20), (1, 1, 1e30)])
def test_scaled_operands_keep_the_range_of_float32(on_gpu, monkeypatch, operands, weights, state, gradient):
    force(monkeypatch, WITHIN_CLUSTER, *((16, 8) if operands == SPLIT else (32, 8)), operands)
    module = make(on_gpu, 5, 40, bidirectional=True, peepholes=True)
    for parameter in (module.weight_hh_l0, module.weight_hh_l0_reverse):
        parameter.data *= weights
    assert_exact(on_gpu, module, 4, 5, operands == SCALED, gradient, state)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_stepwise_tier(on_gpu, monkeypatch, dtype):
    monkeypatch.setattr(tiers, "choose", lambda *arguments: tiers.Tier(True))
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


def tier_of(gpu, units, dtype, activations=Activations(), backward=True):  # noqa: B008
    form = Form(("input_weights", "hidden_weights"), 1, Settings(activations, False, False))
    return tiers.choose(gpu, Stack(dtype, form, 1, (4 * units, 1), (4 * units, units)), 100, 8, backward)


@pytest.mark.parametrize("name", division.CARDS)
def test_plans_fit_other_cards(on_gpu, monkeypatch, name):
    monkeypatch.setenv("CTCKIT_PLAN_FOR", name)
    card = division.card_of(on_gpu.gpu, name)

    for units, dtype in itertools.product((1, 100, 256, 448), ("float16", "bfloat16", "float32")):
        plan = tier_of(on_gpu.gpu, units, dtype).division
        assert plan.shared_bytes <= card.shared_bytes and plan.blocks <= card.multiprocessors
        assert plan.exchange != WITHIN_CLUSTER or name == "sm_120"
        assert plan.operands == {"float16": HALVES, "bfloat16": SCALED if name == "sm_75" else HALVES}.get(dtype, SPLIT)
    assert tier_of(on_gpu.gpu, 8192, "float16").division is tier_of(on_gpu.gpu, 64, "float64").division is None


@pytest.mark.parametrize("name", division.CARDS)
@pytest.mark.parametrize("units, dtype", [(128, torch.float16), (512, torch.float16), (200, torch.float32)], ids=str)
def test_other_cards_plans_are_right(on_cuda, monkeypatch, name, units, dtype):
    monkeypatch.setenv("CTCKIT_PLAN_FOR", name)
    assert_exact(on_cuda, make(on_cuda, 5, units, dtype, bidirectional=True, peepholes=True), 5, 35, tf32=True)
