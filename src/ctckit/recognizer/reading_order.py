"""Lets a beam search meet a line's letters in the order in which they are read.

A model scans a line in its main direction, so it meets a number inside Hebrew backwards, while a language model, a
lexicon and hotwords know it as it is typed. CTC has no direction of its own. So the frames of such stretches, as a
greedy decoding finds them, are turned round before the search, and its tokens are put back afterwards.
"""

import dataclasses
import unicodedata

import numpy as np
import torch
from torch import Tensor

from ctckit.beam import BeamDecoder
from ctckit.beam.batches import Found
from ctckit.greedy import greedy_decode
from ctckit.text import direction
from ctckit.text.pieces import GAP
from ctckit.text.results import Hypothesis, TokenTimes
from ctckit.text.vocabulary import Vocabulary

_FIRST_OF_KIND = {"L": "a", "R": "\u05d0", "AL": "\u0627", "EN": "0", "AN": "\u0660"}  # nine more follow each


def frame_order(logits: Tensor, frames: Tensor | None, vocabulary: Vocabulary, way: str | None) -> np.ndarray | None:
    """Returns, for each place in `(T, B, C)` logits, the frame that is read there. None means that nothing moves."""
    if way is None:
        return None
    unmoved = np.arange(len(logits))[:, None]
    order = unmoved.repeat(logits.shape[1], 1)
    tokens = greedy_decode(logits, frames, blank=vocabulary.blank)
    lines = zip(*map(tokens.unpadded, (tokens.ids, tokens.starts, tokens.ends)), strict=True)
    lengths = [len(logits)] * logits.shape[1] if frames is None else frames.tolist()
    for line, (ids, starts, ends) in enumerate(lines):
        scan = "".join(_stand_in(vocabulary._texts[label], place) for place, label in enumerate(ids))
        if direction.scanned(scan, way) != scan:
            places = direction.places(direction.as_read(scan, way), scan)
            bounds = [0, *[(end + start) // 2 for end, start in zip(ends, starts[1:], strict=False)], lengths[line]]
            order[: lengths[line], line] = _frames_of(places, bounds)
    return None if (order == unmoved).all() else order


def reordered(logits: Tensor, order: np.ndarray | None) -> Tensor:
    if order is None:
        return logits
    return logits.take_along_dim(torch.as_tensor(order, device=logits.device)[:, :, None], 0)


def search(
    decoder: BeamDecoder, logits: Tensor, frames: Tensor | None, nbest: int, way: str | None
) -> list[list[Hypothesis]]:
    """Returns each line's best texts as they are scanned."""
    order = frame_order(logits, frames, decoder.vocabulary, way)
    if order is None:
        return decoder.decode(logits, frames, nbest=nbest)
    results = decoder._found(reordered(logits, order), frames, False, nbest, None)[0]
    return [[_as_scanned(decoder, found, order[:, line], way) for found in own] for line, own in enumerate(results)]


def _stand_in(text: str, place: int) -> str:
    """Returns a letter that runs the token's way. Neighbours differ, so that "11" too shows which way it is read."""
    letter = text.replace(GAP, " ")[-1:] or "\u200b"
    first = _FIRST_OF_KIND.get(unicodedata.bidirectional(letter))
    return letter if first is None else chr(ord(first) + place % 10)


def _frames_of(places: list[int], bounds: list[int]) -> list[int]:
    """Lists each token's frames, backwards within a stretch that is read backwards."""
    frames: list[int] = []
    for before, place, after in zip([-2, *places], places, [*places[1:], -2], strict=False):
        own = range(bounds[place], bounds[place + 1])
        frames += reversed(own) if place + 1 == before or place - 1 == after else own
    return frames


def _span(order: np.ndarray, start: int, end: int) -> tuple[int, int]:
    return int(order[start:end].min()), int(order[start:end].max()) + 1


def _as_scanned(decoder: BeamDecoder, found: Found, order: np.ndarray, way: str | None) -> Hypothesis:
    reading = decoder._scoring.timed_reading(found)
    tokens = reading.tokens
    spans = np.array([_span(order, *own) for own in zip(tokens.starts, tokens.ends, strict=True)], int).reshape(-1, 2)
    by_frame = spans[:, 0].argsort(kind="stable")
    tokens = TokenTimes(tokens.ids[by_frame], spans[by_frame, 0], spans[by_frame, 1], tokens.confidences[by_frame])
    words = []
    for word in reading.words or ():
        start, end = _span(order, word.start, word.end)
        words.append(dataclasses.replace(word, text=direction.scanned(word.text, way), start=start, end=end))
    own_words = tuple(sorted(words, key=lambda word: word.start)) or None
    return decoder.vocabulary._hypothesis(reading._replace(tokens=tokens, words=own_words))
