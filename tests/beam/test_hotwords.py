"""Hotwords for a call or a sequence, and what they leave alone."""

import pickle
import re

import numpy as np
import pytest

import ctckit
from ctckit import BeamDecoder, NgramLM, Vocabulary
from tests.beam.cases import LETTERS, emissions, spelled

LM = NgramLM.estimate(["a car", "a card", "a cart", "bad cab"], 2)
CLOSE = spelled([*"a car", ("d", "t")])


@pytest.mark.parametrize("weight", [3, 30, 1e4, -30])
@pytest.mark.parametrize(
    "options", [{}, {"lm": LM}, {"lm": LM, "beam_size": 2}, {"prune": False, "beam_size": 5}], ids=str
)
def test_one_that_never_matches_changes_nothing(weight, options):
    decoder = BeamDecoder(LETTERS, **options)
    scores = 2 * np.random.default_rng(0).normal(size=(60, 20, len(LETTERS)))
    scores[..., LETTERS.tokens.index("t")] = -np.inf
    hotwords = dict.fromkeys(["at", "cabt", "a bt", "drrt", "a,t", "b a d t"], weight)
    assert decoder.decode(scores, hotwords=hotwords, nbest=3) == decoder.decode(scores, nbest=3)


def test_the_advance_keeps_a_hotword_that_the_beam_would_lose():
    scores = spelled([("a", "b"), *"___", ("c", "a"), ("r", "d"), " ", "a"])
    decoder = BeamDecoder(LETTERS, beam_size=1)
    assert decoder.decode(scores)[0].text == "acr a"
    assert decoder.decode(scores, hotwords=["bad"])[0].text == "bad a"
    assert decoder.decode(scores[:6], hotwords=["bad"])[0].text == "bad"


@pytest.mark.parametrize("options", [{}, {"lm": LM}, {"lexicon": ["a", "card"]}], ids=str)
def test_each_call_sequence_and_stream_has_its_own(options, monkeypatch):
    lists, decoder = (
        [["cart"], None, {"cart": 9, "a": 1}, [], ["card"]] * 4,
        BeamDecoder(LETTERS, hotwords=["bad"], **options),
    )
    want = [BeamDecoder(LETTERS, hotwords=own, **options).decode(CLOSE) for own in lists]
    assert [found[0].text for found in want[:2]] == ["a cart", "a card"]
    monkeypatch.setattr("ctckit.beam._BATCH_BYTES", 0)  # 16 sequences at a time
    assert decoder.decode([CLOSE] * 20, hotwords=lists) == want
    assert decoder.decode([CLOSE] * 2, hotwords=lists[2]) == [want[2]] * 2
    stream = decoder.stream(hotwords=["cart"])
    stream.feed(CLOSE[:4])
    stream = pickle.loads(pickle.dumps(stream))
    stream.feed(CLOSE[4:])
    assert stream.finish() == want[0]
    with pytest.raises(ValueError, match="hotwords has 20 lists, but there are 2 sequences"):
        decoder.decode([CLOSE] * 2, hotwords=lists)


def test_bonuses_are_counts_of_matches():
    rng = np.random.default_rng(0)

    def words(count):
        return " ".join("".join(rng.choice([*"ab"], rng.integers(1, 3))) for _ in range(count))

    decoder = BeamDecoder(LETTERS)
    for _ in range(100):
        text, hotwords = words(12), {words(rng.integers(1, 4)): rng.normal() / 10 for _ in range(8)}
        best = decoder.decode(spelled("_".join(text)), hotwords=hotwords)[0]
        want = sum(weight * len(re.findall(f"(?= {phrase} )", f" {text} ")) for phrase, weight in hotwords.items())
        assert (best.text, best.score - best.acoustic_score) == (text, pytest.approx(want, abs=1e-9))
    best = decoder.decode(spelled("c a, b"), hotwords={"c a, b": 1, "a": 2})[0]
    assert best.score - best.acoustic_score == pytest.approx(3)


def test_a_match_gives_back_the_cost_of_spelling():
    decoder = BeamDecoder(LETTERS, lm=LM, spelling_cost=2, hotword_weight=1)
    plain, hot = (decoder.decode(spelled("a drab"), hotwords=own)[0] for own in (None, ["a drab"]))
    assert hot.score - plain.score == pytest.approx(1 + 0.5 * 2 * 5)


@pytest.mark.parametrize("given", ["\xe9t\xe9", "e\u0301te\u0301"])
@pytest.mark.parametrize(
    "tokens, path",
    [
        ("_ et\xe9", "\xe9t\xe9"),
        ("_ et\u0301", "e\u0301te\u0301"),
        (["_", "▁", "t", "<0xC3>", "<0xA9>"], ["<0xC3>", "<0xA9>", "t", "<0xC3>", "<0xA9>"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_any_normal_form_matches(given, tokens, path):
    vocabulary = Vocabulary(tokens)
    scores = spelled(path, vocabulary)
    best = BeamDecoder(vocabulary).decode(scores, hotwords={given: 2})[0]
    assert best.score - best.acoustic_score == pytest.approx(2)
    assert BeamDecoder(vocabulary, lexicon=[given, "t"]).decode(scores)[0].ids == best.ids


def test_rare_words_of_real_speech(real_data):
    utterances, vocabulary, references = emissions(real_data)
    lm, rng = NgramLM.load(real_data("lm/novels-4gram.arpa.gz")), np.random.default_rng(0)
    rare = sorted(word for word in lm.words if lm.score([word], False, False) < -4.5 and word.isalpha())
    lists = [[word for word in text.split() if lm.score([word], False, False) < -4.5] for text in references]
    lists = [own + rng.choice(rare, 100 - len(own)).tolist() for own in lists]
    found = BeamDecoder(vocabulary, lm=lm).decode(utterances, hotwords=lists)
    assert ctckit.error_rates(references, [best for (best,) in found]).word_errors <= 57


@pytest.mark.parametrize(
    ("spoken", "written"),
    [
        ("a bad cart", "a bad cart"),
        ("bad cart a", "bad cart a"),
        ("a cart", "a card"),
        ("bad a", "bat a"),
        ("bad rat", "bat rat"),
        ("a bad", "a bat"),
        ("bad bad cart", "bat bad cart"),
        ("tar a rad", "tar a rad"),
        ("a rad tar a", "a rat tab a"),
        ("dab dab", "dab dab"),
    ],
)
def test_a_lexicon_borrows_words_only_within_a_whole_phrase(spoken, written):
    decoder = BeamDecoder(LETTERS, lexicon=["a", "card", "bat", "rat", "tab"], beam_size=64, hotword_weight=1)
    assert decoder.decode(spelled(spoken), hotwords=["bad cart", "tar a rad", "dab"])[0].text == written


def test_a_list_that_changes_between_calls_is_read_again():
    decoder, lists = BeamDecoder(LETTERS), [["cart"], {"cart": 5}]
    assert [best.text for (best,) in decoder.decode([CLOSE] * 2, hotwords=lists)] == ["a cart"] * 2
    assert [best.text for (best,) in decoder.decode([CLOSE] * 2, hotwords=iter(lists))] == ["a cart"] * 2
    lists[0][0], lists[1]["cart"] = "bad", -5
    assert [best.text for (best,) in decoder.decode([CLOSE] * 2, hotwords=lists)] == ["a card"] * 2
