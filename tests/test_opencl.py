"""The OpenCL kernels, against the references and OpenVINO's recorded outputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ctckit
from ctckit.compat import openvino
from ctckit.greedy import reference as greedy
from ctckit.sequence import reference as sequence
from tests.helpers import each_vector


@pytest.fixture
def put(queue, monkeypatch):
    from pyopencl import array

    from ctckit.runtime.opencl.device import OpenClDevice

    def poisoned(self, shape, dtype):
        return array.to_device(self.queue, np.full(shape, 77, dtype))

    monkeypatch.setattr(OpenClDevice, "empty", poisoned)
    return lambda values: array.to_device(queue, np.array(values, order="C"))


# 600 frames give each item a stretch of several; 9,000 classes take a whole work-group several rounds.
@pytest.mark.parametrize(
    "frames, classes, dtype, options",
    [
        (600, 3, "float32", {}),
        (600, 3, "float32", {"merge_repeated": False, "blank": 2}),
        (20, 33, "float16", {"confidence": True, "allowed": [5, 7, 32], "blank": 6}),
        (9, 700, "float32", {"confidence": True}),
        (5, 9000, "float16", {}),
    ],
)
def test_greedy(put, frames, classes, dtype, options):
    scores = np.random.default_rng(0).integers(-9, 9, (frames, 4, classes)).astype(dtype)  # with many ties
    lengths = [frames, 0, frames // 2, 1]
    scores[frames // 2 :, 2] = np.nan
    bordered = put(np.pad(scores.swapaxes(0, 1), 1, constant_values=99))[1:-1, 1:-1, 1:-1]
    for tokens in (
        ctckit.greedy_decode(put(scores), put(np.int32(lengths)), **options),
        ctckit.greedy_decode(bordered, lengths, batch_first=True, **options),
    ):
        settings = {name: value for name, value in options.items() if name != "confidence"}
        for index, length in enumerate(lengths):
            want = np.array(greedy.decode(scores[:length, index].astype(float), **settings)).reshape(-1, 4)
            padding = frames - len(want)
            assert tokens.tolist()[index] == want[:, 0].tolist()
            for column, field in enumerate((tokens.ids, tokens.starts, tokens.ends)):
                assert field.get()[index].tolist() == [*want[:, column], *[-1] * padding]
            if tokens.confidences is not None:
                assert_allclose(tokens.confidences.get()[index], [*want[:, 3], *[0] * padding], rtol=1e-5)


def test_bad_lengths_on_the_device_mark_their_sequence(put):
    scores = put(np.ones((2, 4, 3), "float32"))
    assert ctckit.greedy_decode(scores, put(np.float32([3, -1, 0.5, 2])), blank=1).lengths.get().tolist() == [
        -1,
        -1,
        -1,
        1,
    ]
    assert ctckit.sequence_mask(scores, put([3, -1, 0, 1])).get()[..., 0].tolist() == [[1, 0, 0, 1], [1, 0, 0, 0]]
    with pytest.raises(ValueError, match="lengths of sequence 0 is 3"):
        ctckit.greedy_decode(scores, [3, 1, 1, 1])


def test_one_sequence_empty_batches_and_scattered_classes(put):
    scores = np.eye(3, dtype="float32")[[1, 1, 0, 2]]
    tokens = ctckit.greedy_decode(put(scores.T).T)
    assert tokens.tolist() == [1, 2] and ctckit.Vocabulary("-ab").decode(tokens.ids) == "ab"
    assert ctckit.greedy_decode(put(np.zeros((0, 2, 3), "float32"))).tolist() == [[], []]
    assert ctckit.greedy_decode(put(np.zeros((2, 0, 3), "float32")), []).tolist() == []
    with pytest.raises(TypeError, match="logits is a pyopencl array, which only greedy_decode"):
        ctckit.ctc_loss(put(scores), [1])


@pytest.mark.parametrize("dtype, row", [("float16", (3,)), ("float32", ()), ("float32", (2, 8)), ("float32", (4099,))])
def test_sequence_functions(put, dtype, row):
    x, lengths = np.random.default_rng(0).normal(size=(6, 5, *row)).astype(dtype), [6, 0, 1, 3, 5]
    x[3:, 3] = np.nan
    want = sequence.mask(x, lengths, -np.inf).astype(dtype)
    assert_array_equal(ctckit.sequence_mask(put(x), put(lengths), -np.inf).get(), want, strict=True)
    assert_array_equal(ctckit.sequence_last(put(x), lengths).get(), sequence.last(x, lengths))
    assert_array_equal(ctckit.sequence_reverse(put(x), lengths).get(), sequence.reverse(x, lengths))
    whole = put(np.concatenate([x[:1], x]))
    part = whole[1:].transpose((1, 0, *range(2, x.ndim)))
    assert ctckit.sequence_mask(part, lengths, -np.inf, batch_first=True, inplace=True) is part
    assert_array_equal(whole.get(), np.concatenate([x[:1], want]))


@each_vector("ctc_greedy_decoder")
def test_recorded_from_openvino(put, case):
    data, mask = case["in_data"], case["in_sequence_mask"]
    for given in (mask, put(mask)):
        assert_array_equal(
            openvino.ctc_greedy_decoder(put(data), given, **case["attrs"]).get(), case["out_decoded"], strict=True
        )
    old = openvino.ctc_greedy_decoder(put(data), put(mask), always_first_frame=True)
    assert_array_equal(old.get(), openvino.ctc_greedy_decoder(data, np.r_[mask[:1] * 0 + 1, mask[1:]]))


@each_vector("ctc_greedy_decoder_seq_len")
def test_recorded_from_openvino_with_lengths(put, case):
    inputs = {key[3:]: put(value) for key, value in case.items() if key.startswith("in_")}
    classes, lengths = openvino.ctc_greedy_decoder_seq_len(**inputs, **case["attrs"])
    assert_array_equal(classes.get(), case["out_classes"], strict=True)
    assert_array_equal(lengths.get(), case["out_lengths"], strict=True)


def test_an_out_of_order_queue_with_a_memory_pool(queue):
    import pyopencl
    from pyopencl import array, tools

    unordered = pyopencl.CommandQueue(
        queue.context, properties=pyopencl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    pool = tools.MemoryPool(tools.ImmediateAllocator(unordered))
    inputs = np.random.default_rng(0).random((24, 2000, 4, 20), np.float32)
    results = list(map(ctckit.greedy_decode, [array.to_device(unordered, each, pool) for each in inputs]))
    assert [tokens.tolist() for tokens in results] == [ctckit.greedy_decode(each).tolist() for each in inputs]
