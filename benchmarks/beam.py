"""Beam search against ctc-beam-decoder, and reading language models against KenLM if it is installed.

All but the first table need the real data that the tests use.
"""

import functools
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import ctckit
from benchmarks import DATA, timing

MODEL = DATA / "lm" / "novels-4gram.arpa.gz"
FRAMES_A_SECOND = 50
MANY_CLASSES = (400, 32, 1024), (400, 256, 1024), (80, 256, 6625)  # T, B, C
clock = time.perf_counter
# In a new process, after a small model has loaded the code. Prints the seconds, and the kilobytes at the peak.
LOADING = """
import sys, time, {module}
def resident(field): return int(open("/proc/self/status").read().split(field)[1].split()[0])
{load}(sys.argv[1])
open("/proc/self/clear_refs", "w").write("5")
before, start = resident("VmRSS:"), time.perf_counter()
model = {load}(sys.argv[2])
print(time.perf_counter() - start, resident("VmHWM:") - before)
"""


def tables(device):
    yield "Beam search with many classes, over greedy decoding", many_classes(device)
    if device.type == "cpu" and MODEL.exists():
        yield "Beam search, in ms for a second of audio", searches(device)
        yield "Beam search by setting", settings(device)
        yield "Beam search on an hour's stream", stream()
        yield "Hotwords for each call", hotwords(device)
        yield "Loading language models", loading()
        if shutil.which("build_binary") and importlib.util.find_spec("kenlm"):
            yield "KenLM binaries", binaries(device)


def made_up(frames, sequences, classes):
    """Scores of texts from a Markov chain, a token 4-gram of other such texts, and the vocabulary."""
    rng = np.random.default_rng(0)
    labels = frames // 3
    tokens = ["<blank>"] + ["▁" * (classes < 2000 and index % 2) + chr(0x4E00 + index) for index in range(1, classes)]
    successors = rng.integers(1, classes, (classes, 8))
    chain = [np.ones(2000, int)]
    while len(chain) < labels:
        chain.append(successors[chain[-1], rng.integers(8, size=2000)])
    chain = np.array(chain)
    lm = ctckit.NgramLM.estimate([" ".join(tokens[index] for index in text) for text in chain.T[sequences:]], 4)
    scores = rng.standard_normal((frames, sequences, classes), np.float32)
    scores[..., 0] += 14
    at = 3 * np.arange(labels)[:, None] + 1, np.arange(sequences)
    rivals = rng.integers(1, classes, (labels, sequences))
    is_close = rng.random((labels, sequences)) < 0.2
    scores[*at, 0] -= 6
    scores[*at, rivals] += np.where(is_close, 14, 7)
    scores[*at, chain[:, :sequences]] = 14
    return torch.from_numpy(scores), lm, ctckit.Vocabulary(tokens)


def many_classes(device):
    for shape in MANY_CLASSES:
        on_host, lm, vocabulary = made_up(*shape)
        decoder = ctckit.BeamDecoder(vocabulary, lm=lm, lm_unit="token")
        scores = on_host.to(device)

        def search(scores=scores, decoder=decoder):
            return [found[0].text for found in decoder.decode(scores)]

        def greedy(scores=scores, vocabulary=vocabulary):
            return vocabulary.decode(ctckit.greedy_decode(scores))

        assert search() == search(on_host)
        own, least = timing.wall_times([search, greedy], device, 0.5, 5)
        yield {"T, B, C": str(shape), "ms": own / 1e3, "greedy ms": least / 1e3, "time over greedy's": own / least}


@functools.cache
def speech():
    with np.load(DATA / "speech" / "wav2vec2-emissions.npz") as file:
        scores = torch.tensor(file["logits"]).float().log_softmax(1)
        utterances = [part.numpy() for part in scores.split(file["lengths"].tolist())]
        return utterances, file["vocab"].tolist(), file["references"].tolist(), ctckit.NgramLM.load(MODEL)


def measured(routes, device):
    """Each route's milliseconds for a second of audio, and its word errors in percent."""
    utterances, _, references, _ = speech()
    seconds = sum(map(len, utterances)) / FRAMES_A_SECOND
    errors = [100 * ctckit.error_rates(references, route()).wer for route in routes]
    return [each / 1e3 / seconds for each in timing.wall_times(routes, device, 0.5, 5)], errors


def one_by_one(decoder):
    return [decoder.decode(scores)[0] for scores in speech()[0]]


def searches(device):
    from ctc_beam_decoder import BeamSearchDecoder

    utterances, tokens, _, lm = speech()
    labels = ["", *(token.replace("|", " ") for token in tokens[1:])]
    batch = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, utterances)))
    for model, beam in ((None, 16), (None, 100), (lm, 16), (lm, 100)):
        ours = ctckit.BeamDecoder(tokens, lm=model, beam_size=beam)
        peer = BeamSearchDecoder(labels, **({"kenlm_model_path": MODEL, "unigrams": lm.words} if model else {}))
        routes = [
            functools.partial(one_by_one, ours),
            lambda peer=peer, beam=beam: [peer.decode(scores, beam_width=beam) for scores in utterances],
            lambda ours=ours: [best for (best,) in ours.decode(batch, list(map(len, utterances)))],
        ]
        (own, theirs, batched), errors = measured(routes, device)
        row = {"case": f"{'4-gram' if model else 'no LM'}, beam {beam}", "one thread": own, "peer": theirs}
        yield row | {
            "peer ×": theirs / own,
            "as a batch": batched,
            "WER": errors[0],
            "peer's WER": errors[1],
        }


def settings(device):
    _, tokens, _, lm = speech()
    cases = {
        "defaults": {},
        "1,000 hotwords": {"hotwords": lm.words[-1000:]},
        "thresholds 10 and 25": {"token_threshold": 10, "beam_threshold": 25},
        "no pruning": {"prune": False},
        "no pruning, beam 100": {"prune": False, "beam_size": 100},
        "the model's words as a lexicon": {"lexicon": lm.words},
    }
    for name, options in cases.items():
        (own,), (wer,) = measured([functools.partial(one_by_one, ctckit.BeamDecoder(tokens, lm=lm, **options))], device)
        yield {"setting": name, "ms": own, "WER": wer}


def stream():
    utterances, tokens, _, lm = speech()
    search = ctckit.BeamDecoder(tokens, lm=lm).stream()
    chunks = np.array_split(np.concatenate(utterances), 830)
    for turn in range(9):  # the same seven minutes each time
        spent = np.zeros(2)
        for chunk in chunks:
            start = clock()
            _ = search.feed(chunk)
            fed = clock()
            _ = search.best()
            end = clock()
            spent += fed - start, end - fed
        if turn % 4 == 0:
            feeding, reading = 1e6 * spent / len(chunks)
            yield {"from minute": str(7 * turn), "µs to feed 0.5 s": feeding, "µs for best()": reading}


def hotwords(device):
    utterances, tokens, _, lm = speech()
    decoder = ctckit.BeamDecoder(tokens, lm=lm)
    words = lm.words
    for count in (0, 100, 2000):
        lists = [words[100 + 7 * call :][:count] or None for call in range(len(utterances))]

        def route(lists=lists):
            return [decoder.decode(scores, hotwords=own) for scores, own in zip(utterances, lists, strict=True)]

        yield {"hotwords": str(count), "ms a call": timing.wall_times([route], device, 0.5, 5)[0] / 1e3 / len(lists)}


def write_copies(lm, copies, path):
    """A model that many times the size, in which each copy has its own words."""
    lm.save_arpa(path)
    head, *sections, _ = path.read_text("utf-8").split("\n\n")
    with path.open("w", encoding="utf-8") as file:
        bodies = []
        for title, *lines in map(str.splitlines, sections):
            rows = [line.split("\t") for line in lines]
            plain = [row for row in rows if "<" not in row[1]]
            rows += [
                [row[0], row[1].replace(" ", f"{n} ") + str(n), *row[2:]] for n in range(1, copies) for row in plain
            ]
            bodies.append([title, *map("\t".join, rows)])
        print(
            head.splitlines()[0],
            *(f"ngram {n}={len(body) - 1}" for n, body in enumerate(bodies, 1)),
            sep="\n",
            file=file,
        )
        print(*("\n" + "\n".join(body) for body in bodies), "\n\\end\\", sep="\n", file=file)


def load(module, function, small, path):
    command = [sys.executable, "-c", LOADING.format(module=module, load=function), small, path]
    runs = [subprocess.run(command, capture_output=True, check=True).stdout.split() for _ in range(3)]
    return 1e3 * min(float(run[0]) for run in runs), int(runs[0][1]) / 1024


MAPPING = "(lambda path: ctckit.NgramLM.load(path, memory_map=True, verify=False))"


def binaries(device):
    _, tokens, _, lm = speech()
    small = Path(__file__).parents[1] / "tests" / "ngram" / "binaries" / "trie.bin"
    with tempfile.TemporaryDirectory() as folder:
        for layout in ("probing", "trie", "-a 255 -q 8 -b 8 trie"):
            path = Path(folder, layout)
            subprocess.run(["build_binary", *layout.split(), MODEL, path], capture_output=True, check=True)
            routes = [functools.partial(one_by_one, ctckit.BeamDecoder(tokens, lm=each)) for each in (path, lm)]
            (own, as_arpa), errors = measured(routes, device)
            yield {
                "layout": layout,
                "ms to open": load("ctckit", "ctckit.NgramLM.load", small, path)[0],
                "ms to map": load("ctckit", MAPPING, small, path)[0],
                "KenLM ms": load("kenlm", "kenlm.Model", small, path)[0],
                "time over ARPA's": own / as_arpa,
                "WER": errors[0],
            }


def loading():
    with tempfile.TemporaryDirectory() as folder:
        small, path, saved = (Path(folder, name) for name in ("small", "arpa", "saved"))
        ctckit.NgramLM.estimate(["a b"], 2).save_arpa(small)
        for copies in (1, 10):
            write_copies(speech()[3], copies, path)
            ctckit.NgramLM.load(path).save(saved)
            own = load("ctckit", "ctckit.NgramLM.load", small, path)
            row = {"ARPA file": f"{path.stat().st_size >> 20} MB", "ms": own[0], "peak MB": own[1]}
            if importlib.util.find_spec("kenlm"):
                row |= dict(zip(("KenLM ms", "KenLM MB"), load("kenlm", "kenlm.Model", small, path), strict=True))
            row["ms to open it saved"] = load("ctckit", "ctckit.NgramLM.load", small, saved)[0]
            yield row | {"ms to map it unchecked": load("ctckit", MAPPING, small, saved)[0]}
