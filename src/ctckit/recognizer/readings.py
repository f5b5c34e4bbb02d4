"""Turns a CTC model's scores into texts in the order in which they are read, and finds where a line's words lie."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from ctckit.align import forced_align
from ctckit.beam import BeamDecoder
from ctckit.greedy import greedy_decode
from ctckit.loss import ctc_loss
from ctckit.nn.transducer_decoder import TransducerDecoder
from ctckit.recognizer import reading_order
from ctckit.recognizer.features.inputs import LineImages
from ctckit.recognizer.features.line_normalization import Cut
from ctckit.recognizer.models.model import AnyModel, Batch
from ctckit.recognizer.pages import boxes
from ctckit.sequence import sequence_reverse
from ctckit.text import direction
from ctckit.text.pieces import GAP
from ctckit.text.results import Hypothesis, Tokens
from ctckit.text.unicode import normalize_text

_SURENESS_POWER = 8  # of a token's confidence, so that a guess counts for next to nothing
Decoder = BeamDecoder | TransducerDecoder


def scores_in_scan_order(model: AnyModel, rows: Sequence[np.ndarray]) -> Iterator[Batch]:
    """Yields batches whose frames run in the line's main direction."""
    for indices, logits, frames in model.batches(rows):
        if model.input.direction == "rtl":
            logits = sequence_reverse(logits, frames)
        yield Batch(indices, logits, frames)


def read_boxed(
    model: AnyModel, cuts: Sequence[Cut], sizes: Sequence[tuple[int, int]], decoder: Decoder | None, nbest: int
) -> list[tuple[list[Hypothesis], list[boxes.Boxed]]]:
    """Reads lines, and finds where the best reading's words lie in images of those sizes."""
    kind = model.input
    assert isinstance(kind, LineImages)
    texts = [text.replace(GAP, " ") for text in model.vocabulary._texts]
    results = {}
    for indices, logits, frames in scores_in_scan_order(model, [kind.features(cut) for cut in cuts]):
        readings = _decode_as_scanned(model, logits, frames, decoder, nbest)
        best_ids = [list(hypotheses[0].ids) for hypotheses in readings]
        alignment = forced_align(logits, best_ids, frames, blank=model.vocabulary.blank)
        lines = zip(indices, readings, _written_tokens(alignment.tokens, texts), frames.tolist(), strict=True)
        for index, hypotheses, tokens, frame_count in lines:
            as_read = [_as_read(model, hypothesis) for hypothesis in hypotheses]
            words = boxes.words(tokens, frame_count, kind, cuts[index], sizes[index])
            results[index] = as_read, words
    return [results[index] for index in range(len(cuts))]


def sureness(model: AnyModel, cuts: Sequence[Cut]) -> np.ndarray:
    """Returns how much of each line the model reads with confidence, in tokens. It shows which way up a line is."""
    rows = [model.input.features(cut) for cut in cuts]
    sure_tokens = np.zeros(len(cuts))
    for indices, logits, frames in model.batches(rows):
        tokens = greedy_decode(logits, frames, blank=model.vocabulary.blank, confidence=True)
        for index, confidences in zip(indices, tokens.unpadded(tokens.confidences), strict=True):
            sure_tokens[index] = (np.array(confidences) ** _SURENESS_POWER).sum()
    return sure_tokens


def _as_read(model: AnyModel, scanned: Hypothesis) -> Hypothesis:
    """Puts a hypothesis's letters from the order in which they are scanned into that in which they are read."""
    way = model.input.direction
    if direction.scanned(scanned.text, way) == scanned.text:
        return scanned
    text = direction.as_read(" ".join(word.text for word in scanned.words), way)
    words = tuple(direction.words_as_read(scanned.words, text))
    ids = scanned.ids
    with contextlib.suppress(ValueError):
        ids = tuple(model.vocabulary.encode(text))
    return dataclasses.replace(scanned, text=normalize_text(text), ids=ids, words=words)


def decode(
    model: AnyModel, logits: Tensor, frames: Tensor | None, decoder: Decoder | None, nbest: int
) -> list[list[Hypothesis]]:
    """Returns each line's best texts as they are read."""
    readings = _decode_as_scanned(model, logits, frames, decoder, nbest)
    return [[_as_read(model, hypothesis) for hypothesis in hypotheses] for hypotheses in readings]


def _decode_as_scanned(
    model: AnyModel, logits: Tensor, frames: Tensor | None, decoder: Decoder | None, nbest: int
) -> list[list[Hypothesis]]:
    """Returns each line's best texts as they are scanned. With no decoder, that is the greedy one alone."""
    if decoder is not None:
        assert isinstance(decoder, BeamDecoder)
        return reading_order.search(decoder, logits, frames, nbest, model.input.direction)
    blank = model.vocabulary.blank
    tokens = greedy_decode(logits, frames, blank=blank, confidence=True)
    labels = tokens.tolist()
    texts = model.vocabulary.decode(tokens)
    losses = ctc_loss(logits, labels, frames, blank=blank, reduction="none").tolist()
    readings = []
    for text, ids, loss, words in zip(texts, labels, losses, model.vocabulary.words(tokens), strict=True):
        hypothesis = Hypothesis(
            normalize_text(text), tuple(ids), score=-loss, acoustic_score=-loss, lm_score=0.0, words=tuple(words)
        )
        readings.append([hypothesis])
    return readings


def _written_tokens(tokens: Tokens, texts: Sequence[str]) -> Iterator[list[boxes.Token]]:
    """Yields the tokens of each line of a batch, with their text in place of their class."""
    starts = tokens.unpadded(tokens.starts)
    ends = tokens.unpadded(tokens.ends)
    confidences = tokens.unpadded(tokens.confidences)
    for line, ids in enumerate(tokens.tolist()):
        written = [texts[label] for label in ids]
        yield list(map(boxes.Token, written, starts[line], ends[line], confidences[line]))
