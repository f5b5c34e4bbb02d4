"""Opens the decoders and streams that releases 0.2 and 0.3 pickled, which hold tables and not arguments.

Their `Language` objects arrive with the attributes of that time. Nothing here changes one, so such a decoder can be
pickled again as it came.
"""

import sys
import types
from typing import Any

import numpy as np

from ctckit.beam import matching, records
from ctckit.beam.hotwords import HOTWORD_WEIGHT, Symbols
from ctckit.beam.language import Favoured, Language
from ctckit.beam.scoring import Scoring

State = dict[str, Any]


class _Stored:
    """Stands in for a class that is gone. It keeps the attributes that were pickled, and drops any arguments."""

    def __init__(self, *arguments: object) -> None:
        pass


# Those pickles name these classes of a module that is gone.
_gone = sys.modules["ctckit.beam.search"] = types.ModuleType("ctckit.beam.search")
vars(_gone).update(Plan=_Stored, Setup=_Stored, Searches=_Stored, _Past=_Stored)


def decoder_state(old: State) -> State:
    """Returns today's state for that of a BeamDecoder."""
    tables = {name: value for name, value in old.items() if name not in ("_plan", "_latest")}
    return {"released": tables, "changes": {}}


def scoring_of(old: State) -> Scoring:
    """Returns what a decoder with those attributes ranks its texts by."""
    scoring = Scoring.__new__(Scoring)
    for name in ("vocabulary", "lm", "settings", "first_lm_state", "word_bonus"):
        setattr(scoring, name, old[f"_{name}"])
    scoring.phrases = old.get("_phrases")
    scoring.allowed = old.get("_allowed")
    scoring.hotword_weight = old.get("_hotword_weight", HOTWORD_WEIGHT)
    scoring.changes = {}
    language = dict(vars(old["_language"]))
    if "spelled" in language:
        scoring.language = _second_language(language)
        scoring.favoured = _with_word_counts(old["_favoured"])
    else:
        scoring.language = _first_language(language)
        scoring.favoured = _with_word_counts(_first_hotwords(language))
    return scoring


def stream_state(old: State) -> State:
    """Returns today's state for that of a BeamStream."""
    searches = old["_searches"]
    beams = _converted(searches.beams, records.PREFIX)
    if hasattr(searches, "favoured"):
        favoured = _with_word_counts(searches.favoured)
    else:  # the first release had no side beam, no lexicon of spellings, and one word for the model's state
        favoured = old["_decoder"]._scoring.favoured
        beams["label"] = beams["token"]
        beams["text"]["lm_high"] = searches.beams["text"]["lm_state"] >> 31
        beams = np.tile(beams, 2)
    (entries,) = searches.searches["entries"]
    history = searches.histories[0, :entries]
    arrays = {"searches": _converted(searches.searches, records.SEARCH), "beams": beams, "history": history}
    flags = {"dtype": old["_dtype"], "is_open": old["_is_open"]}
    return {"decoder": old["_decoder"], "hotwords": favoured._asdict(), "arrays": arrays} | flags


def _converted(old: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Copies records field by field. New ones are 0."""
    new = np.zeros(old.shape, dtype)
    for name in set(dtype.names or ()) & set(old.dtype.names or ()):
        new[name] = _converted(old[name], dtype[name]) if dtype[name].names else old[name]
    return new


def _first_language(old: State) -> Language:
    """Builds the first release's language again. Its lexicon survives only as a table, so that is kept."""
    unit = {records.WORD_MODEL: "word", records.TOKEN_MODEL: "token"}.get(old["settings"]["unit"])
    language = Language(old["_vocabulary"], old["_lm"], unit, lexicon=None, adapts=False)
    language.arrays["spellings"] = old["arrays"]["spellings"]
    language.settings |= {name: old["settings"][name] for name in ("closed", "spelling_slots")}
    return language


def _second_language(old: State) -> Language:
    """Returns the second release's language, which knew upper case as its only other case."""
    language = Language.__new__(Language)
    vars(language).update(old)
    if vars(language).pop("_in_upper_case", False):
        language._spelling_case = language._model_case = matching.UPPER
    language._fold_symbols()
    return language


def _first_hotwords(language: State) -> Favoured:
    """Returns the hotwords that the first release kept in its language, with today's symbols on their edges."""
    states = language["arrays"]["hot_states"]
    edges = language["arrays"]["hot_edges"].copy()
    symbols = Symbols(has_gaps=True, has_bytes=False)
    edges["symbol"] = [ord(symbols[code].strip(" ") or " ") for code in edges["symbol"].tolist()]
    owners = np.repeat(np.arange(len(states)), states["edges"])
    return Favoured(
        lists=language["settings"]["first_hot_state"],
        hot_states=states,
        hot_edges=edges[np.lexsort((edges["symbol"], owners))],
        hot_spellings=language["arrays"]["spellings"][:0],
        greatest_gain=language["greatest_hot_gain"],
    )


def _with_word_counts(old: Favoured) -> Favoured:
    """Adds each state's number of words. Neither release counted them, so any number must fit."""
    states = _converted(old.hot_states, records.HOT_STATE)
    states["words"] = states["matched_words"] = np.iinfo(np.int32).max
    return old._replace(hot_states=states)
