"""The host shim notices a missing barrier, so its passing the real kernels means something."""

import pytest
import torch

from ctckit import ctc_loss_and_grad, greedy_decode
from ctckit.greedy import reference
from ctckit.rnn.cuda.division import WITHIN_CLUSTER
from tests import shim
from tests.helpers import relative_error
from tests.loss.cases import ragged
from tests.rnn.cases import assert_exact, make
from tests.rnn.test_tiers import force


def check_loss(on):
    case = ragged(160, 1, 20, 70)
    assert relative_error(ctc_loss_and_grad(*case.on(on))[1], case.exact()[1]) < 1e-5


def check_greedy(on):
    scores = torch.randn(100, 3)
    assert greedy_decode(scores).lengths == len(reference.decode(scores.numpy()))


def check_lstm(on):
    assert_exact(on, make(on, 5, 70, torch.bfloat16, bidirectional=True, peepholes=True), 4, 3)


@pytest.mark.parametrize(
    "check, file, barrier, without",
    [
        (check_loss, "sweep.cuh", "    __syncthreads();\n  }\n  feed", "}\n  feed"),
        (check_loss, "gradient.cuh", "= 0;\n  __syncwarp();", "= 0;"),
        (
            check_greedy,
            "greedy.cu",
            "    __syncthreads();\n    int of_warp = lane < blockDim.x / 32",
            "int of_warp = lane < blockDim.x / 32 && warp_counts[parity][lane] > 0",
        ),
        (check_lstm, "persistent.cu", "__syncthreads();\n    if (!has_cells)", "if (!has_cells)"),
    ],
)
def test_fails_without_a_barrier(on_shim, monkeypatch, check, file, barrier, without):
    force(monkeypatch, WITHIN_CLUSTER, 16, 8)
    on_shim.driver.orders = (False,)
    check(on_shim)
    on_shim.driver.edit = file, barrier, without
    shim.open_device(monkeypatch)  # which loads the kernels anew
    with pytest.raises((AssertionError, RuntimeError)) as failure:
        check(on_shim)
    assert failure.traceback[-1].name != "build"
