"""What a beam search ranks texts by, besides their sound. The searches for CTC and for transducers share it."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctckit.beam import lexicon as lexicons
from ctckit.beam import matching, tuning
from ctckit.beam.batches import Found
from ctckit.beam.hotwords import Hotwords, copied, for_each, weighted
from ctckit.beam.language import Favoured, Language
from ctckit.beam.lexicon import Lexicon
from ctckit.beam.lm_units import UNITS, warn_if_unspelled
from ctckit.beam.records import BETWEEN_WORDS, SETTINGS
from ctckit.runtime import checks
from ctckit.runtime.arrays import Integers
from ctckit.text.error_rates import error_rates
from ctckit.text.ngram import NgramLM
from ctckit.text.ngram.tables import halves
from ctckit.text.results import TimedReading, TokenTimes
from ctckit.text.vocabulary import Vocabulary


class TextOptions(NamedTuple):
    """The options that both decoders take, as the user gave them. `BeamDecoder` says what each means."""

    lm: NgramLM | str | os.PathLike[str] | None
    lm_weight: float
    word_bonus: float
    lexicon: Lexicon
    hotwords: Hotwords
    hotword_weight: float | None
    lm_unit: str | None
    spelling_cost: float | None
    unknown_bonus: float
    sentence_marks: bool
    allowed: Integers | Iterable[int | str]

    def checked(self, vocabulary: Vocabulary) -> "TextOptions":
        """Returns the same options as values that can be kept and read again, with the model loaded."""
        lm = NgramLM.load(self.lm) if isinstance(self.lm, str | os.PathLike) else self.lm
        if not isinstance(lm, NgramLM | None):
            raise TypeError(f"lm must be an NgramLM or its path, not {type(lm).__name__}")
        if self.lm_unit is not None and self.lm_unit not in UNITS:
            raise ValueError(f"lm_unit must be 'word', 'token', 'id' or None, not {self.lm_unit!r}")
        hotword_weight = None if self.hotword_weight is None else _number("hotword_weight", self.hotword_weight)
        return self._replace(
            lm=lm,
            lm_weight=_number("lm_weight", self.lm_weight, 0),
            word_bonus=_number("word_bonus", self.word_bonus),
            lexicon=lexicons.copied(self.lexicon),
            hotwords=weighted(self.hotwords, hotword_weight),
            hotword_weight=hotword_weight,
            spelling_cost=None if self.spelling_cost is None else _number("spelling_cost", self.spelling_cost, 0),
            unknown_bonus=_number("unknown_bonus", self.unknown_bonus),
            allowed=None if self.allowed is None else np.flatnonzero(_allowed_mask(vocabulary, self.allowed)),
        )


class Limits(NamedTuple):
    """How much a search keeps."""

    beam_size: int
    most_tokens: int  # that may extend one text at one step
    token_threshold: float
    beam_threshold: float
    prune: bool

    def overruled(self, token_threshold: float | None, beam_threshold: float | None, classes: int) -> "Limits":
        """Returns these limits with the thresholds that the user gave, or with none if nothing is to be pruned."""
        if not self.prune:
            return self._replace(most_tokens=classes, token_threshold=math.inf, beam_threshold=math.inf)
        given = {"token_threshold": token_threshold, "beam_threshold": beam_threshold}
        checked: dict[str, Any] = {
            name: _number(name, value, 0, math.inf) for name, value in given.items() if value is not None
        }
        return self._replace(most_tokens=min(self.most_tokens, classes), **checked)


class _Prepared(NamedTuple):
    """A call's hotwords, and their tables."""

    hotwords: object
    sequences: int
    favoured: Favoured


class Scoring:
    """Holds the tables and settings that the kernels read, from options that are `checked`."""

    _latest: _Prepared | None = None  # the hotwords of the last call that had its own

    def __init__(self, vocabulary: Vocabulary, options: TextOptions, limits: Limits) -> None:
        assert isinstance(options.lm, NgramLM | None)
        lm = options.lm
        self.vocabulary = vocabulary
        self.lm = lm
        self.word_bonus = options.word_bonus
        self.hotword_weight = options.hotword_weight
        self.phrases: dict[str, float] | None = options.hotwords  # type: ignore[assignment]
        self.allowed = None if options.allowed is None else _allowed_mask(vocabulary, options.allowed)
        self.language = Language(vocabulary, lm, options.lm_unit, lexicons.read(vocabulary, options.lexicon))

        self.first_lm_state = end = -1
        if lm and options.sentence_marks:
            self.first_lm_state = lm._first_state
            end = lm._marks.end
        self.settings = settings = self.language.settings | limits._asdict()
        settings |= {"lm_weight": options.lm_weight, "word_bonus": 0 if lm is None else self.word_bonus}
        settings |= {"spelling_cost": self.language.spelling_cost, "blank": vocabulary.blank, "end": end}
        if options.spelling_cost is not None:
            settings["spelling_cost"] = options.spelling_cost
        for name in ("unknown_shift", "unknown_outlook"):
            settings[name] = settings.get(name, 0) + options.unknown_bonus
        self.changes: dict[str, float] = {}  # the settings that no longer follow from the options
        self._apply_weights()

    def changed(self, **settings: float) -> "Scoring":
        """Returns a copy that shares the tables, with other values for some of the kernel's settings."""
        other = copy.copy(self)
        other._latest = None
        other.settings = self.settings | settings
        other.changes = self.changes | settings
        other.word_bonus = settings.get("word_bonus", self.word_bonus)
        other._apply_weights()
        return other

    def favour(self, hotwords: Any, sequences: int) -> Favoured:
        """Returns the hotwords of a call. With None, they are the decoder's own."""
        if hotwords is None:
            return self.favoured
        given = copied(hotwords)
        latest = self._latest  # a long list takes longer to prepare than to search with, and often comes again
        if latest is None or latest.hotwords != given or latest.sequences != sequences:
            favoured = self._favoured(for_each(given, sequences, self.hotword_weight))
            latest = self._latest = _Prepared(given, sequences, favoured)
        return latest.favoured

    def tuned(self, references: Sequence[str], decode: Callable[["Scoring"], list[list[Found]]]) -> "Scoring":
        """Returns a copy with the `lm_weight` and `word_bonus` for which `decode` makes the fewest errors."""
        if not self.language.spelled:
            words = self.vocabulary._written(" ".join(map(str, references))).split()
            warn_if_unspelled("the references' words", words, self.language.can_spell, 0.5)
        by_words = sum(" " in str(text).strip() for text in references) >= len(references) / 2
        compared = self.comparison_with([*map(str, references)])
        wanted = [compared(str(text)) for text in references]

        def errors(weight: float, bonus: float) -> tuple[int, int]:
            found = decode(self.changed(lm_weight=weight, word_bonus=bonus))
            texts = [compared(best[0].hypothesis.text) if best else "" for best in found]
            rates = error_rates(wanted, texts)
            return rates.word_errors if by_words else 0, rates.character_errors

        best = tuning.best_weights(errors, tuning.Weights(self.settings["lm_weight"], self.word_bonus))
        return self.changed(lm_weight=best.lm_weight, word_bonus=best.word_bonus)

    def comparison_with(self, references: Sequence[str]) -> Callable[[str], str]:
        """Returns a function that makes a hypothesis or a reference ready to have its errors counted."""
        spelled = self.language.spelled
        letters = frozenset("".join(spelled.numbers)) if spelled else self.vocabulary._letters
        return matching.comparable(references, letters)

    def timed_reading(self, found: Found) -> TimedReading:
        """Returns a hypothesis in the form in which those of a recording's pieces are joined."""
        hypothesis, labels = found.hypothesis, found.labels
        ids = labels["token"].astype(np.int64) % len(self.vocabulary)
        tokens = TokenTimes(ids, labels["start"].astype(np.int64), labels["end"].astype(np.int64), labels["confidence"])
        words = hypothesis.words if self.language.spelled else None
        return TimedReading(tokens, hypothesis.score, hypothesis.acoustic_score, hypothesis.lm_score, words)

    def _favoured(self, lists: Sequence[Mapping[str, float]]) -> Favoured:
        return self.language.favour(lists, self.settings["lm_weight"] * self.settings["spelling_cost"])

    def _apply_weights(self) -> None:
        """Works out what follows from the weights: the most that a token can gain, and the hotwords' bonuses."""
        settings, language = self.settings, self.language
        unknown_bonus = settings["unknown_shift"] - language.settings.get("unknown_shift", 0)
        gain = max(settings["word_bonus"], 0) + settings["lm_weight"] * max(unknown_bonus, 0)
        settings["greatest_gain"] = gain * max(language.most_words_a_token, 1)
        if self.phrases is not None:  # the first release pickled only their tables
            self.favoured = self._favoured([self.phrases])


def settings_record(settings: Mapping[str, float]) -> np.ndarray:
    """Returns the settings as the SETTINGS record that the kernels read."""
    record = np.zeros((), SETTINGS)
    for name in set(SETTINGS.names or ()) & set(settings):
        record[name] = settings[name]
    return record


def begin_texts(texts: np.ndarray, lm_state: int) -> None:
    """Makes each zeroed TEXT record that of an empty text."""
    from ctckit.runtime.cpu.hashing import SEED

    texts["spelling"] = SEED
    texts["word"] = BETWEEN_WORDS
    texts["lm_state"], texts["lm_high"] = halves(lm_state)


def assign_hotwords(texts: np.ndarray, favoured: Favoured, first_sequence: int) -> None:
    """Gives each sequence's empty text its list of hotwords. There must be at least one list."""
    lists = np.arange(first_sequence, first_sequence + len(texts)) % favoured.lists
    texts["hot_list"] = lists
    texts["hot_state"] = 2 * lists + 1
    if favoured.folds_case is not None:
        texts["folds_case"] = favoured.folds_case[lists]


def _number(name: str, value: object, least: float = -1e6, most: float = 1e6) -> float:
    if not isinstance(value, int | float | np.number) or not least <= value <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def _allowed_mask(vocabulary: Vocabulary, allowed: Any) -> np.ndarray:
    """Says for each class whether it may be written. `allowed` holds indices or tokens."""
    if isinstance(allowed, str | list | tuple | set | frozenset | range):
        names = {each for each in allowed if isinstance(each, str)}
        names = {vocabulary.separator if name == " " and vocabulary.separator else name for name in names}
        missing = names - set(vocabulary.tokens)
        if missing:
            raise ValueError(f"allowed holds {min(missing)!r}, which is not a token")
        named = [index for index, token in enumerate(vocabulary.tokens) if token in names]
        allowed = [each for each in allowed if not isinstance(each, str)] + named
    return checks.allowed_mask(allowed, len(vocabulary), vocabulary.blank)
