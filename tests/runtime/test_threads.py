"""Python threads, forked workers, torch's thread count, and life without torch."""

import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch

import ctckit
from ctckit.frontends.torch import gate
from ctckit.runtime import threads
from ctckit.runtime.cpu.kernel import Int64s, Kernel
from ctckit.runtime.cpu.memory import count_up
from tests.helpers import run_python, same_bits
from tests.loss.cases import ragged


def test_several_python_threads_at_once(on_hardware):
    lstm = ctckit.nn.LSTM(20, 20, device=on_hardware.device)

    def work(seed):
        logits, targets, lengths, target_lengths = ragged(100, 16, 20, 25, seed=seed).on(on_hardware, grad=True)
        loss = ctckit.ctc_loss(lstm(logits, lengths=lengths)[0], targets, lengths, target_lengths)
        return torch.autograd.grad(loss, logits)[0]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(16)))
    assert all(map(same_bits, together, map(work, range(16))))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_after_use_in_the_parent():
    code = """
import os, numpy as np, torch, ctckit
torch.set_num_threads(2)
logits, targets = np.random.default_rng(0).standard_normal((200, 16, 50), np.float32), [[1, 2, 3]] * 16
loss = lambda _: float(ctckit.ctc_loss(logits, targets))
want = loss(0)
loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=loss, multiprocessing_context="fork")
if os.fork() == 0:
    os._exit(loss(0) != want)
print(list(loader) == [want] * 4, os.wait()[1], torch.get_num_threads())
"""
    assert run_python(code) == "True 0 2"


class Who(NamedTuple):
    workers: Int64s


@Kernel
def note_worker(job: Who, task: int, worker: int) -> None:
    for _ in range(20_000):  # long enough for the others to start
        count_up(job.workers + 400)
    job.workers[task] = worker


@pytest.mark.parametrize("has_team", [True, False])
def test_no_more_workers_than_torch_has_threads_or_the_job_is_worth(monkeypatch, request, has_team):
    def workers(most=8, nanoseconds=10**9):
        found = np.zeros(401, np.int64)
        note_worker.run({"workers": found.ctypes.data}, tasks=400, workers=most, nanoseconds=nanoseconds)
        assert found[400] == 400 * 20_000  # each task ran once, and had ended
        return set(found[:400].tolist())

    monkeypatch.setattr(threads, "_forked", not has_team)
    monkeypatch.delenv("CTCKIT_THREADS", raising=False)
    for count in (1, 3):
        request.getfixturevalue("threads")(count)
        assert workers() == set(range(count)) and torch.get_num_threads() == count
    assert workers(most=2) == {0, 1} and workers(nanoseconds=1000) == {0}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_torchs_team_keeps_its_threads():
    code = """
import os, torch, ctckit
torch.set_num_threads(6)
large, scores, lstm = torch.ones(1 << 20), torch.randn(300, 3, 200, requires_grad=True), ctckit.nn.LSTM(200, 8)
calls = [
    lambda: ctckit.ctc_loss(scores, [[1]] * 3).backward(),
    lambda: ctckit.greedy_decode(scores),
    lambda: ctckit.forced_align(scores, [[1]] * 3),
    lambda: ctckit.sequence_reverse(large.view(-1, 2, 64)),
    lambda: lstm(scores)[0].sum().backward(),
    lambda: ctckit.ctc_loss(scores.detach().numpy(), [[1]] * 3),
]
large.sin()
before = set(os.listdir("/proc/self/task"))
for call in calls:
    call(), large.sin()
print(set(os.listdir("/proc/self/task")) - before)
"""
    assert run_python(code) == "set()"


def test_numpy_functions_need_no_torch():
    code = """
import sys
import ctckit
print([name for name in ("torch", "numba", "llvmlite") if name in sys.modules])
sys.modules["torch"] = None
import numpy as np
logits = np.zeros((300, 16, 40), np.float32)
losses, gradient = ctckit.ctc_loss_and_grad(logits, [[]] * 16)
print(np.allclose(losses, 300 * np.log(40)), ctckit.greedy_decode(gradient).tolist()[-1])
try:
    ctckit.nn
except ImportError as error:
    print(error)
"""
    lines = run_python(code, CTCKIT_THREADS="3").splitlines()
    assert lines[:2] == ["[]", "True [1]"] and 'pip install "ctckit[torch]"' in lines[2]


def test_other_devices_go_through_the_cpu_and_warn_once(on_cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")  # ROCm calls its devices cuda too
    gate._warn_of_detour.cache_clear()
    case, lstm = ragged(9, 3, 5, 2), ctckit.nn.LSTM(5, 5)

    def results(logits, targets, lengths, target_lengths):
        scores = lstm.to(logits.device)(ctckit.sequence_mask(logits, lengths), lengths=lengths)[0]
        loss = ctckit.ctc_loss(scores, targets, lengths, target_lengths)
        posteriors = ctckit.ctc_posteriors(scores, targets, lengths, target_lengths)
        return loss, *torch.autograd.grad(loss, logits), posteriors, ctckit.greedy_decode(scores, lengths).ids

    want = results(case.logits.clone().requires_grad_(), *case[1:])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = results(*case.on(on_cuda, grad=True))
    assert all(result.is_cuda for result in got) and all(map(same_bits, got, want))
    assert sum("no kernels for ROCm" in str(warning.message) for warning in caught) == 1


def test_threads_that_outlive_the_main_one():
    code = """
import atexit, threading, numpy as np, ctckit
loss = lambda: float(ctckit.ctc_loss(np.zeros((300, 16, 40), np.float32), [[1, 2]] * 16))
want = loss()
threading.Thread(target=lambda: [*iter(loss, None)], daemon=True).start()  # still inside a kernel at the very end
threading.Thread(target=lambda: (threading.main_thread().join(), print(loss() == want))).start()
atexit.register(lambda: print(loss() == want))
"""
    assert run_python(code, CTCKIT_THREADS="3").split() == ["True", "True"]
