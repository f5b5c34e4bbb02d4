"""The wide and the large tier, which only Hopper has. Most tests force them onto small layers."""

import pytest
import torch

from ctckit.nn import GRU, LSTM
from ctckit.rnn.cuda import costs, division, large, tiers, wide
from ctckit.runtime.arrays import FLOAT_BYTES
from tests.helpers import array, relative_error, same_bits
from tests.rnn.cases import assert_exact, call, each_kind, exact, float32_precision, make, misalign, problem, run
from tests.rnn.test_tiers import stack_of


def force(monkeypatch, divide, **card):
    """Makes `divide(card, layer, backward)` choose the division. Returns the divisions that have been used."""
    used = []

    def choose(gpu, stack, steps, sequences, backward):
        if gpu.capability != 90:
            pytest.skip("this GPU lacks the tier")
        used.append(divide(division.card_of(gpu)._replace(**card), stack.layers[0], backward))
        return tiers.Tier(False, used[-1])

    monkeypatch.setattr(tiers, "choose", choose)
    monkeypatch.setattr(tiers, "folding_pays", lambda *arguments: False)
    return used


def force_large(monkeypatch, warpgroups, block_units, sequences, **card):
    def divide(own_card, layer, backward):
        sizes = layer.units, layer.projection, layer.cell.gates
        return large.LargeDivision(backward, warpgroups, block_units, sequences, *sizes, own_card)

    return force(monkeypatch, divide, **card)


def force_quickest_large(monkeypatch, sequences):
    def divide(*arguments):
        return min(large.candidates(*arguments), key=lambda each: costs.large(each, 1, sequences).step)

    return force(monkeypatch, divide)


def force_wide(monkeypatch, tiles, **card):
    def divide(own_card, layer, backward):
        sizes = layer.units, layer.projection, layer.cell.gates, FLOAT_BYTES[layer.dtype]
        return wide.WideDivision(backward, tiles, *sizes, own_card)

    return force(monkeypatch, divide, **card)


@pytest.mark.parametrize(
    "dtype, units, options, tiles, sequences, resets",
    [
        (torch.float16, 20, {"bidirectional": True}, 1, 5, 0),  # two of its four blocks have no units
        (torch.bfloat16, 68, {"reverse": True}, 2, 70, 0.3),
        (torch.float16, 132, {"proj_size": 68}, 1, 9, 0.3),  # six blocks share a sum, of which four add it up
        (torch.bfloat16, 40, {"proj_size": 12, "bidirectional": True}, 2, 66, 0),
    ],
    ids=str,
)
@each_kind
def test_wide_tier(on_gpu, monkeypatch, dtype, units, options, tiles, sequences, resets, kind):
    force_wide(monkeypatch, tiles)
    module = make(on_gpu, 5, units, dtype, peepholes=True, kind=kind, **options)
    assert_exact(on_gpu, module, 4, sequences, resets=resets)


@pytest.mark.parametrize("units, proj_size, tiles, sequences, resets", [(132, 68, 1, 9, 0.3), (36, 12, 2, 66, 0)])
def test_wide_tier_in_tf32(on_gpu, monkeypatch, units, proj_size, tiles, sequences, resets):
    force_wide(monkeypatch, tiles)
    module = make(on_gpu, 5, units, proj_size=proj_size, bidirectional=True, peepholes=True)
    assert_exact(on_gpu, module, 4, sequences, tf32=True, resets=resets)


def test_float32_is_wide_only_with_a_projection_and_tf32(on_shim, monkeypatch):
    def is_wide(allow_tf32=True, projection=512):
        stack = stack_of(2048 if projection else 512, "float32", projection=projection, allow_tf32=allow_tf32)
        return isinstance(tiers.choose(on_shim.gpu, stack, 100, 512, True).division, wide.WideDivision)

    assert is_wide() and not is_wide(allow_tf32=False) and not is_wide(projection=0)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not is_wide()


def test_the_wide_tier_rounds_to_tf32_without_bias(on_gpu, monkeypatch):
    """Every term is positive, so cutting the spare bits off would make each result over 1e-3 too small."""
    force_wide(monkeypatch, 1)
    linear = dict.fromkeys(("gate_activation", "candidate_activation", "state_activation"), "linear")
    module = make(on_gpu, 4, 128, proj_size=64, **linear)
    for parameter in module.parameters():
        parameter.data.abs_()
    x, state, _, upstream = problem(on_gpu, module, 2, 16, ragged=False)
    for tensor in (x, *state, *upstream):
        tensor.data.abs_()
    module.weight_ih_l0.data.zero_()  # that product is cuBLAS's
    with float32_precision("tf32"):
        got = run(module, x, state, None, upstream)
    wanted = exact(module, x, state, None, upstream)
    for name in ("output", "c_0"):
        assert abs((array(got[name]) / wanted[name]).mean() - 1) < 4e-4, name


def test_two_wide_tiles_share_a_ring_of_fewer_stages_than_chunks(on_gpu, monkeypatch):
    used = force_wide(monkeypatch, 2, shared_bytes=58 << 10)
    assert_exact(on_gpu, make(on_gpu, 5, 196, torch.float16), 4, 66)
    assert all(each.stages < each.whole_chunks + each.split_chunks for each in used)


def test_the_wide_tier_in_waves_with_few_stages_and_an_idle_block(on_gpu, monkeypatch):
    force_wide(monkeypatch, 1, multiprocessors=16, shared_bytes=82 << 10)
    module = make(on_gpu, 5, 256, torch.float16, proj_size=132, bidirectional=True)
    assert_exact(on_gpu, module, 2, 3, has_state=False, ragged=False)


@pytest.mark.parametrize(
    "dtype, units, options, warpgroups, block_units, group_sequences, sequences, resets",
    [
        (torch.float16, 100, {"bidirectional": True}, 3, 48, 32, 35, 0),  # the last block has four units
        (torch.bfloat16, 68, {"reverse": True}, 2, 16, 16, 20, 0.3),  # six warps have no cells
        (torch.float16, 132, {"proj_size": 20}, 3, 32, 24, 9, 0.3),  # three of five blocks own none of h
        (torch.bfloat16, 72, {"proj_size": 68, "bidirectional": True}, 2, 64, 16, 17, 0),  # two own 48 columns each
    ],
    ids=str,
)
@each_kind
def test_large_tier(
    on_gpu, monkeypatch, dtype, units, options, warpgroups, block_units, group_sequences, sequences, resets, kind
):
    force_large(monkeypatch, warpgroups, block_units, group_sequences)
    module = make(on_gpu, 5, units, dtype, peepholes=True, kind=kind, **options)
    assert_exact(on_gpu, module, 6, sequences, resets=resets)


def test_the_large_tier_in_waves_with_weights_in_both_places(on_gpu, monkeypatch):
    used = force_large(monkeypatch, 2, 64, 16, multiprocessors=7)
    module = make(on_gpu, 5, 388, torch.float16, bidirectional=True)
    assert_exact(on_gpu, module, 3, 3, has_state=False, ragged=False)
    for each in used:
        product = each.split if each.backward else each.whole
        assert each.resident_groups == 1 and product.own_chunks > product.in_registers + 2


def test_the_large_tier_reads_weights_that_are_not_aligned(on_gpu, monkeypatch):
    force_large(monkeypatch, 2, 64, 16)
    module = make(on_gpu, 5, 72, torch.bfloat16, proj_size=68, bidirectional=True, peepholes=True)
    assert_exact(on_gpu, misalign(module), 3, 3)


each_tier = pytest.mark.parametrize(
    "force_tier",
    [lambda patch: force_wide(patch, 2), lambda patch: force_large(patch, 2, 16, 16)],
    ids=["wide", "large"],
)


@each_tier
@pytest.mark.parametrize("steps, sequences", [(0, 3), (2, 1)])
def test_next_to_nothing(on_gpu, monkeypatch, force_tier, steps, sequences):
    force_tier(monkeypatch)
    assert_exact(on_gpu, make(on_gpu, 5, 8, torch.float16), steps, sequences)


@each_tier
@pytest.mark.parametrize("proj_size", [0, 4])
def test_a_bad_sequence_spoils_only_itself(on_gpu, monkeypatch, force_tier, proj_size):
    """Two lengths are out of range. The third sequence begins with NaN, and then has a reset."""
    force_tier(monkeypatch)
    module = make(on_gpu, 5, 8, torch.float16, proj_size=proj_size)
    x = on_gpu.put(torch.randn(4, 4, 5), torch.float16, grad=True)
    resets = torch.zeros(4, 4, dtype=torch.bool, device=on_gpu.device)
    resets[2, 2] = True

    def results(lengths):
        output, *final = call(module, x, None, on_gpu.put(lengths), resets=resets)
        return output, *final, *torch.autograd.grad(output, x, torch.ones_like(output))

    clean_output, *_, clean_dx = results([4, 4, 4, 3])
    with torch.no_grad():
        x[0, 2] = torch.nan
    output, h, c, dx = results([5, -1, 4, 3])
    assert all(result[:, :2].isnan().all() for result in (output, h, c)) and not dx[:, :2].any()
    assert output[:2, 2].isnan().all()
    for got, clean in ((output, clean_output), (dx, clean_dx)):
        assert same_bits(got[2:, 2], clean[2:, 2]) and same_bits(got[:, 3], clean[:, 3])


@pytest.mark.parametrize("step", [0, 2])
def test_the_marks_of_messages_leave_a_projections_gradient_as_it_is(on_gpu, monkeypatch, step):
    """The two steps have different marks. Zeros stay zeros, an infinity is passed on, and neighbours do not matter."""
    force_large(monkeypatch, 2, 16, 16)
    module = make(on_gpu, 5, 8, torch.float16, proj_size=4)
    x = on_gpu.put(torch.randn(6, 2, 5), torch.float16, grad=True)

    def gradients(upstream, lengths):
        return torch.autograd.grad(module(x, lengths=lengths)[0], [x, module.bias_ih_l0], upstream)

    upstream = on_gpu.put(torch.zeros(6, 2, 4), torch.float16)
    assert not any(each.any() for each in gradients(upstream, [4, 4]))
    upstream[step, 0, 0] = torch.inf
    assert not gradients(upstream, [4, 4])[0][step, 0].isfinite().any()
    upstream = on_gpu.put(torch.randn(6, 2, 4), torch.float16)
    assert same_bits(gradients(upstream, [4, 4])[0][:, 0], gradients(upstream, [4, 6])[0][:, 0])


def test_each_tier_is_chosen_where_it_is_quickest(on_shim, monkeypatch):
    def chosen(units, sequences, projection=0, dtype="float16"):
        stack = stack_of(units, dtype, projection=projection)
        return {type(tiers.choose(on_shim.gpu, stack, 100, sequences, backward).division) for backward in (False, True)}

    assert chosen(2048, 64, projection=512) == chosen(384, 512) == chosen(1500, 20) == {large.LargeDivision}
    assert chosen(1024, 256) == {wide.WideDivision}
    assert chosen(1024, 16) == chosen(128, 2048) == chosen(386, 512) == {division.Division}
    assert chosen(384, 512, dtype="float32") == {division.Division}
    monkeypatch.setenv("CTCKIT_PLAN_FOR", "sm_80")
    assert chosen(384, 512) == {division.Division}


@pytest.mark.parametrize(
    "kind, dtype, units, proj_size, sequences, tier",
    [
        *[(kind, torch.float16, 1024, 0, 256, wide.WideDivision) for kind in (LSTM, GRU)],
        *[(kind, torch.float16, 1500, 0, 70, wide.WideDivision) for kind in (LSTM, GRU)],
        (GRU, torch.float16, 1500, 0, 64, wide.WideDivision),
        (LSTM, torch.float32, 1024, 256, 256, wide.WideDivision),
        *[(LSTM, dtype, 2048, 512, 64, wide.WideDivision) for dtype in (torch.float16, torch.float32)],
        *[(kind, torch.float16, 384, 0, 512, large.LargeDivision) for kind in (LSTM, GRU)],
        (LSTM, torch.float16, 1024, 0, 64, large.LargeDivision),
        (LSTM, torch.float16, 1500, 0, 20, large.LargeDivision),
        (LSTM, torch.float16, 2048, 512, 64, large.LargeDivision),
        (LSTM, torch.float16, 2048, 640, 16, large.LargeDivision),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_real_sizes_give_the_same_bits_beside_other_work(
    on_cuda, monkeypatch, kind, dtype, units, proj_size, sequences, tier
):
    if tier is wide.WideDivision:
        force_wide(monkeypatch, 1 + (sequences > 128))
    else:
        force_quickest_large(monkeypatch, sequences)
    module = make(on_cuda, 16, units, dtype, proj_size=proj_size, kind=kind)
    assert_exact(on_cuda, module, 3, 5, tf32=True)
    arguments, busy = problem(on_cuda, module, 200, sequences), torch.randn(4096, 4096, device=on_cuda.device)
    wanted = run(module, *arguments)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            busy @ busy
    assert all(map(same_bits, run(module, *arguments).values(), wanted.values()))
    monkeypatch.setattr(tiers, "choose", lambda *arguments: tiers.Tier(False))
    for name, stepwise in run(module, *arguments).items():
        assert relative_error(wanted[name], stepwise) < 3e-3, name
