"""Joins a vocabulary to a language model, a lexicon and hotwords, as the tables that `cpu/text.py` reads."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.beam import hotwords, lm_units, matching, records
from ctckit.beam.lexicon import FIRST_SYMBOL, Spelled
from ctckit.beam.matching import is_mark
from ctckit.beam.records import LISTED, NO_MODEL, TOKEN_MODEL, UNLISTED, WORD_MODEL
from ctckit.runtime.arrays import addresses_of, word_of
from ctckit.text.ngram import NgramLM, tables
from ctckit.text.vocabulary import Vocabulary

# The information in a word's next character, as a share of that in a random one: 3 bits of English's 4.8.
_SPELLING_ENTROPY = 0.6
_NO_MODEL = tables.allocate([0])
_NEVER = -90  # log10; toolkits write -99 or -100 for a word that cannot occur
_NO_SPELLINGS = np.zeros(0, records.SPELLING)


class Favoured(NamedTuple):
    """The hotwords of one call: one list for all its sequences, or one for each."""

    lists: int
    hot_states: np.ndarray
    hot_edges: np.ndarray
    hot_spellings: np.ndarray  # what they add to a lexicon
    greatest_gain: float
    folds_case: np.ndarray | None = None  # for each list

    def job(self) -> dict[str, int]:
        arrays = {name: getattr(self, name) for name in ("hot_states", "hot_edges", "hot_spellings")}
        sizes = {"hot_lists": self.lists, "hot_spelling_slots": len(self.hot_spellings)}
        return addresses_of(arrays) | sizes | {"greatest_hot_gain": word_of(self.greatest_gain)}


NO_HOTWORDS = Favoured(0, np.zeros(1, records.HOT_STATE), np.zeros(0, records.HOT_EDGE), _NO_SPELLINGS, 0.0)


class _Words(NamedTuple):
    """Words as `list_words` takes them."""

    text: np.ndarray  # their UTF-8, end to end
    word_starts: np.ndarray
    ids: np.ndarray
    unigrams: np.ndarray
    salt: int = 0  # sets one list's digests apart from another's


class Language:
    """A vocabulary with its language model and lexicon. `settings` and `arrays` are what the kernel takes.

    Unless it `adapts`, case and punctuation must match.
    """

    _spelling_case: str | None = None  # of the table of spellings, and so of the letters that are looked up there
    _model_case: str | None = None  # in which the language model is asked
    _marks = _listed_marks = frozenset[str]()  # punctuation that ends a word, and that which is a word itself

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: NgramLM | None,
        unit: str | None,
        lexicon: Sequence[str] | Spelled | None,
        adapts: bool = True,
    ) -> None:
        self._vocabulary = vocabulary
        self._lm = lm
        self.spelled = lexicon if isinstance(lexicon, Spelled) else None
        self.settings: dict[str, float] = {"unit": NO_MODEL, "space": -1, "unknown": -1, "closed": lexicon is not None}
        self._parts = [part for parts in vocabulary._parts for part in parts]
        has_gaps = any(ends_word for ends_word, _ in self._parts)
        self._symbols = hotwords.Symbols(has_gaps, vocabulary._has_bytes)
        symbols: list[list[int]] = [[] for _ in vocabulary.tokens]
        if lm is not None:
            if unit is None and self.spelled:
                unit = "word"
            symbols = self._read_model(lm, unit, has_gaps) or symbols
        if lm is not None and lexicon is not None and self.settings["unit"] == WORD_MODEL:
            words = lexicon.numbers if isinstance(lexicon, Spelled) else lexicon  # they are what the model is asked for
            self._model_case = matching.common_case_of(words, lm_units.sample_of(lm))
        if adapts and not self.spelled:
            self._adapt(lexicon, has_gaps)  # type: ignore[arg-type]
        self.arrays = self._token_tables(symbols) | {"readings": np.zeros(0, records.READING)}
        self._fold_symbols()
        if isinstance(lexicon, Spelled):
            self.arrays["spellings"] = self._readings(lexicon)
        else:
            self.arrays["spellings"] = self._spellings(lexicon)
        self.settings |= {"spelling_slots": len(self.arrays["spellings"]), "has_readings": bool(self.spelled)}
        self.settings["ends_anywhere"] = bool(self.spelled) and vocabulary.separator is None
        self.most_words_a_token = max(sum(bool(text) for _, text in parts) for parts in self._token_parts())
        first_letters = {text[0] for _, text in self._parts if text}
        self.spelling_cost = _SPELLING_ENTROPY * math.log(len(first_letters) + 1)

    def _fold_symbols(self) -> None:
        """Works out the tokens' symbols for hotwords that match in any case."""
        text = "".join(map(chr, self.arrays["part_hot_symbols"].tolist()))
        self._folded_symbols = np.array([*map(ord, matching.in_case(text, matching.LOWER))], np.int32)

    def _adapt(self, lexicon: Sequence[str] | None, has_gaps: bool) -> None:
        """Fits case and punctuation to the words that are listed: the lexicon's, or else a word model's."""
        letters = self._vocabulary._letters
        if lexicon is not None:
            words = lexicon
            self._spelling_case = matching.common_case_of(letters, lexicon)
        elif self._lm is not None and self.settings["unit"] == WORD_MODEL:
            words = lm_units.sample_of(self._lm)
            self._spelling_case = self._model_case
        else:
            return
        if has_gaps:
            self._marks = matching.marks_outside(words, letters, is_sample=lexicon is None)
            marks = list(self._marks)
            is_listed = [*map(set(words).__contains__, marks)] if lexicon is not None else self._model_ids(marks) >= 0
            self._listed_marks = frozenset(mark for mark, own in zip(marks, is_listed, strict=True) if own)

    def _token_parts(self) -> list[list[matching.Part]]:
        """Returns each token's text, cut wherever a word ends."""
        by_token = self._vocabulary._parts
        return [matching.parted(own, self._marks, self._listed_marks) for own in by_token] if self._marks else by_token

    def _model_ids(self, words: list[str]) -> np.ndarray:
        """Returns a word model's ids, or -1 for a word that it lacks."""
        assert self._lm is not None
        if self._model_case is None:
            return self._lm._ids(words)
        cased = matching.in_case("\n".join(words), self._model_case).split("\n")
        return np.fromiter(map(self._ids_in_case.get, cased, itertools.repeat(-1)), int, len(words))

    @functools.cached_property
    def _ids_in_case(self) -> dict[str, int]:
        """Maps the model's words, in one case, to their ids. Of those that then agree, the likeliest stands for all."""
        assert self._lm is not None
        ids = lm_units.ordinary_ids(self._lm)
        ids = ids[self._lm._tables.probabilities[ids].argsort(kind="stable")]
        words = (matching.in_case(word, self._model_case) for word in tables.spelled(self._lm._tables, ids))
        return dict(zip(words, ids.tolist(), strict=True))

    def job(self) -> dict[str, int]:
        """Returns the tables' addresses, as fields of a search's job."""
        arrays = self.arrays | {"part_folded_symbols": self._folded_symbols}
        return tables.job_of(_NO_MODEL if self._lm is None else self._lm._tables) | addresses_of(arrays)

    def favour(self, lists: Sequence[Mapping[str, float]], letter_cost: float) -> Favoured:
        """Prepares lists of hotwords for the kernel.

        A match also gives back `letter_cost` for each letter of its words that a word model lacks.
        """
        if not any(lists):
            return NO_HOTWORDS
        if self.spelled:
            return self._favour_readings(self.spelled, lists)
        unseen = self._marks - self._listed_marks
        fitted = [matching.spellable(phrases, self._vocabulary, unseen) for phrases in lists]
        texts = [self._as_written(hotwords.END.join([*own.phrases, ""])) for own in fitted]
        weights = _weights_of([own.phrases for own in fitted])
        folds_case = np.array([own.folds_case for own in fitted])
        phrases = "".join(texts).split(hotwords.END)[:-1]
        spellings = _NO_SPELLINGS
        lm_units.warn_if_unspelled("the hotwords", phrases, self.can_spell, 1)
        owners = np.repeat(np.arange(len(fitted)), [len(own.phrases) for own in fitted])
        if self.settings["closed"]:
            words: list[list[str]] = [[] for _ in lists]
            for phrase, weight, owner in zip(phrases, weights.tolist(), owners.tolist(), strict=True):
                if weight > 0:
                    forms = matching.forms_of(phrase) if folds_case[owner] else [phrase]
                    words[owner] += " ".join(forms).split(" ")
            entries = [self._entries(own, own)._replace(salt=number) for number, own in enumerate(words, 1)]
            spellings = _table_of(*entries)
        elif self.settings["unit"] == WORD_MODEL:
            letters = self._unknown_letters(phrases)
            if self._model_case is None and folds_case.any():  # the model may know a name only with its capital
                fewest = np.minimum(letters, self._unknown_letters([*map(str.title, phrases)]))
                letters = np.where(folds_case[owners], fewest, letters)
            weights = weights + (weights > 0) * letter_cost * letters
        symbols = [text.translate(self._symbols) for text in texts]
        return _favoured(symbols, weights, spellings)._replace(folds_case=folds_case)

    def _as_written(self, text: str) -> str:
        """Returns a list of hotwords in the form in which the vocabulary writes text."""
        if text.isascii() and not self._vocabulary._lower_case:
            return text
        return hotwords.END.join(map(self._vocabulary._written, text.split(hotwords.END)))

    def _favour_readings(self, lexicon: Spelled, lists: Sequence[Mapping[str, float]]) -> Favoured:
        """Prepares hotwords for a lexicon of spellings.

        Each word is one symbol, so its spellings all match and its homophones do not.
        """

        def symbols(phrase: str) -> str:
            missing = [word for word in phrase.split() if word not in lexicon.numbers]
            if missing:
                raise ValueError(f"the hotword {missing[0]!r} has no spelling in the lexicon")
            return " ".join(chr(FIRST_SYMBOL + lexicon.numbers[word]) for word in phrase.split()) + hotwords.END

        return _favoured(["".join(map(symbols, phrases)) for phrases in lists], _weights_of(lists), _NO_SPELLINGS)

    def _unknown_letters(self, phrases: list[str]) -> np.ndarray:
        """Counts each phrase's letters in words that the model lacks. A word's end counts as a letter."""
        words = " ".join(phrases).split(" ")
        letters = (np.fromiter(map(len, words), int, len(words)) + 1) * (self._model_ids(words) < 0)
        if len(words) == len(phrases):
            return letters
        word_counts = [phrase.count(" ") + 1 for phrase in phrases[:-1]]
        return np.add.reduceat(letters, np.cumsum([0, *word_counts]))

    def _cased(self, text: str) -> str:
        return matching.in_case(text, self._spelling_case)

    def _read_model(self, lm: NgramLM, unit: str | None, has_gaps: bool) -> list[list[int]] | None:
        """Takes the model's settings, and for a model of tokens or ids returns each token's symbols."""
        vocabulary = self._vocabulary
        sample = lm_units.sample_of(lm)
        unknown = lm._marks.unknown
        unit = unit or lm_units.unit_of(vocabulary, lm, sample, has_gaps)
        if unit != "id":
            self._model_case = matching.common_case_of(vocabulary._letters, sample)
        self.settings |= {"unit": WORD_MODEL if unit == "word" else TOKEN_MODEL, "unknown": unknown}
        # In a model that was built with a closed vocabulary, an unknown word counts as its rarest.
        own = float(lm._tables.probabilities[unknown])
        unigrams = lm._tables.probabilities[lm_units.ordinary_ids(lm)]
        self._unknown_unigram = own if own > _NEVER else float(unigrams[unigrams > _NEVER].min(initial=-1))
        self.settings["unknown_shift"] = math.log(10) * (self._unknown_unigram - own)
        self.settings["unknown_outlook"] = math.log(10) * self._unknown_unigram
        if unit == "word":
            if not self.spelled:
                lm_units.warn_if_unspelled("the language model's symbols", sample, self.can_spell, 0.25)
            return None
        symbols = self._token_symbols(lm, unit)
        used = [symbol for index, own in enumerate(symbols) if index != vocabulary.blank for symbol in own]
        lm_units.warn_if_unused(lm, sample, used)
        return symbols

    def can_spell(self, text: str) -> bool:
        """Says whether the tokens have the text's letters, in either case."""
        return any(map(self._vocabulary._can_spell, (text, text.lower(), text.upper())))

    def _symbol_ids(self, lm: NgramLM, symbols: list[str]) -> list[int]:
        """Returns a token model's ids. A symbol that it lacks may be there in the other case."""
        ids = lm._ids(symbols)
        for recased in (str.lower, str.upper) if self._model_case else ():
            ids = np.where(ids >= 0, ids, lm._ids(list(map(recased, symbols))))
        return ids.tolist()

    def _token_symbols(self, lm: NgramLM, unit: str) -> list[list[int]]:
        """Writes each token as one symbol for a model of pieces or ids, or else as its characters."""
        vocabulary, unknown = self._vocabulary, lm._marks.unknown
        ids = [chr(lm_units.FIRST_ID + index) for index in range(len(vocabulary))]
        whole = self._symbol_ids(lm, ids if unit == "id" else list(vocabulary.tokens))
        texts = ["".join(text for _, text in parts) for parts in vocabulary._parts]
        marked = [
            token.lower() != text.lower() and bool(text) for token, text in zip(vocabulary.tokens, texts, strict=True)
        ]
        if unit == "id" or any(is_marked and symbol >= 0 for is_marked, symbol in zip(marked, whole, strict=True)):
            return [[symbol if symbol >= 0 else unknown] for symbol in whole]
        letters = list(set("".join(texts)))
        known = dict(zip(letters, self._symbol_ids(lm, letters), strict=True))
        spaces = [space for space in [*lm_units.SPACES, vocabulary.separator] if space and space not in known]
        self.settings["space"] = next((symbol for symbol in lm._ids(spaces).tolist() if symbol >= 0), -1)
        symbols = []
        for token, text, symbol in zip(vocabulary.tokens, texts, whole, strict=True):
            if token.lower() == text.lower() and symbol >= 0 and symbol not in lm._marks:
                symbols.append([symbol])
            else:
                scored = [known[letter] for letter in text if known[letter] >= 0 or not is_mark(letter)]
                symbols.append([each if each >= 0 else unknown for each in scored])
        return symbols

    def _token_tables(self, symbols: list[list[int]]) -> dict[str, np.ndarray]:
        """Returns the tables of the tokens' parts. A token's symbols go with its first part that has letters."""
        by_token = self._token_parts()
        spelled = self.spelled
        if spelled:
            gap = self._vocabulary.separator
            by_token = [[(True, "") if own == gap else (False, spelled.letter(own))] for own in self._vocabulary.tokens]
        parts = [part for own in by_token for part in own]
        table = np.zeros(len(parts) + 1, records.PART)
        table["ends_word"][:-1] = [ends_word for ends_word, _ in parts]
        table["characters"][:-1] = [len(text) for _, text in parts]
        arrays = {"parts": table, "first_parts": np.cumsum([0, *map(len, by_token)], dtype=np.int32)}
        arrays["part_letters"], table["letters"] = tables.packed([self._cased(text) for _, text in parts])
        scored = []
        for own, token_symbols in zip(by_token, symbols, strict=True):
            first = next((index for index, (_, text) in enumerate(own) if text), 0)
            scored += [token_symbols if index == first else [] for index in range(len(own))]
        hot = [[] if spelled else [*map(ord, text.translate(self._symbols))] for _, text in parts]
        for name, lists in (("symbols", scored), ("hot_symbols", hot)):
            table[name][1:] = np.cumsum(list(map(len, lists)))
            arrays[f"part_{name}"] = np.array([symbol for own in lists for symbol in own], np.int32)
        return arrays

    def _entries(self, spellings: list[str], *forms: list[str]) -> _Words:
        """Returns words for a table of spellings. A word model is asked for each of their forms."""
        ids = np.full(len(spellings), LISTED, np.int32)
        unigrams = np.zeros(len(spellings), np.float32)
        if self._lm is not None and self.settings["unit"] == WORD_MODEL:
            found = np.max([self._model_ids(words) for words in forms], 0)
            ids[:] = np.where(found >= 0, found, LISTED)
            unigrams[:] = np.where(found >= 0, self._lm._tables.probabilities[found], self._unknown_unigram)
        text, word_starts = tables.packed([*map(self._cased, spellings)])
        return _Words(text, word_starts, ids, unigrams)

    def _spellings(self, lexicon: Sequence[str] | None) -> np.ndarray:
        """Spells the lexicon's words, or else a word model's."""
        if lexicon is not None:
            written = [*map(self._vocabulary._written, lexicon)]
            lm_units.warn_if_unspelled("the lexicon's words", written, self.can_spell, 0.25)
            return _table_of(self._entries(written, written, list(lexicon)))
        if self._lm is None or self.settings["unit"] != WORD_MODEL:
            return _NO_SPELLINGS
        if self._spelling_case is not None:
            words = list(self._ids_in_case)
            return _table_of(self._entries(words, words))
        model = self._lm._tables
        ids = np.arange(len(model.word_starts) - 1, dtype=np.int32)
        ids[[mark for mark in self._lm._marks if mark >= 0]] = UNLISTED
        starts = np.maximum.accumulate(model.word_starts.clip(0, len(model.text)))  # a saved model's are not trusted
        return _table_of(_Words(model.text, starts, ids, model.probabilities))

    def _readings(self, lexicon: Spelled) -> np.ndarray:
        """Lists the lexicon's readings, and returns a table of spellings that gives the place of each one's first."""
        words = [word for own in lexicon.readings.values() for word in own]
        counts = np.array([*map(len, lexicon.readings.values())])
        self.arrays["readings"] = readings = np.zeros(len(words), records.READING)
        entries = self._entries(words, words)
        readings["word"] = entries.ids
        readings["count"], readings["symbol"] = (
            counts.repeat(counts),
            [FIRST_SYMBOL + lexicon.numbers[w] for w in words],
        )
        if self.settings["unit"] == WORD_MODEL:
            known = set(np.array(words, object)[readings["word"] >= 0])
            if len(known) < 0.1 * min(len(words), len(lm_units.sample_of(self._lm))):  # type: ignore[arg-type]
                lm_units.warn(
                    f"the language model has only {len(known):,} of the lexicon's {len(lexicon.numbers):,} words"
                )
        firsts = (counts.cumsum() - counts).astype(np.int32)
        text, word_starts = tables.packed(list(lexicon.readings))
        return _table_of(_Words(text, word_starts, firsts, np.maximum.reduceat(entries.unigrams, firsts)))


def _weights_of(lists: Sequence[Mapping[str, float]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(phrases.values() for phrases in lists), float)


def _favoured(lists: list[str], weights: np.ndarray, spellings: np.ndarray) -> Favoured:
    automata = hotwords.build(lists, weights)
    return Favoured(len(lists), automata.states, automata.edges, spellings, greatest_gain=2 * max(weights.max(), 0))


def _table_of(*lists: _Words) -> np.ndarray:
    """Makes one table of spellings from lists of words."""
    from ctckit.beam.cpu.text import list_words

    letters = sum(len(words.text) for words in lists)
    spellings = np.zeros(5 * letters // 4 + 1, records.SPELLING)
    for words in lists:
        arrays = {"text": words.text, "word_starts": words.word_starts, "ids": words.ids, "unigrams": words.unigrams}
        sizes = {"slots": len(spellings), "words": len(words.ids), "salt": words.salt}
        list_words.run(addresses_of(arrays | {"spellings": spellings}) | sizes)
    return spellings
