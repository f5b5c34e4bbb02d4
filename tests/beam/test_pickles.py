"""A decoder is pickled as its arguments, and a stream as its decoder and its search."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

from ctckit import BeamDecoder, NgramLM

STORED = Path(__file__).with_name("stored")
SCORES = 3 * np.sin(np.arange(160.0) ** 2).reshape(32, 5)
SENTENCES = ["ab c", "c ab ba", "ba ba c"]


def decoder(**options):
    lm = NgramLM.estimate(SENTENCES, 2)
    return BeamDecoder("_|abc", **{"lm": lm, "hotwords": {"ba": 3}, "lexicon": ["ab", "ba", "c"]} | options)


def half_fed_stream():
    stream = decoder(beam_size=4).stream(hotwords=["c ab"])
    stream.feed(SCORES[:16])
    return stream


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lexicon": {"ab": "a b", "AB": ["a b", "c"]}, "hotwords": ["AB"], "lm": None},
        {"lexicon": None, "allowed": ["a", "b", " "], "beam_size": 3, "token_threshold": 2, "unknown_bonus": -1},
        {"lexicon": iter(["ab", "c"]), "prune": False, "sentence_marks": False, "spelling_cost": 0},
    ],
)
def test_a_pickle_holds_the_arguments_and_no_table(options):
    original = decoder(**options)
    want = original.decode(SCORES, nbest=3)
    content = pickle.dumps(original)
    assert pickle.loads(content).decode(SCORES, nbest=3) == want
    assert b"ctckit.beam." not in content


def test_a_tuned_decoder_keeps_its_weights():
    tuned = decoder(lm_weight=3, word_bonus=-9).tune([SCORES], ["ab c ba ba c ab c"])
    assert tuned.word_bonus != -9
    for other in (pickle.loads(pickle.dumps(tuned)), copy.copy(tuned), copy.deepcopy(tuned)):
        assert (other.lm_weight, other.word_bonus) == (tuned.lm_weight, tuned.word_bonus)
        assert other.decode(SCORES) == tuned.decode(SCORES)


def test_a_lexicon_that_is_changed_later_does_not_reach_the_pickle():
    lexicon = {"ab": ["a b"], "c": ["c"]}
    original = decoder(lexicon=lexicon, hotwords=None, lm=None)
    lexicon["ab"].append("b a")
    assert pickle.loads(pickle.dumps(original)).decode(SCORES) == original.decode(SCORES)


def test_a_copy_of_a_stream_goes_its_own_way():
    stream = half_fed_stream()
    other = copy.copy(stream)
    other.feed(SCORES[::-1])
    stream.feed(SCORES[16:])
    assert stream.finish(2) == decoder(beam_size=4).decode(SCORES, nbest=2, hotwords=["c ab"])


def test_the_stored_pickles_of_version_1():
    stored = pickle.loads((STORED / "decoder-1.pickle").read_bytes())
    assert stored.decode(SCORES, nbest=2) == decoder().decode(SCORES, nbest=2)
    stream = pickle.loads((STORED / "stream-1.pickle").read_bytes())
    stream.feed(SCORES[16:])
    (got,) = stream.finish()
    (want,) = decoder(beam_size=4).decode(SCORES, hotwords=["c ab"])
    assert (got.text, got.score) == (want.text, pytest.approx(want.score))
