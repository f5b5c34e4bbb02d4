import math

import numpy as np
import pytest
import torch

from ctckit.compat import mxnet
from tests.compat.replay import replay
from tests.helpers import array, each_vector


@each_vector("mxnet_ctc_loss", quirks="mxnet")
def test_loss(on, case):
    replay(on, case, mxnet.CTCLoss, ["loss"])


@each_vector("gluon_ctc_loss")
def test_gluon_loss(on, case):
    replay(on, case, mxnet.GluonCTCLoss(**case["attrs"]), ["loss"], {})


@each_vector("sequence_mask")
def test_mask(on, case):
    replay(on, case, mxnet.SequenceMask, ["output"])


@each_vector("sequence_last")
def test_last(on, case):
    replay(on, case, mxnet.SequenceLast, ["output"])


@each_vector("sequence_reverse")
def test_reverse(on, case):
    replay(on, case, mxnet.SequenceReverse, ["output"])


def test_aliases():
    assert mxnet.ctc_loss is mxnet.contrib.CTCLoss is mxnet.contrib.ctc_loss is mxnet.CTCLoss


def test_no_path_costs_infinity_with_the_softmax_as_gradient_and_too_few_frames_cost_nothing(on):
    scores = torch.zeros(3, 3, 3)
    scores[:, 0, 1], scores[2] = -math.inf, math.nan
    data = on.put(scores, grad=True)
    losses = mxnet.CTCLoss(data, [[1, 0], [1, 1], [1, 0]], [2, 2, 2], use_data_lengths=True)
    losses.backward(on.put([2.0, 1, 3]))
    assert losses.tolist() == pytest.approx([math.inf, 0, math.log(3)])
    np.testing.assert_allclose(array(data.grad), [[[1, 0, 1], [0, 0, 0], [0, -1, 1]]] * 2 + [[[0] * 3] * 3], atol=1e-6)


def test_upstreams_defects_are_gone(on):
    data = on.put(torch.zeros(4, 2, 3), grad=True)
    losses = mxnet.CTCLoss(data, np.zeros((2, 2)), [2.5, 0], use_data_lengths=True)  # every label is empty
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([3 * math.log(3), 0])
    assert data.grad.any(2).T.tolist() == [[True, True, True, False], [False] * 4]  # 2.5 is 3 here too
    assert torch.autograd.grad(mxnet.SequenceLast(data).sum(), data)[0].sum((1, 2)).tolist() == [0, 0, 0, 6]


def test_sample_weights_broadcast():
    assert mxnet.GluonCTCLoss()(np.zeros((2, 3, 4)), [[0], [1]], sample_weight=[[1], [2]]).shape == (2, 2)


DATA, LABEL = np.zeros((4, 2, 3)), [[1, 2], [1, 0]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mxnet.CTCLoss(DATA[0], LABEL), r"data must be shaped \[T, N, C\], not \[2, 3\]"),
        (lambda: mxnet.CTCLoss(DATA.astype(int), LABEL), "data must be float16"),
        (lambda: mxnet.CTCLoss(DATA, LABEL[:1]), r"label must be shaped \[2, L\]"),
        (lambda: mxnet.CTCLoss(DATA[:1], LABEL), "L at most T = 1"),
        (lambda: mxnet.CTCLoss(DATA, [[1, 3], [1, 0]]), "label of sequence 0: .* outside 0..2"),
        (lambda: mxnet.CTCLoss(DATA, LABEL, blank_label="last"), "which is the blank"),
        (lambda: mxnet.CTCLoss(DATA, LABEL, blank_label="end"), "blank_label must be 'first' or 'last', not 'end'"),
        (lambda: mxnet.CTCLoss(DATA, LABEL, [4, 4]), "data_lengths is given, but use_data_lengths is False"),
        (lambda: mxnet.CTCLoss(DATA, LABEL, use_label_lengths=True), "label_lengths is missing"),
        (lambda: mxnet.CTCLoss(DATA, LABEL, [4, 5], use_data_lengths=True), "data_lengths of sequence 1 is 5"),
        (lambda: mxnet.CTCLoss(DATA, LABEL, use_data_lengths="False"), "must be True or False, not 'False'"),
        (lambda: mxnet.GluonCTCLoss("NCT"), "layout must be 'NTC' or 'TNC'"),
        (lambda: mxnet.GluonCTCLoss("TNC")(DATA, [[1], [0]], sample_weight=[1, 2, 3]), "must broadcast against"),
        (lambda: mxnet.SequenceMask(DATA, axis=2), "axis must be 0 or 1, not 2"),
        (lambda: mxnet.SequenceMask(DATA, [1, -1], True), "sequence_length of sequence 1 is -1"),
        (lambda: mxnet.SequenceMask(DATA, value="0"), "value must be a number"),
        (lambda: mxnet.SequenceLast(DATA, [1, 5], True), "sequence_length of sequence 1 is 5"),
        (lambda: mxnet.SequenceReverse(DATA, axis=1), "axis must be 0, not 1"),
        (lambda: mxnet.SequenceReverse(DATA[0, 0]), r"data must be shaped \[T, N, ...\]"),
    ],
)
def test_a_mistake_says_what_was_expected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
