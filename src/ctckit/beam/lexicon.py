"""A lexicon that gives each word's spellings, as lists of tokens."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from ctckit.text.unicode import text_lines
from ctckit.text.vocabulary import Vocabulary

Spelling: TypeAlias = str | Sequence[str]
Lexicon: TypeAlias = Iterable[str] | Mapping[str, Spelling | Sequence[Spelling]] | None
MOST_LINES = 10_000_000
FIRST_SYMBOL = 0x20000  # numbers are written as characters from here on, where the tables take text


class Spelled:
    """A lexicon that gives its words' spellings. Words with one spelling are its *readings*.

    In the search, a label says which reading the word before it has. Such a label is `token + classes * n` for the nth
    reading, and the token alone if it ends no word.
    """

    def __init__(self, vocabulary: Vocabulary, entries: Mapping[str, Spelling | Sequence[Spelling]]) -> None:
        self._vocabulary = vocabulary
        self.readings: dict[str, list[str]] = {}
        for word, given in entries.items():
            if not isinstance(word, str) or not isinstance(given, str | Sequence):
                raise TypeError(
                    f"lexicon must map each word to a spelling or a list of them, not {word!r} to {given!r}"
                )
            for spelling in self._spellings(given):
                alike = self.readings.setdefault(self._key(word, spelling), [])
                if word not in alike:
                    alike.append(word)
        if not self.readings:
            raise ValueError("lexicon has no words; pass None for an open vocabulary")
        self.numbers = {word: number for number, word in enumerate(entries)}

    def _spellings(self, given: Spelling | Sequence[Spelling]) -> list[Spelling]:
        """Returns a word's spellings. A list of tokens is one spelling, and any other list has several."""
        is_one = isinstance(given, str) or all(
            isinstance(each, str) and each in self._vocabulary._ids for each in given
        )
        return [given] if is_one else list(given)  # type: ignore[list-item]

    def _key(self, word: str, spelling: Spelling) -> str:
        """Returns a spelling with one character for each token.

        A spelling that is text is tokens with spaces between them, or else what the tokens are to write.
        """
        vocabulary = self._vocabulary
        tokens = spelling.split() if isinstance(spelling, str) else list(spelling)
        missing = [token for token in tokens if token not in vocabulary._ids]
        if missing and isinstance(spelling, str) and len(tokens) == 1:
            tokens = [vocabulary.tokens[label] for label in vocabulary._spell(vocabulary._written(tokens[0]))]
        elif missing:
            raise ValueError(f"lexicon: {missing[0]!r}, in the spelling of {word!r}, is not a token")
        if tokens and tokens[0] == vocabulary.separator:
            tokens.pop(0)
        if tokens and tokens[-1] == vocabulary.separator:
            tokens.pop()
        if not tokens or vocabulary.separator in tokens:
            raise ValueError(f"lexicon: the spelling of {word!r} is empty, or has the separator inside it")
        return "".join(map(self.letter, tokens))

    def letter(self, token: str) -> str:
        """Returns the character that stands for a token in the tables."""
        return chr(FIRST_SYMBOL + self._vocabulary._ids.get(token, self._vocabulary.blank))

    def group(self, labels: Sequence[int], last_choice: int) -> list[tuple[str, list[int]]]:
        """Groups tokens into words, as `Vocabulary._group` does."""
        vocabulary = self._vocabulary
        words = []
        key = ""
        positions = list[int]()
        steps = [divmod(label, len(vocabulary)) for label in labels]
        steps.append((last_choice, -1))  # the end of the text, which has no token
        for position, (choice, label) in enumerate(steps):
            if choice and key in self.readings:
                words.append((self.readings[key][:choice][-1], positions))
                key = ""
                positions = []
            if label >= 0 and vocabulary.tokens[label] != vocabulary.separator:
                key += self.letter(vocabulary.tokens[label])
                positions.append(position)
        return words


def read_file(path: Path) -> list[str] | dict[str, list[Spelling]]:
    """Reads a word a line, perhaps with the tokens of a spelling after it. A word may have several lines."""
    entries: dict[str, list[Spelling]] = {}
    for number, line in enumerate(text_lines(path), 1):
        if number > MOST_LINES:
            raise ValueError(f"{path} is over the limit of {MOST_LINES:,} lines")
        fields = line.split()
        if fields:
            entries.setdefault(fields[0], []).append(fields[1:] or fields[0])
    is_spelled = any(not isinstance(each, str) for own in entries.values() for each in own)
    return entries if is_spelled else list(entries)


def copied(lexicon: Lexicon) -> Lexicon:
    """Returns the lexicon as a list or a dict that the caller cannot change."""
    if isinstance(lexicon, str | bytes | os.PathLike):
        raise TypeError("lexicon must be a list of words, not one string or a path")
    if lexicon is None:
        return None
    if not isinstance(lexicon, Mapping):
        return list(lexicon)
    return {word: copy.deepcopy(each) if isinstance(each, list) else each for word, each in lexicon.items()}


def read(vocabulary: Vocabulary, lexicon: Lexicon) -> list[str] | Spelled | None:
    """Returns a lexicon's words, or its spellings if it gives any."""
    if lexicon is None:
        return None
    # A mapping to anything else, such as counts, is a list of its keys.
    if isinstance(lexicon, Mapping) and any(isinstance(each, str | Sequence) for each in lexicon.values()):
        return Spelled(vocabulary, lexicon)
    entries = list(lexicon)
    if not all(isinstance(entry, str) for entry in entries):
        raise TypeError("lexicon must hold only text")
    words = [word for entry in entries for word in entry.lstrip("\ufeff").split()]
    if not words:
        raise ValueError("lexicon has no words; pass None for an open vocabulary")
    return words
