"""Beam search of a transducer, on the real Parakeet TDT v3: what hotwords and a word model gain, and what they cost.

An utterance's hotwords are its words that are not among the language model's 5,000 commonest, and other such words up
to 100. Word errors are counted without case and punctuation, for two halves of the speakers.
"""

import copy
import functools
import itertools
import random
import re

import torch

import ctckit
from benchmarks import DATA, parakeet, timing
from benchmarks import transducer_search as greedy

COMMON_WORDS = 5000
LIST_SIZE = 100
LONG_LIST_SIZE = 20_000


def tables(device):
    yield "Word errors of a transducer's beam search", accuracy(device)
    dtype, sizes = (torch.float32, (1, 16)) if device.type == "cpu" else (torch.bfloat16, (1, 32, 256))
    for name, model in (("TDT", greedy.tdt), ("RNN-T", greedy.rnnt)):
        yield (
            f"{name}, beam 4 with a word model and hotwords, in ms",
            (speed(model, size, device, dtype) for size in sizes),
        )


def plain(text):
    return re.sub(r"[^a-z' ]", " ", text.lower())


@functools.cache
def language_model():
    return ctckit.NgramLM.load(DATA / "lm" / "novels-4gram.arpa.gz")


@functools.cache
def rare_words():
    lm = language_model()
    ranked = sorted(lm.words, key=lambda word: -lm.score(word, bos=False, eos=False))
    return [word.lower() for word in ranked[COMMON_WORDS:]], {word.lower() for word in ranked[:COMMON_WORDS]}


def own_lists():
    rare, common = rare_words()
    chance = random.Random(0)
    spoken = [sorted(set(plain(text).split()) - common) for text in parakeet.transcripts().values()]
    return [words + chance.sample(rare, LIST_SIZE - len(words)) for words in spoken]


def never_spoken(count, seed=0):
    spoken = set(plain(" ".join(parakeet.transcripts().values())).split())
    return random.Random(seed).sample([word for word in rare_words()[0] if word not in spoken], count)


def accuracy(device):
    model = greedy.tdt()._replace(modules=copy.deepcopy(greedy.tdt().modules).to(device))
    frames = [each.to(device) for each in parakeet.frames()]
    transcripts = parakeet.transcripts()
    speakers = [name.split("-")[0] for name in transcripts]
    choosing = sorted(set(speakers))[1::2]
    unspoken = [never_spoken(LIST_SIZE, seed) for seed in range(len(frames))]
    cases = {
        "greedy": ({}, None),
        "beam 4": ({"beam_size": 4}, None),
        "100 hotwords": ({}, own_lists()),
        "100 that are never spoken": ({}, unspoken),
        "20,000 that are never spoken": ({}, never_spoken(LONG_LIST_SIZE)),
        "the 4-gram": ({"lm": language_model()}, None),
        "the 4-gram and 100 hotwords": ({"lm": language_model()}, own_lists()),
    }
    for name, (options, hotwords) in cases.items():
        halves = {True: 0, False: 0}
        found = model.decoder(**options).decode(frames, hotwords=hotwords)
        for speaker, text, (best,) in zip(speakers, transcripts.values(), found, strict=True):
            halves[speaker in choosing] += ctckit.error_rates(plain(text), plain(best.text)).word_errors
        row = {"search": name, "all": str(sum(halves.values()))}
        yield row | {"the half that chose the defaults": str(halves[True]), "the other half": str(halves[False])}


@torch.no_grad()
def speed(make_model, size, device, dtype):
    model = make_model()._replace(modules=copy.deepcopy(make_model().modules).to(device, dtype))
    model.modules.predictor.flatten_parameters()
    encoded, lengths = greedy.batch_of(size, device, dtype)
    lists = (own_lists() * size)[:size]
    short, long = (
        model.decoder(lm=language_model(), hotwords=words) for words in (lists[0], never_spoken(LONG_LIST_SIZE))
    )
    in_float32 = make_model()._replace(modules=copy.deepcopy(make_model().modules).to(device))
    exact = in_float32.decoder(lm=language_model(), hotwords=lists[0])
    found = [[best.text for (best,) in each.decode(encoded, lengths)] for each in (exact, short)]
    timing.require(ctckit.error_rates(*found).cer < 0.05, "the texts differ from float32's")

    def texts(decoder, *choices):
        turns = itertools.cycle(choices or [None])
        return lambda: [best.text for (best,) in decoder.decode(encoded, lengths, hotwords=next(turns))]

    routes = {"100 hotwords": texts(short), "20,000": texts(long)}
    routes["100 for each sequence"] = texts(short, lists)
    routes["those, new at each call"] = texts(short, lists, [words[::-1] for words in lists])
    routes["our greedy search"] = texts(model.decoder())
    routes["label looping"] = greedy.LabelLooping(model, encoded, lengths).search
    times = timing.wall_times(list(routes.values()), device, 0.5 if device.type == "cuda" else 4)
    return {"sequences": str(size)} | {name: took / 1e3 for name, took in zip(routes, times, strict=True)}
