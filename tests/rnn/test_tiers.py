"""Every way of dividing a layer over a GPU, forced in turn, and the choice among them."""

import itertools

import pytest
import torch

from ctckit.nn import GRU
from ctckit.rnn.cuda import costs, division, precompile, programs, tiers
from ctckit.rnn.cuda.division import HALVES, SCALED, SPLIT, TF32, THROUGH_L2, WITHIN_BLOCK, WITHIN_CLUSTER, Division
from ctckit.rnn.layer import LINEAR, Activations, Form, Settings, Stack
from ctckit.runtime.cuda import cublas, nvrtc
from ctckit.runtime.sizes import ceil_div
from tests.helpers import same_bits
from tests.rnn.cases import assert_exact, each_kind, make, misalign, problem, run


def force(monkeypatch, exchange, block_units, tile, operands=HALVES, **card):
    """Returns the divisions that have been used."""
    used = []

    def choose(gpu, stack, steps, sequences, backward):
        blocks, own_card = ceil_div(stack.layers[0].units, block_units), division.card_of(gpu)._replace(**card)
        gates = stack.form.settings.cell.gates
        used.append(Division(backward, operands, exchange, blocks, block_units, tile, own_card, gates))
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
        (torch.float32, SPLIT, 40, THROUGH_L2, 16, 8),
        (torch.bfloat16, HALVES, 100, THROUGH_L2, 32, 32),
        (torch.float32, SPLIT, 70, THROUGH_L2, 32, 32),
        (torch.float32, TF32, 270, THROUGH_L2, 32, 8),  # a long h: four tiles a warp
    ],
    ids=str,
)
@each_kind
def test_forced_plan(on_gpu, monkeypatch, dtype, operands, units, exchange, block_units, tile, kind):
    force(monkeypatch, exchange, block_units, tile, operands)
    module = make(on_gpu, 5, units, dtype, bidirectional=True, peepholes=True, kind=kind)
    assert_exact(on_gpu, module, 6, tile + 3, tf32=operands != SPLIT)


@pytest.mark.parametrize(
    "dtype, operands, units, exchange, block_units, tile",
    [
        (torch.float32, SPLIT, 40, WITHIN_BLOCK, 64, 16),
        (torch.bfloat16, HALVES, 70, WITHIN_CLUSTER, 16, 8),
        (torch.float16, HALVES, 100, THROUGH_L2, 32, 32),
    ],
    ids=str,
)
@each_kind
def test_resets_with_each_exchange(on_gpu, monkeypatch, dtype, operands, units, exchange, block_units, tile, kind):
    force(monkeypatch, exchange, block_units, tile, operands)
    module = make(on_gpu, 5, units, dtype, bidirectional=True, peepholes=True, kind=kind)
    assert_exact(on_gpu, module, 6, tile + 3, resets=0.3)


@pytest.mark.parametrize(
    "dtype, operands, units, exchange, block_units",
    [(torch.float32, SPLIT, 100, WITHIN_BLOCK, 128), (torch.float16, HALVES, 450, THROUGH_L2, 64)],
    ids=str,
)
@each_kind
def test_weights_that_do_not_fit_are_streamed(on_gpu, monkeypatch, dtype, operands, units, exchange, block_units, kind):
    used = force(monkeypatch, exchange, block_units, 8, operands, shared_bytes=64 << 10)
    assert_exact(on_gpu, make(on_gpu, 5, units, dtype, bidirectional=True, kind=kind), 3, 9)
    assert all(each.streamed_fragments for each in used) and any(each.shared_fragments for each in used)


@pytest.mark.parametrize(
    "dtype, operands, units, exchange, block_units, tile",
    [(torch.float16, HALVES, 100, THROUGH_L2, 32, 32), (torch.float32, SPLIT, 40, WITHIN_BLOCK, 64, 16)],
    ids=str,
)
def test_forced_plan_with_unaligned_weights(on_gpu, monkeypatch, dtype, operands, units, exchange, block_units, tile):
    force(monkeypatch, exchange, block_units, tile, operands)
    module = make(on_gpu, 5, units, dtype, bidirectional=True, peepholes=True)
    assert_exact(on_gpu, misalign(module), 3, 3)


def test_the_marks_of_messages_leave_a_state_of_zeros_as_it_is(on_gpu, monkeypatch):
    force(monkeypatch, THROUGH_L2, 32, 32)
    module = make(on_gpu, 5, 100, torch.float16, bidirectional=True, peepholes=True, bias=False)
    torch.nn.init.constant_(module.weight_hh_l0, 100)
    assert not module(on_gpu.put(torch.zeros(3, 2, 5), torch.float16))[0].any()


@pytest.mark.parametrize("operands", [SCALED, SPLIT])
@pytest.mark.parametrize("weights, state, gradient", [(1e-12, 1e12, 1e-20), (1, 1, 1e30)])
def test_scaled_operands_keep_the_range_of_float32(on_gpu, monkeypatch, operands, weights, state, gradient):
    force(monkeypatch, WITHIN_CLUSTER, *((16, 8) if operands == SPLIT else (32, 8)), operands)
    module = make(on_gpu, 5, 40, bidirectional=True, peepholes=True)
    for parameter in (module.weight_hh_l0, module.weight_hh_l0_reverse):
        parameter.data *= weights
    assert_exact(on_gpu, module, 4, 5, operands == SCALED, gradient, state)


@pytest.mark.parametrize("operands", [SCALED, SPLIT])
def test_a_grus_large_state_stays_in_range(on_gpu, monkeypatch, operands):
    """Unlike the LSTM's, it is not bounded after one step."""
    force(monkeypatch, WITHIN_CLUSTER, 16, 8, operands)
    module = make(on_gpu, 5, 40, kind=GRU, bidirectional=True)
    for parameter in (module.weight_hh_l0, module.weight_hh_l0_reverse):
        parameter.data *= 1e-6
    assert_exact(on_gpu, module, 4, 5, operands == SCALED, 1e-20, 1e6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@each_kind
def test_stepwise_tier(on_gpu, monkeypatch, dtype, kind):
    monkeypatch.setattr(tiers, "choose", lambda *arguments: tiers.Tier(True))
    assert_exact(on_gpu, make(on_gpu, 9, 37, dtype, bidirectional=True, peepholes=True, kind=kind), 6, 5, tf32=True)


def test_polling_blocks_are_launched_in_waves_that_fit(on_gpu, monkeypatch):
    force(monkeypatch, THROUGH_L2, 16, 16)
    monkeypatch.setattr(on_gpu.gpu, "multiprocessors", 33)
    assert_exact(on_gpu, make(on_gpu, 5, 150, torch.float16, bidirectional=True, peepholes=True), 3, 20)


@pytest.mark.parametrize("exchange", [WITHIN_CLUSTER, THROUGH_L2])
@each_kind
def test_shares_the_gpu_with_other_streams(on_cuda, monkeypatch, exchange, kind):
    force(monkeypatch, exchange, 16, 8)
    module = make(on_cuda, 16, 256, torch.float16, bidirectional=True, kind=kind)
    arguments = problem(on_cuda, module, 300, 32)  # 128 blocks, so that no two launches fit at once
    want, busy, results = run(module, *arguments), torch.randn(4096, 4096, device=on_cuda.device), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 3:
        with torch.cuda.stream(stream):
            busy @ busy
            results.append(run(module, *arguments))
    torch.cuda.synchronize()
    assert all(all(map(same_bits, got.values(), want.values())) for got in results)


@pytest.mark.parametrize("steps", [3, 4])
def test_few_steps_go_stepwise_within_the_same_plan(on_shim, monkeypatch, steps):
    force(monkeypatch, WITHIN_BLOCK, 64, 16, SPLIT)
    choose = tiers.choose
    monkeypatch.setattr(tiers, "choose", lambda *arguments: choose(*arguments)._replace(least_steps=4))
    assert_exact(on_shim, make(on_shim, 5, 40, bidirectional=True, peepholes=True), steps, 3)
    assert {"recurrence", "step_forward"} & set(on_shim.driver.launches) == {
        "step_forward" if steps < 4 else "recurrence"
    }


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("dtype, steps", [(torch.float16, 5), (torch.float32, 5), (torch.float32, 0)], ids=str)
def test_projection_either_way(on_gpu, monkeypatch, folds, dtype, steps):
    monkeypatch.setattr(tiers, "folding_pays", lambda *arguments: folds)
    assert_exact(on_gpu, make(on_gpu, 9, 37, dtype, proj_size=11, bidirectional=True, peepholes=True), steps, 5)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@each_kind
def test_one_step_in_one_kernel(on_gpu, monkeypatch, dtype, has_state, kind):
    monkeypatch.setattr(tiers, "choose", lambda *arguments: tiers.Tier(False, one_step=not arguments[-1]))
    assert_exact(
        on_gpu, make(on_gpu, 70, 37, dtype, bidirectional=True, peepholes=True, kind=kind), 1, 11, has_state=has_state
    )


@pytest.mark.parametrize("steps, sequences", [(0, 2), (8, 1), (7, 3), (8, 3)])
@pytest.mark.parametrize("bidirectional", [False, True])
@each_kind
def test_few_rows_are_multiplied_without_cublas(on_gpu, tune, steps, sequences, bidirectional, kind):
    tune(tiers, "choose", lambda *arguments: tiers.Tier(False, least_cublas_rows=24))
    module = make(on_gpu, 70, 37, num_layers=2, bidirectional=bidirectional, kind=kind)
    assert_exact(on_gpu, module, steps, sequences)
    assert on_gpu.driver is None or ("input_product" in on_gpu.driver.launches) == (0 < steps * sequences < 24)


def test_only_a_small_layer_in_true_float32_does_without_cublas(on_shim):
    def least_rows(units=128, dtype="float32", allow_tf32=False, sequences=1):
        stack = stack_of(units, dtype, allow_tf32=allow_tf32)
        return tiers.choose(on_shim.gpu, stack, 8, sequences, False).least_cublas_rows

    assert least_rows() > 8
    assert least_rows(units=2048) == least_rows(dtype="float16") == least_rows(allow_tf32=True) == 0
    assert least_rows(sequences=100) == 0


def stack_of(units, dtype, activations=Activations(), projection=0, allow_tf32=False):  # noqa: B008
    kinds = "input_weights", "hidden_weights", *["projection"] * bool(projection)
    shapes = [(4 * units, units), (4 * units, projection or units), (projection, units)][: len(kinds)]
    return Stack(dtype, Form(kinds, 1, Settings(activations, False, allow_tf32)), units, *shapes)


def tier_of(gpu, units, dtype):
    return tiers.choose(gpu, stack_of(units, dtype), 100, 8, True)


def test_one_kernel_only_for_one_small_step_forwards(on_gpu):
    def fused(steps, sequences, backward=False):
        return tiers.choose(on_gpu.gpu, stack_of(640, "float32"), steps, sequences, backward).one_step

    assert fused(1, 8) and not (fused(1, 4096) or fused(2, 8) or fused(1, 8, backward=True))


def test_unbounded_h_is_never_scaled_into_halves(on_gpu):
    stack = stack_of(64, "float32", Activations(state=LINEAR))
    assert tiers.choose(on_gpu.gpu, stack, 100, 8, False).division is None
    assert tiers.choose(on_gpu.gpu, stack, 100, 8, True).division.operands == SPLIT


def test_only_a_small_projection_over_many_steps_is_folded(on_gpu):
    def folds(units, steps):
        return tiers.folding_pays(on_gpu.gpu, stack_of(units, "float16", projection=units // 4).layers[0], steps, 32)

    assert folds(256, 400) and not folds(256, 2) and not folds(4096, 200)


@pytest.mark.parametrize("units", [64, 640, 1500])
def test_least_steps_is_where_the_costs_cross(on_gpu, units):
    stack, card = stack_of(units, "float16"), division.card_of(on_gpu.gpu)
    least = tiers.choose(on_gpu.gpu, stack, 100, 8, False).least_steps
    persistent = tiers.quickest(on_gpu.gpu, card, stack.layers[0], 8, False)[1]
    stepwise = costs.stepwise(card, stack.layers[0], 8, False, False)
    assert persistent.of(2 * least + 2) < stepwise.of(2 * least + 2)
    assert persistent.of(least // 2) > stepwise.of(least // 2)


@pytest.mark.parametrize("steps", [1, 2, 3, 9])
@each_kind
def test_weight_gradients_from_transposed_rows(on_gpu, tune, steps, kind):
    """With 5 sequences, no product, one or all of them have the 11 rows. Two layers reuse the scratch memory."""
    tune(tiers, "choose", lambda *arguments: tiers.Tier(True, transposes_rows=True))
    tune(costs, "rows_worth_transposing", lambda *sizes: 11)
    module = make(on_gpu, 7, 10, torch.float32, num_layers=2, bidirectional=True, kind=kind)
    assert_exact(on_gpu, module, steps, 5, tf32=True)


@each_kind
def test_long_products_one_direction_at_a_time(on_gpu, tune, kind):
    tune(tiers, "choose", lambda *arguments: tiers.Tier(False))
    tune(cublas, "LEAST_UNBATCHED_DEPTH", 1)
    assert_exact(on_gpu, make(on_gpu, 7, 10, torch.float32, bidirectional=True, proj_size=3, kind=kind), 4, 5)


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
@each_kind
def test_other_cards_plans_are_right(on_cuda, monkeypatch, name, units, dtype, kind):
    monkeypatch.setenv("CTCKIT_PLAN_FOR", name)
    assert_exact(
        on_cuda, make(on_cuda, 5, units, dtype, bidirectional=True, peepholes=True, kind=kind), 5, 35, tf32=True
    )


@pytest.mark.parametrize(
    "forbid",
    [
        lambda patch: patch.setenv("NVIDIA_TF32_OVERRIDE", "0"),
        lambda patch: patch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee"),
        lambda patch: patch.setattr(torch.backends.cudnn, "enabled", False),  # torch's own then follows matmul's
    ],
    ids=["NVIDIA's variable", "torch's flag", "no cuDNN"],
)
def test_each_way_of_forbidding_tf32_reaches_a_call_that_is_remembered(on_gpu, monkeypatch, tune, forbid):
    chosen, choose = [], tiers.choose
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    tune(tiers, "choose", lambda *arguments: chosen.append(choose(*arguments)) or chosen[-1])
    layer, x = make(on_gpu, 3, 16, torch.float32).requires_grad_(False), on_gpu.put(torch.randn(30, 2, 3))
    layer(x)
    forbid(monkeypatch)
    layer(x)
    assert [(tier.tf32, tier.division.operands == SPLIT) for tier in chosen] == [(True, False), (False, True)]


@pytest.mark.parametrize("inputs, units", [(12, 20), (7, 10)])
@pytest.mark.parametrize("has_state", [False, True])
def test_large_products_on_padded_rows(on_gpu, tune, inputs, units, has_state):
    tune(costs, "LEAST_PADDED_MULTIPLIES", 0)
    module = make(on_gpu, inputs, units, torch.float16, bidirectional=True)
    assert_exact(on_gpu, module, 3, 5, has_state=has_state)
    assert on_gpu.driver is None or "copy_rows" in on_gpu.driver.launches


def test_one_wait_compiles_what_other_batch_sizes_need(on_shim, monkeypatch):
    compiled, stack = [], stack_of(512, "float16")
    tier = tiers.choose(on_shim.gpu, stack, 100, 32, False)  # which loads a kernel, to ask how many clusters fit
    monkeypatch.setattr(precompile, "MOST_AT_ONCE", 12)
    monkeypatch.setattr(precompile.threads, "cores", lambda: 16)
    monkeypatch.setattr(nvrtc, "image", lambda program, constants, _: compiled.append((program, constants)))
    monkeypatch.setattr(nvrtc, "is_stored", lambda program, constants, _: (program, constants) in compiled)
    precompile.beside(on_shim.gpu, stack, tier, 32, True)
    first = list(compiled)
    for sequences, backward in itertools.product((32, 1, 70, 199), (False, True)):
        tier = tiers.choose(on_shim.gpu, stack, 100, sequences, backward)
        precompile.beside(on_shim.gpu, stack, tier, sequences, True)
        assert programs.resident_program(stack.layers[0], tier.division) in first
    assert compiled == first and len(set(first)) == len(first) > 4


@each_kind
@pytest.mark.parametrize("proj_size", [0, 3])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_stepwise_from_transposed_weights(on_gpu, tune, kind, proj_size, bidirectional):
    tune(tiers, "choose", lambda *arguments: tiers.Tier(False, transposes_weights=True))
    tune(tiers, "folding_pays", lambda *arguments: False)
    module = make(on_gpu, 5, 8, num_layers=2, bidirectional=bidirectional, proj_size=proj_size, kind=kind)
    assert_exact(on_gpu, module, 4, 3)


def test_weights_are_transposed_only_for_many_rows_of_true_float32(on_gpu):
    def transposes(dtype="float32", steps=100, sequences=256, backward=False):
        stack = stack_of(2048, dtype, projection=512)
        return tiers.choose(on_gpu.gpu, stack, steps, sequences, backward).transposes_weights

    assert transposes()
    assert not (transposes("float64") or transposes(backward=True))
    assert not (transposes(steps=2) or transposes(steps=1, sequences=4096) or transposes(sequences=32))
