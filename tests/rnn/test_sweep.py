"""Seeded sizes and options against float64. A GPU gets many more, and each card's plan in turn."""

import os
import random

import pytest
import torch

from ctckit.rnn import cpu
from ctckit.rnn.cuda import division
from ctckit.runtime import target
from ctckit.runtime.cpu import amx
from tests.conftest import GPU, open_target
from tests.helpers import FLOATS, same_bits
from tests.rnn.cases import assert_exact, each_kind, make, problem, run

GPU_SEEDS = int(os.environ.get("CTCKIT_TEST_SEEDS", 60)) if GPU == "cuda" else 4


def draw(on, kind, seed, dtypes, most_units, most_sequences):
    """A module, and the other arguments of `assert_exact`."""
    chance = random.Random(seed)

    def size(most):
        return round(most ** chance.random() ** 0.6)

    units, flags = size(most_units), {name: chance.random() < 0.5 for name in ("bidirectional", "peepholes", "bias")}
    options = {"num_layers": chance.choice([1, 1, 2, 3]), "proj_size": chance.choice([0, 0, chance.randrange(units)])}
    options["reverse"] = not flags["bidirectional"] and chance.random() < 0.5
    module = make(on, size(150), units, chance.choice(dtypes), kind, **flags, **options)
    kinds = {name: chance.random() < 0.5 for name in ("ragged", "has_state", "tf32")}
    case = {"steps": chance.choice([1, 2, size(12), size(12)]), "sequences": size(most_sequences), **kinds}
    return module, case | {"resets": chance.choice([0, 0.3])}


@pytest.fixture
def on_cpu(monkeypatch):
    return open_target("cpu", monkeypatch)


@pytest.mark.parametrize("seed", range(60))
@each_kind
def test_cpu_however_it_is_divided(on_cpu, threads, tune, seed, kind):
    dtypes = [torch.float32, torch.float64] if seed < 40 else [torch.bfloat16]
    if seed >= 40:  # with the processor's own instructions, and then as if it had AVX-512's alone
        tune(target, "MULTIPLIES_BFLOAT16", True)
        tune(amx, "is_usable", amx.is_usable if seed % 4 else lambda: False)
    module, case = draw(on_cpu, kind, seed, dtypes, 200, 60)
    assert_exact(on_cpu, module, **case | {"tf32": False})
    arguments = problem(on_cpu, module, case["steps"], case["sequences"], has_state=case["has_state"])
    options = {"resets": torch.rand(case["steps"], case["sequences"]) < 0.3} if case["resets"] else {}
    threads(1)
    want = run(module, *arguments, **options)
    # Crews both larger and smaller than the number of threads, and with more members than there are slices.
    threads(1 + seed % 4)
    tune(cpu, "divide", lambda layer, sequences, *_: (cpu.smaller(sequences, 1 + seed % 3), 1 + seed % 5))
    assert all(map(same_bits, run(module, *arguments, **options).values(), want.values()))


@pytest.mark.parametrize("steps", [17, 80])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@each_kind
def test_cpu_sums_over_many_rows_in_parts(on_cpu, steps, dtype, kind):
    """Padding makes 17 steps look like two parts, of which one is empty."""
    assert_exact(on_cpu, make(on_cpu, 9, 37, dtype, proj_size=5, bidirectional=True, kind=kind), steps, 70)


@pytest.mark.parametrize("seed", range(GPU_SEEDS))
@each_kind
def test_gpu(on_gpu, monkeypatch, seed, kind):
    cards = ["", "", *division.CARDS]
    monkeypatch.setenv("CTCKIT_PLAN_FOR", cards[seed % len(cards)])
    module, case = draw(on_gpu, kind, seed, [*FLOATS, torch.float32], *((600, 40) if GPU == "cuda" else (60, 12)))
    assert_exact(on_gpu, module, **case)
