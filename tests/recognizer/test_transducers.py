"""Hugging Face transducers: the commands, the pieces of a long recording, and the real Parakeet."""

import copy
import itertools
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import ctckit
from ctckit import Recognizer, align_segments
from ctckit.recognizer.features import audio
from ctckit.recognizer.features.inputs import Waveform
from ctckit.recognizer.recognizer import CTC_MODEL
from ctckit.recognizer.speech import pieces
from ctckit.recognizer.training.evaluation import _loose
from ctckit.text.results import TimedReading, TokenTimes
from tests.helpers import optional, unavailable
from tests.recognizer.conftest import noise, piece_tokenizer
from tests.transducer_search.test_hugging_face import CLASSES, tiny_model

PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
LATIN = [*"abcdefgh", *[f"▁{letter}" for letter in "abcdefgh"]]


def saved(folder, kind="ParakeetForTDT", letters=LATIN):
    """Saves a tiny untrained transducer, and returns it with its feature extractor and tokeniser."""
    tokens = ["<unk>", "<|nospeech|>", "<pad>", "<|end|>", *letters, "<blank>"]
    assert len(tokens) == CLASSES
    tokenizer = piece_tokenizer(tokens, pad_token="<pad>", unk_token="<unk>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|nospeech|>", "<|end|>", "<blank>"]})
    model, extractor = tiny_model(kind), optional("transformers").ParakeetFeatureExtractor(feature_size=8)
    with torch.no_grad():  # so that its frames differ as much as a trained model's
        frames = model.get_audio_features(**extractor(noise(5), sampling_rate=16000)).pooler_output[0]
        model.encoder_projector.bias.sub_(frames.mean(0)).div_(frames.std(0))
        model.encoder_projector.weight.div_(frames.std(0)[:, None])
    parts = model, extractor, tokenizer
    for part in parts:
        part.save_pretrained(folder)
    return parts


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default", "ignore:At least one mel filter")
@pytest.mark.parametrize("kind", ["ParakeetForTDT", "ParakeetForRNNT"])
def test_texts_are_those_of_generate_whatever_the_neighbours(tmp_path, kind):
    model, extractor, tokenizer = saved(tmp_path, kind)
    recordings, wanted = [noise(seconds) for seconds in (2, 0.7, 3.1, 1.3)], []
    for samples in recordings:
        steps = model.generate(**extractor(samples, sampling_rate=16000, return_tensors="pt"), max_new_tokens=500)
        wanted.append(
            " ".join(tokenizer.decode(steps.sequences[0], skip_special_tokens=True, group_tokens=False).split())
        )
    recognizer = Recognizer.load(tmp_path, "cpu")
    assert [found.text for found in recognizer.recognize(recordings)] == wanted and len(set(wanted)) == 4
    assert recognizer.recognize(recordings[1], decoder=recognizer.decoder())[0].text == wanted[1]
    assert len(recognizer.recognize(np.zeros(1))) == 1
    with pytest.raises(TypeError, match="must be a TransducerDecoder"):
        recognizer.recognize(recordings, decoder=ctckit.BeamDecoder(recognizer.vocabulary))


def test_every_format_and_what_needs_a_ctc_model(command, tmp_path):
    saved(model := tmp_path / "model")
    soundfile.write(sound := tmp_path / "a.wav", noise(70), 16000)
    found = json.loads(command("recognize", model, sound, "--format", "json").out)
    times = [word["start"] for word in found["words"]]
    assert " ".join(word["text"] for word in found["words"]) == found["text"]
    assert times == sorted(times) and 65 < times[-1] < found["words"][-1]["end"] <= 70
    assert command("recognize", model, sound).out == found["text"] + "\n"
    for form in ("srt", "vtt", "ctm", "textgrid"):
        assert found["words"][-1]["text"] in command("recognize", model, sound, "--format", form).out
    (tmp_path / "a.gt.txt").write_text(found["text"])
    assert json.loads(command("evaluate", model, tmp_path, "--json").out)["wer"] == 0
    for arguments in (["align", model, sound, "ab"], ["segment", model, sound, "ab", "--out", tmp_path / "a.jsonl"]):
        assert "needs a CTC model, such as nvidia/parakeet-ctc-0.6b" in command(*arguments, status=2).err
    with pytest.raises(ValueError, match="scores needs a CTC model"):
        Recognizer.load(model).scores(sound)


def test_the_commands_take_every_search_option(command, tmp_path):
    saved(model := tmp_path / "model")
    soundfile.write(sound := tmp_path / "a.wav", noise(3), 16000)
    readings = command("recognize", model, sound, "--nbest", 4, "--format", "json").out
    first, *others = [each["text"] for each in json.loads(readings)["alternatives"]]
    word = next(word for text in others for word in text.split() if word not in first.split())
    (hotwords := tmp_path / "hot.txt").write_text(f"{word.upper()}\t12\nhhhhhh\n")
    assert word in command("recognize", model, sound, "--hotwords", hotwords, "--beam", 8).out.split()
    (lexicon := tmp_path / "words.txt").write_text("one ▁a\ntwo ▁b c\nthree ▁d\n", "utf-8")
    words = json.loads(command("recognize", model, sound, "--lexicon", lexicon, "--format", "json").out)["words"]
    assert words and {word["text"] for word in words} <= {"one", "two", "three"}

    (tmp_path / "a.gt.txt").write_text(others[0])
    assert json.loads(command("evaluate", model, tmp_path, "--nbest", 4, "--json").out)["wer"] == 0
    ctckit.NgramLM.estimate([others[0]] * 3, 3).save_arpa(lm := tmp_path / "a.arpa")
    weights, *_, tuned = command("tune", model, tmp_path, "--lm", lm).out.splitlines()
    wer = json.loads(command("evaluate", model, tmp_path, "--lm", lm, *weights.split(), "--json").out)["wer"]
    assert wer < 0.6 and f"{wer:.2%} word errors" in tuned


def test_subtitles_break_between_letters_of_a_script_without_spaces(command, tmp_path):
    saved(model := tmp_path / "model", letters=[chr(0x4E00 + index) * (1 + index % 2) for index in range(16)])
    soundfile.write(sound := tmp_path / "a.wav", noise(25), 16000)
    cues = list(optional("srt").parse(command("recognize", model, sound, "--format", "srt").out))
    assert "".join(cue.content for cue in cues).replace("\n", "") == command("recognize", model, sound).out.strip()
    assert len(cues) > 3 and all((cue.end - cue.start).total_seconds() <= 7 for cue in cues)


class Beeps:
    """Stands in for a model and its decoder. It writes a token for each beep, unless a piece is too long."""

    input = Waveform(16000, 1280)

    def __init__(self, longest_seconds):
        self.longest, self.seconds_read = longest_seconds * 16000, 0

    def features(self, samples):
        return samples

    def batches(self, rows):
        for index, samples in enumerate(rows):
            self.seconds_read += len(samples) / 16000
            peaks = torch.tensor(samples[: len(samples) // 1280 * 1280]).reshape(-1, 1280).amax(1)
            yield [index], (peaks * (len(samples) <= self.longest))[:, None, None], None

    def _readings(self, frames, lengths, nbest):
        is_loud = frames.flatten().numpy() > 0.2
        starts = np.flatnonzero(np.diff(is_loud, prepend=False) & is_loud)
        return [[TimedReading(TokenTimes(np.ones_like(starts), starts, starts + 1, np.ones(len(starts))), -1, -1)]]


def read_by(model, samples):
    reader = pieces.PieceReader(model, model, 1)
    return pieces.joined(reader.read(list(reader.cut(np.array_split(samples, 7)))), 1).readings[0]


@pytest.mark.parametrize("longest_seconds, most_seconds_read", [(40, 1), (9, 4)])
def test_no_beep_is_lost_or_doubled_at_a_seam_or_where_the_model_falls_silent(longest_seconds, most_seconds_read):
    rng = np.random.default_rng(0)
    starts = np.cumsum(rng.choice([5, 5, 5, 12], 300))
    samples = rng.normal(0, 0.001, (starts[-1] + 9, 1280)).astype("f4")
    samples[starts[:, None] + np.arange(4)] += 0.5 * np.sin(np.arange(1280))
    model = Beeps(longest_seconds)
    assert read_by(model, samples.ravel()).tokens.starts.tolist() == starts.tolist()
    assert model.seconds_read <= most_seconds_read * samples.size / 16000 + 1e-6


def test_silence_and_steady_noise_are_read_once():
    for level in (0, 0.02):
        model = Beeps(40)
        assert not len(read_by(model, np.random.default_rng(0).normal(0, level, 100 * 16000).astype("f4")).tokens.ids)
        assert model.seconds_read == pytest.approx(100)


@pytest.fixture(scope="module")
def parakeet():
    optional("transformers")
    try:
        return Recognizer.load(PARAKEET, "cpu")
    except ValueError as error:
        if "is no model folder" not in str(error):
            raise
        unavailable(f"{PARAKEET} cannot be downloaded")


@pytest.fixture(scope="module")
def utterances(real_data):
    """Each one's samples and text, by its name."""
    with tarfile.open(real_data("speech/librispeech-test-other.tar")) as archive:
        files = {Path(each.name).name: archive.extractfile(each).read() for each in archive if each.isfile()}
    rows = [
        row for name, content in files.items() if name.endswith(".trans.txt") for row in content.decode().splitlines()
    ]
    texts = dict(sorted(row.split(" ", 1) for row in rows))
    return {
        name: (audio.read(audio.Clip(files[f"{name}.flac"]), 16000), text)
        for name, text in texts.items()
        if f"{name}.flac" in files
    }


@pytest.mark.slow
@pytest.mark.xdist_group("parakeet")
def test_a_hotword_teaches_parakeet_a_name(parakeet, utterances, command, monkeypatch, tmp_path):
    monkeypatch.setattr(Recognizer, "load", lambda *_, **__: parakeet)
    soundfile.write(talk := tmp_path / "talk.mp3", utterances["1688-142285-0005"][0], 16000)
    (names := tmp_path / "names.txt").write_text("Helstone\nThornton\n")
    assert "Helstone" not in command("recognize", PARAKEET, talk).out
    assert command("recognize", PARAKEET, talk, "--hotwords", names).out.endswith("shoppy at Helstone.\n")


@pytest.mark.slow
@pytest.mark.xdist_group("parakeet")
@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_parakeets_labels_and_frames_are_those_of_generate(parakeet, utterances, request):
    """On four utterances, or with --every-utterance on all."""
    model, decoder = parakeet._model._network, parakeet.decoder()
    by_length = sorted((samples for samples, _ in utterances.values()), key=len)
    for samples in by_length if request.config.getoption("--every-utterance") else by_length[:20:5]:
        features = parakeet._model._extractor(samples, sampling_rate=16000, return_tensors="pt")
        steps = model.generate(**features)
        is_label = steps.sequences[0] != model.config.blank_token_id
        frames = steps.durations[0].cumsum(0) - steps.durations[0]
        tokens = decoder.tokens(parakeet._model._alone(parakeet._model.features(samples)))
        assert tokens.tolist() == steps.sequences[0][is_label].tolist()
        assert tokens.unpadded(tokens.starts) == frames[is_label].tolist()


@pytest.mark.slow
@pytest.mark.xdist_group("parakeet")
def test_parakeet_reads_a_stretch_for_which_its_encoder_writes_nothing(parakeet, utterances):
    recordings, texts = zip(*utterances.values(), strict=True)
    stretch = np.concatenate(recordings)[330 * 16000 : 360 * 16000]
    assert parakeet.decoder().decode(parakeet._model._alone(parakeet._model.features(stretch)))[0].text == ""
    words = _loose(parakeet.recognize(stretch)[0].text).split()
    assert len(words) > 65 and sum(word in _loose(" ".join(texts)).split() for word in words) > 0.9 * len(words)


@pytest.mark.slow
@pytest.mark.xdist_group("parakeet")
def test_parakeet_ctc_finds_exact_lines_and_its_words_cover_their_sound(utterances):
    optional("transformers")
    recognizer = Recognizer.load(CTC_MODEL, "cpu")
    said = [utterances[f"1998-15444-000{number}"] for number in (2, 3)]
    samples, lines = np.concatenate([samples for samples, _ in said]), [text for _, text in said]
    scores = recognizer.scores(samples)
    for vocabulary in (recognizer.vocabulary, copy.copy(recognizer.vocabulary)):  # a copy has no tokeniser
        assert min(each.score for each in align_segments(scores, lines, vocabulary, stretch_frames=25)) > -0.6
    words = recognizer._aligned(scores, " ".join(lines), False, False)
    assert all(word.end <= following.start for word, following in itertools.pairwise(words))
    assert np.mean([word.end - word.start == 1 for word in words]) < 0.2
