"""Greedy decoding against OpenVINO's recorded outputs and the reference."""

import math

import numpy as np
import pytest
import torch

from ctckit import greedy_decode
from ctckit.greedy import reference
from tests.helpers import FLOATS, array


def assert_as_defined(on, scores, lengths, **options):
    tokens = greedy_decode(on.put(scores), on.put(lengths), confidence=True, **options)
    plain = greedy_decode(on.put(scores).transpose(0, 1).contiguous(), lengths, batch_first=True, **options)
    assert plain.confidences is None
    for index, length in enumerate(lengths):
        want = np.array(reference.decode(array(scores[:length, index]), **options)).reshape(-1, 4)
        padding = len(scores) - len(want)
        for result in (tokens, plain):
            assert result.lengths[index] == len(want)
            for column, field in enumerate((result.ids, result.starts, result.ends)):
                assert field[index].tolist() == [*want[:, column], *[-1] * padding]
        np.testing.assert_allclose(array(tokens.confidences[index]), [*want[:, 3], *[0] * padding], rtol=1e-5)


# 1,100 frames take the GPU two rounds; 2,100 classes are several tiles there, and several stretches on the CPU.
@pytest.mark.parametrize("frames, classes", [(1, 1), (1100, 2), (70, 32), (33, 33), (20, 257), (9, 2100)])
@pytest.mark.parametrize("merge_repeated", [True, False])
def test_sizes_with_many_ties(on, frames, classes, merge_repeated):
    scores = torch.randn(frames, 3, classes).round()
    scores[frames // 2 :, 1] = math.nan
    assert_as_defined(on, scores, [frames, frames // 2, 0], blank=classes // 2, merge_repeated=merge_repeated)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_dtype(on, dtype):
    assert_as_defined(on, torch.randn(40, 2, 5, dtype=torch.float64).to(dtype), [40, 31])


@pytest.mark.parametrize("classes", [7, 700])
@pytest.mark.parametrize("allowed", [None, [], [2, 3, 6]])
def test_nan_and_infinities(on, classes, allowed):
    values = torch.tensor([math.nan, -math.inf, -math.inf, math.inf, 0.0, -0.0])
    scores = values[torch.randint(6, (60, classes)) % torch.randint(1, 7, (60, 1))]
    tokens = greedy_decode(on.put(scores), blank=4, allowed=allowed, merge_repeated=False)
    want = reference.decode(array(scores), 4, False, allowed)
    assert list(zip(tokens.tolist(), tokens.unpadded(tokens.starts), strict=True)) == [token[:2] for token in want]


def test_merging_comes_before_dropping_blanks(on):
    scores = on.put(torch.eye(3)[[1, 1, 0, 1, 2, 2]])
    tokens = greedy_decode(scores)
    assert (tokens.tolist(), tokens.starts[:3].tolist(), tokens.ends[:3].tolist()) == (
        [1, 1, 2],
        [0, 3, 4],
        [2, 4, 6],
    )
    assert greedy_decode(scores, merge_repeated=False).tolist() == [1, 1, 1, 2, 2]
    assert greedy_decode(scores, 2).tolist() == [1]


def test_allowed_classes(on):
    scores = on.put([[0.1, 0.3, 0.6], [0.5, 0.1, 0.4]]).log()
    for allowed in ([1], {1}, range(1, 2), np.array([1]), on.put([1])):
        tokens = greedy_decode(scores, allowed=allowed, confidence=True)
        assert tokens.tolist() == [1] and tokens.confidences.tolist() == pytest.approx([0.3, 0])
    assert_as_defined(on, torch.randn(30, 2, 300), [30, 11], allowed=range(100, 290, 7))


def test_empty_batches(on):
    assert greedy_decode(on.put(torch.zeros(0, 2, 3))).tolist() == [[], []]
    assert greedy_decode(on.put(torch.zeros(4, 0, 3))).ids.shape == (0, 4)


def test_bad_arguments(on):
    scores = on.put(torch.zeros(4, 2, 3))
    with pytest.raises(ValueError, match="lengths of sequence 1 is 5"):
        greedy_decode(scores, [4, 5])
    with pytest.raises(ValueError, match=r"allowed holds 3, outside 0\.\.2"):
        greedy_decode(scores, allowed=[1, 3])


def test_bad_values_on_the_gpu_stay_in_bounds(on_gpu):
    scores = on_gpu.put(torch.eye(3)[[1, 2]][:, None].repeat(1, 4, 1))
    tokens = greedy_decode(scores, on_gpu.put([3, 2, -1, 2**32]), allowed=on_gpu.put([-5, 1, 2, 99]))
    assert tokens.lengths.tolist() == [-1, 2, -1, -1] and tokens.tolist() == [[], [1, 2], [], []]


def test_compiles_as_one_graph(on):
    def read(scores, lengths):
        tokens = greedy_decode(scores, lengths, confidence=True)
        return tokens.ids, tokens.lengths, tokens.confidences

    torch.compiler.reset()
    arguments = on.put(torch.randn(9, 2, 4), grad=True), on.put([9, 5])
    compiled = torch.compile(read, fullgraph=True, dynamic=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*arguments), read(*arguments)))
