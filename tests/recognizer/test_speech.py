"""Recordings: recognising and aligning them, and training on them."""

import json
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from ctckit import Recognizer
from ctckit.recognizer.features import audio
from ctckit.recognizer.speech import hearing
from tests.beam.cases import emissions
from tests.helpers import optional
from tests.recognizer.conftest import tones
from tests.recognizer.test_model import SPEECH_MODEL
from tests.recognizer.test_sound import TEXT, WAVE


def test_arrays():
    model, stereo = Recognizer.load(SPEECH_MODEL), np.stack([tones(TEXT, 8000)] * 2)
    inputs = [stereo, stereo.T, torch.tensor(stereo), (stereo[0] * 30000).astype(np.int16)]
    assert [found.text for found in model.recognize(inputs, sample_rate=8000)] == [TEXT] * 4
    assert model.recognize(np.zeros(1))[0].text == ""


def test_a_long_recording_is_read_in_windows_and_never_whole(command, tmp_path):
    text = " ".join(np.random.default_rng(0).choice(["cab", "ba", "a", "bc"], 1000))
    soundfile.write(tmp_path / "long.wav", samples := tones(text), 16000)
    model = Recognizer.load(SPEECH_MODEL)
    model.recognize(tones("a"))
    soundfile.write(tmp_path / "short.wav", samples[: len(samples) // 5], 16000)
    peaks = []
    for name in ("short.wav", "long.wav"):
        tracemalloc.start()
        scores = model.scores(tmp_path / name)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(scores) == len(audio.log_mel(samples, 40)) // 4 and peaks[1] < 1.1 * peaks[0]
    (tmp_path / "text.txt").write_bytes(text.upper().replace(" ", ",\r\n").encode("utf-16"))
    starts = 0.2 * np.cumsum([0, *(len(word) + 1 for word in text.split())])[:-1]
    for arguments in (
        ["recognize", SPEECH_MODEL, tmp_path / "long.wav"],
        ["align", SPEECH_MODEL, tmp_path / "long.wav", tmp_path / "text.txt"],
    ):
        words = json.loads(command(*arguments, "--format", "json").out)["words"]
        assert [word["text"].lower().strip(",") for word in words] == text.split()
        assert np.abs([word["start"] for word in words] - starts).max() < 0.2


def test_formats_folders_and_plots(command, tmp_path):
    for name in ("one.wav", "two.wav"):
        (tmp_path / name).write_bytes(WAVE)
    files, out = [tmp_path / name for name in ("one.wav", "gone.wav", "two.wav")], tmp_path / "out"
    assert not command("recognize", SPEECH_MODEL, *files, "--format", "SRT", "--out-dir", out, status=2).out
    assert sorted(path.name for path in out.iterdir()) == ["one.srt", "two.srt"]
    assert [cue.content for cue in optional("srt").parse((out / "one.srt").read_text())] == [TEXT]
    assert (
        "--overwrite" in command("recognize", SPEECH_MODEL, files[0], "--format", "srt", "--out-dir", out, status=2).err
    )
    rows = command("align", SPEECH_MODEL, files[0], "Cab $\\x$ <a>", "--format", "ctm", "--plot", out / "p.png").out
    assert [row.split()[4] for row in rows.splitlines()] == ["Cab", "$\\x$", "<a>"] and Image.open(
        out / "p.png"
    ).width > 999


@pytest.fixture(scope="module")
def wav2vec2():
    optional("transformers")
    try:
        return Recognizer.load("facebook/wav2vec2-base-960h")
    except ValueError as error:
        if "is no model folder" not in str(error):
            raise
        pytest.skip("facebook/wav2vec2-base-960h cannot be downloaded")


@pytest.mark.xdist_group("wav2vec2")
def test_wav2vec2_on_librispeech(command, wav2vec2, real_data, tmp_path, monkeypatch):
    utterances, _, references = emissions(real_data)
    with tarfile.open(real_data("speech/librispeech-test-other.tar")) as archive:
        archive.extractall(tmp_path, filter="data")
    files = sorted(tmp_path.rglob("*.flac"), key=lambda file: file.name)
    chosen = np.argsort(list(map(len, utterances)))[:8].tolist()
    for index in set(range(60)) - set(chosen):
        files[index].unlink()
    np.testing.assert_allclose(wav2vec2.scores(files[chosen[0]]).cpu(), utterances[chosen[0]], atol=0.1)
    monkeypatch.setattr(Recognizer, "load", lambda *_, **__: wav2vec2)
    rates = json.loads(command("evaluate", "loaded", tmp_path, "--json").out)
    assert rates["lines"] == 8 and rates["wer"] < 0.25

    recordings = [soundfile.read(files[index])[0] for index in chosen]
    monkeypatch.setattr(hearing, "WINDOW_SECONDS", 8)
    monkeypatch.setattr(hearing, "CONTEXT_SECONDS", 1)
    words = iter(
        wav2vec2.align(np.concatenate(recordings), " ".join(references[index].title() + "." for index in chosen))
    )
    bounds = np.cumsum([0, *map(len, recordings)]) / 16000
    for index, start, end in zip(chosen, bounds, bounds[1:], strict=False):
        own = [next(words) for _ in references[index].split()]
        assert start <= wav2vec2.seconds(own[0].start) < wav2vec2.seconds(own[-1].end) <= end


def test_an_old_transformers_is_named_when_a_model_does_not_open(command, tmp_path, monkeypatch):
    transformers = optional("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "wav2vec2"}))
    assert "too old" not in command("recognize", tmp_path, "a.wav", status=2).err
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", "4.57.1")
    message = command("recognize", tmp_path, "a.wav", status=2).err
    assert 'transformers 4.57.1 may be too old: run pip install "transformers>=5.23"' in message


@pytest.mark.xdist_group("wav2vec2")
def test_a_folder_in_hugging_faces_layout_and_nothing_unpickled_or_run(command, tmp_path):
    transformers = optional("transformers")
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "|": 1, "<unk>": 2, "<pad>": 3}))
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
        "conv_dim": [4] * 7,
    }
    network = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=4, pad_token_id=3, **sizes))
    for part in (
        network,
        transformers.Wav2Vec2FeatureExtractor(),
        transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json"),
    ):
        part.save_pretrained(tmp_path)
    model = Recognizer.load(tmp_path)
    assert (model.vocabulary.blank, model.vocabulary.separator, model.seconds(50)) == (3, "|", 1)
    assert len(model.scores(np.zeros(70 * 16000))) == 3499 and len(model.scores(np.zeros(5))) == 4
    assert "already holds a model" in command("train", ".", "--out", tmp_path, status=2).err
    (tmp_path / "model.safetensors").unlink()
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    assert "safetensors" in command("recognize", tmp_path, "a.wav", status=2).err
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    command("recognize", tmp_path, "a.wav", status=2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_defaults_learn_the_spoken_digits(command, real_data, tmp_path):
    data = real_data("speech/fsdd-digits.tar.gz")
    command("train", data, "--split", "train", "--out", tmp_path)
    rates = json.loads(command("evaluate", tmp_path, data, "--split", "test", "--json").out)
    assert rates["lines"] == 100 and rates["wer"] <= 0.08
