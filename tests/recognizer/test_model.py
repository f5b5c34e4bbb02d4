"""Stored models, and reading with them."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ctckit import Recognizer
from ctckit.recognizer.models import storage
from tests.recognizer.conftest import tones

# A small model of each format version, with an input that it must read. The first was trained on rendered digits.
STORED = Path(__file__).parent / "models"
MODEL, LINE, TEXT = STORED / "version-1", STORED / "line.png", "2718 904 356"
SPEECH_MODEL = STORED / "version-2"  # trained on `tones`
FRAMED_MODEL = STORED / "version-3"  # digits again
SAMPLES = {1: (LINE, TEXT), 2: (tones("cab ba"), "cab ba"), 3: (LINE, TEXT)}


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_every_released_version_opens_and_reads(on_hardware, version):
    source, text = SAMPLES[version]
    (reading,) = Recognizer.load(STORED / f"version-{version}", on_hardware.device).recognize(source)
    assert reading.text == text and [word.text for word in reading.words] == text.split()
    assert -2 < reading.score == reading.acoustic_score < 0 and all(word.confidence > 0.5 for word in reading.words)


def test_a_reading_does_not_depend_on_its_batch():
    recognizer, image = Recognizer.load(MODEL, "cpu"), Image.open(LINE)
    inputs = [str(LINE), image.crop((0, 0, 61, image.height)), np.tile(image, 3), np.zeros((30, 1))]
    for together, source in zip(recognizer.recognize(inputs), inputs, strict=True):
        (alone,) = recognizer.recognize(source)
        assert (together.text, together.score) == (alone.text, pytest.approx(alone.score, abs=1e-4))
    assert recognizer.recognize([]) == []
    with pytest.raises(ValueError, match="input 1: not a PNG"):
        recognizer.recognize([LINE, b""])


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_save_that_is_cut_short_anywhere_leaves_a_whole_model(tmp_path, monkeypatch, failing):
    models, works = [storage.load(MODEL), storage.load(SPEECH_MODEL)], getattr(os, failing)
    storage.save(tmp_path, models[0])
    present, outcomes = 0, set()
    for allowed in (0, 1, 2, 1, 2, 0, 9, 2, 9):
        calls = iter(range(allowed))

        def fail_in_time(*arguments, calls=calls):
            if next(calls, None) is None:
                raise OSError(28, "No space left on device")
            return works(*arguments)

        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(os, failing, fail_in_time)
            storage.save(tmp_path, models[1 - present])
        found = storage.load(tmp_path)
        now = [model.input for model in models].index(found.input)
        torch.testing.assert_close(found.network.state_dict(), models[now].network.state_dict(), rtol=0, atol=0)
        assert found.vocabulary.tokens == models[now].vocabulary.tokens
        outcomes, present = outcomes | {now == present}, now
    assert outcomes == {True, False} and len(list(tmp_path.iterdir())) == 2


def edited(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


HUGE = {"height": 512, "channels": [4096] * 3, "hidden_size": 16384, "layers": 2}


@pytest.mark.parametrize(
    "name, damage, message",
    [
        (storage.WEIGHTS, lambda content: content[:-9], "damaged"),
        (storage.WEIGHTS, lambda content: b"\x80\x04 a pickle", "damaged"),
        (storage.WEIGHTS, lambda content: content[:-400] + b"\xff" * 400, "holds NaN"),
        (storage.DESCRIPTION, lambda content: content[:-9], "cannot be used"),
        (storage.DESCRIPTION, lambda content: b"[]", "its format is not"),
        (storage.DESCRIPTION, edited(version=99), "version is 99.*upgrade"),
        (storage.DESCRIPTION, edited(tokens=["_", "a"]), "does not match"),
        (storage.DESCRIPTION, edited(network={}), "it has no 'height'"),
        (storage.DESCRIPTION, edited(network=HUGE), "does not match"),
        (storage.DESCRIPTION, edited(network=HUGE | {"layers": 10**9}), "from 1 to 64"),
    ],
)
def test_damaged_models(tmp_path, name, damage, message):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        Recognizer.load(folder)
