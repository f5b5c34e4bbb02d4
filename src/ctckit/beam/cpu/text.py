"""What one more token does to a prefix's text: its language model score, its lexicon check and its hotwords.

With a word model, a word's probability is known only at its end. Until then the best unigram that it could still
become stands in for it. A word that the model lacks costs <unk>, and `spelling_cost` for each character and for its
end. Unknown words in a row pay for <unk> once, so that running them together gains next to nothing.
"""

import math
from typing import Annotated, Any, NamedTuple

from ctckit.beam.records import (
    BETWEEN_WORDS,
    HOT_EDGE,
    HOT_STATE,
    LISTED,
    SETTINGS,
    SPELLING,
    TOKEN,
    UNFINISHED,
    UNLISTED,
    WORD_MODEL,
)
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.hashing import SEED, home_slot, mixed, next_slot
from ctckit.runtime.cpu.kernel import Bytes, Float32s, Int32s, Int64s, Kernel, inline, noinline
from ctckit.runtime.cpu.records import Record
from ctckit.text.ngram.query import Model, advance

_LN_10 = math.log(10)
GAP = ord(" ")


class Language(NamedTuple):
    model: Model
    settings: Annotated[Pointer, SETTINGS]
    tokens: Annotated[Pointer, TOKEN]
    token_letters: Bytes
    token_symbols: Int32s
    token_hot_symbols: Int32s
    spellings: Annotated[Pointer, SPELLING]
    hot_states: Annotated[Pointer, HOT_STATE]
    hot_edges: Annotated[Pointer, HOT_EDGE]


@inline
def _spelling_slot(spellings: Any, slots: int, digest: int) -> Record:
    """The entry for a digest, or the free one where it belongs. The table is never full."""
    slot = home_slot(digest, slots)
    while spellings[slot].digest != digest and spellings[slot].digest != 0:
        slot = next_slot(slot, slots)
    return spellings[slot]


class Listing(NamedTuple):
    spellings: Annotated[Pointer, SPELLING]
    slots: int
    words: int
    text: Bytes
    word_starts: Int64s
    ids: Int32s
    unigrams: Float32s


@Kernel
def list_words(job: Listing, task: int, worker: int) -> None:
    """Enters every beginning of each word. A word that is UNLISTED is passed over."""
    for word in range(job.words):
        digest, end = SEED, job.word_starts[word + 1]
        for index in range(end if job.ids[word] == UNLISTED else job.word_starts[word], end):
            digest = mixed(digest, job.text[index])
            entry = _spelling_slot(job.spellings, job.slots, digest)
            if entry.digest == 0:
                entry.digest, entry.outlook, entry.word = digest, -math.inf, UNFINISHED
            entry.outlook = max(entry.outlook, job.unigrams[word])
            if index + 1 == end:
                entry.word = job.ids[word]


@inline
def _score_symbol(language: Language, text: Record, symbol: int) -> None:
    score, text.lm_state = advance(language.model, text.lm_state, symbol)
    text.lm_score += _LN_10 * score + (
        language.settings[0].unknown_shift if symbol == language.settings[0].unknown else 0
    )


@inline
def _follow_hotwords(language: Language, text: Record, symbol: int) -> None:
    state = text.hot_state
    if symbol == GAP and language.hot_states[state].at_gap:
        return
    while True:
        low = language.hot_states[state].first_edge
        high = end = low + language.hot_states[state].edges
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if language.hot_edges[middle].symbol < symbol else (low, middle)
        if low < end and language.hot_edges[low].symbol == symbol:
            state = language.hot_edges[low].target
            break
        if state == 0:
            break
        state = language.hot_states[state].fallback
    text.hot_state = state
    text.bonus += language.hot_states[state].earned


@inline
def may_end(settings: Record, text: Record) -> bool:
    return not (settings.closed and text.word == UNFINISHED)


@noinline
def _end_word(language: Language, text: Record) -> None:
    settings = language.settings[0]
    if settings.unit == WORD_MODEL:
        is_unknown, before = text.word == UNFINISHED or text.word == UNLISTED, text.lm_score
        _score_symbol(language, text, text.word if text.word >= 0 else settings.unknown)
        if is_unknown:
            text.lm_score = (before if text.after_unknown else text.lm_score) - settings.spelling_cost * (
                text.letters + 1
            )
        text.after_unknown = is_unknown and settings.spelling_cost > 0
    if settings.first_hot_state:
        _follow_hotwords(language, text, GAP)
    text.word, text.spelling, text.letters = BETWEEN_WORDS, SEED, 0


@inline
def _spell(language: Language, text: Record, token: int) -> float:
    """Adds a token's letters to the word, and returns its expected log probability."""
    settings, best = language.settings[0], -math.inf
    if text.word != UNLISTED:
        for index in range(language.tokens[token].letters, language.tokens[token + 1].letters):
            text.spelling = mixed(text.spelling, language.token_letters[index])
        entry = _spelling_slot(language.spellings, settings.spelling_slots, text.spelling)
        if entry.digest != 0:
            text.word, best = entry.word, _LN_10 * entry.outlook
        else:
            text.word, text.spelling = UNLISTED, SEED
    if settings.unit != WORD_MODEL:
        return 0.0
    text.letters += language.tokens[token].characters
    if text.word == UNLISTED:  # its letters' cost is now certain, and prefixes can merge whatever their number
        text.lm_score, text.letters = text.lm_score - settings.spelling_cost * text.letters, 0
    as_unknown = (0.0 if text.after_unknown else settings.unknown_outlook) - settings.spelling_cost * (text.letters + 1)
    return best if settings.closed else max(best, as_unknown)


@inline
def add_token(language: Language, text: Record, token: int) -> bool:
    """False if the lexicon has no word that goes on so."""
    settings, own, following = language.settings[0], language.tokens[token], language.tokens[token + 1]
    if not (own.ends_word or own.characters):
        return True
    if own.ends_word and text.word != BETWEEN_WORDS:
        if not may_end(settings, text):
            return False
        _end_word(language, text)
    expected = 0.0
    if own.characters:
        if text.word == BETWEEN_WORDS:
            if settings.space >= 0 and text.started:
                _score_symbol(language, text, settings.space)
            text.bonus, text.word, text.started = text.bonus + settings.word_bonus, LISTED, True
        if settings.spelling_slots:
            expected = _spell(language, text, token)
            if settings.closed and text.word == UNLISTED:
                return False
    for index in range(own.symbols, following.symbols):  # only a model of tokens has any
        _score_symbol(language, text, language.token_symbols[index])
    for index in range(own.hot_symbols, following.hot_symbols):
        _follow_hotwords(language, text, language.token_hot_symbols[index])
    text.outlook = settings.lm_weight * expected + language.hot_states[text.hot_state].credit
    return True


@inline
def end_text(language: Language, text: Record) -> int:
    """Settles the last word and the end of the sentence. Returns the model's state between the two."""
    settings = language.settings[0]
    if text.word != BETWEEN_WORDS:
        _end_word(language, text)
    state = text.lm_state
    if settings.end >= 0:
        _score_symbol(language, text, settings.end)
    return state


@inline
def future_of(text: Record) -> int:
    """A digest that is equal for texts to which every continuation adds the same."""
    digest = mixed(mixed(text.spelling, text.lm_state), text.hot_state)
    return mixed(digest, 4 * text.word + 2 * text.after_unknown + text.started)
