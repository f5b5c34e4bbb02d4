"""Lengthens the words of a CTC model that writes pieces of words.

Such a model marks a piece in one frame, though its sound lasts for several.
"""

import dataclasses
from collections.abc import Sequence

from ctckit.text.results import Word

TAIL_SECONDS = 0.16  # for which a word sounds on after its last piece's frame, unless the next word begins


def covering(words: Sequence[Word], frames: int, frame_seconds: float) -> list[Word]:
    """Returns the words with later ends. `frames` is the recording's length."""
    tail = round(TAIL_SECONDS / frame_seconds)
    limit = frames
    lengthened = []
    for word in reversed(words):
        if word.end > word.start:
            word = dataclasses.replace(word, end=max(word.end, min(word.end + tail, limit)))
            limit = word.start
        lengthened.append(word)
    reached = 0
    found = []
    for word in reversed(lengthened):
        is_silent = word.end == word.start
        found.append(
            dataclasses.replace(word, start=reached, end=reached) if is_silent and word.start < reached else word
        )
        reached = found[-1].end
    return found
