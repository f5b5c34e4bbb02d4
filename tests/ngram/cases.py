"""A small model, and the back-off rule written with dictionaries."""

import warnings

from ctckit import NgramLM

SMALL = """\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-99\t<s>\t-0.5
-1\t</s>
-2\t<unk>
-0.5\ta\t-0.3
-0.7\tb\t-0.2

\\2-grams:
-0.2\t<s> a
-0.4\ta b
-0.3\tb </s>

\\end\\
"""


def load(folder, content):
    path = folder / "model.arpa"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return NgramLM.load(path)


def quietly(function, *arguments):
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments)


def as_arpa(grams):
    """From a mapping of each n-gram to its log probability and back-off."""
    orders = [[gram for gram in grams if len(gram) == length] for length in range(1, max(map(len, grams)) + 1)]
    lines = ["\\data\\", *(f"ngram {length}={len(own)}" for length, own in enumerate(orders, 1))]
    for length, own in enumerate(orders, 1):
        lines += [f"\\{length}-grams:", *(f"{grams[gram][0]} {' '.join(gram)} {grams[gram][1]}" for gram in own)]
    return "\n".join([*lines, "\\end\\"])


def backed_off(grams, context, word):
    if (*context, word) in grams:
        return grams[*context, word][0]
    return grams.get(context, (0, 0))[1] + backed_off(grams, context[1:], word)
