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
    lengthened.reverse()

    # A word with no frames must not lie inside the one before it, which may now be longer.
    reached = 0
    placed = []
    for word in lengthened:
        if word.end == word.start and word.start < reached:
            word = dataclasses.replace(word, start=reached, end=reached)
        placed.append(word)
        reached = word.end
    return placed
