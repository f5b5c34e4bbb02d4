"""Scripts that run from right to left, with numbers and Latin words inside them."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

import ctckit
from ctckit import BeamDecoder, Recognizer
from ctckit.recognizer import reading_order
from ctckit.text import direction


@pytest.mark.parametrize(
    "text, way, shown",
    [
        ("אב 12 גד", "rtl", "דג 12 בא"),
        ("אב abc def, ג.", "rtl", ".ג ,abc def בא"),
        ("אב Windows 95 ג", "rtl", "ג Windows 95 בא"),
        ("عدد 12% و 3.5", "rtl", "3.5 و %12 ددع"),
        ("אָב (ג) 1-2", "rtl", "1-2 )ג( ב\u05b8א"),
        ("1) «אב»", "rtl", "»בא« )1"),
        ("say אב 12 גד now", "ltr", "say דג 12 בא now"),
    ],
)
def test_orders(text, way, shown):
    scan = direction.scanned(text, way)
    assert direction.shown(text, way) == shown and direction.as_read(scan, way) == text
    places = direction.places(text, scan)
    assert sorted(places) == list(range(len(text))) and "".join(scan[at] for at in places) == text


@pytest.mark.parametrize("letters", ["אבג", "عدو"])
def test_what_is_read_looks_like_the_line(letters):
    rng = random.Random(0)
    for _ in range(500):
        kinds = rng.choices([letters, "abc", "123"], [6, 1, 1], k=rng.randint(1, 8))
        text = " ".join("".join(rng.choices(kind, k=3)) + rng.choice(["", "", ",", "."]) for kind in kinds)
        read = direction.as_read(direction.scanned(text, "rtl"), "rtl")
        assert read == text or {"abc", "123"} <= set(kinds)
        assert sorted(read) == sorted(text)


def test_a_line_of_one_direction_is_scanned_as_it_is_read():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices("אבعد\u05b8\u064e ()[]«»<.", k=rng.randint(1, 12)))
        assert direction.scanned(text, "rtl") == text == direction.as_read(text, "rtl")


def test_a_library_that_mirrors_brackets_is_refused(monkeypatch):
    monkeypatch.setattr("bidi.get_display", lambda text, base_dir: text[::-1].translate(str.maketrans("()", ")(")))
    with pytest.raises(ImportError, match=r"python-bidi<0\.7"):
        direction.as_read("אב (ג)", "rtl")


@pytest.mark.slow
def test_a_model_learns_its_direction_and_answers_in_reading_order(command, tmp_path):
    rng, letters = np.random.default_rng(0), "אבגדה123"
    shapes = np.pad(np.kron(rng.random((8, 5, 3)) < 0.5, np.ones((1, 5, 4))), ((0, 0), (5, 5), (3, 3)))
    glyphs = dict(zip(letters, shapes, strict=True)) | {" ": 0 * shapes[0]}
    (data := tmp_path / "data").mkdir()
    for index in range(200):
        words = ["".join(rng.choice(list(own), 3)) for own in (letters[:5], letters[5:], letters[:5])]
        shown = f"{words[2][::-1]} {words[1]} {words[0][::-1]}"
        Image.fromarray(np.uint8(255 - 255 * np.hstack([glyphs[each] for each in shown]))).save(data / f"{index}.png")
        (data / f"{index}.gt.txt").write_text(text := " ".join(words), "utf-8")
    sizes = "--height", 24, "--hidden-size", 32, "--layers", 2, "--valid-fraction", 0.1
    log = command("train", data, "--out", model := tmp_path / "model", "--epochs", 16, *sizes).err
    description = json.loads((model / "ctckit.json").read_text("utf-8"))
    assert "180 lines" in log and (description["direction"], description["network"]["layers"]) == ("rtl", 2)
    assert json.loads(command("evaluate", model, data, "--json").out)["cer"] < 0.02
    reading = json.loads(command("recognize", model, line := data / "199.png", "--format", "json").out)
    lefts = [[each["box"][0] for each in word["characters"]] for word in reading["words"]]
    assert reading["text"] == text and np.argsort(np.ravel(lefts)).tolist() == [8, 7, 6, 3, 4, 5, 2, 1, 0]
    recognizer = Recognizer.load(model)
    (best,) = recognizer.recognize(line, decoder=BeamDecoder(recognizer.vocabulary, hotwords=words[:1]))
    assert best.text == recognizer.vocabulary.decode(best.ids) == text and best.score > best.acoustic_score + 9
    assert [(own.text, own.start) for own in recognizer.align(line, text)] == [
        (own.text, own.start) for own in best.words
    ]
    for entries in (words, [" ".join([word, *word]) for word in words]):
        (lexicon := tmp_path / "words.txt").write_text("\n".join(entries), "utf-8")
        favoured = command("recognize", model, line, "--lexicon", lexicon, "--hotword", words[1], "--format", "json")
        assert json.loads(favoured.out)["text"] == text and words[1] != words[1][::-1]
    command("export", model, tmp_path / "model.onnx")
    assert command("recognize", tmp_path / "model.onnx", line).out == text + "\n"


@pytest.mark.parametrize("unit", ["word", "character"])
@pytest.mark.parametrize(
    ("text", "way"),
    [("אב 1948 בא", "rtl"), ("אב new york בא", "rtl"), ("1141", "rtl"), ("new אב בבא york", "ltr"), ("אב", "rtl")],
)
def test_a_language_model_sees_a_line_as_it_is_typed(text, way, unit):
    """At every letter the model slightly prefers the one that the mirrored stretch has there."""
    vocabulary = ctckit.Vocabulary(["<blank>", *sorted(set(text + " "))])
    scan, lines = direction.scanned(text, way), [text] * 20 + [text[::-1][:1]]
    spelled = [" ".join("<space>" if each == " " else each for each in line) for line in lines]
    lm = ctckit.NgramLM.estimate(lines if unit == "word" else spelled, 4)
    logits = torch.zeros(2 * len(scan) + 3, 2, len(vocabulary))
    logits[:, :, 0] = 12
    for place, (own, rival) in enumerate(zip(scan, text, strict=True)):
        logits[2 * place, 0, vocabulary.tokens.index(rival)] = 20.1 if " " not in own + rival else 0
        logits[2 * place, 0, vocabulary.tokens.index(own)] = 20
    decoder = BeamDecoder(vocabulary, lm=lm, lm_unit="word" if unit == "word" else "token", lm_weight=1)
    (found,), (empty,) = reading_order.search(decoder, logits, torch.tensor([2 * len(scan), 3]), 1, way)
    assert (found.text, empty.text) == (scan, "") and found.words[0].start == 0
    assert found.lm_score == pytest.approx(np.log(10) * lm.score(text if unit == "word" else spelled[0]), abs=1e-4)
