"""Stored models, and reading with them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ctckit import Recognizer
from ctckit.recognizer import storage

# A small model of each format version, trained on rendered digits, with a line that it must read.
STORED = Path(__file__).parent / "models"
MODEL, LINE, TEXT = STORED / "version-1", STORED / "line.png", "2718 904 356"


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_every_released_version_opens_and_reads(on_hardware, version):
    (reading,) = Recognizer.load(STORED / f"version-{version}", on_hardware.device).recognize(LINE)
    assert reading.text == TEXT and [word.text for word in reading.words] == TEXT.split()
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


def test_saving_keeps_everything_and_a_failure_keeps_the_old_model(tmp_path, monkeypatch):
    network, vocabulary = storage.load(MODEL)
    storage.save(tmp_path, network, vocabulary)
    want = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    torch.nn.init.zeros_(network.classifier.weight)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        storage.save(tmp_path, network, vocabulary)
    again, tokens = storage.load(tmp_path)
    torch.testing.assert_close(again.state_dict(), want, rtol=0, atol=0)
    assert tokens.tokens == vocabulary.tokens and len(list(tmp_path.iterdir())) == 2


def edited(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


HUGE = {"height": 512, "channels": [4096] * 3, "hidden_size": 16384, "layers": 2}


@pytest.mark.parametrize(
    "name, damage, message",
    [
        (storage.WEIGHTS, lambda content: content[:-9], "damaged"),
        (storage.WEIGHTS, lambda content: b"\x80\x04 a pickle", "damaged"),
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
