"""Brings the `Language` that the first release pickled up to today's tables."""

from typing import Any

import numpy as np

from ctckit.beam import records
from ctckit.beam.hotwords import Symbols


def language_state(old: dict[str, Any], build: Any) -> dict[str, Any]:
    """Its lexicon and hotwords survive only as tables, so those are kept, and the rest is built again."""
    unit = {records.WORD_MODEL: "word", records.TOKEN_MODEL: "token"}.get(old["settings"]["unit"])
    state = vars(build(old["_vocabulary"], old["_lm"], unit, None, adapts=False))
    state["arrays"]["spellings"] = old["arrays"]["spellings"]
    state["settings"] |= {name: old["settings"][name] for name in ("closed", "spelling_slots")}
    states = old["arrays"]["hot_states"]
    edges = old["arrays"]["hot_edges"].copy()
    edges["symbol"] = [ord(Symbols(True, False)[code].strip(" ") or " ") for code in edges["symbol"].tolist()]
    edges = edges[np.lexsort((edges["symbol"], np.repeat(np.arange(len(states)), states["edges"])))]
    lists = old["settings"]["first_hot_state"]
    return state | {
        "released_hotwords": (lists, states, edges, old["arrays"]["spellings"][:0], old["greatest_hot_gain"])
    }
