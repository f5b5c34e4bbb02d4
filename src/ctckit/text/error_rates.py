"""Character and word error rates."""

from collections.abc import Iterable
from dataclasses import dataclass

from ctckit.text.results import Hypothesis
from ctckit.text.unicode import normalize_text


@dataclass(frozen=True)
class ErrorRates:
    """Edit distances over the references' lengths, as fractions. Insertions can take a rate above 1."""

    cer: float
    wer: float
    character_errors: int
    characters: int
    word_errors: int
    words: int


def error_rates(
    references: str | Iterable[str], hypotheses: str | Hypothesis | Iterable[str | Hypothesis]
) -> ErrorRates:
    """Returns error rates over all lines together. Both sides are put in NFC, with white space collapsed.

    Spaces count as characters. With no reference text at all, a rate is the number of insertions.

    Example:
        >>> rates = error_rates(["the cat", "sat"], ["the cut", "sat"])
        >>> rates.cer, rates.word_errors, rates.words
        (0.1, 1, 3)
    """
    from rapidfuzz.distance.Levenshtein import distance  # here, so that decoding does not wait for it to load

    wanted = _lines("references", references)
    read = _lines("hypotheses", hypotheses)
    if len(wanted) != len(read):
        raise ValueError(f"there are {len(wanted)} references but {len(read)} hypotheses")
    pairs = list(zip(wanted, read, strict=True))
    character_errors = sum(distance(reference, hypothesis) for reference, hypothesis in pairs)
    word_errors = sum(distance(reference.split(), hypothesis.split()) for reference, hypothesis in pairs)
    characters = sum(map(len, wanted))
    words = sum(len(line.split()) for line in wanted)
    return rates_of(character_errors, characters, word_errors, words)


def rates_of(character_errors: int, characters: int, word_errors: int, words: int) -> ErrorRates:
    """Returns the error rates for those counts."""
    cer = character_errors / max(characters, 1)
    wer = word_errors / max(words, 1)
    return ErrorRates(cer, wer, character_errors, characters, word_errors, words)


def _lines(name: str, lines: str | Hypothesis | Iterable[str | Hypothesis]) -> list[str]:
    """Returns the normalised texts of the argument `name`, which is one line or several."""
    texts = []
    if isinstance(lines, str | Hypothesis):
        lines = [lines]
    for index, line in enumerate(lines):
        if not isinstance(line, str | Hypothesis):
            raise TypeError(f"{name}[{index}] must be text, not {type(line).__name__}")
        texts.append(normalize_text(line if isinstance(line, str) else line.text))
    return texts
