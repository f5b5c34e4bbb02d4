"""From the frames of a line's tokens to boxes around its words and characters, in the input's pixels."""

import itertools
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ctckit.recognizer.features.inputs import LineImages
from ctckit.recognizer.features.line_normalization import Cut
from ctckit.recognizer.features.outlines import Frame
from ctckit.text import direction
from ctckit.text.unicode import normalize_text

Box = tuple[int, int, int, int]  # left, top, right, bottom
_REACH = 0.3  # of the line's height: how far a character may extend to each side of where it was read


class Boxed(NamedTuple):
    """A word, or one of its characters."""

    text: str
    box: Box
    confidence: float | None  # None for text that came with the page
    characters: Sequence["Boxed"] = ()
    frame: Frame | None = None  # a word's, which follows the writing's slope


class Token(NamedTuple):
    """What a model read from frame `start` up to frame `end`."""

    text: str
    start: int
    end: int
    confidence: float


def box_of(points: np.ndarray) -> Box:
    left, top = np.floor(points.min(0)).tolist()
    right, bottom = np.ceil(points.max(0)).tolist()
    return int(left), int(top), int(right), int(bottom)


def corners(box: Box) -> np.ndarray:
    """Returns a box's four corners, clockwise from its top left."""
    left, top, right, bottom = box
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def words(tokens: Sequence[Token], frames: int, kind: LineImages, cut: Cut, size: tuple[int, int]) -> list[Boxed]:
    """Returns a line's words with their boxes, in reading order. `size` is that of the image it was cut from."""
    scanned = "".join(token.text for token in tokens)
    confidences = [token.confidence for token in tokens for _ in token.text]
    along = _letter_edges(tokens, frames, kind, cut)
    tops = cut.frame.points(along.ravel(), down=0)
    bottoms = cut.frame.points(along.ravel(), down=1)
    letter_corners = np.concatenate([tops, bottoms]).clip(0, size).reshape(4, -1, 2)  # (corner, letter, x and y)
    reading_order = direction.places(direction.as_read(scanned, kind.direction), scanned)
    found = []
    for is_space, group in itertools.groupby(reading_order, lambda at: scanned[at].isspace()):
        if is_space:
            continue
        letters = list(group)
        characters = [Boxed(scanned[at], box_of(letter_corners[:, at]), confidences[at]) for at in letters]
        text = normalize_text("".join(scanned[at] for at in letters))
        box = box_of(letter_corners[:, letters].reshape(-1, 2))
        confidence = fmean(confidences[at] for at in letters)
        edges = along[:, letters]
        found.append(Boxed(text, box, confidence, characters, cut.frame.between(edges.min(), edges.max())))
    return found


def _letter_edges(tokens: Sequence[Token], frames: int, kind: LineImages, cut: Cut) -> np.ndarray:
    """Returns `(2, letters)`: how far along the cut, from 0 to 1, each letter starts and ends.

    A model marks a character at one place; its box reaches halfway to its neighbours' marks.
    """
    marks = []  # in frames
    for token in tokens:
        for index in range(len(token.text)):
            share = (index + 0.5) / len(token.text)
            marks.append(token.start + share * (token.end - token.start))
    widest = 2 * _REACH * kind.height / kind.frame_columns
    half_gaps = np.diff([-np.inf, *marks, np.inf]).clip(max=widest) / 2
    edges = np.stack([marks - half_gaps[:-1], marks + half_gaps[1:]])
    if kind.direction == "rtl":
        edges = frames - edges
    columns = edges * kind.frame_columns - kind.margin_columns
    scaled_width = cut.image.width * kind.height / cut.image.height
    return (columns / scaled_width).clip(0, 1)
