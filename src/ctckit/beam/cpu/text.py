"""What one more token does to a prefix's text: its language model score, its lexicon check and its hotwords.

With a word model, a word's probability is known only at its end. Until then the best unigram that it could still
become stands in for it. A word that the model lacks costs <unk>, and `spelling_cost` for each character and for its
end. Unknown words in a row pay for <unk> once, so that running them together gains next to nothing.

A lexicon may borrow a word from the hotwords, but only within a whole phrase. `owed` counts the words from the first
borrowed one on, and the text is dropped unless a match covers that many.
"""

import math
from typing import Annotated, Any, NamedTuple

from ctckit.beam.cpu.automata import following
from ctckit.beam.records import (
    BETWEEN_WORDS,
    GAP,
    HOT_EDGE,
    HOT_STATE,
    LISTED,
    PART,
    READING,
    SETTINGS,
    SPELLING,
    UNFINISHED,
    UNLISTED,
    WORD_MODEL,
)
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.hashing import SEED, home_slot, mixed, next_slot
from ctckit.runtime.cpu.kernel import Bytes, Float32s, Int32s, Int64s, Kernel, inline, noinline
from ctckit.runtime.cpu.records import Record
from ctckit.text.ngram.query import Model, follow

_LN_10 = math.log(10)
_UNPAID = -1  # `owed`, once the phrase that a word was borrowed from can no longer match


class Language(NamedTuple):
    """The tables of the language model, the lexicon and the hotwords. beam/records.py describes their records."""

    model: Model
    settings: Annotated[Pointer, SETTINGS]
    first_parts: Int32s  # of each token
    parts: Annotated[Pointer, PART]
    part_letters: Bytes
    part_symbols: Int32s
    part_hot_symbols: Int32s
    part_folded_symbols: Int32s
    spellings: Annotated[Pointer, SPELLING]
    readings: Annotated[Pointer, READING]
    hot_lists: int
    hot_spellings: Annotated[Pointer, SPELLING]
    hot_spelling_slots: int
    hot_states: Annotated[Pointer, HOT_STATE]
    hot_edges: Annotated[Pointer, HOT_EDGE]


@inline
def _spelling_slot(spellings: Any, slots: int, digest: int) -> Record:
    """Returns the entry for a digest, or the free one where it belongs. The table is never full."""
    slot = home_slot(digest, slots)
    while spellings[slot].digest != digest and spellings[slot].digest != 0:
        slot = next_slot(slot, slots)
    return spellings[slot]


class Listing(NamedTuple):
    """Words, and the table that their beginnings go into."""

    spellings: Annotated[Pointer, SPELLING]
    slots: int
    words: int
    salt: int  # added to each digest
    text: Bytes
    word_starts: Int64s
    ids: Int32s
    unigrams: Float32s


@Kernel
def list_words(job: Listing, task: int, worker: int) -> None:
    """Enters every beginning of each word. A word that is UNLISTED is passed over."""
    for word in range(job.words):
        if job.ids[word] == UNLISTED:
            continue
        digest = SEED
        end = job.word_starts[word + 1]
        for index in range(job.word_starts[word], end):
            digest = mixed(digest, job.text[index])
            entry = _spelling_slot(job.spellings, job.slots, digest + job.salt)
            if entry.digest == 0:
                entry.digest = digest + job.salt
                entry.outlook = -math.inf
                entry.word = UNFINISHED
            entry.outlook = max(entry.outlook, job.unigrams[word])
            if index + 1 == end:
                entry.word = job.ids[word]


@inline
def _score_symbol(language: Language, text: Record, symbol: int) -> None:
    """Moves the language model on by a word or a token, and adds its score."""
    settings = language.settings[0]
    score, text.lm_state, text.lm_high = follow(language.model, text.lm_state, text.lm_high, symbol)
    text.lm_score += _LN_10 * score + (settings.unknown_shift if symbol == settings.unknown else 0)


@noinline
def _follow_hotwords(states: Any, edges: Any, text: Record, symbol: int) -> None:
    """Moves the hotwords' automaton on by a symbol, adds any bonus, and keeps count of what is owed."""
    state = following(states, edges, text.hot_state, symbol)
    if state == text.hot_state and states[state].at_gap and not text.is_borrowed:
        return
    text.hot_state = state
    text.bonus += states[state].earned
    text.matches += states[state].earned > 0
    if symbol == GAP:
        if text.owed > 0 or (text.is_borrowed and text.owed == 0):
            text.owed += 1
        text.is_borrowed = False
    if text.owed > states[state].words:
        text.owed = _UNPAID
    elif 0 < text.owed <= states[state].matched_words:
        text.owed = 0


@inline
def _word_may_end(settings: Record, text: Record) -> bool:
    return not (settings.closed and text.word == UNFINISHED)


@inline
def is_whole(settings: Record, text: Record) -> bool:
    """Says whether the text is sure to satisfy the lexicon if it ends now."""
    return _word_may_end(settings, text) and not (text.is_borrowed or text.owed)


@inline
def worth_of(settings: Record, text: Record) -> float:
    """Returns what the text adds to a hypothesis's acoustic score while it may still go on."""
    return settings.lm_weight * text.lm_score + text.bonus + text.outlook


@inline
def may_choose(language: Language, token: int, choice: int) -> bool:
    """Says whether a token may go with that choice of a reading, where 0 is none.

    After a whole word of a lexicon with spellings, the separator must end it. With none, any token may.
    """
    return language.settings[0].ends_anywhere or (choice > 0) == (language.parts[token].ends_word > 0)


@inline
def readings_of(language: Language, text: Record) -> int:
    """Returns how many of a lexicon's words have the spelling so far, if it gives spellings."""
    return language.readings[text.word].count if language.settings[0].has_readings and text.word >= 0 else 0


@noinline
def _end_word(language: Language, text: Record, choice: int) -> None:
    """Scores the word under way as a whole one. A `choice` above 0 picks one of the lexicon's readings."""
    settings = language.settings[0]
    word = text.word
    if choice:
        reading = language.readings[word + choice - 1]
        word = reading.word
        if language.hot_lists:
            _follow_hotwords(language.hot_states, language.hot_edges, text, reading.symbol)
    if settings.unit == WORD_MODEL:
        is_unknown = word in (UNFINISHED, UNLISTED)
        before = text.lm_score
        _score_symbol(language, text, word if word >= 0 else settings.unknown)
        if is_unknown:
            spelling = settings.spelling_cost * (text.letters + 1)
            text.lm_score = (before if text.after_unknown else text.lm_score) - spelling
        text.after_unknown = is_unknown and settings.spelling_cost > 0
    if language.hot_lists:
        _follow_hotwords(language.hot_states, language.hot_edges, text, GAP)
    text.word = BETWEEN_WORDS
    text.spelling = SEED
    text.letters = 0


@inline
def _spell(language: Language, text: Record, part: int) -> float:
    """Adds a part's letters to the word, and returns its expected log probability."""
    settings = language.settings[0]
    best = -math.inf
    if text.word != UNLISTED:
        for index in range(language.parts[part].letters, language.parts[part + 1].letters):
            text.spelling = mixed(text.spelling, language.part_letters[index])
        entry = _spelling_slot(language.spellings, settings.spelling_slots, text.spelling)
        if entry.digest:
            text.word = entry.word
            best = _LN_10 * entry.outlook
        else:
            text.word = UNLISTED
        if language.hot_spelling_slots:
            hot = _spelling_slot(language.hot_spellings, language.hot_spelling_slots, text.spelling + text.hot_list + 1)
            text.is_borrowed = hot.digest != 0 and text.word in (UNLISTED, UNFINISHED)
            if hot.digest:
                text.word = hot.word if text.is_borrowed else text.word
                best = max(best, _LN_10 * hot.outlook)
        text.spelling = SEED if text.word == UNLISTED else text.spelling
    if settings.unit != WORD_MODEL:
        return 0.0
    text.letters += language.parts[part].characters
    if text.word == UNLISTED:  # its letters' cost is now certain, and prefixes can merge whatever their number
        text.lm_score = text.lm_score - settings.spelling_cost * text.letters
        text.letters = 0
    unknown_outlook = 0.0 if text.after_unknown else settings.unknown_outlook
    as_unknown = unknown_outlook - settings.spelling_cost * (text.letters + 1)
    return best if settings.closed else max(best, as_unknown)


@inline
def add_token(language: Language, text: Record, token: int, choice: int) -> bool:
    """Adds a token, and returns False if the lexicon has no word that goes on so.

    A `choice` first ends the word, as that reading.
    """
    settings = language.settings[0]
    for number in range(language.first_parts[token], language.first_parts[token + 1]):
        part = language.parts[number]
        next_part = language.parts[number + 1]
        if not (part.ends_word or part.characters):
            continue
        if (part.ends_word or choice) and text.word != BETWEEN_WORDS:
            if not _word_may_end(settings, text):
                return False
            _end_word(language, text, choice)
        text.outlook = 0.0
        if part.characters:
            if text.word == BETWEEN_WORDS:
                if settings.space >= 0 and text.started:
                    _score_symbol(language, text, settings.space)
                text.bonus = text.bonus + settings.word_bonus
                text.word = LISTED
                text.started = True
            if settings.spelling_slots:
                expected = _spell(language, text, number)
                if settings.closed and text.word == UNLISTED:
                    return False
                text.outlook = settings.lm_weight * expected
        for index in range(part.symbols, next_part.symbols):  # only a model of tokens has any
            _score_symbol(language, text, language.part_symbols[index])
        if language.hot_lists:
            hot_symbols = language.part_folded_symbols if text.folds_case else language.part_hot_symbols
            for index in range(part.hot_symbols, next_part.hot_symbols):
                _follow_hotwords(language.hot_states, language.hot_edges, text, hot_symbols[index])
    return text.owed != _UNPAID


@inline
def _end_text(language: Language, text: Record, choice: int) -> tuple[int, int]:
    """Settles the last word and the end of the sentence. Returns the model's state between the two."""
    settings = language.settings[0]
    if text.word != BETWEEN_WORDS:
        _end_word(language, text, choice)
    state = text.lm_state, text.lm_high
    if settings.end >= 0:
        _score_symbol(language, text, settings.end)
    return state


@inline
def finish_text(language: Language, hypothesis: Any, spare: Any, must_match: bool, final: Record) -> None:
    """Writes all of a FINAL but its entry, with the last word's best reading. Both pointers are to hypotheses.

    With `must_match` the text counts only if its end completes a hotword.
    """
    settings = language.settings[0]
    original = hypothesis[0]
    text = spare[0].text
    final.score = -math.inf
    final.acoustic = original.acoustic
    choices = readings_of(language, original.text)
    first_choice = 1 if choices else 0  # a word that has readings must end as one of them
    for choice in range(first_choice, choices + 1):
        spare[0] = original
        lm_state, lm_high = _end_text(language, text, choice)
        score = original.acoustic + settings.lm_weight * text.lm_score + text.bonus
        is_allowed = _word_may_end(settings, original.text) and text.owed == 0
        has_matched = text.matches > original.text.matches
        if is_allowed and (has_matched or not must_match) and score > final.score:
            final.score = score
            final.lm_score = text.lm_score
            final.choice = choice
            final.lm_state = lm_state
            final.lm_high = lm_high


@inline
def future_of(text: Record) -> int:
    """Returns a digest that is equal for texts to which the model and the lexicon add the same, however they go on."""
    digest = mixed(mixed(text.spelling, text.lm_state), text.lm_high)
    if text.owed or text.is_borrowed:  # whether it may go on then depends on the hotword under way
        digest = mixed(mixed(digest, text.hot_state), text.owed)
    return mixed(digest, 4 * text.word + 2 * text.after_unknown + text.started)
