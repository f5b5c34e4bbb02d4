import math

import numpy as np
import pytest

from ctckit.compat import openvino
from tests.compat.replay import replay
from tests.helpers import each_vector


@each_vector("ctc_greedy_decoder")
def test_decoder(on, case):
    replay(on, case, openvino.ctc_greedy_decoder, ["decoded"])


@each_vector("ctc_greedy_decoder_seq_len")
def test_decoder_with_lengths(on, case):
    replay(on, case, openvino.ctc_greedy_decoder_seq_len, ["classes", "lengths"])


@each_vector("openvino_ctc_loss", quirks="openvino")
def test_loss(on, case):
    replay(on, case, openvino.ctc_loss, ["loss"])


def test_the_2019_kernel_always_decodes_the_first_frame(on):
    data, mask = on.put(np.eye(3)[[[0, 0], [1, 1]]]), on.put([[0.0, 0], [0, 1]])
    assert openvino.ctc_greedy_decoder(data, mask)[..., 0, 0].tolist() == [[-1, -1], [-1, -1]]
    assert openvino.ctc_greedy_decoder(data, mask, always_first_frame=True)[..., 0, 0].tolist() == [[0, -1], [0, 1]]


@pytest.mark.parametrize("blank_index", [-1, 3])
def test_a_blank_out_of_range_drops_nothing(on, blank_index):
    classes, counts = openvino.ctc_greedy_decoder_seq_len(on.put(np.eye(3)[[[0, 2, 2, 1]]]), [4], blank_index)
    assert classes.tolist() == [[0, 2, 1, -1]] and counts.tolist() == [3]


def test_the_highest_class_that_float16_can_number():
    data = np.eye(2050, dtype=np.float16)[None, None, 2048]
    assert openvino.ctc_greedy_decoder(data, [[1]]).item() == 2048
    with pytest.raises(ValueError, match=r"2051 classes.*only up to 2048"):
        openvino.ctc_greedy_decoder(np.zeros((1, 1, 2051), np.float16), [[1]])


@pytest.mark.parametrize("option", ["preprocess_collapse_repeated", "unique"])
def test_an_empty_label_stays_empty(option):
    labels = np.array([[0, 0]])
    assert openvino.ctc_loss(np.zeros((1, 2, 3)), [2], labels, [0], **{option: True}) == pytest.approx(2 * math.log(3))


DATA = np.zeros((2, 2, 3))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: openvino.ctc_greedy_decoder(DATA, np.ones((2, 3))), r"sequence_mask must be shaped \[2, 2\]"),
        (lambda: openvino.ctc_greedy_decoder(DATA, np.ones((2, 2)), "false"), "must be True or False"),
        (lambda: openvino.ctc_greedy_decoder_seq_len(DATA[0], [2]), r"data must be shaped \[N, T, C\]"),
        (lambda: openvino.ctc_greedy_decoder_seq_len(DATA, [2, 3]), "sequence_length of sequence 1 is 3"),
        (lambda: openvino.ctc_greedy_decoder_seq_len(DATA, [2, 2], [0, 1]), "blank_index must have one element"),
        (lambda: openvino.ctc_greedy_decoder_seq_len(DATA, [2, 2], classes_index_type="i8"), "'i32' or 'i64'"),
        (lambda: openvino.ctc_loss(DATA, [2, 2], [[0], [0]], [1, 1]), r"labels must be shaped \[2, 2\]"),
        (lambda: openvino.ctc_loss(DATA, [2, 3], [[0, 0]] * 2, [1, 1]), "logit_length of sequence 1 is 3"),
        (lambda: openvino.ctc_loss(DATA, [2, 2], [[0, 0]] * 2, [1, 1], 3), "blank_index is 3, outside 0..2"),
    ],
)
def test_a_mistake_says_what_was_expected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
