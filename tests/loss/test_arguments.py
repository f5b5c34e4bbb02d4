"""Every form that the loss's arguments may take, and what happens to bad ones."""

import math

import numpy as np
import pytest
import torch

import ctckit
from ctckit import Problem, ctc_loss, ctc_loss_and_grad, explain
from tests.helpers import array, same_bits
from tests.loss.cases import ragged

CASE = ragged(20, 4, 7, 5)
ROWS = [row[:length].tolist() for row, length in zip(CASE.targets, CASE.target_lengths, strict=True)]
JOINED = np.concatenate(ROWS)


def padded_with(value):
    return np.where(CASE.targets < 7, CASE.targets, value)


def assert_as_usual(on, results):
    assert all(map(same_bits, results, ctc_loss_and_grad(*CASE.on(on))))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32], ids=str
)
def test_integers_of_any_type_in_any_place(on, dtype):
    given = [torch.as_tensor(values).to(dtype) for values in (padded_with(99), *CASE[2:])]
    forms = [on.put, lambda x: x.numpy(), lambda x: x.tolist(), lambda x: tuple(x), lambda x: x]
    for shift in range(len(forms)):
        arguments = [forms[(shift + index) % len(forms)](values) for index, values in enumerate(given)]
        assert_as_usual(on, ctc_loss_and_grad(on.put(CASE.logits), *arguments))


def test_forms_of_targets(on):
    logits, _, input_lengths, target_lengths = CASE.on(on)
    for targets in (
        ROWS,
        padded_with(-1),
        on.put(padded_with(-100)),
        on.put(padded_with(-math.inf)),
        on.put(padded_with(-1).T).T,
    ):
        assert_as_usual(on, ctc_loss_and_grad(logits, targets, input_lengths))
    for targets in (JOINED, on.put(JOINED), padded_with(math.nan), on.put(padded_with(math.nan))):
        for lengths in (target_lengths, CASE.target_lengths):
            for bound in (None, 5, 64):
                assert_as_usual(on, ctc_loss_and_grad(logits, targets, input_lengths, lengths, max_target_length=bound))


def test_many_labels_from_the_host(on):
    case = ragged(6, 900, 4, 5)
    losses = ctc_loss(on.put(case.logits), *case[1:], reduction="none")
    assert same_bits(losses, ctc_loss(*case.on(on), reduction="none"))


def test_layouts(on):
    logits, *rest = CASE.on(on)
    wide = on.put(torch.zeros(41, 5, 17))
    for view in (
        wide[1::2, 1:, 3:10],
        wide[:20, :4, :14:2],
        logits.transpose(0, 1).contiguous().transpose(0, 1),
    ):
        assert_as_usual(on, ctc_loss_and_grad(view.copy_(logits), *rest))
    for view in (logits.transpose(0, 1), logits.transpose(0, 1).contiguous()):
        losses, gradient = ctc_loss_and_grad(view, *rest, batch_first=True)
        assert gradient.stride() == view.stride()
        assert_as_usual(on, (losses, gradient.transpose(0, 1)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4"])
def test_numpy_in_numpy_out(dtype):
    logits = CASE.logits.half().numpy().astype(dtype)
    backwards = logits[::-1].copy()[::-1]
    want_losses, want_gradient = CASE._replace(logits=CASE.logits.half()).exact()
    losses, gradient = ctc_loss_and_grad(backwards, *CASE[1:])
    assert isinstance(gradient, np.ndarray) and gradient.dtype.name == logits.dtype.name
    np.testing.assert_allclose(losses, want_losses, rtol=1e-6)
    np.testing.assert_allclose(gradient, want_gradient, atol=5 * np.finfo(gradient.dtype).resolution * 10)
    assert isinstance(ctc_loss(logits, *CASE[1:]), np.floating)


def test_names_and_module(on):
    logits, *rest = CASE.on(on)
    want = ctc_loss(logits, *rest, reduction="sum")
    assert (
        ctc_loss(log_probs=logits, targets=rest[0], input_lengths=rest[1], target_lengths=rest[2], reduction="sum")
        == want
    )
    assert ctckit.nn.CTCLoss(reduction="sum", batch_first=True)(logits.transpose(0, 1), *rest) == want
    assert ctc_loss(logits, *rest, blank=-7, reduction="sum") == want


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"targets": [[3], [1]]}, ValueError, "sequence 0: the label at position 0 is 3, outside 0..2"),
        (
            {"targets": [[1, 2], [1, 0]]},
            ValueError,
            "sequence 1: the label at position 1 is 0, which is the blank",
        ),
        (
            {"targets": [1, 2, -1], "target_lengths": [1, 2]},
            ValueError,
            "sequence 1: the label at position 1 is -1",
        ),
        ({"targets": [[1.5], [1]]}, ValueError, "sequence 0: .* not a whole number"),
        ({"targets": [["a"], ["b"]]}, TypeError, "targets must hold integers"),
        ({"targets": [[1]]}, ValueError, r"targets must be shaped \(2, L\)"),
        ({"targets": [1, 2]}, ValueError, "need target_lengths"),
        ({"targets": [1, 2, 1], "target_lengths": [1, 1]}, ValueError, "add up to 2, but targets holds 3"),
        ({"targets": None}, TypeError, "targets is missing"),
        ({"input_lengths": [4, 5]}, ValueError, "input_lengths of sequence 1 is 5, outside 0..4"),
        ({"input_lengths": [-1, 4]}, ValueError, "input_lengths of sequence 0 is -1"),
        ({"input_lengths": [4, 2.5]}, ValueError, r"input_lengths\[1\] is 2.5"),
        ({"input_lengths": [4]}, ValueError, "one entry for each of the 2 sequences"),
        ({"target_lengths": [1, 2]}, ValueError, "target_lengths of sequence 1 is 2, outside 0..1"),
        ({"max_target_length": 0}, ValueError, "target_lengths of sequence 0 is 1, outside 0..0"),
        ({"blank": 3}, ValueError, "blank is 3, but there are only 3 classes"),
        ({"blank": 0.5}, TypeError, "blank must be an integer"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"logits": np.zeros(4)}, ValueError, r"logits must be shaped \(T, B, C\)"),
        ({"logits": np.zeros((4, 2, 3), int)}, TypeError, "logits must be float16"),
        ({"logits": "scores"}, TypeError, "NumPy array, a torch tensor or a JAX array"),
        ({"log_probs": np.zeros((4, 2, 3))}, TypeError, "exactly one of"),
    ],
)
def test_bad_arguments_on_the_host_raise(on, changes, error, message):
    with pytest.raises(error, match=message):
        ctc_loss(**{"logits": on.put(torch.zeros(4, 2, 3)), "targets": [[1], [2]], **changes})


@pytest.mark.parametrize(
    "argument, value",
    [
        (1, 7),
        (1, -1),
        (1, 0),
        (1, 2**32 + 1),
        (2, 21),
        (2, -1),
        (2, 2**32 + 9),
        (3, 6),
        (3, -1),
        (3, 2**32 + 1),
    ],
)
def test_bad_values_on_the_gpu_mark_their_sequence(on_gpu, monkeypatch, argument, value):
    arguments = list(CASE.on(on_gpu))
    want_losses, want_gradient = ctc_loss_and_grad(*arguments)
    arguments[argument][3] = value
    losses, gradient = ctc_loss_and_grad(*arguments)
    assert losses[3].isnan() and not gradient[:, 3].any()
    assert same_bits(losses[:3], want_losses[:3]) and same_bits(gradient[:, :3], want_gradient[:, :3])
    assert [problem.index for problem in explain(*arguments)] == [3]
    monkeypatch.setenv("CTCKIT_CHECK", "1")
    with pytest.raises(ValueError, match="sequence 3"):
        ctc_loss(*arguments)


def test_a_host_label_past_32_bits_is_bad_beside_lengths_on_the_gpu(on_gpu):
    logits, lengths = on_gpu.put(torch.zeros(4, 2, 3)), on_gpu.put([1, 1])
    assert ctc_loss(logits, [[1], [2**32 + 1]], None, lengths, reduction="none").isnan().tolist() == [False, True]


@pytest.mark.parametrize("lengths, marked", [([2, 2, 3], [2]), ([2, -2, 2], [1, 2]), ([2, 1, 0], [])])
def test_bad_lengths_of_joined_targets_mark_all_that_they_shift(on_gpu, lengths, marked):
    logits, lengths = on_gpu.put(torch.zeros(9, 3, 4)), on_gpu.put(lengths)
    losses = ctc_loss(logits, on_gpu.put([1, 2, 3, 1, 2]), None, lengths, reduction="none", max_target_length=3)
    assert np.flatnonzero(np.isnan(array(losses))).tolist() == marked


def test_explain(on_hardware):
    logits = torch.zeros(4, 7, 3)
    logits[1, 4, 2], logits[:, 5, 1], logits[3, 6] = math.nan, -math.inf, math.nan
    targets = [[1, 1, 1], [3], [2, 0], [1], [1], [1], [1, 2]]
    assert explain(on_hardware.put(logits), targets, [4, 4, 4, 5, 4, 4, 3]) == [
        Problem(0, "the target needs 5 frames (3 labels, 2 repeated), but has 4"),
        Problem(1, "the label at position 0 is 3, outside 0..2"),
        Problem(2, "the label at position 1 is 0, which is the blank"),
        Problem(3, "the input length is 5, outside 0..4"),
        Problem(4, "the score of class 2 at frame 1 is nan"),
        Problem(5, "every alignment of the target passes through a class whose score is -inf or vanishingly low"),
    ]
    assert explain(CASE.logits.transpose(0, 1), JOINED, *CASE[2:], batch_first=True) == []
