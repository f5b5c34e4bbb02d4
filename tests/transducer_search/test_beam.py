"""The beam search of a transducer, against the loss, brute force and the float64 reference."""

import itertools
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ctckit
from ctckit.nn import transducer_decoder
from ctckit.transducer_search import beam, reference
from tests.helpers import HALVES, array
from tests.transducer_search.models import Shape, decoder_of, frames_of, in_float64, modules_of
from tests.transducer_search.test_values import RNNT, SHAPES, TDT

EVERYTHING = {"beam_size": 2000, "prune": False}
LETTERS = ctckit.Vocabulary("_ abcdrt")


def logits_of(decoder, frames, labels):
    """The float64 log-probabilities of the classes and of the durations, `(T, U + 1, ...)`."""
    network, weights = in_float64(decoder)
    history = [decoder._rules.start, *labels]
    predicted = [reference.predict(network, weights, history[: count + 1]) for count in range(len(history))]
    nodes = [[reference.joint(network, weights, frame, own) for own in predicted] for frame in array(frames)]
    return [torch.tensor(np.array([[node[part] for node in row] for row in nodes])) for part in (0, 1)]


def minus_the_loss(decoder, frames, labels):
    classes, timing = logits_of(decoder, frames, labels)
    durations = decoder._modules.durations or None
    options = {"blank": decoder.vocabulary.blank, "durations": durations, "reduction": "sum"}
    options["duration_logits"] = timing[None] if durations else None
    return -ctckit.transducer_loss(classes[None], [list(labels)], **options).item()


def all_paths(decoder, frames):
    """Each text's paths, as their log-probabilities and their labels' frames. One recursion, with nothing merged."""
    network, weights = in_float64(decoder)
    blank, paths = decoder.vocabulary.blank, {}

    def walk(labels, frame, on_frame, score, times):
        predicted = reference.predict(network, weights, [decoder._rules.start, *labels])
        classes, timing = reference.joint(network, weights, array(frames[frame]), predicted)
        for label, index in itertools.product(range(network.classes), range(len(timing))):
            move = network.durations[index] if network.durations else int(label == blank)
            total = score + classes[label] + timing[index]
            if label == blank and move and frame + move == len(frames):
                paths.setdefault(labels, []).append((total, times))
            elif frame + move >= len(frames):
                continue
            elif label == blank and move:
                walk(labels, frame + move, 0, total, times)
            elif label != blank and on_frame < decoder._rules.max_symbols:
                timed = (*times, (frame, frame + max(move, 1), math.exp(classes[label])))
                walk((*labels, label), frame + move, 0 if move else on_frame + 1, total, timed)

    walk((), 0, 0, 0.0, ())
    return paths


def scripted(steps, on=None, **options):
    """A decoder of LETTERS whose predictor says nothing, and frames that give each step's classes those shares.

    As in CTC, every step moves on by one frame. A last frame holds the closing blank.
    """
    size = len(LETTERS)
    embedding, predictor, joint = (
        nn.Embedding(size, size),
        nn.Conv1d(size, size, 1, bias=False),
        nn.Linear(size, size + 1),
    )
    with torch.no_grad():
        predictor.weight.zero_()
        joint.weight.copy_(torch.eye(size + 1, size))
        joint.bias.zero_()
    steps = [*steps, "_"]
    shares = torch.full((len(steps), size), 1e-4)
    for row, step in zip(shares, steps, strict=True):
        for token, share in (step if isinstance(step, dict) else {step: 1}).items():
            row[LETTERS.tokens.index(token)] = share
    device = "cpu" if on is None else on.device
    modules = nn.ModuleDict({"embedding": embedding, "predictor": predictor, "joint": joint}).to(device)
    decoder = ctckit.TransducerDecoder(LETTERS, **modules, activation="relu", durations=[1], **options)
    return decoder, (shares.log() + 20).to(device)


@pytest.mark.parametrize("name", SHAPES)
def test_every_text_that_is_kept_whole_scores_minus_its_loss(on, name):
    shape = SHAPES[name]._replace(classes=3, blank=SHAPES[name].blank % 3)
    decoder = decoder_of(shape, on.device, max_symbols=2, **EVERYTHING)
    frames = frames_of(shape, [3], on.device)[0]
    short = [found for found in decoder.decode(frames, nbest=1000) if len(found.ids) <= 2]
    assert len(short) >= 3
    for found in short:
        assert (
            found.acoustic_score == found.score == pytest.approx(minus_the_loss(decoder, frames, found.ids), abs=1e-4)
        )


@pytest.mark.parametrize("durations", [(), (0, 1, 2), (1, 3)], ids=str)
def test_the_list_is_that_of_brute_force(on, durations):
    shape = Shape(classes=3, durations=durations, blank=1)
    decoder = decoder_of(shape, on.device, torch.float64, max_symbols=1, **EVERYTHING)
    frames = frames_of(shape, [4], on.device, torch.float64)[0]
    paths = all_paths(decoder, frames)
    sums = {labels: np.logaddexp.reduce([score for score, _ in own]) for labels, own in paths.items()}
    found = decoder.decode(frames, nbest=1000)
    assert [each.ids for each in found] == sorted(sums, key=sums.get, reverse=True) and len(sums) > 10
    assert [each.score for each in found] == pytest.approx([sums[each.ids] for each in found], abs=1e-9)
    for each in found[: 0 if durations else 10]:
        starts, ends, confidences = zip(*max(paths[each.ids])[1], strict=True) if each.ids else ([], [], [])
        tokens = ctckit.Tokens(*map(np.array, (each.ids, len(each.ids), starts, ends, confidences)))
        wanted = decoder.vocabulary.words(tokens)
        assert [(word.text, word.start, word.end) for word in each.words] == [(w.text, w.start, w.end) for w in wanted]
        assert [word.confidence for word in each.words] == pytest.approx([word.confidence for word in wanted])


@pytest.mark.parametrize("shape", [RNNT, TDT], ids=["rnnt", "tdt"])
def test_a_narrow_beam_finds_a_part_of_each_texts_paths(on, shape):
    decoder = decoder_of(shape, on.device, beam_size=3, prune=False, max_symbols=3)
    frames = frames_of(shape, [6], on.device)[0]
    found = decoder.decode(frames, nbest=3)
    assert len(found) == 3
    for each in found:
        assert -1e-4 < minus_the_loss(decoder, frames, each.ids) - each.score < 4


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_score_as_float64_does(on, dtype):
    shape = TDT._replace(classes=300, blank=299)  # more than a block has threads
    decoder = decoder_of(shape, on.device, dtype, beam_size=8 if on.name == "shim" else 400, prune=False, max_symbols=1)
    frames = frames_of(shape, [1], on.device, dtype)[0]
    found = decoder.decode(frames, nbest=400)
    assert len(found) > 4
    for each in found[:: len(found) // 4]:
        assert each.score == pytest.approx(minus_the_loss(decoder, frames, each.ids), abs=0.15)


def with_everything(shape, device="cpu", **options):
    lm = ctckit.NgramLM.estimate(["w3t4 w6 w9t1", "w6 w3t4", "w12 w6t7t8"], 2)
    return decoder_of(shape, device, lm=lm, lm_unit="word", hotwords=["w3t5", "w6 w9"], max_symbols=2, **options)


@pytest.mark.parametrize("shape", [RNNT, TDT, SHAPES["icefall"]], ids=["rnnt", "tdt", "icefall"])
@pytest.mark.parametrize("prune", [True, False])
def test_a_stream_gives_what_one_call_gives(on_hardware, shape, prune, monkeypatch):
    decoder = with_everything(shape, on_hardware.device, prune=prune)
    frames = frames_of(shape, [400], on_hardware.device)[0]
    wanted = decoder.decode(frames, nbest=5)
    monkeypatch.setattr(beam, "_UNSETTLED", 20)
    stream, fed = decoder.stream(), 0
    assert stream.best().text == ""
    for number, chunk in enumerate(frames.tensor_split(sorted(torch.randint(400, (60,)).tolist()))):
        stream.feed(chunk)
        fed += len(chunk)
        best = stream.best()
        if number % 10 == 0:
            assert best == decoder.decode(frames[:fed])[0]
            with pytest.raises(ValueError, match="sequence 0 of chunk cannot be decoded"):
                stream.feed(torch.cat([frames[:30], frames[:9] * torch.nan]))
            assert stream.best() == best
            stream = pickle.loads(pickle.dumps(stream))
    assert stream.finish(5) == wanted and len(wanted) == 5


@pytest.mark.parametrize("shape", [RNNT, TDT], ids=["rnnt", "tdt"])
def test_a_sequence_does_not_depend_on_its_batch_or_on_what_is_asked_early(on, shape, threads, monkeypatch):
    lengths = [5, 0, 7, 1] if on.name == "shim" else [9, 0, 30, 1, 6] * 30
    decoder, encoded = with_everything(shape, on.device), frames_of(shape, lengths, on.device)
    hotwords = [[f"w{3 * (index % 6)}t4"] if index % 2 else None for index in range(len(lengths))]
    together = decoder.decode(encoded, lengths, hotwords=hotwords)
    assert on.name == "shim" or together == decoder.decode(encoded, lengths, hotwords=hotwords)
    monkeypatch.setattr(beam, "_GUESS_MARGIN", -1.0)
    monkeypatch.setattr(beam, "_MOST_ROUNDS", 3)
    for index in range(4):
        (alone,) = decoder.decode(encoded[index, : lengths[index]], hotwords=hotwords[index] or [])
        (own,) = together[index]
        assert (alone.ids, alone.score) == (own.ids, pytest.approx(own.score, abs=0 if on.name == "cpu" else 1e-4))
    if on.name != "shim":
        monkeypatch.setattr(beam, "_BATCH_BYTES", 0)
        assert [own.ids for (own,) in decoder.decode(encoded, lengths, hotwords=hotwords)] == [
            own.ids for (own,) in together
        ]


@pytest.mark.parametrize("stride", [1, 256])
def test_the_likeliest_labels_are_found_wherever_they_lie(on, stride):
    """On a GPU, labels 256 apart are one thread's. Equal ones are listed in order."""
    shape = Shape(classes=2100, durations=(1,))
    modules, likely = modules_of(shape, blank_bias=-99), [5 + stride * index for index in range(8)]
    with torch.no_grad():
        modules.joint.weight.zero_()
        modules.joint.bias[likely] = torch.tensor([9.0, 12, 10, 10, 11, 13, 8, 7])
    decoder = decoder_of(shape, on.device, modules=modules, beam_size=16, token_threshold=6.5, beam_threshold=30)
    found = decoder.decode(frames_of(shape, [1], on.device)[0], nbest=8)
    assert [each.ids for each in found] == [(likely[index],) for index in (5, 1, 4, 2, 3, 0, 6, 7)]


CLOSE = ["a", " ", "c", "a", "r", {"d": 0.7, "t": 0.3}]


def test_hotwords_a_model_a_lexicon_and_allowed_classes_each_turn_a_close_choice(on):
    def best(call=None, **options):
        decoder, frames = scripted(CLOSE, on, **options)
        return decoder.decode(frames, hotwords=call)[0]

    plain, lm = best(beam_size=4), ctckit.NgramLM.estimate(["a cart"] * 5 + ["card"], 2)
    assert plain.text == best(["cat"]).text == best([], hotwords=["cart"], beam_size=4).text == "a card"
    favoured, fused = best(["CART"]), best(lm=lm, lm_weight=1)
    assert favoured.text == fused.text == best(lexicon=["a", "cart"]).text == best(allowed=" acrt").text == "a cart"
    assert favoured.score == pytest.approx(favoured.acoustic_score + 8)
    assert fused.lm_score == pytest.approx(math.log(10) * lm.score("a cart"), abs=1e-5)
    assert fused.score == pytest.approx(fused.acoustic_score + fused.lm_score + 2 * 5)
    assert best(lexicon={"one": "a", "wagon": "c a r t"}).text == "one wagon"


def test_a_language_model_does_not_drop_a_word_that_it_dislikes():
    lm = ctckit.NgramLM.estimate(["a cat"] * 50, 2)
    decoder, frames = scripted([{letter: 0.9, "_": 0.1} for letter in "a drab cat"], lm=lm, lm_weight=2, word_bonus=0)
    assert decoder.decode(frames)[0].text == "a drab cat"


def test_a_longer_list_and_a_shorter_word_get_a_smaller_bonus():
    decoder, frames = scripted("a cart")
    others = [" ".join(letters) + " t" for letters in itertools.product("bcdrt", repeat=5)]

    def bonus(hotwords):
        (best,) = decoder.decode(frames, hotwords=hotwords)
        assert best.text == "a cart"
        return best.score - best.acoustic_score

    assert bonus(["cart"]) == bonus(["cart", *others[:99]]) == pytest.approx(8)
    assert bonus(["cart", *others[:999]]) == pytest.approx(8 - math.log(10))
    assert bonus(["a"]) == pytest.approx(2) and bonus({"a": 1, "cart": 3}) == pytest.approx(4)


@pytest.mark.parametrize("shape", [RNNT, TDT], ids=["rnnt", "tdt"])
def test_a_lexicon_always_leaves_an_answer(shape):
    words = ["w3t4t5t7", "w6t1t1t2"]
    decoder, encoded = decoder_of(shape, lexicon=words, beam_size=1), frames_of(shape, [12] * 40)
    texts = [best.text for (best,) in decoder.decode(encoded)]
    assert set(" ".join(texts).split()) <= set(words)


def test_tuning_finds_the_weight_that_mends_a_text():
    lm = ctckit.NgramLM.estimate(["a cart"] * 5 + ["card"], 2)
    decoder, frames = scripted(CLOSE, lm=lm, lm_weight=0)
    tuned = decoder.tune([frames], ["A cart."])
    assert (decoder.decode(frames)[0].text, tuned.decode(frames)[0].text) == ("a card", "a cart")
    assert pickle.loads(pickle.dumps(tuned)).decode(frames) == tuned.decode(frames)
    assert tuned.lm_weight > decoder.lm_weight == 0 and tuned.lm is lm and tuned.beam_size == 4


@pytest.mark.parametrize("shape", [RNNT, TDT], ids=["rnnt", "tdt"])
def test_it_ends_on_a_model_that_never_writes_the_blank_and_on_nan(on, shape):
    modules = modules_of(shape, blank_bias=-1e4)
    decoder, encoded = (
        decoder_of(shape, on.device, modules=modules, beam_size=2, max_symbols=2),
        frames_of(shape, [3, 3]),
    )
    assert all(len(best.ids) <= 6 for (best,) in decoder.decode(encoded.to(on.device)))
    encoded[1, 0, 5] = torch.nan
    with pytest.raises(ValueError, match="sequence 1 of encoded cannot be decoded: its logits at frame 0 hold NaN"):
        decoder.decode(encoded.to(on.device))


def test_the_search_is_greedy_unless_something_needs_a_beam():
    decoder, frames = decoder_of(TDT), frames_of(TDT, [20])[0]
    assert decoder.beam_size is None
    assert decoder.decode(frames, hotwords=[])[0].ids == tuple(decoder.tokens(frames).tolist())
    assert len(decoder.decode(frames, nbest=3)) == 3 and decoder.decode(frames[:0], nbest=2)[0].text == ""
    stream = decoder.stream()
    with pytest.raises(ValueError, match="this stream was greedy; give its decoder a beam_size"):
        stream.finish(2)
    assert stream.finish()[0].text == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 0}, "beam_size"),
        ({"beam_size": transducer_decoder.WIDEST_BEAM + 1}, "beam_size"),
        ({"lm_weight": -1}, "lm_weight must be a number"),
        ({"beam_threshold": -1}, "beam_threshold must be a number"),
        ({"lexicon": []}, "lexicon has no words"),
        ({"allowed": ["x"]}, "allowed holds 'x'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        decoder_of(RNNT, **options)


def test_a_stored_beam_stream_of_version_1_goes_on():
    stream, rest, texts = pickle.loads((Path(__file__).parent / "stored" / "beam-stream-1.pickle").read_bytes())
    stream.feed(rest)
    assert [found.text for found in stream.finish(3)] == texts and texts[0]
