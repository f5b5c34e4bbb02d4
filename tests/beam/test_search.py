"""The search itself: sums, times, streams, layouts and processes."""

import concurrent.futures
import gc
import itertools
import math
import multiprocessing
import pickle
import weakref

import numpy as np
import pytest
import torch

import ctckit
from ctckit import BeamDecoder, NgramLM, Vocabulary
from ctckit.beam import reference, searches
from tests.beam.cases import LETTERS, spelled


def noisy(frames, classes, seed=0, scale=3):
    return scale * np.random.default_rng(seed).normal(size=(frames, classes))


@pytest.mark.parametrize("seed, blank", [(0, 0), (1, 3), (2, 1)])
def test_a_beam_that_holds_everything_gives_every_labelling_with_its_best_path(seed, blank):
    scores = noisy(6, 4, seed)
    scores[2, 2] = -np.inf
    want = reference.labellings(scores, blank)
    found = BeamDecoder(Vocabulary(["▁a", "▁b", "▁c", "▁d"], blank=blank), beam_size=1000, prune=False).decode(
        scores, nbest=2000
    )
    assert [each.ids for each in found] == sorted(want, key=lambda ids: -want[ids][0])
    for each in found:
        total, path = want[each.ids]
        assert each.score == each.acoustic_score == pytest.approx(total, abs=1e-12) and each.lm_score == 0
        runs = [list(run) for label, run in itertools.groupby(range(6), path.__getitem__) if label != blank]
        assert [(word.start, word.end) for word in each.words] == [(run[0], run[-1] + 1) for run in runs]
        probabilities = torch.tensor(scores).softmax(1)[range(6), path]
        assert [word.confidence for word in each.words] == pytest.approx(
            [probabilities[run].mean().item() for run in runs]
        )
    losses = ctckit.ctc_loss(
        np.stack([scores] * len(found), 1), [each.ids for each in found], blank=blank, reduction="none"
    )
    assert [each.acoustic_score for each in found] == pytest.approx(-losses)


@pytest.mark.parametrize("beam_size", [1, 3, 20])
def test_a_narrow_beam_keeps_what_the_textbook_search_keeps(beam_size):
    scores = torch.tensor(noisy(4, 30, scale=1)).softmax(1).numpy()  # too short for prefixes to be merged
    beam = {(): (1.0, 0.0)}
    for row in scores:
        grown = {
            prefix: [sum(ends) * row[0], ends[1] * row[prefix[-1]] if prefix else 0] for prefix, ends in beam.items()
        }
        for (prefix, ends), label in itertools.product(beam.items(), range(1, 30)):
            grown.setdefault((*prefix, label), [0, 0])[1] += row[label] * (
                ends[0] if prefix[-1:] == (label,) else sum(ends)
            )
        beam = dict(sorted(grown.items(), key=lambda item: -sum(item[1]))[:beam_size])
    found = BeamDecoder(map(str, range(30)), beam_size=beam_size, prune=False).decode(np.log(scores), nbest=99)
    assert {each.ids: math.exp(each.score) / sum(beam[each.ids]) for each in found} == pytest.approx(
        dict.fromkeys(beam, 1)
    )


def test_doubled_letters():
    found = BeamDecoder("_a").decode(np.log([[0.1, 0.9], [0.9, 0.1], [0.1, 0.9]]), nbest=10)
    assert [(each.text, round(math.exp(each.score), 3)) for each in found] == [("aa", 0.729), ("a", 0.262), ("", 0.009)]


def test_n_best_lists_keep_choices_from_long_ago():
    steps = [("a", "b"), *"_cd rt_" * 30, ("c", "d"), *"_ab tr" * 30, ("t", "r")]
    scores = spelled(steps, sureness=1 - 1e-9)
    found = BeamDecoder(LETTERS, beam_size=2).decode(scores, nbest=20)
    assert len({each.text for each in found}) == 8 and found[0] == BeamDecoder(LETTERS, beam_size=2).decode(scores)[0]
    for each in found:
        assert each.score == pytest.approx(-ctckit.ctc_loss(scores, each.ids, reduction="sum"), abs=1e-4)


def test_ties_go_to_the_lowest_class():
    assert BeamDecoder("_abc", beam_size=1).decode(np.log([[0.1, 0.3, 0.3, 0.3]]))[0].ids == (1,)


def decoder_with_everything(**options):
    lm = NgramLM.estimate(["a cat", "a bad cart", "tar a cab"], 3)
    return BeamDecoder(LETTERS, lm=lm, hotwords=["a cab", "rat"], **options)


@pytest.mark.parametrize("prune", [True, False])
def test_any_split_gives_the_result_of_one_call(monkeypatch, prune):
    scores, rng = noisy(3000, len(LETTERS)).astype(np.float32), np.random.default_rng(0)
    monkeypatch.setattr(searches, "_UNSETTLED", 10**6)  # so this history is never collected, and the stream's often is
    want = decoder_with_everything(prune=prune).decode(scores, nbest=5)
    monkeypatch.setattr(searches, "_UNSETTLED", 50)
    decoder = decoder_with_everything(prune=prune)
    stream, fed = decoder.stream(), 0
    for chunk in np.split(scores, np.sort(rng.integers(0, 3000, 300))):
        stream.feed(chunk)
        fed += len(chunk)
        if fed < 200:
            assert stream.best() == decoder.decode(scores[:fed])[0]
    assert stream.finish(5) == want and len(want) == 5
    assert stream._searches.searches["entries"] < 30 * len(scores)
    with pytest.raises(ValueError, match="this stream is finished"):
        stream.feed(scores)


def test_a_label_that_spans_two_chunks_is_one_label():
    stream = BeamDecoder("_a").stream()
    assert stream.best().text == ""
    for _ in range(2):
        stream.feed(np.log([[0.1, 0.9]]))
    assert (stream.best().ids, math.exp(stream.best().score)) == ((1,), pytest.approx(0.99))


def test_layouts_types_batches_and_threads(on_hardware, threads):
    scores, lengths = torch.tensor(noisy(900, len(LETTERS))).half().view(180, 5, -1), [180, 0, 7, 90, 179]
    decoder = decoder_with_everything()
    want = [decoder.decode(scores[:length, index].float().numpy(), nbest=3) for index, length in enumerate(lengths)]
    scores[90:, 3] = torch.nan
    for count in (1, 3):
        threads(count)
        assert decoder.decode(on_hardware.put(scores, grad=True), on_hardware.put(lengths), nbest=3) == want
    scattered = np.ascontiguousarray(scores.numpy().transpose(2, 1, 0)).transpose(1, 2, 0)
    assert decoder.decode(scattered, lengths, batch_first=True, nbest=3) == want
    assert decoder.decode(scores[:, :0]) == [] and decoder.decode(scores.bfloat16()[:0, 0])[0].text == ""


@pytest.mark.parametrize(
    "beam_size, classes, prune", list(itertools.product([1, 7, 128, 500], [2, 29, 6000], [True, False]))
)
def test_sizes(beam_size, classes, prune):
    scores = noisy(5 if classes > 1000 else 30, classes, scale=1)
    found = BeamDecoder(map(str, range(classes)), beam_size=beam_size, prune=prune).decode(scores, nbest=3)
    assert found and found[0].score <= 1e-9 - ctckit.ctc_loss(scores, found[0].ids, reduction="sum")
    assert found[0].score >= torch.tensor(scores).log_softmax(1).amax(1).sum() - 5


def test_pickles_spawns_shares_and_frees():
    decoder, inputs = decoder_with_everything(), [noisy(200, len(LETTERS), seed) for seed in range(8)]
    want = list(map(decoder.decode, inputs))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decoder.decode, inputs)) == want
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(BeamDecoder.decode, decoder, inputs[0]).result() == want[0]
    table = weakref.ref(decoder.lm._tables.keys)
    del decoder, pool
    gc.collect()
    assert table() is None


def test_probabilities_draw_a_warning():
    with pytest.warns(UserWarning, match="look like probabilities"):
        BeamDecoder(LETTERS).decode(np.exp(spelled("ab")))
    with pytest.warns(UserWarning, match="look like probabilities"):
        BeamDecoder(LETTERS).stream().feed(np.exp(spelled("ab")))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: BeamDecoder(map(str, range(512))).decode(np.zeros((2, 513))), "513 classes.* 512 tokens.* the blank"),
        (lambda: BeamDecoder("_a").decode(np.array([[[0, 0], [0, 0]], [[0, 0], [0, np.nan]]])), "sequence 1: frame 1"),
        (lambda: BeamDecoder("_a").decode(np.full((1, 2), -np.inf)), "only -inf"),
        (lambda: BeamDecoder("_a").decode(np.zeros((1, 2), int)), "must be float16"),
        (lambda: BeamDecoder("_a").decode(np.zeros((1, 1, 2)), [2]), "lengths of sequence 0 is 2"),
        (lambda: BeamDecoder("_a").decode(np.zeros((1, 2)), nbest=0), "nbest must be a whole number from 1"),
        (lambda: BeamDecoder("_a").stream().feed(np.zeros((1, 1, 2))), r"chunk must be shaped \(T, C\)"),
        (lambda: BeamDecoder("_a", beam_size=10**9), "beam_size must be a whole number from 1 to 1,000,000"),
        (lambda: BeamDecoder("_a", lm_weight=math.nan), "lm_weight must be a number"),
        (lambda: BeamDecoder("_a", lexicon="words.txt"), "not one string or a path"),
        (lambda: BeamDecoder("_a", lexicon=[]), "lexicon has no words"),
        (lambda: BeamDecoder("_a", hotwords={"a": math.inf}), "must be a finite number"),
        (lambda: BeamDecoder("_a", lm_unit="letter"), "lm_unit must be"),
    ],
)
def test_a_mistake_says_what_was_expected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_alternatives_are_possible_and_in_order_in_time():
    for found in BeamDecoder(["_", "▁a"]).decode(np.zeros((12, 2)), nbest=12):
        assert all(earlier.end < later.start < later.end for earlier, later in itertools.pairwise(found.words))
    scores = spelled(
        [("a", "b"), *[step for _ in range(8) for step in (*"cd _", (" ", "_"))], *"rtrt"], sureness=1 - 1e-9
    )
    assert [found.text[0] for found in BeamDecoder(LETTERS).decode(scores, nbest=2)] == ["a", "b"]


def test_a_stream_can_be_copied_midway():
    scores, stream = noisy(99, len(LETTERS)), decoder_with_everything().stream()
    stream.feed(scores[:50])
    stream = pickle.loads(pickle.dumps(stream))
    assert stream._searches._setup.job["settings"] == stream._searches._setup.settings.ctypes.data
    stream.feed(scores[50:])
    assert stream.finish(3) == decoder_with_everything().decode(scores, nbest=3)


def test_a_mapping_of_tokens_and_huge_logits():
    assert BeamDecoder({"a": 1, "_": 0}).decode(np.float32([[0, 2e8]]))[0].text == "a"


def test_a_stream_can_be_read_and_copied_while_another_thread_feeds_it():
    decoder, scores = BeamDecoder(LETTERS, beam_size=64), noisy(4000, len(LETTERS))
    chunks, stream, alone = np.split(scores, 8), decoder.stream(), decoder.stream()
    possible = [alone.best(), *[alone.feed(chunk) or alone.best() for chunk in chunks]]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        feeding = [pool.submit(stream.feed, chunk) for chunk in chunks]
        while not feeding[-1].done():
            assert stream.best() in possible and pickle.loads(pickle.dumps(stream)).best() in possible
    assert stream.finish() == possible[-1:]
