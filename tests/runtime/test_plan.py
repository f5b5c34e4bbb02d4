"""Plans: their arithmetic and loops, their failures, and that one of them serves every length."""

import ctypes
import operator
import random

import numpy as np
import pytest
import torch

import ctckit
from ctckit.runtime import cache, plan, sizes
from ctckit.runtime.devices import NUMPY
from ctckit.runtime.steps import Output
from tests.loss.cases import ragged

OPERATORS = operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.lt, operator.gt


def recorder(status=lambda value: 0):
    """A C function that notes its argument, its address, and the notes."""
    notes = []
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(lambda value: notes.append(value) or status(value))
    return function, ctypes.cast(function, ctypes.c_void_p).value, notes


def formula(seed, a, b, root, least, most):
    rng, values = random.Random(seed), [a, b]
    for _ in range(12):
        left, right = rng.choice(values), rng.choice([*values, -3, 0, 1, 7])
        choices = [lambda x, y: x // most(y, 1), lambda x, y: root(most(x, 0), 2 + seed % 2), least, most, *OPERATORS]
        value = rng.choice(choices)(*rng.sample([left, right], 2)) + 0 * a
        values.append(most(least(sizes.where(value > a, value, b - value), 10**9), -(10**9)) + (a - a))
    return most(values[-1], 0 - values[-1]) & 1023


@pytest.mark.parametrize("seed", range(30))
def test_python_the_native_loop_and_plain_integers_agree(seed):
    _function, address, notes = recorder()

    def build(steps, job, gpu):
        value = formula(seed, job["a"], job["b"], sizes.root, sizes.smaller, sizes.larger)
        steps.allocate({"result": Output((value,), "uint8")})
        steps.call(address, value)

    for a, b in np.random.default_rng(seed).integers(-50, 5000, (10, 2)).tolist():
        want = formula(seed, a, b, lambda value, degree: round(value ** (1 / degree)), min, max)
        assert len(plan.plan_for(NUMPY, build).run({"a": a, "b": b})["result"]) == notes[-1] == want


@pytest.mark.parametrize("turns", [-1, 0, 1, 3])
def test_loops_nest_and_may_take_no_turn(turns):
    _function, address, notes = recorder()

    def build(steps, job, gpu):
        shared = job["turns"] + 100
        with steps.repeat(job["turns"]) as outer, steps.repeat(outer + 1) as inner:
            steps.call(address, shared + 10 * outer + inner)
        steps.call(address, shared)

    plan.plan_for(NUMPY, build).run({"turns": turns})
    assert notes == [*[turns + 100 + 10 * i + j for i in range(turns) for j in range(i + 1)], turns + 100]


def test_a_failure_skips_all_but_the_tidying_up():
    _function, address, notes = recorder(lambda value: -value * (value == 2))

    def build(steps, job, gpu):
        for value in (1, 2, 3):
            steps.call(address, value, explain=lambda status, value=value: f"step {value} gave {status:x}")
        steps.call(address, 4)

    with pytest.raises(RuntimeError, match="step 2 gave fffffffe"):
        plan.plan_for(NUMPY, build).run({})
    assert notes == [1, 2, 4]


@pytest.mark.parametrize("use", [bool, lambda size: size == 0, lambda size: max(size, 1)])
def test_a_size_cannot_steer_python(use):
    with pytest.raises(TypeError, match="no value"):
        use(sizes.Size())


def test_scratch_parts_are_aligned_apart_and_inside_the_workspace():
    _function, address, notes = recorder()
    parts = [1, 127, 0, 129, 128]

    def build(steps, job, gpu):
        for group in (parts[:2], parts[2:]):
            for start in steps.scratch(dict(enumerate(group))).values():
                steps.call(address, start)
        steps.call(address, steps.addresses["workspace"] + steps.outputs["workspace"].shape[0])

    plan.plan_for(NUMPY, build).run({})
    assert all(
        start % 128 == 0 and start + size <= end for start, size, end in zip(notes, parts, notes[1:], strict=False)
    )


def test_the_cache_is_bounded():
    def build(steps, job, gpu, option):
        pass

    for option in range(plan.MOST_PLANS + 5):
        plan.plan_for(NUMPY, build, option).run({})
    assert plan.plan_for.cache_info().currsize == plan.MOST_PLANS


def test_new_lengths_build_and_compile_nothing(on, monkeypatch):
    lstm = ctckit.nn.LSTM(9, 9, device=on.device)

    def use(frames, sequences, labels, offset):
        case = ragged(frames, sequences, 9, labels)
        logits = on.put(case.logits.nan_to_num().transpose(0, 1).contiguous(), grad=True).transpose(0, 1)
        ctckit.ctc_loss(logits, *case[1:]).backward()
        ctckit.ctc_loss(lstm(logits[:, :2], lengths=case[2][:2])[0], *[each[:2] for each in case[1:]]).backward()
        ctckit.forced_align(logits, *case[1:]), ctckit.greedy_decode(logits, case.input_lengths)
        ctckit.sequence_mask(logits[..., offset:], case.input_lengths)

    use(5, 2, 1, 0)
    built = plan.plan_for.cache_info().misses
    monkeypatch.setattr(cache, "fetch", lambda name, *_: pytest.fail(f"{name} was asked for"))
    use(310, 4, 150, 1)
    assert plan.plan_for.cache_info().misses == built


@pytest.mark.parametrize("count", [1, 511, 512, 513, 1025, 4097])
def test_lengths_from_the_host_arrive_whole(on_gpu, count):
    lengths = torch.randint(1, 4, (count,))
    assert (
        ctckit.sequence_last(on_gpu.put(torch.arange(1, 4)[:, None].expand(3, count)), lengths.numpy()).tolist()
        == lengths.tolist()
    )
