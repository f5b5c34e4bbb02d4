"""Brings what earlier releases pickled up to today's records and tables."""

from typing import Any

import numpy as np

from ctckit.beam import records
from ctckit.beam.hotwords import HOTWORD_WEIGHT
from ctckit.beam.language import Favoured, Language
from ctckit.beam.scoring import Scoring


def converted(old: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Copies records field by field. New ones are 0."""
    new = np.zeros(old.shape, dtype)
    for name in set(dtype.names or ()) & set(old.dtype.names or ()):
        new[name] = converted(old[name], dtype[name]) if dtype[name].names else old[name]
    return new


def decoder_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns today's attributes for a pickled BeamDecoder's."""
    if "_scoring" in state:
        return state
    scoring = Scoring.__new__(Scoring)
    for name in ("vocabulary", "lm", "language", "settings", "first_lm_state", "word_bonus"):
        setattr(scoring, name, state[f"_{name}"])
    scoring.phrases = state.get("_phrases")
    scoring.allowed = state.get("_allowed")
    scoring.hotword_weight = state.get("_hotword_weight", HOTWORD_WEIGHT)
    scoring.favoured = _favoured(state.get("_favoured"), scoring.language)
    return {"_scoring": scoring.changed(), "_plan": None}


def searches_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns today's attributes for those of a pickled stream's Searches."""
    if "finals" in state:
        return state
    plan = state["plan"]
    beams = converted(state["beams"], records.PREFIX)
    if "favoured" not in state:  # from the first release
        beams["label"], beams["text"]["lm_high"] = beams["token"], state["beams"]["text"]["lm_state"] >> 31
        beams = np.tile(beams, 2)
    return state | {
        "favoured": _favoured(state.get("favoured"), plan.language),
        "searches": converted(state["searches"], records.SEARCH),
        "beams": beams,
        "finals": np.zeros((1, plan.pool_size), records.FINAL),
        "_first": 0,
        "_pasts": [],
    }


def _favoured(old: Favoured | None, language: Language) -> Favoured:
    """The first release kept the hotwords in the language. No release counted a state's words, so any number fits."""
    old = old or Favoured(*vars(language)["released_hotwords"])
    states = converted(old.hot_states, records.HOT_STATE)
    states["words"] = states["matched_words"] = np.iinfo(np.int32).max
    return old._replace(hot_states=states)
