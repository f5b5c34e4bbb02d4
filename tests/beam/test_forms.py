"""The models, lexicons and batches that people have."""

import itertools
import json
import math
import pickle

import numpy as np
import pytest
import torch

import ctckit
from ctckit import BeamDecoder, NgramLM, Vocabulary
from ctckit.beam import readings, reference, searches
from tests.beam.cases import LETTERS, emissions, spelled

LN_10 = math.log(10)
TEXT = ["a b ab", "ab ab a", "b ba", "a"]


@pytest.mark.parametrize(
    "tokens", [["_", "a@@", "b", "a"], ["_", "▁a▁b", "a", "▁b"], ["_", "Ġa", "b", "Ġ"], ["_", " ", "a", "a"]], ids=str
)
@pytest.mark.parametrize("lexicon", [None, ["a", "b", "ab"]])
def test_every_score_with_other_pieces(tokens, lexicon):
    vocabulary, lm = Vocabulary(tokens), NgramLM.estimate(TEXT, 3)
    scores, options = np.random.default_rng(0).normal(size=(4, 4)), {"spelling_cost": 0, "lexicon": lexicon}
    decoder = BeamDecoder(vocabulary, lm=lm, beam_size=500, prune=False, hotwords={"a": 2}, lm_unit="word", **options)
    want = {}
    for ids, (acoustic, _) in reference.labellings(scores).items():
        words = vocabulary.decode(ids).split()
        if lexicon is None or set(words) <= set(lexicon):
            want[ids] = acoustic + 0.5 * LN_10 * lm.score(words) + 1.5 * len(words) + 2 * words.count("a")
    assert {each.ids: each.score for each in decoder.decode(scores, nbest=500)} == pytest.approx(want)


@pytest.mark.parametrize("tokens", [["_", "x", "yy", "|"], ["_", "x", "yy"]], ids=str)
def test_a_lexicon_with_spellings_against_every_sentence(tokens):
    lexicon = {"a": "x", "b": ["x", "yy x |" if "|" in tokens else "yy x"], "ab": [["x", "yy"]], "ba": ["x", "yy"]}
    spellings = [("a", [1]), ("b", [1]), ("b", [2, 1]), ("ab", [1, 2]), ("ba", [1, 2])]
    lm, gap, rng = NgramLM.estimate(TEXT, 3), [3] * ("|" in tokens), np.random.default_rng(0)
    decoder = BeamDecoder(tokens, lm=lm, lexicon=lexicon, beam_size=2000, prune=False, hotwords={"b a": 0.5})
    for _ in range(10):
        scores = 2 * rng.normal(size=(5, len(tokens)))
        acoustic, want = reference.labellings(scores), {}
        for sentence in itertools.chain(*[itertools.product(spellings, repeat=count) for count in range(4)]):
            words, ids = [word for word, _ in sentence], [label for _, own in sentence for label in gap + own]
            if (ids := tuple(ids[len(gap) :])) in acoustic:
                matches = list(itertools.pairwise(words)).count(("b", "a"))
                want[ids, " ".join(words)] = (
                    acoustic[ids][0] + 0.5 * LN_10 * lm.score(words) + 1.5 * len(words) + 0.5 * matches
                )
        found = {(each.ids, each.text): each.score for each in decoder.decode(scores, nbest=10_000)}
        assert max(found.values()) >= max(want.values()) - 1e-9 and max(want, key=want.get) in found
        assert all(found[key] == pytest.approx(want[key]) for key in found.keys() & want.keys())


def test_a_homophone_is_chosen_by_the_word_after_it():
    lm = NgramLM.estimate(["red car"] * 5 + ["read it"] * 4, 2)
    lexicon = {"red": "r a d", "read": "r a d", "car": "c a r", "it": "bt"}
    decoder = pickle.loads(pickle.dumps(BeamDecoder(LETTERS, lm=lm, lexicon=lexicon)))
    found = decoder.decode([spelled("rad car"), spelled("rad bt")])
    assert [[(word.text, word.start) for word in best.words] for (best,) in found] == [
        [("red", 0), ("car", 4)],
        [("read", 0), ("it", 4)],
    ]
    with pytest.raises(ValueError, match="'x', in the spelling of 'ax', is not a token"):
        BeamDecoder(LETTERS, lexicon={"ax": "a x"})


@pytest.mark.parametrize("size", [40, 300])
@pytest.mark.filterwarnings("error")
def test_a_model_of_shifted_ids(size):
    letters, rng = "abcdefghijklmnopqrstuvwxyz", np.random.default_rng(0)
    tokens = [*letters, *(f"▁{a}{b}" for a in letters for b in letters)][:size]
    lines = [[chr(100 + index) for index in rng.integers(0, size, 9)] for _ in range(300)]
    lm, vocabulary = NgramLM.estimate(map(" ".join, lines), 3, normalize=False), Vocabulary([*tokens, ""], blank=-1)
    best = BeamDecoder(vocabulary, lm=lm).decode(20 * np.eye(size + 1)[[26, 33, 5, 39]])[0]
    assert best.lm_score == pytest.approx(LN_10 * lm.score([chr(100 + index) for index in (26, 33, 5, 39)]))
    assert "\x85" in lm  # white space to Python, and the symbol of class 33
    of_letters = NgramLM.estimate(["hold the world"], 3, chars=True)  # all its codes are over 100 too
    best = BeamDecoder(vocabulary, lm=of_letters).decode(20 * np.eye(size + 1)[[7, 4]])[0]
    assert best.lm_score == pytest.approx(LN_10 * of_letters.score("h e"))


def test_a_model_that_hardly_fits_draws_a_warning():
    pieces = ["▁" + a + b for a in "abcdefgh" for b in "abcdefgh"]
    with pytest.warns(UserWarning, match="of the language model's symbols can be spelled from the tokens"):
        BeamDecoder(["", *pieces[:36]], lm=NgramLM.estimate(pieces[30:], 2), lm_unit="token")
    with pytest.warns(UserWarning, match="another Unicode normal form"):
        BeamDecoder("_ et\u0301", lm=NgramLM.estimate(["et te \xe9t\xe9"], 2))
    with pytest.warns(UserWarning, match="has only 0 of the lexicon's 1 words"):
        BeamDecoder(LETTERS, lm=NgramLM.estimate(["cart"], 2), lexicon={"cat": "c a t"})


def test_allowed_classes():
    scores = np.random.default_rng(0).normal(size=(5, 4)) + 20 * np.eye(4)[2]
    want = {ids: total for ids, (total, _) in reference.labellings(scores).items() if 2 not in ids}
    for allowed in ([1, 3], "ac", {"a", 3}, torch.tensor([3, 1])):
        found = BeamDecoder("_abc", allowed=allowed, beam_size=200, prune=False).decode(scores, nbest=200)
        assert {each.ids: each.score for each in found} == pytest.approx(want)
        assert BeamDecoder("_abc", allowed=allowed).decode(scores)[0].ids == max(want, key=want.get)
    for allowed, message in (([4], "allowed holds 4"), ("z", "'z', which is not a token")):
        with pytest.raises(ValueError, match=message):
            BeamDecoder("_abc", allowed=allowed)


def test_a_list_of_arrays_is_a_batch():
    rng, decoder = np.random.default_rng(0), BeamDecoder(LETTERS)
    arrays = [rng.normal(size=(frames, 9)).astype("f") for frames in (7, 0, 30, 7)]
    arrays = [arrays[0], arrays[1], arrays[2][::-2], torch.tensor(arrays[3]).half()]
    assert decoder.decode(arrays, nbest=2) == [decoder.decode(each, nbest=2) for each in arrays]
    assert decoder.decode(arrays[::3], [3, 7]) == [decoder.decode(arrays[0][:3]), decoder.decode(arrays[3])]
    assert decoder.decode([]) == [] and len(decoder.decode([arrays[0], arrays[0].astype(float)])) == 2
    for call, message in (
        (lambda: decoder.decode([arrays[0], arrays[0][:, :5]]), r"scores\[1\] has 5 classes"),
        (lambda: decoder.decode([arrays[0], arrays[0][None]]), r"scores\[1\] must be shaped \(T, C\)"),
        (lambda: decoder.decode(arrays[:2], [7, 7]), "sequence 1 is 7, but it has 0 frames"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("options", [{}, {"hotwords": ["cab", "a tab"]}, {"lexicon": ["cab", "a"]}], ids=str)
def test_the_best_of_a_batch_are_those_of_its_sequences(options):
    rng, decoder = np.random.default_rng(0), BeamDecoder(LETTERS, lm=NgramLM.estimate(TEXT, 2), beam_size=4, **options)
    arrays = [2 * rng.normal(size=(frames, 9)) for frames in (0, 1, *rng.integers(60, size=30), 2000)]
    arrays[5] = np.where(np.arange(9) == 5, 0, np.full((3, 9), -np.inf))  # only "d", which the lexicon lacks
    found = decoder.decode(arrays)
    assert found == [decoder.decode(each, nbest=2)[:1] for each in arrays]
    assert bool(found[5]) == ("lexicon" not in options)


@pytest.mark.parametrize("tokens", ["_ abc", ["_", "▁a", "b", "▁c▁a", "c"], ["_", "a@@", "b", "c@@", "a"]], ids=str)
def test_the_best_so_far_is_traced_only_back_to_a_settled_word(tokens, monkeypatch):
    monkeypatch.setattr(searches, "_UNSETTLED", 200)
    decoder, scores = BeamDecoder(tokens, hotwords=["ab"]), 2 * np.random.default_rng(0).normal(size=(1500, 5))
    stream, traced, trace = decoder.stream(), [], readings._path
    for end in range(10, 1501, 10):
        stream.feed(scores[end - 10 : end])
        with monkeypatch.context() as patch:
            patch.setattr(readings, "_path", lambda *given: traced.append(trace(*given)) or traced[-1])
            best = stream.best()
        assert end % 70 or best == decoder.decode(scores[:end])[0]
    assert len(best.ids) > 700 and np.mean([len(path) for path in traced[-50:]]) < 150


def test_tuning_finds_better_weights(real_data):
    utterances, vocabulary, references = emissions(real_data)
    decoder = BeamDecoder(
        vocabulary, lm=real_data("lm/novels-4gram.arpa.gz"), lm_weight=4, word_bonus=-3, hotwords=["X"]
    )
    tuned = decoder.tune(utterances[::3], references[::3])
    options = {"lm_weight": tuned.lm_weight, "word_bonus": tuned.word_bonus, "hotwords": ["X"]}
    assert tuned.decode(utterances) == BeamDecoder(vocabulary, lm=decoder.lm, **options).decode(utterances)
    before, after = (
        ctckit.error_rates(references, [best for (best,) in each.decode(utterances)]).wer for each in (decoder, tuned)
    )
    assert after < 0.085 < before and decoder.lm_weight == 4
    with pytest.raises(ValueError, match="one for each of the 60 references"):
        decoder.tune(utterances[:2], references)
    typed = decoder.tune(utterances[::3], [text.capitalize() + "." for text in references[::3]])
    assert (typed.lm_weight, typed.word_bonus) == (tuned.lm_weight, tuned.word_bonus)
    with pytest.warns(UserWarning, match="0% of the references' words can be spelled"):
        decoder.tune(utterances[:1], ["слово"])


def test_an_empty_token_that_is_not_the_blank_is_pointed_out():
    with pytest.warns(UserWarning, match="blank=3"):
        BeamDecoder([" ", "a", "b", ""])


def test_loading_what_a_folder_carries(tmp_path):
    with pytest.raises(ValueError, match="carries no language model"):
        BeamDecoder.load(tmp_path)
    (inner := tmp_path / "language_model").mkdir()
    (tmp_path / "alphabet.json").write_text(json.dumps({"labels": [" ", "a", "b", ""], "is_bpe": False}))
    (inner / "attrs.json").write_text('{"alpha": 0.25, "beta": 2, "unk_score_offset": -10.0, "score_boundary": false}')
    (lm := NgramLM.estimate(TEXT, 3)).save_arpa(inner / "3gram.arpa")
    best = BeamDecoder.load(tmp_path, word_bonus=1).decode(20 * np.eye(4)[[1, 2, 0, 1]])[0]
    assert best.score - best.acoustic_score == pytest.approx(0.25 * LN_10 * lm.score("ab a", False, False) + 2)
    (inner / "attrs.json").write_text('{"alpha": "0,5"}')
    with pytest.raises(ValueError, match="alpha must be a number, not '0,5'"):
        BeamDecoder.load(tmp_path)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_probabilities_draw_a_warning_wherever_they_give_wrong_results(kind, recwarn):
    scores = kind([[0.1, 0.7, 0.2]] * 4)
    ctckit.greedy_decode(scores), ctckit.ctc_loss(scores + 1, [1])
    assert not recwarn
    for call in (
        lambda: ctckit.greedy_decode(scores, confidence=True),
        lambda: ctckit.ctc_loss(scores, [1]),
        lambda: ctckit.forced_align(scores, [1]),
        lambda: BeamDecoder("_ab").decode([scores]),
    ):
        with pytest.warns(UserWarning, match="look like probabilities"):
            call()
