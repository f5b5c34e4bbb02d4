"""KenLM's binary files. binaries/README.md says how the small ones were made."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from ctckit import BeamDecoder, NgramLM
from ctckit.compat.pyctcdecode import build_ctcdecoder
from tests.ngram.cases import quietly

BINARIES = Path(__file__).with_name("binaries")
RECORDED = json.loads((BINARIES / "scores.json").read_text("utf-8"))
TOKENS = "_ abcé"


@pytest.mark.parametrize("name", RECORDED)
def test_scores_are_kenlms(name):
    lm = NgramLM.load(BINARIES / name)
    for sentence, (whole, bare) in RECORDED[name].items():
        assert (lm.score(sentence), lm.score(sentence, False, False)) == pytest.approx((whole, bare), abs=1e-4)
    assert sorted(lm.words) == sorted(NgramLM.load(BINARIES / "model.arpa").words) and lm.order == 5


@pytest.mark.parametrize("name", ["alice-probing", "alice-trie", "alice-chopped", "joshua-no-unk"])
def test_published_binaries_score_as_their_sources(real_data, name):
    source = "kenlm-alice-5gram.arpa.gz" if "alice" in name else "srilm-joshua-3gram.lm"
    lm = NgramLM.load(real_data(f"lm/binaries/{name}.bin"))
    for case in json.loads(real_data("reference/kenlm-scores.json").read_text("utf-8"))[source]["scores"]:
        assert lm.score(case["sentence"]) == pytest.approx(case["log10"], abs=1e-4)
        assert lm.score(case["sentence"], False, False) == pytest.approx(case["log10_no_bos_eos"], abs=1e-4)


@pytest.mark.parametrize("name", ["probing.bin", "chopped.bin"])
def test_a_search_finds_what_it_does_with_the_arpa_file(name):
    scores = 3 * np.random.default_rng(0).normal(size=(40, 8, len(TOKENS)))
    binary, arpa = (BeamDecoder(TOKENS, lm=BINARIES / each) for each in (name, "model.arpa"))
    for decoder in (binary, pickle.loads(pickle.dumps(binary))):
        for (got,), (want,) in zip(decoder.decode(scores), arpa.decode(scores), strict=True):
            assert (got.text, got.lm_score) == (want.text, pytest.approx(want.lm_score, abs=1e-3))


def test_a_state_carries_on_into_the_next_call():
    decoder = build_ctcdecoder(["", " ", "a", "b"], BINARIES / "trie.bin", alpha=1, beta=0, lm_score_boundary=False)
    state = decoder.decode_beams(30 * np.eye(4)[[2, 1, 3, 1, 2]])[0][1]
    *_, acoustic, combined = decoder.decode_beams(30 * np.eye(4)[[3]], lm_start_state=state)[0]
    lm = NgramLM.load(BINARIES / "model.arpa")
    want = lm.score("a b a b", False, False) - lm.score("a b a", False, False)
    assert combined - acoustic == pytest.approx(want * np.log(10), abs=1e-4)


def test_saving_copies_it(tmp_path):
    lm = NgramLM.load(BINARIES / "both.bin")
    lm.save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (BINARIES / "both.bin").read_bytes()
    with pytest.raises(ValueError, match="cannot be written as ARPA"):
        lm.save_arpa(tmp_path / "model.arpa")


@pytest.mark.parametrize("name", RECORDED)
def test_a_cut_file_is_refused_and_a_damaged_one_cannot_crash(tmp_path, name):
    content, rng, opened = (BINARIES / name).read_bytes(), random.Random(0), 0
    for size in [*range(0, len(content), 97), len(content) - 1]:
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises(ValueError, match="cannot read the language model"):
            NgramLM.load(tmp_path / "cut")
    for attempt in range(150):
        changed = bytearray(content)
        for _ in range(rng.choice([1, 3, 300])):
            changed[rng.randrange(*((88, 160) if attempt % 3 == 0 else (160, len(content) - 60)))] = rng.randrange(256)
        (path := tmp_path / str(attempt)).write_bytes(changed)
        try:
            lm = NgramLM.load(path)
        except ValueError:
            continue
        opened += 1
        assert np.isfinite([lm.score(sentence) for sentence in RECORDED[name]]).all()
        decoder = quietly(lambda lm=lm: BeamDecoder(TOKENS, lm=lm))
        assert len(decoder.decode(np.random.default_rng(attempt).normal(size=(20, len(TOKENS))))) == 1
    assert opened > 30
