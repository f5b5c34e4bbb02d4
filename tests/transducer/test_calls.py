"""The forms that a call may take, its mistakes, and its life under autograd and torch's compilers."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ctckit import transducer_loss, transducer_loss_and_grad
from ctckit.nn import TransducerLoss
from tests.helpers import array, same_bits
from tests.transducer.cases import DURATIONS, each_kind, ragged


@each_kind
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_reductions_and_upstream_gradients(on, durations, reduction):
    case = ragged(3, 6, 4, 5, torch.float64, durations)
    (logits, *labelling), timing, (losses, *gradients) = case.on(on, True), case.timing(on, True), case.exact()
    weights = 1 / (3 * case.target_lengths) if reduction == "mean" else np.ones(3)
    loss = transducer_loss(logits, *labelling, reduction=reduction, **timing)
    assert_allclose(array(loss), losses if reduction == "none" else losses @ weights)
    loss.backward(upstream := on.put(torch.randn(*loss.shape, 2), torch.float64)[..., 0])
    for leaf, want in zip([logits, *list(timing.values())[:1]], gradients, strict=False):
        assert_allclose(array(leaf.grad), want * (weights * array(upstream))[:, None, None, None], atol=1e-13)


def test_every_form_of_targets_and_any_strides(on):
    case = ragged(3, 6, 4, 5, durations=DURATIONS)
    (logits, targets, frames, lengths), timing = case.on(on), case.timing(on)
    want = transducer_loss_and_grad(logits, targets, frames, lengths, **timing)
    rows = [row[:length].tolist() for row, length in zip(case.targets, case.target_lengths, strict=True)]
    joined, wide = on.put(np.concatenate(rows)), torch.cat([targets, targets], 1)
    for labelling in [
        (rows, frames.tolist()),
        (joined, frames.int(), lengths),
        (np.concatenate(rows), *case[2:4]),
        (wide, frames, lengths),
        (wide.where(on.put(np.arange(8)) < lengths[:, None], -1).int(), frames.float()),
    ]:
        assert all(map(same_bits, transducer_loss_and_grad(logits, *labelling, **timing), want))
    for order in ((1, 2, 0, 3), (3, 2, 1, 0)):
        first, second = (
            each.permute(order).contiguous().permute(*np.argsort(order)) for each in (logits, timing["duration_logits"])
        )
        got = transducer_loss_and_grad(first, *case[1:4], duration_logits=second, durations=np.array(DURATIONS))
        assert all(map(same_bits, got, want))


def test_numpy():
    case = ragged(2, 5, 3, 4, torch.float64, DURATIONS)
    logits, timing = array(case.logits)[:, ::-1].copy()[:, ::-1], array(case.duration_logits)
    got = transducer_loss_and_grad(logits, *case[1:4], duration_logits=timing, durations=DURATIONS)
    for own, want in zip(got, case.exact(), strict=True):
        assert type(own) is np.ndarray
        assert_allclose(own, want, atol=1e-13)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"logits": torch.zeros(2, 4, 5)}, ValueError, r"logits must be shaped \(B, T, U \+ 1, C\)"),
        ({"logits": torch.zeros(2, 4, 3, 5).int()}, TypeError, "logits must be float16"),
        ({"logits": torch.zeros(2, 4, 3, 5).to_sparse()}, TypeError, "logits is a torch.sparse_coo tensor"),
        ({"logits": torch.zeros(1).expand(2, 2**20, 2**10, 5)}, ValueError, r"B \* T \* \(U \+ 1\)"),
        ({"logits": torch.zeros(2, 4, 2, 5)}, ValueError, r"sequence 0 has 2 labels.* at least 3 entries, not 2"),
        ({"targets": [[1, 0], [3]]}, ValueError, "sequence 0: the label at position 1 is 0, which is the blank"),
        ({"input_lengths": [4, 5]}, ValueError, "input_lengths of sequence 1 is 5"),
        ({"blank": 5}, ValueError, "blank is 5"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"durations": [0, 1]}, ValueError, "must be given together"),
        ({"duration_logits": torch.zeros(2, 4, 3, 2)}, ValueError, "must be given together"),
        ({"durations": [1], "duration_logits": torch.zeros(2, 4, 3, 2)}, ValueError, r"shaped \(2, 4, 3, 1\)"),
        ({"durations": [1], "duration_logits": torch.zeros(2, 4, 3, 1).half()}, TypeError, "must be float32"),
        ({"durations": [1], "duration_logits": np.zeros((2, 4, 3, 1))}, TypeError, "must be a torch tensor"),
        ({"durations": [0]}, ValueError, "one must be above 0"),
        ({"durations": [1, 1]}, ValueError, "must all differ"),
        ({"durations": [1, 33]}, ValueError, r"within 0\.\.32"),
        ({"durations": [1.5]}, TypeError, "list of integers"),
        ({"sigma": -1}, ValueError, "sigma must be finite and at least 0"),
        ({"fastemit": "1"}, TypeError, "fastemit must be a number"),
        ({"delay_penalty": math.inf}, ValueError, "delay_penalty must be finite"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        transducer_loss(**{"logits": torch.zeros(2, 4, 3, 5), "targets": [[1, 2], [3]]} | changes)


@pytest.mark.parametrize("argument, value", [(1, 0), (1, 5), (1, -(2**40)), (2, 7), (2, -1), (3, 5), (3, 2**33 + 1)])
def test_bad_values_on_the_gpu_mark_their_sequence(on_gpu, argument, value):
    arguments = list(ragged(2, 6, 4, 5).on(on_gpu))
    arguments[1] = torch.cat(
        [arguments[1], torch.ones_like(arguments[1])], 1
    )  # more labels than the logits have room for
    want = transducer_loss_and_grad(*arguments)
    arguments[argument].view(-1)[0] = value
    losses, gradient = transducer_loss_and_grad(*arguments)
    assert losses[0].isnan() and not gradient[0].any()
    assert same_bits(losses[1], want[0][1]) and same_bits(gradient[1], want[1][1])


@each_kind
def test_compiled_checkpointed_and_under_autocast(on_hardware, durations):
    module = TransducerLoss(durations=durations, fastemit=0.1)

    def loss_of(scores, *labelling):
        return module(scores[..., :5], *labelling, duration_logits=scores[..., 5:] if durations else None)

    compiled = torch.compile(loss_of, fullgraph=True, dynamic=True, backend="aot_eager")
    for frames in (6, 9):
        scores, _, *lengths = ragged(2, frames, 3, 8).on(on_hardware, True)
        arguments = scores, on_hardware.put([[1, 2, 3], [4, 4, 1]]), *lengths
        want = torch.autograd.grad(loss_of(*arguments), scores)
        assert_close(torch.autograd.grad(compiled(*arguments), scores), want)
        assert_close(torch.autograd.grad(checkpoint(loss_of, *arguments, use_reentrant=False), scores), want)
        with torch.autocast(on_hardware.device.type):
            assert_close(torch.autograd.grad(loss_of(*arguments), scores), want)
    with pytest.raises(NotImplementedError, match="second derivative of transducer_loss"):
        torch.autograd.grad(loss_of(*arguments), scores, create_graph=True)[0].sum().backward()


@each_kind
def test_logits_that_autograd_moved_are_read_where_they_now_are(on, durations):
    case = ragged(2, 6, 3, 5, durations=durations)
    logits, *labelling = case.on(on, True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each):
        loss = transducer_loss(logits, *labelling, 0, "sum", **case.timing(on))
    logits.data.fill_(torch.nan)
    assert_allclose(array(torch.autograd.grad(loss, logits)[0]), case.exact()[1], atol=1e-6)


@each_kind
def test_a_graph_replays_other_lengths_and_nothing_waits(on_cuda, durations):
    first, second = (ragged(4, 20, 9, 30, durations=durations, seed=seed) for seed in range(2))
    arguments, timing, graph = first.on(on_cuda, True), first.timing(on_cuda), torch.cuda.CUDAGraph()

    def step(*labelling):
        return torch.autograd.grad(transducer_loss(arguments[0], *labelling, reduction="sum", **timing), arguments[0])[
            0
        ]

    step(*arguments[1:])
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*arguments[1:]), step(*first[1:4])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        gradient = step(*arguments[1:])
    for old, new in zip([*arguments, *list(timing.values())[:1]], second, strict=False):
        old.detach().copy_(torch.as_tensor(new))
    graph.replay()
    assert_allclose(array(gradient), second.exact()[1], atol=3e-6)
