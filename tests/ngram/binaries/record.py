"""Runs KenLM's own programs, and keeps what they write for the tests to compare with."""

import json
import random
import re
import subprocess
import tempfile
from pathlib import Path

from tests.ngram.test_estimation import sentences

HERE = Path(__file__).parent
WORDS = ["a", "b", "c", "ab", "ba", "cab", "é", "bé", "abc", "cc", "aé", "bb"]
LAYOUTS = {
    "probing.bin": "probing",
    "trie.bin": "trie",
    "chopped.bin": "-a 22 trie",
    "quantised.bin": "-q 4 -b 4 trie",
    "both.bin": "-a 255 -q 8 -b 6 trie",
}


def estimate(lines, path, options):
    command = ["lmplz", "-S", "100M", "--discount_fallback", "--arpa", path, *options.split()]
    subprocess.run(command, input="\n".join(lines) + "\n", text=True, check=True, capture_output=True)


def main():
    import kenlm

    rng = random.Random(0)
    lines = [" ".join(rng.choices(WORDS, range(len(WORDS), 0, -1), k=rng.randint(1, 7))) for _ in range(50)]
    estimate(lines[:40], HERE / "model.arpa", "-o 5")
    scores = {}
    for name, layout in LAYOUTS.items():
        subprocess.run(["build_binary", *layout.split(), HERE / "model.arpa", HERE / name], check=True)
        model = kenlm.Model(str(HERE / name))
        cases = [*lines[30:], "", "a never b", "never"]
        scores[name] = {line: [round(model.score(line, ends, ends), 5) for ends in (True, False)] for line in cases}
    (HERE / "scores.json").write_text(json.dumps(scores, ensure_ascii=False) + "\n", "utf-8")

    pruned = {}
    with tempfile.TemporaryDirectory() as folder:
        for prune in ("0,0,1", "0,1,2", "1"):
            estimate(sentences(400), path := Path(folder, "pruned.arpa"), "-o 3 --prune " + prune.replace(",", " "))
            pruned[prune] = {
                "counts": list(map(int, re.findall(r"ngram \d=(\d+)", path.read_text()))),
                "scores": [round(score, 5) for score in map(kenlm.Model(str(path)).score, sentences(20, seed=1))],
            }
    (HERE / "pruned.json").write_text(json.dumps(pruned) + "\n")


if __name__ == "__main__":
    main()
