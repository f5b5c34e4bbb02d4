"""Spells text as people write it in a model's tokens, leaving what it cannot spell to wildcards."""

import contextlib
import functools
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ctckit.align.splitting import Spelling, Splitter, has_choices
from ctckit.runtime.arrays import Array
from ctckit.runtime.extras import needs_extra
from ctckit.text import pieces
from ctckit.text.vocabulary import Vocabulary

Tokenizer = Callable[[str], Iterable[int]]
# Any of a group stands in for another, and the first is preferred.
_ALIKE = {letter: group for group in ("'’‘ʼʻ`´", '"“”„«»', "-‐‑") for letter in group}
_UNDECOMPOSED = {"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "ı": "i"}
_SILENT_SIGNS = "™®©⁰¹²³⁴⁵⁶⁷⁸⁹ʼʻ\u0640"  # marks, footnotes, and the Arabic line that only stretches a word
_NUMBER = re.compile(r"[A-Za-z']*\d+(?:[.,:]\d+)*[A-Za-z']*")  # with its letters: 3rd and 5kg are not read as spelled
_SPOKEN_PUNCTUATION = "%‰&@#§"
_UNKNOWN = "\0"
_GAP = " "
_MOST_TURKIC_LETTERS = 64  # a vocabulary with more serves other languages too, so its dotless i says nothing of a text


class Speller:
    """Turns words into labels.

    `text` is all that will be spelled, which may show its language. With no tokeniser, `scores` choose the pieces.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        text: str = "",
        romanize: bool = False,
        tokenizer: Tokenizer | None = None,
        scores: Array = None,
    ) -> None:
        if not (tokenizer is None or callable(tokenizer)):
            raise TypeError(f"tokenizer must be a function from a text to ids, not {type(tokenizer).__name__}")
        self.vocabulary = vocabulary
        self.wildcard = len(vocabulary)
        self.gap = [] if vocabulary.separator is None else [vocabulary._ids[vocabulary.separator]]
        self.labels = functools.cache(self._word_labels)
        self._adapt = functools.cache(self._adapted)
        self._romanize = _romanizer().romanize_string if romanize else None
        self._tokenizer = tokenizer or vocabulary._tokenizer
        may_split = scores is not None and self._tokenizer is None and has_choices(vocabulary)
        self.splitter = Splitter(vocabulary, scores) if may_split else None
        self._cases = _turkic_cases(vocabulary, text)

    def target(self, words: Sequence[str], joined: Sequence[bool] = ()) -> Spelling:
        """Spells a text's words. One that is `joined` follows the one before with no space."""
        target: list[int] = []
        spans = []
        for word, is_joined in itertools.zip_longest(words, joined):
            labels = self.labels(word)
            if is_joined and labels and labels[0] == self.vocabulary._ids.get("▁"):
                labels = labels[1:]
            if target and labels and not is_joined:
                target += self.gap
            spans.append(slice(len(target), len(target) + len(labels)))
            target += labels
        return Spelling(target, spans)

    def is_checkable(self, target: list[int]) -> bool:
        """Says whether enough of a text is spelled. One that is mostly wildcards could be found in any speech."""
        wildcards = target.count(self.wildcard)
        gaps = sum(target.count(label) for label in self.gap)
        return len(target) - wildcards - gaps >= max(wildcards, 1)

    def _word_labels(self, word: str) -> list[int]:
        """Spells one word. It may fall into parts, such as at a hyphen that the vocabulary lacks."""
        word = self._in_known_script(word.lstrip("\ufeff"))
        word = _NUMBER.sub(self._number_or_unknown, word)
        if "." not in self.vocabulary._letters:
            word = word.replace("..", _GAP)
        adapted = "".join(letter if letter in (_UNKNOWN, _GAP) else self._adapt(letter) for letter in word)
        parts = [part for part in map(self._unquoted, adapted.split(_GAP)) if part]
        labels: list[int] = []
        for index, part in enumerate(parts):
            if index > 0:
                labels += self.gap
            labels += self._part_labels(part)
        return labels

    def _in_known_script(self, word: str) -> str:
        """Composes, recases and perhaps romanises a word, if the vocabulary lacks any of its letters."""
        letters = self.vocabulary._letters
        if letters.issuperset(letter for letter in word if unicodedata.category(letter)[0] in "LM"):
            return word
        word = unicodedata.normalize("NFC", word).translate(self._cases)
        if "ς" in letters and "Σ" not in letters:
            word = re.sub(r"(?<=\w)Σ\b", "ς", word)
        if self._romanize and not word.isascii():
            word = self._romanize(word)
        return word

    def _number_or_unknown(self, number: re.Match[str]) -> str:
        """Returns the number if the vocabulary has its digits, and else the mark of the unknown."""
        digits = re.findall(r"\d", number[0])
        return number[0] if self.vocabulary._letters.issuperset(digits) else _UNKNOWN

    def _unquoted(self, part: str) -> str:
        """Strips single quotes for a model that writes no punctuation, whose apostrophe is only for inside words."""
        return part if "," in self.vocabulary._letters else part.strip(_ALIKE["'"])

    def _part_labels(self, part: str) -> list[int]:
        """Spells a part of a word, with one wildcard for each stretch that is unknown."""
        labels: list[int] = []
        for is_unknown, run in itertools.groupby(part, lambda letter: letter == _UNKNOWN):
            run_labels = [self.wildcard] if is_unknown else self._run_labels("".join(run))
            for label in run_labels:
                repeats_wildcard = label == self.wildcard and labels and labels[-1] == self.wildcard
                if not repeats_wildcard:
                    labels.append(label)
        return labels

    def _run_labels(self, run: str) -> list[int]:
        """Spells letters that the vocabulary has."""
        if self._tokenizer is not None:
            return self._tokenized(self._tokenizer, run)
        for cased in (run, run.lower(), run.upper()):
            with contextlib.suppress(ValueError):
                labels = self.vocabulary._spell(cased)
                return labels if self.splitter is None else self.splitter.as_heard(labels)
        return [self.vocabulary._ids.get(letter, self.wildcard) for letter in run]  # as for Chinese among pieces

    def _tokenized(self, tokenizer: Tokenizer, run: str) -> list[int]:
        """Returns the tokeniser's labels, less its marks for a text's ends. What it does not know is a wildcard."""
        vocabulary = self.vocabulary
        text = " " + run if vocabulary._scheme is pieces.BYTE_LEVEL else run
        labels = []
        for label in map(operator.index, tokenizer(text)):
            if not 0 <= label < len(vocabulary) or label == vocabulary.blank:
                raise ValueError(f"tokenizer gives {label} for {run!r}, which is the blank or no class at all")
            token = vocabulary.tokens[label]
            is_special = pieces.is_special(token)
            is_mark = is_special and vocabulary._texts[label] == token
            if is_special and "unk" in token.lower():
                labels.append(self.wildcard)
            elif not is_mark and label not in self.gap:
                labels.append(label)
        return labels

    def _has(self, letters: str) -> bool:
        """Says whether the vocabulary has those letters. Its bytes count only for scripts that have no case."""
        vocabulary = self.vocabulary
        if vocabulary._letters.issuperset(letters):
            return True
        is_caseless = letters.isalpha() and letters == letters.upper() == letters.lower()
        return vocabulary._has_bytes and is_caseless and vocabulary._can_spell(letters)

    def _adapted(self, letter: str) -> str:
        """Returns the nearest spelling that the vocabulary has; or else nothing, a gap or the mark of the unknown."""
        decomposed = unicodedata.normalize("NFKD", "" if letter in _SILENT_SIGNS else letter)
        bare = "".join(_UNDECOMPOSED.get(part.lower(), part) for part in decomposed if not unicodedata.combining(part))
        for form in (letter, *_ALIKE.get(letter, ""), decomposed, bare):
            for cased in (form, form.lower(), form.upper(), form.casefold()):
                if self._has(cased):
                    return cased
        category = unicodedata.category(letter)
        if category == "Pd" or letter in "/_…,;":
            return _GAP
        is_silent = (category[0] in "PC" and letter not in _SPOKEN_PUNCTUATION) or category == "Sk"
        return "" if is_silent else _UNKNOWN


def _turkic_cases(vocabulary: Vocabulary, text: str) -> dict[int, int]:
    """Returns a table that recases the dotted and the dotless i, if the text or the vocabulary seems Turkic."""
    letters = vocabulary._letters
    if len(letters) > _MOST_TURKIC_LETTERS and not re.search("[ıİ]", text):
        return {}
    if letters.issuperset("İI") and "i" not in letters:
        return str.maketrans("iı", "İI")
    if letters.issuperset("ıi") and "I" not in letters:
        return str.maketrans("Iİ", "ıi")
    return {}


@functools.cache
def _romanizer() -> Any:
    with needs_extra("speech", "Romanising"):
        import uroman
    return uroman.Uroman()
