"""Between the order in which a line is read and the order in which its letters stand on the page.

A model *scans* a line in its main direction, so it meets a number inside Hebrew, or Hebrew inside English, backwards.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from ctckit.runtime.extras import MissingExtraError, needs_extra
from ctckit.text.results import Word

DIRECTIONS = "ltr", "rtl"


def main_direction(texts: Iterable[str]) -> str:
    """Returns the direction of most letters."""
    letters = Counter(letter for text in texts for letter in text)
    signs = {"L": -1, "R": 1, "AL": 1}
    return DIRECTIONS[sum(signs.get(unicodedata.bidirectional(each), 0) * letters[each] for each in letters) > 0]


def shown(text: str, direction: str | None) -> str:
    """Returns the text from left to right, by Unicode's bidirectional algorithm. With no direction nothing is moved.

    Models store their labels in this form: brackets are not mirrored, and a mark is moved like any letter.
    """
    if direction is None or (direction == "ltr" and max(text, default="") < "\u0590"):
        return text
    with needs_extra("cli", "Text that runs from right to left"):
        from bidi import get_display
    if get_display("(", base_dir="R") != "(":
        raise MissingExtraError('This python-bidi would swap the brackets of a text: run pip install "python-bidi<0.7"')
    return str(get_display(text, base_dir=direction[0].upper()))


def scanned(text: str, direction: str | None) -> str:
    return shown(text, direction)[:: -1 if direction == "rtl" else 1]


def as_read(scan: str, direction: str | None) -> str:
    """Undoes `scanned`. Where two texts look the same on the page, a number follows its Latin word."""
    seen = scan[:: -1 if direction == "rtl" else 1]
    guesses = shown(seen, direction), scanned(scan, direction), shown(seen[::-1], "rtl")[::-1]
    return next((guess for guess in guesses if shown(guess, direction) == seen), guesses[1])


def words_as_read(words: Sequence[Word], text: str) -> list[Word]:
    """Returns the words of `text`, with the frames of the scanned `words` that hold their letters."""
    owners = [word for word in words for _ in range(len(word.text) + 1)]
    order = iter(places(text, " ".join(word.text for word in words)))
    found = []
    for written in text.split(" ") if text else ():
        own = [owners[next(order)] for _ in written] or owners[:1]
        confidences = [word.confidence for word in own if word.confidence is not None]
        start = min(w.start for w in own)
        end = max(w.end for w in own)
        is_wild = any(w.wildcard for w in own)
        found += [Word(written, start, end, fmean(confidences) if confidences else None, is_wild)] * bool(written)
        next(order, None)
    return found


def places(text: str, scan: str) -> list[int]:
    """Returns where each letter of `text` is in `scan`, which is made of its runs, forwards or backwards."""
    found: list[int] = list(range(len(text))) if text == scan else []
    free = set(range(len(scan)))

    def run(start: int, step: int) -> range:
        size = 0
        while (at := start + step * size) in free and text[len(found) + size :][:1] == scan[at]:
            size += 1
        return range(start, at, step)

    while len(found) < len(text):
        runs = [run(at, step) for at in free if scan[at] == text[len(found)] for step in (1, -1)]
        best = max(runs, key=lambda own: (len(own), -abs(own[0] - len(found))))
        found, free = [*found, *best], free - set(best)
    return found
