import gzip
import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ctckit import NgramLM
from tests.helpers import optional


def sentences(count, seed=0):
    rng, words = random.Random(seed), [f"w{index}" for index in range(150)]
    return [
        " ".join(rng.choices(words, [1 / rank**1.5 for rank in range(1, 151)], k=rng.randint(1, 9)))
        for _ in range(count)
    ]


def conditional(lm, context, word):
    return 10 ** (lm.score([*context, word], eos=False) - lm.score(context, eos=False))


@pytest.mark.parametrize("order, count, chars", [(1, 50, False), (3, 1, False), (4, 200, False), (20, 30, True)])
def test_each_context_sums_to_one(order, count, chars):
    lm = NgramLM.estimate(sentences(count), order, chars=chars)
    words = [word for word in lm.words if word != "<s>"]
    for line in [*sentences(3), "never seen"]:
        symbols = [letter.replace(" ", "<space>") for letter in line] if chars else line.split()
        for end in (0, 1, 2, len(symbols)):
            assert sum(conditional(lm, symbols[:end], word) for word in words) == pytest.approx(1, abs=1e-5)


def test_matches_the_formula_written_with_counters():
    lines = [["<s>", *line.split(), "</s>"] for line in sentences(400)]
    raw = Counter(
        tuple(line[at : at + size]) for line in lines for size in (1, 2, 3) for at in range(len(line) + 1 - size)
    )
    counts = Counter(gram[1:] for gram in raw if len(gram) > 1)
    counts.update(
        {gram: count for gram, count in raw.items() if len(gram) == 3 or (len(gram) == 2 and gram[0] == "<s>")}
    )
    vocabulary = sum(len(gram) == 1 for gram in counts) + 1

    def probability(context, word):
        seen = Counter(count for gram, count in counts.items() if len(gram) == len(context) + 1)
        ratio = seen[1] / (seen[1] + 2 * seen[2])
        discounts = [0] + [k - (k + 1) * ratio * seen[k + 1] / seen[k] for k in (1, 2, 3)]
        following = {gram[-1]: count for gram, count in counts.items() if gram[:-1] == context}
        shorter, own = probability(context[1:], word) if context else 1 / vocabulary, following.get(word, 0)
        freed = sum(discounts[min(count, 3)] for count in following.values())
        return (own - discounts[min(own, 3)] + freed * shorter) / sum(following.values()) if following else shorter

    lm = NgramLM.estimate(map(" ".join, lines), 3)
    for line in sentences(5, seed=1):
        words = ["<s>", *line.split(), "unheard", "</s>"]
        want = sum(np.log10(probability(tuple(words[max(at - 2, 0) : at]), words[at])) for at in range(1, len(words)))
        assert lm.score(words[1:-1]) == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize("options", [[], ["--chars"]])
def test_the_command_writes_what_kenlm_loads(command, tmp_path, options):
    peer = optional("ctc_beam_decoder")  # it carries KenLM, whose own package must be compiled
    (tmp_path / "text").write_text("\n".join(sentences(50)))
    command("lm", tmp_path / "text", "--out", tmp_path / "lm.arpa", *options)
    decoder = peer.BeamSearchDecoder(["", " ", "w", "1"], kenlm_model_path=tmp_path / "lm.arpa")
    assert decoder.decode(np.log(np.eye(4, dtype="f4")[[2, 3]] + 1e-9)) == "w1"
    written = NgramLM.load(tmp_path / "lm.arpa")
    estimated = NgramLM.estimate(sentences(50), 6 if options else 4, chars=bool(options))
    assert all(map(np.array_equal, written._tables, estimated._tables))
    assert "pass --overwrite" in command("lm", tmp_path / "text", "--out", tmp_path / "lm.arpa", status=2).err


def test_text_as_people_save_it(command, tmp_path):
    text, models = "café 007\nNA -1 café\n", set()
    messy = "\ufeff\r\n" + text.replace("é", "e\u0301").replace(" ", " \t").replace("\n", " \r\n\r\n")
    for content in (
        text.encode(),
        messy.encode(),
        messy.encode("utf-16-be"),
        gzip.compress(text.replace("\n", "\r").encode()),
    ):
        (tmp_path / "text").write_bytes(content)
        command("lm", tmp_path / "text", "--out", tmp_path / "lm", "--overwrite")
        models.add((tmp_path / "lm").read_bytes())
    assert len(models) == 1 and "007" in NgramLM.load(tmp_path / "lm")
    for content, message in (
        (b"a\ncaf\xe9", "line 2 is not UTF-8"),
        (b" \n", "no text"),
        (b"a </s> b", "line 1 has <s> or"),
    ):
        (tmp_path / "text").write_bytes(content)
        assert message in command("lm", tmp_path / "text", "--out", tmp_path / "new", status=2).err


@pytest.mark.parametrize("prune", ["0,0,1", "0,1,2", "1"])
def test_pruning_is_lmplzs(command, tmp_path, prune):
    recorded = json.loads((Path(__file__).with_name("binaries") / "pruned.json").read_text("utf-8"))[prune]
    (tmp_path / "text").write_text("\n".join(sentences(400)))
    command("lm", tmp_path / "text", "--out", tmp_path / "lm.arpa", "--order", 3, "--prune", prune)
    counts = re.findall(r"ngram \d=(\d+)", (tmp_path / "lm.arpa").read_text())
    assert list(map(int, counts)) == recorded["counts"]
    estimated = NgramLM.estimate(sentences(400), 3, prune=[int(count) for count in prune.split(",")])
    for lm in (NgramLM.load(tmp_path / "lm.arpa"), estimated):
        assert list(map(lm.score, sentences(20, seed=1))) == pytest.approx(recorded["scores"], abs=1e-4)


@pytest.mark.parametrize("prune", [(0, 2, 1), (-1,), (0, 0, 0, 1), (0.5,)])
def test_counts_that_cannot_prune(prune):
    with pytest.raises((ValueError, TypeError), match="prune"):
        NgramLM.estimate(sentences(9), 3, prune=prune)
