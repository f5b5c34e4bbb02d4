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
    by_class = Counter[str]()
    for letter, count in letters.items():
        by_class[unicodedata.bidirectional(letter)] += count
    return "rtl" if by_class["R"] + by_class["AL"] > by_class["L"] else "ltr"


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
    """Returns the text's letters in the order in which a model meets them."""
    from_left = shown(text, direction)
    return from_left[::-1] if direction == "rtl" else from_left


def as_read(scan: str, direction: str | None) -> str:
    """Undoes `scanned`. Where two texts look the same on the page, a number follows its Latin word."""
    from_left = scan[::-1] if direction == "rtl" else scan
    scanned_again = scanned(scan, direction)
    guesses = shown(from_left, direction), scanned_again, shown(from_left[::-1], "rtl")[::-1]
    for guess in guesses:
        if shown(guess, direction) == from_left:
            return guess
    return scanned_again


def words_as_read(words: Sequence[Word], text: str) -> list[Word]:
    """Returns the words of `text`, with the frames of the scanned `words` that hold their letters."""
    owners = [word for word in words for _ in range(len(word.text) + 1)]  # of each scanned letter and space
    letter_places = places(text, " ".join(word.text for word in words))
    found = []
    first = 0
    for written in text.split(" "):
        if written:
            sources = [owners[place] for place in letter_places[first : first + len(written)]]
            found.append(_merged(written, sources))
        first += len(written) + 1
    return found


def _merged(text: str, words: list[Word]) -> Word:
    """Returns a word that covers the frames of all those words."""
    start = min(word.start for word in words)
    end = max(word.end for word in words)
    confidences = [word.confidence for word in words if word.confidence is not None]
    confidence = fmean(confidences) if confidences else None
    return Word(text, start, end, confidence, wildcard=any(word.wildcard for word in words))


def places(text: str, scan: str) -> list[int]:
    """Returns where each letter of `text` is in `scan`, which is made of its runs, forwards or backwards."""
    if text == scan:
        return list(range(len(text)))
    found: list[int] = []
    free = set(range(len(scan)))

    def run(start: int, step: int) -> range:
        """Returns the free places from `start` on that spell the text's next letters."""
        at = start
        for letter in text[len(found) :]:
            if at not in free or scan[at] != letter:
                break
            at += step
        return range(start, at, step)

    while len(found) < len(text):
        runs = [run(at, step) for at in free if scan[at] == text[len(found)] for step in (1, -1)]
        # The longest run wins, and of equal ones the nearest.
        best = max(runs, key=lambda places: (len(places), -abs(places.start - len(found))))
        found.extend(best)
        free = free - set(best)
    return found
