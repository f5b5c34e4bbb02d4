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
    frame_count, line_count = logits.shape[:2]
    unmoved = np.arange(frame_count)[:, None]
    order = unmoved.repeat(line_count, axis=1)
    tokens = greedy_decode(logits, frames, blank=vocabulary.blank)
    starts = tokens.unpadded(tokens.starts)
    ends = tokens.unpadded(tokens.ends)
    lengths = [frame_count] * line_count if frames is None else frames.tolist()
    for line, ids in enumerate(tokens.tolist()):
        scan = "".join(_stand_in(vocabulary._texts[label], place) for place, label in enumerate(ids))
        if direction.scanned(scan, way) == scan:
            continue
        places = direction.places(direction.as_read(scan, way), scan)
        midpoints = [(end + start) // 2 for end, start in zip(ends[line], starts[line][1:], strict=False)]
        order[: lengths[line], line] = _frames_of(places, [0, *midpoints, lengths[line]])
    return None if (order == unmoved).all() else order


def reordered(logits: Tensor, order: np.ndarray | None) -> Tensor:
    """Returns the logits with each line's frames in the order that `frame_order` gave."""
    if order is None:
        return logits
    indices = torch.as_tensor(order, device=logits.device)
    return logits.take_along_dim(indices[:, :, None], dim=0)


def search(
    decoder: BeamDecoder, logits: Tensor, frames: Tensor | None, nbest: int, way: str | None
) -> list[list[Hypothesis]]:
    """Returns each line's best texts as they are scanned."""
    order = frame_order(logits, frames, decoder.vocabulary, way)
    if order is None:
        return decoder.decode(logits, frames, nbest=nbest)
    results, _ = decoder._search(reordered(logits, order), frames, batch_first=False, nbest=nbest, hotwords=None)
    hypotheses = []
    for line, best in enumerate(results):
        hypotheses.append([_as_scanned(decoder, found, order[:, line], way) for found in best])
    return hypotheses


def _stand_in(text: str, place: int) -> str:
    """Returns a letter that runs the token's way. Neighbours differ, so that "11" too shows which way it is read."""
    letter = text.replace(GAP, " ")[-1:] or "\u200b"
    first = _FIRST_OF_KIND.get(unicodedata.bidirectional(letter))
    return letter if first is None else chr(ord(first) + place % 10)


def _frames_of(places: list[int], bounds: list[int]) -> list[int]:
    """Lists each token's frames, backwards within a stretch that is read backwards.

    `places` has the tokens' places in the scan, in reading order. The token at place i owns the frames from
    `bounds[i]` to `bounds[i + 1]`.
    """
    frames: list[int] = []
    for index, place in enumerate(places):
        token_frames = range(bounds[place], bounds[place + 1])
        follows_next = index > 0 and places[index - 1] == place + 1
        leads_previous = index + 1 < len(places) and places[index + 1] == place - 1
        if follows_next or leads_previous:
            frames += reversed(token_frames)
        else:
            frames += token_frames
    return frames


def _span(order: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """Returns where the reordered frames from `start` to `end` begin and end in the scan."""
    frames = order[start:end]
    return int(frames.min()), int(frames.max()) + 1


def _as_scanned(decoder: BeamDecoder, found: Found, order: np.ndarray, way: str | None) -> Hypothesis:
    """Returns a text that was found in reordered frames, with its tokens and words back where they are scanned."""
    reading = decoder._scoring.timed_reading(found)
    tokens = reading.tokens
    spans = [_span(order, start, end) for start, end in zip(tokens.starts, tokens.ends, strict=True)]
    starts, ends = np.array(spans, int).reshape(-1, 2).T
    by_frame = starts.argsort(kind="stable")
    tokens = TokenTimes(tokens.ids[by_frame], starts[by_frame], ends[by_frame], tokens.confidences[by_frame])

    words = []
    for word in reading.words or ():
        start, end = _span(order, word.start, word.end)
        words.append(dataclasses.replace(word, text=direction.scanned(word.text, way), start=start, end=end))
    words.sort(key=lambda word: word.start)
    return decoder.vocabulary._hypothesis(reading._replace(tokens=tokens, words=tuple(words) or None))
