import json
import math

import numpy as np
import pytest
import torch

import ctckit
from ctckit.compat.pyctcdecode import build_ctcdecoder
from tests.beam.cases import emissions
from tests.ngram.cases import SMALL


def frames(classes, *winners):
    return np.log(np.eye(classes)[list(winners)] * 0.999 + 0.001 / classes)


@pytest.mark.parametrize(
    "labels, winners, text",
    [
        ([" ", "a", "b"], [1, 3, 1, 0, 2], "aa b"),
        (["[PAD]", "|", "a", "<unk>"], [2, 0, 2, 1, 3], "aa ⁇"),
        (["a", "_", " "], [0, 1, 0], "aa"),
        (["▁a", "b", "<unk>", ""], [0, 1, 3, 0, 2], "ab a ⁇"),
        (["a", "##b", ""], [0, 1, 0], "ab a"),
    ],
)
def test_alphabets(labels, winners, text):
    decoder, scores = build_ctcdecoder(labels), frames(max(len(labels), max(winners) + 1), *winners)
    assert decoder.decode(scores) == decoder.decode(np.exp(scores)) == decoder.decode(torch.tensor(scores) + 5) == text


def test_beams_batches_and_settings(tmp_path):
    (tmp_path / "lm.arpa").write_text(SMALL)
    decoder = build_ctcdecoder(["", " ", "a", "b"], str(tmp_path / "lm.arpa"), unigrams=["a", "b"], alpha=1, beta=0)
    inputs = [frames(4, 2, 0, 1, 3, 3), frames(4, 3), frames(4)]
    text, _, words, acoustic, combined = decoder.decode_beams(inputs[0])[0]
    assert (text, words) == ("a b", [("a", (0, 1)), ("b", (3, 5))])
    assert combined - acoustic == pytest.approx(-0.9 * math.log(10))
    assert decoder.decode_batch(None, inputs) == ["a b", "b", ""]
    assert decoder.decode_beams_batch(None, inputs)[0][0] == (text, words, acoustic, combined)
    *_, acoustic, combined = decoder.decode_beams(inputs[1], lm_start_state=decoder.decode_beams(frames(4, 2))[0][1])[0]
    assert combined - acoustic == pytest.approx(-0.7 * math.log(10))
    decoder.reset_params(alpha=0, beta=2)
    *_, acoustic, combined = decoder.decode_beams(inputs[0], hotwords=["a"], hotword_weight=7)[0]
    assert combined - acoustic == pytest.approx(2 * 2 + 7)
    with pytest.raises(ValueError, match="logits has 5 classes"):
        decoder.decode(frames(5, 0))


def test_reads_real_speech_much_as_pyctcdecode_does(real_data):
    utterances, vocabulary, references = emissions(real_data)
    runs = json.loads(real_data("reference/decoders.json").read_text("utf-8"))["runs"]
    theirs = min((run for run in runs if run["peer"] == "pyctcdecode"), key=lambda run: run["wer"])["hypotheses"]
    ours = build_ctcdecoder(vocabulary.tokens, real_data("lm/novels-4gram.arpa.gz")).decode_batch(None, utterances)
    assert ctckit.error_rates(theirs, ours).wer < 0.02 and ctckit.error_rates(references, ours).wer <= 0.0765
