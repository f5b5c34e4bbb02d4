"""Scores on a GPU are pruned there, and give what the search of all of them gives."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ctckit import BeamDecoder, Vocabulary
from ctckit.beam import batches, cuda
from ctckit.beam.records import CANDIDATE, SUMMARY
from ctckit.frontends.torch import devices
from ctckit.runtime.cuda.gpu import UnsupportedGpuError
from ctckit.runtime.extras import MissingExtraError
from tests.helpers import FLOATS


def pieces(classes, blank=0):
    return Vocabulary(["▁" * (index % 2) + chr(0x4E00 + index) for index in range(classes)], blank=blank)


def peaky(frames, sequences, classes):
    """A few rivals in each frame, in steps of a quarter so that there are ties, also with the threshold."""
    scores = torch.randn(frames, sequences, classes, dtype=torch.float64)
    rivals = torch.randint(classes, (frames, sequences, 5))
    rivals[..., 0] = 0
    return (scores.scatter(2, rivals, 12 + 3 * torch.randn(rivals.shape).double()) * 4).round() / 4


def assert_same(got, want):
    assert [[(each.text, each.ids) for each in own] for own in got] == [
        [(each.text, each.ids) for each in own] for own in want
    ]
    for first, second in zip(*[[each for own in side for each in own] for side in (got, want)], strict=True):
        assert first.score == pytest.approx(second.score, abs=1e-4)
        assert list(map(times, first.words)) == list(map(times, second.words))


def times(word):
    return word.text, word.start, word.end


@pytest.mark.parametrize("classes, dtype", list(zip([64, 129, 700, 2100], FLOATS, strict=True)))
def test_the_lists_hold_just_what_is_within_the_threshold(on_gpu, classes, dtype):
    scores, lengths = peaky(9, 4, classes).to(dtype), [9, 0, 4, 9]
    scores[1, 0, 1:] = -torch.inf
    allowed = np.random.default_rng(0).random(classes) < 0.9
    allowed[0] = True
    pruning = cuda.Pruning(5.0, allowed.astype(np.int64))
    lists = batches.pruned(on_gpu.put(scores), lengths, False, pieces(classes), pruning).shortlists
    summaries, candidates = lists.summaries.view(SUMMARY).reshape(4, 9), lists.candidates.view(CANDIDATE)
    for sequence, length in enumerate(lengths):
        for row, summary in zip(scores[:length, sequence].double().numpy(), summaries[sequence], strict=False):
            tokens = np.flatnonzero(allowed & (row >= row[allowed].max() - 5))
            own = candidates[summary["first"] :][: summary["count"]]
            assert sorted(own.tolist()) == sorted((row[token], token) for token in tokens if token)
            assert summary["blank"] == row[0]
            assert summary["normalizer"] == pytest.approx(np.logaddexp.reduce(row), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"allowed": range(0, 700, 2)}, {"lexicon": [chr(0x4E01), chr(0x4E03) + chr(0x4E04)], "token_threshold": 4}],
)
def test_the_search_is_the_hosts(on_gpu, monkeypatch, threads, options):
    threads(2)
    scores, lengths = peaky(40, 5, 700).float(), [40, 0, 17, 1, 40]
    scores[17:, 2] = torch.nan
    decoder = BeamDecoder(pieces(700, blank=6), **options)
    want = decoder.decode(scores.numpy(), lengths, nbest=3)
    monkeypatch.setattr(batches, "read", None)  # so nothing is copied whole
    assert_same(decoder.decode(on_gpu.put(scores, grad=True), on_gpu.put(lengths), nbest=3), want)
    by_sequence = on_gpu.put(scores.transpose(0, 1).contiguous())
    assert_same(decoder.decode(by_sequence, lengths, batch_first=True, nbest=3), want)
    assert_same([decoder.decode(by_sequence[0], nbest=3)], want[:1])


def test_flat_scores_and_empty_batches_are_copied_whole(on_gpu):
    decoder = BeamDecoder(pieces(700))
    for shape in ((6, 2, 700), (0, 2, 700), (6, 0, 700)):
        scores = torch.randn(shape)
        assert decoder.decode(on_gpu.put(scores)) == decoder.decode(scores.numpy())


@pytest.mark.parametrize("error", [UnsupportedGpuError, MissingExtraError])
def test_scores_are_copied_from_a_gpu_that_cannot_run_the_kernel(on_gpu, monkeypatch, error):
    decoder, scores = BeamDecoder(pieces(700)), peaky(6, 2, 700).float()
    monkeypatch.setattr(devices, "_devices", {})
    monkeypatch.setattr(devices, "_open", Mock(side_effect=error("no kernels here")))
    assert decoder.decode(on_gpu.put(scores)) == decoder.decode(scores.numpy())
    assert devices._open.called


@pytest.mark.parametrize("classes, value", [(5, torch.nan), (699, torch.inf), (slice(None), -torch.inf)])
def test_a_bad_frame_is_named(on_gpu, classes, value):
    scores = peaky(6, 3, 700).float()
    scores[4, 1, classes] = value
    with pytest.raises(ValueError, match="sequence 1: frame 4 holds NaN"):
        BeamDecoder(pieces(700)).decode(on_gpu.put(scores))
