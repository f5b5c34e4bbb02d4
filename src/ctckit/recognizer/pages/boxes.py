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
    text: str
    start: int
    end: int
    confidence: float


def box_of(points: np.ndarray) -> Box:
    left, top = np.floor(points.min(0)).tolist()
    right, bottom = np.ceil(points.max(0)).tolist()
    return int(left), int(top), int(right), int(bottom)


def corners(box: Box) -> np.ndarray:
    return np.array(box)[[[0, 1], [2, 1], [2, 3], [0, 3]]]


def words(tokens: Sequence[Token], frames: int, kind: LineImages, cut: Cut, size: tuple[int, int]) -> list[Boxed]:
    """Returns a line's words with their boxes, in reading order.

    A model marks a character at one place; its box reaches halfway to its neighbours' marks.
    """
    letters = [
        (letter, token, (at + 0.5) / len(token.text)) for token in tokens for at, letter in enumerate(token.text)
    ]
    marks = np.array([token.start + share * (token.end - token.start) for _, token, share in letters])
    gaps = np.diff([-np.inf, *marks, np.inf]).clip(max=2 * _REACH * kind.height / kind.frame_columns) / 2
    edges = np.concatenate([marks - gaps[:-1], marks + gaps[1:]])
    columns = (frames - edges if kind.direction == "rtl" else edges) * kind.frame_columns - kind.margin_columns
    along = (columns / (cut.image.width * kind.height / cut.image.height)).clip(0, 1)
    points = np.concatenate([cut.frame.points(along, side) for side in (0, 1)]).clip(0, size).reshape(4, -1, 2)
    scan = "".join(letter for letter, *_ in letters)
    order = direction.places(direction.as_read(scan, kind.direction), scan)
    found = []
    for is_space, group in itertools.groupby(order, lambda at: scan[at].isspace()):
        if not is_space:
            own = list(group)
            characters = [Boxed(scan[at], box_of(points[:, at]), letters[at][1].confidence) for at in own]
            text = normalize_text("".join(scan[at] for at in own))
            box = box_of(points[:, own].reshape(-1, 2))
            shares = along.reshape(2, -1)[:, own]
            ends = np.array([shares.min(), shares.max()])
            frame = Frame(cut.frame.points(ends, 0), cut.frame.points(ends, 1))
            found.append(Boxed(text, box, fmean(letters[at][1].confidence for at in own), characters, frame))
    return found
