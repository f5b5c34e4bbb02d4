"""From what a page's layout says of a line to a band that holds the line, the right way up."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LEAST_TURN = 5  # degrees. Less is measured from the ink, since tools disagree about a skew's sign.
_STEEP = 0.5  # the cosine below which a baseline does not run to the left or the right
_OFF_MIDDLE = 0.1  # of a band's height: a baseline that far from the middle is at its foot or its top
_USUAL_SHARE = 0.8  # of a page's lines, which must agree to show how its baselines are drawn
_TALL = 4  # times its width, for a line with no baseline to be taken as vertical


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """Returns the length of each vector, whose x and y are on the last axis."""
    return np.hypot(vectors[..., 0], vectors[..., 1])


class Outline(NamedTuple):
    """What a page's layout says of a line: `(N, 2)` points, of which one set may be empty."""

    baseline: np.ndarray
    polygon: np.ndarray
    turn: float = 0  # degrees by which its writing is turned anticlockwise

    @property
    def points(self) -> np.ndarray:
        return np.concatenate([self.baseline, self.polygon])

    @property
    def has_baseline(self) -> bool:
        return bool(_lengths(np.diff(self.baseline, axis=0)).sum() >= 1)


class Frame(NamedTuple):
    """A band in an image, as evenly spaced `(N, 2)` points along its two edges."""

    top: np.ndarray
    bottom: np.ndarray

    @classmethod
    def of_box(cls, left: float, top: float, right: float, bottom: float) -> "Frame":
        top_edge = np.array([[left, top], [right, top]], float)
        bottom_edge = np.array([[left, bottom], [right, bottom]], float)
        return cls(top_edge, bottom_edge)

    @property
    def size(self) -> tuple[float, float]:
        """Returns its length along the middle, and its mean height."""
        steps = np.diff(self.top + self.bottom, axis=0) / 2
        return float(_lengths(steps).sum()), float(_lengths(self.top - self.bottom).mean())

    def points(self, along: np.ndarray, down: np.ndarray | float) -> np.ndarray:
        """Returns the points so far along and down the band. Both are shares, from 0 to 1 inside the band."""
        place = along * (len(self.top) - 1)
        first = place.astype(int).clip(0, len(self.top) - 2)
        share = (place - first)[:, None]
        top = self.top[first] + share * (self.top[first + 1] - self.top[first])
        bottom = self.bottom[first] + share * (self.bottom[first + 1] - self.bottom[first])
        return top + np.reshape(down, (-1, 1)) * (bottom - top)

    def between(self, start: float, end: float) -> "Frame":
        """Returns the straight band from one share of its length to another."""
        ends = np.array([start, end])
        return Frame(self.points(ends, down=0), self.points(ends, down=1))

    def turned_over(self) -> "Frame":
        return Frame(self.bottom[::-1], self.top[::-1])


class Guide(NamedTuple):
    """A band that holds a whole line. It is doubtful where the layout leaves open which way is up."""

    frame: Frame
    is_doubtful: bool


class _Drawn(NamedTuple):
    """How a baseline was drawn."""

    is_steep: bool
    is_forward: bool  # from the left of upright writing
    side: int  # 1 at the foot and -1 at the top, if it runs forward through its writing; 0 in the middle

    @property
    def upright_side(self) -> int:
        return self.side if self.is_forward else -self.side


def guides(outlines: Sequence[Outline], usual_height: float) -> list[Guide]:
    """Returns a band for each line.

    Writing is upright, or as its `turn` says, from whichever end and at whatever height its baseline was drawn.

    But a line is upside down where its baseline departs from the page's custom in both its end and its height.
    """
    drawings = [_how_drawn(outline, usual_height) if outline.has_baseline else None for outline in outlines]
    custom = _custom([drawn for drawn in drawings if drawn and not drawn.is_steep])
    found = []
    for outline, drawn in zip(outlines, drawings, strict=True):
        if drawn is None:
            found.append(_boxed(outline, usual_height))
            continue
        keeps_order = drawn.is_forward or drawn.is_steep
        is_doubtful = drawn.is_steep or drawn.upright_side == -1  # at the top, or the foot of what is upside down
        if custom and drawn.side and (drawn.is_steep or drawn.is_forward != custom.is_forward):
            keeps_order = drawn.side == custom.upright_side
            is_doubtful |= keeps_order != drawn.is_forward
        baseline = outline.baseline if keeps_order else outline.baseline[::-1]
        frame, _ = _band_along(baseline, outline.polygon, usual_height)
        found.append(Guide(frame, is_doubtful))
    return found


def _custom(level: list[_Drawn]) -> _Drawn | None:
    """Returns the way in which nearly all of a page's baselines were drawn, if that shows which side is up."""
    usual = max(set(level), key=level.count, default=None)
    return usual if usual and usual.side and level.count(usual) >= _USUAL_SHARE * len(level) else None


def _axes(turn: float) -> np.ndarray:
    """Returns the directions along and down writing that is turned by so many degrees."""
    cosine = math.cos(math.radians(turn))
    sine = math.sin(math.radians(turn))
    return np.array([[cosine, -sine], [sine, cosine]]).round(12)


def _how_drawn(outline: Outline, usual_height: float) -> _Drawn:
    along, down = _axes(outline.turn) @ (outline.baseline[-1] - outline.baseline[0])
    side = 0
    if len(outline.polygon) > 2:
        _, depth = _band_along(outline.baseline, outline.polygon, usual_height)
        if abs(depth - 0.5) > _OFF_MIDDLE:
            side = 1 if depth > 0.5 else -1
    is_steep = bool(abs(along) < _STEEP * math.hypot(along, down))
    return _Drawn(is_steep, is_forward=bool(along >= 0), side=side)


def _boxed(outline: Outline, usual_height: float) -> Guide:
    """Returns the box around a polygon. A tall one is taken to run downwards, as Chinese does."""
    turn = math.remainder(outline.turn, 360)
    if abs(turn) <= _LEAST_TURN:
        turn = 0
    width, height = np.ptp(outline.polygon, axis=0)
    is_vertical = bool(not turn and height > _TALL * max(width, usual_height))
    axes = _axes(-90 if is_vertical else turn)
    points = outline.polygon @ axes.T
    left, top = points.min(0)
    right, bottom = points.max(0)
    box = Frame.of_box(left, top, max(right, left + 1), max(bottom, top + 1))
    return Guide(Frame(box.top @ axes, box.bottom @ axes), is_vertical)


def _band_along(baseline: np.ndarray, polygon: np.ndarray, usual_height: float) -> tuple[Frame, float]:
    """Returns the band that follows a baseline, and how far down in it the baseline lies, from 0 to 1."""
    distances = np.append(0, _lengths(np.diff(baseline, axis=0)).cumsum())
    count = min(int(distances[-1] / usual_height), 60) + 2
    places = np.linspace(0, distances[-1], count)
    spine = np.stack([np.interp(places, distances, coordinates) for coordinates in baseline.T], 1)
    tangents = np.gradient(spine, axis=0) + 1e-9
    tangents /= _lengths(tangents)[:, None]
    downs = tangents[:, ::-1] * (-1, 1)
    above = usual_height
    below = usual_height / 2
    if len(polygon) > 2:
        nearest = _lengths(polygon[:, None] - spine).argmin(1)  # the spine's point for each of the polygon's
        depths = ((polygon - spine[nearest]) * downs[nearest]).sum(1)
        above = max(-depths.min(), 1)
        below = max(depths.max(), 1)
    spine += np.linspace(-1, 1, count)[:, None] * tangents * (above + below) / 8  # a little past both ends
    return Frame(spine - above * downs, spine + below * downs), above / (above + below)
