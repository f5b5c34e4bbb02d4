"""Joins a vocabulary to a language model, a lexicon and hotwords, as the tables that `cpu/text.py` reads."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ctckit.beam import hotwords, records
from ctckit.beam.records import LISTED, NO_MODEL, TOKEN_MODEL, UNLISTED, WORD_MODEL
from ctckit.runtime.arrays import addresses_of
from ctckit.text.ngram import NgramLM, tables
from ctckit.text.ngram.estimation import SPACE
from ctckit.text.vocabulary import Vocabulary

UNITS = {"word": WORD_MODEL, "token": TOKEN_MODEL}
_SPACES = [SPACE, "<sp>", "▁", "|"]  # what models of characters call the gap between words
_SAMPLE = 2000  # of the model's words, to tell what kind it is
# The information in a word's next character, as a share of that in a random one: 3 bits of English's 4.8.
_SPELLING_ENTROPY = 0.6
_NO_MODEL = tables.allocate([0])
_NEVER = -90  # log10; toolkits write -99 or -100 for a word that cannot occur


class Language:
    """`settings` and `arrays` are what the kernel takes."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: NgramLM | None,
        unit: str | None,
        lexicon: Sequence[str] | None,
        phrases: Mapping[str, float],
    ) -> None:
        self._vocabulary, self._lm = vocabulary, lm
        self._texts = [text for _, text in vocabulary._pieces]
        self._letters = set("".join(self._texts))
        self._has_gaps = any(ends_word for ends_word, _ in vocabulary._pieces)
        self.settings: dict[str, float] = {"unit": NO_MODEL, "space": -1, "unknown": -1, "closed": lexicon is not None}
        symbols: list[list[int]] = [[] for _ in self._texts]
        if lm is not None:
            self._read_model(lm, unit)
            symbols = self._token_symbols(lm) if self.settings["unit"] == TOKEN_MODEL else symbols
        self._warn_if_unspelled("the lexicon's words", lexicon or [], 0.1)
        self._warn_if_unspelled("the hotwords", list(phrases), 1)
        automaton = hotwords.build(phrases, self._has_gaps)
        self.settings["first_hot_state"] = hotwords.AFTER_GAP if phrases else 0
        self.greatest_hot_gain = 2 * max(automaton.states["earned"].max(), automaton.states["credit"].max())
        hot_symbols = [automaton.symbols(text) for text in self._texts]
        self.arrays = {"hot_states": automaton.states, "hot_edges": automaton.edges}
        self.arrays["spellings"] = self._spellings(
            lexicon, [word for phrase in phrases if phrases[phrase] > 0 for word in phrase.split()]
        )
        self.settings["spelling_slots"] = len(self.arrays["spellings"])
        self.arrays["tokens"] = tokens = np.zeros(len(vocabulary) + 1, records.TOKEN)
        tokens["ends_word"][:-1] = [ends_word for ends_word, _ in vocabulary._pieces]
        tokens["characters"][:-1] = list(map(len, self._texts))
        self.arrays["token_letters"], tokens["letters"] = tables.packed(self._texts)
        for name, lists in (("symbols", symbols), ("hot_symbols", hot_symbols)):
            tokens[name][1:] = np.cumsum(list(map(len, lists)))
            self.arrays[f"token_{name}"] = np.array([symbol for own in lists for symbol in own], np.int32)
        self.spelling_cost = _SPELLING_ENTROPY * math.log(len({text[0] for text in self._texts if text}) + 1)

    def job(self) -> dict[str, int]:
        model = _NO_MODEL if self._lm is None else self._lm._tables
        return model.job() | addresses_of(self.arrays)

    def _read_model(self, lm: NgramLM, unit: str | None) -> None:
        model, unknown = lm._tables, lm._marks.unknown
        ids = np.setdiff1d(np.arange(len(model.word_starts) - 1), lm._marks, assume_unique=True)
        sample = [word for word in model.spelled(ids[:: len(ids) // _SAMPLE + 1]) if word not in _SPACES[:2]]
        self.settings |= {"unit": UNITS[unit or self._guess_unit(lm, sample)], "unknown": unknown}
        tokens = set(self._vocabulary.tokens)
        self._warn_if_unspelled("the language model's symbols", sample, 0.1, tokens, lm)
        # In a model that was built with a closed vocabulary, an unknown word counts as its rarest.
        own, unigrams = float(model.probabilities[unknown]), model.probabilities[ids]
        self._unknown_unigram = own if own > _NEVER else float(unigrams[unigrams > _NEVER].min(initial=-1))
        self.settings["unknown_shift"] = math.log(10) * (self._unknown_unigram - own)
        self.settings["unknown_outlook"] = math.log(10) * self._unknown_unigram

    def _guess_unit(self, lm: NgramLM, sample: list[str]) -> str:
        tokens = set(self._vocabulary.tokens)
        if sum(len(word) == 1 or word in tokens for word in sample) < 0.9 * len(sample):
            return "word"
        # The few words of a toy model may all be single letters. One of tokens also has a way to part words.
        marks_gaps = (lm._ids(_SPACES) >= 0).any() or any(word.startswith(("▁", "##")) for word in sample)
        needs_none = not self._has_gaps or any(hotwords.is_unspaced(word[:1] or " ") for word in sample)
        return "token" if marks_gaps or needs_none or len(sample) > 20 else "word"

    def _token_symbols(self, lm: NgramLM) -> list[list[int]]:
        """Each token as a symbol of the model if it is a model of pieces, or else as its characters."""
        vocabulary, unknown = self._vocabulary, lm._marks.unknown
        whole = lm._ids(list(vocabulary.tokens)).tolist()
        known = dict(zip(self._letters, lm._ids(list(self._letters)).tolist(), strict=True))
        marked = [token != text and bool(text) for token, text in zip(vocabulary.tokens, self._texts, strict=True)]
        if any(is_marked and symbol >= 0 for is_marked, symbol in zip(marked, whole, strict=True)):
            return [[symbol if symbol >= 0 else unknown] for symbol in whole]
        spaces = [space for space in [*_SPACES, vocabulary.separator] if space and space not in self._letters]
        self.settings["space"] = next((symbol for symbol in lm._ids(spaces).tolist() if symbol >= 0), -1)
        return [
            [symbol]
            if token == text and symbol >= 0 and symbol not in lm._marks
            else [known[letter] if known[letter] >= 0 else unknown for letter in text]
            for token, text, symbol in zip(vocabulary.tokens, self._texts, whole, strict=True)
        ]

    def _spellings(self, lexicon: Sequence[str] | None, hot_words: list[str]) -> np.ndarray:
        """The lexicon's words or else a word model's, and the hotwords' in either case."""
        lm = self._lm if self.settings["unit"] == WORD_MODEL else None
        if lm is None and lexicon is None:
            return np.zeros(0, records.SPELLING)
        from ctckit.beam.cpu.text import list_words

        listed = [*(lexicon or []), *hot_words]
        ids, unigrams = np.full(len(listed), LISTED, np.int32), np.zeros(len(listed), np.float32)
        lists = [(*tables.packed(listed), ids, unigrams)]
        if lm is not None:
            model, found = lm._tables, lm._ids(listed)
            ids[:] = np.where(found >= 0, found, LISTED)
            unigrams[:] = np.where(found >= 0, model.probabilities[found], self._unknown_unigram)
        if lm is not None and lexicon is None:
            own = np.arange(len(model.word_starts) - 1, dtype=np.int32)
            own[[mark for mark in lm._marks if mark >= 0]] = UNLISTED
            # A saved model's offsets are not trusted.
            lists.append(
                (
                    model.text,
                    np.maximum.accumulate(model.word_starts.clip(0, len(model.text))),
                    own,
                    model.probabilities,
                )
            )
        spellings = np.zeros(5 * sum(len(text) for text, *_ in lists) // 4 + 1, records.SPELLING)
        for arrays in lists:
            job = {"spellings": spellings.ctypes.data, "slots": len(spellings), "words": len(arrays[2])}
            names = "text", "word_starts", "ids", "unigrams"
            list_words.run(job | addresses_of(dict(zip(names, arrays, strict=True))))
        return spellings

    def _warn_if_unspelled(
        self, what: str, words: Sequence[str], least_share: float, tokens: Iterable[str] = (), lm: NgramLM | None = None
    ) -> None:
        letters = self._vocabulary._letters | {" "}
        missed = [word for word in words if word not in tokens and not letters.issuperset(word)]
        if len(words) - len(missed) >= least_share * len(words):
            return
        if lm is not None and self.settings["unit"] == TOKEN_MODEL and (lm._ids(list(letters)) >= 0).mean() > 0.7:
            return  # a model of many more characters than the vocabulary has
        other_case = letters.issuperset(missed[0].upper()) or letters.issuperset(missed[0].lower())
        warnings.warn(
            f"{1 - len(missed) / len(words):.0%} of {what} can be spelled from the tokens; {missed[0]!r} cannot"
            + (", though it could in the other letter case" if other_case else ""),
            stacklevel=5,
        )
