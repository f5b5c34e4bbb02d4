"""Spells text as people write it in a model's tokens, leaving what it cannot spell to wildcards."""

import contextlib
import functools
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ctckit.align.splitting import Splitter, has_choices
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
    """`text` is all that will be spelled, which may show its language. With no tokeniser, `scores` choose pieces."""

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
        letters = vocabulary._letters
        self.gap = [] if vocabulary.separator is None else [vocabulary._ids[vocabulary.separator]]
        self.labels, self._adapt = functools.cache(self._labels), functools.cache(self._adapted)
        self._romanize = _romanizer().romanize_string if romanize else None
        self._tokenizer = tokenizer or vocabulary._tokenizer
        may_split = scores is not None and self._tokenizer is None and has_choices(vocabulary)
        self.splitter = Splitter(vocabulary, scores) if may_split else None
        self._cases: dict[int, int] = {}
        if len(letters) <= _MOST_TURKIC_LETTERS or re.search("[ıİ]", text):
            for old, new in (("Iİ", "ıi"), ("iı", "İI")):
                if letters.issuperset(new) and old[0] not in letters:
                    self._cases = str.maketrans(old, new)

    def target(self, words: Sequence[str], joined: Sequence[bool] = ()) -> tuple[list[int], list[slice]]:
        """Returns all labels, and those of each word. A word that is `joined` follows the one before with no space."""
        target: list[int] = []
        spans = []
        for word, is_joined in itertools.zip_longest(words, joined):
            labels = self.labels(word)
            if is_joined and labels and labels[0] == self.vocabulary._ids.get("▁"):
                labels = labels[1:]
            target += self.gap if target and labels and not is_joined else []
            spans.append(slice(len(target), len(target) + len(labels)))
            target += labels
        return target, spans

    def is_checkable(self, target: list[int]) -> bool:
        """Wildcards fit any speech, so a text that is mostly those could be found anywhere."""
        wildcards = target.count(self.wildcard)
        return len(target) - wildcards - sum(map(target.count, self.gap)) >= max(wildcards, 1)

    def _labels(self, word: str) -> list[int]:
        letters = self.vocabulary._letters
        word = word.lstrip("\ufeff")
        if not letters.issuperset(letter for letter in word if unicodedata.category(letter)[0] in "LM"):
            word = unicodedata.normalize("NFC", word).translate(self._cases)
            word = re.sub(r"(?<=\w)Σ\b", "ς", word) if "ς" in letters and "Σ" not in letters else word
            word = self._romanize(word) if self._romanize and not word.isascii() else word
        word = _NUMBER.sub(
            lambda match: match[0] if letters.issuperset(re.findall(r"\d", match[0])) else _UNKNOWN, word
        )
        if "." not in letters:
            word = word.replace("..", _GAP)
        adapted = "".join(letter if letter in (_UNKNOWN, _GAP) else self._adapt(letter) for letter in word)
        parts = [self._part(part) for part in map(self._unquoted, adapted.split(_GAP)) if part]
        return [label for index, part in enumerate(parts) for label in self.gap * (index > 0) + part]

    def _unquoted(self, part: str) -> str:
        """A model that writes no punctuation has an apostrophe only for inside words."""
        return part if "," in self.vocabulary._letters else part.strip(_ALIKE["'"])

    def _part(self, part: str) -> list[int]:
        runs = itertools.groupby(part, _UNKNOWN.__eq__)
        labels = [
            label for is_unknown, run in runs for label in ([self.wildcard] if is_unknown else self._run("".join(run)))
        ]
        return [label for at, label in enumerate(labels) if label != self.wildcard or labels[at - 1 : at] != [label]]

    def _tokenized(self, tokenizer: Tokenizer, run: str) -> list[int]:
        """Its marks for a text's ends are dropped, and what it does not know is a wildcard."""
        vocabulary = self.vocabulary
        labels = []
        for label in map(operator.index, tokenizer(" " * (vocabulary._scheme is pieces.BYTE_LEVEL) + run)):
            if not 0 <= label < len(vocabulary) or label == vocabulary.blank:
                raise ValueError(f"tokenizer gives {label} for {run!r}, which is the blank or no class at all")
            token = vocabulary.tokens[label]
            if "unk" in token.lower() and pieces.is_special(token):
                labels.append(self.wildcard)
            elif [label] != self.gap and (not pieces.is_special(token) or vocabulary._texts[label] != token):
                labels.append(label)
        return labels

    def _run(self, run: str) -> list[int]:
        if self._tokenizer is not None:
            return self._tokenized(self._tokenizer, run)
        for cased in (run, run.lower(), run.upper()):
            with contextlib.suppress(ValueError):
                labels = self.vocabulary._spell(cased)
                return labels if self.splitter is None else self.splitter.as_heard(labels)
        return [self.vocabulary._ids.get(letter, self.wildcard) for letter in run]  # as for Chinese among pieces

    def _has(self, letters: str) -> bool:
        is_word = self.vocabulary._has_bytes and letters.isalpha() and letters == letters.upper() == letters.lower()
        return self.vocabulary._letters.issuperset(letters) or (is_word and self.vocabulary._can_spell(letters))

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


@functools.cache
def _romanizer() -> Any:
    with needs_extra("speech", "Romanising"):
        import uroman
    return uroman.Uroman()
