"""The vector arithmetic on its own, here and compiled for a processor with no extensions."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from ctckit.runtime.cpu.exponential import clamped_expm1, exp_negative
from ctckit.runtime.cpu.kernel import Kernel, Reals, Scores
from ctckit.runtime.cpu.memory import load_first, store_first
from ctckit.runtime.target import LANES
from tests.helpers import HALVES


class Job(NamedTuple):
    mode: int
    count: int
    stored: Scores
    real: Reals


@Kernel
def convert(job: Job, task: int, worker: int) -> None:
    for start in range(0, job.count, LANES):
        left = job.count - start
        if job.mode == 0:
            store_first(job.stored + start, left, load_first(job.real + start, left, 0))
        else:
            x = load_first(job.stored + start, left, 0)
            store_first(
                job.real + start,
                left,
                x if job.mode == 1 else exp_negative(x) if job.mode == 2 else clamped_expm1(x),
            )


def run(mode, stored, real):
    job = {"mode": mode, "count": len(real), "stored": stored.data_ptr(), "real": real.data_ptr()}
    convert.run(job, str(stored.dtype).removeprefix("torch."))
    return real if mode else stored


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_convert_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    np.testing.assert_array_equal(run(1, every, torch.empty(2**16)), every.float())
    values = every.float().sort().values
    ties = values[1:] / 2 + values[:-1] / 2
    values = torch.cat(
        [
            values,
            ties,
            ties.nextafter(values[1:]),
            ties.nextafter(values[:-1]),
            torch.tensor([65520.0, 3.4e38]),
        ]
    )
    np.testing.assert_array_equal(
        run(0, torch.empty(len(values), dtype=dtype), values).float(), values.to(dtype).float()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_exponentials(dtype):
    x = torch.cat([torch.linspace(-60, 60, 10_001), torch.logspace(-20, 0, 100), torch.tensor([torch.nan])]).to(dtype)
    tolerance = 3 * torch.finfo(dtype).eps
    np.testing.assert_allclose(run(2, -x.abs(), x.clone()), (-x.abs()).double().exp(), rtol=tolerance)
    np.testing.assert_allclose(run(3, x, x.clone()), x.double().expm1(), rtol=tolerance)
    assert run(2, torch.tensor([-torch.inf, -3e38], dtype=dtype), x[:2].clone()).tolist() == [0, 0]
