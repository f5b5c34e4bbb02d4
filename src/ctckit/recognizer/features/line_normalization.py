"""Finds where the writing of a line lies, and cuts it out straight, centred and at a size that follows from its ink.

So margins, skew, the colour of the paper and the tool that found the line make little difference to what a model sees.
All images here are 8-bit grey.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ctckit.recognizer.features import images
from ctckit.recognizer.features.outlines import Frame, Outline, guides

# A frame's height, in mean distances of the ink from its middle; but at most so many times the ink's whole height.
_SPREADS = 8.0
_EXTENTS = 1.4
_STEEPEST = 0.09  # five degrees
_MEASURED_HEIGHT = 32  # pixels of a line that are enough to measure it
_MOST_POINTS = 2500
_WIDEST = 500  # heights
_FAINTEST = 0.35  # of the darkest ink, for what is measured


class Cut(NamedTuple):
    """A straight line, dark on white if this module cut it, and where it came from."""

    image: Image.Image
    frame: Frame
    is_doubtful: bool = False  # it may be upside down

    def turned_over(self) -> "Cut":
        return Cut(self.image.transpose(Image.Transpose.ROTATE_180), self.frame.turned_over())


class _Fit(NamedTuple):
    """In the pixels of a strip. The writing's middle is at `middle + slope * x`."""

    left: float
    right: float
    middle: float
    slope: float
    height: float


class _Measured(NamedTuple):
    """A line of a page, in a piece of the page that begins at `origin`."""

    near: Image.Image
    origin: np.ndarray
    guide: Frame
    fit: _Fit
    is_doubtful: bool


def cut_line(image: Image.Image, height: int) -> Cut:
    image, whole = _dark_on_light(image), Frame.of_box(0, 0, *image.size)
    return _cut(image, whole, _fit(image, None, _STEEPEST), height)


def cut_lines(page: Image.Image, outlines: Sequence[Outline], height: int) -> list[Cut]:
    """Cuts each line out along its baseline, or else within its polygon."""
    found = []
    for outline, (guide, is_doubtful) in zip(outlines, guides(outlines, page.height / 50), strict=True):
        corners = np.concatenate(guide)
        reach = guide.size[1]
        origin, end = (
            (pick(corners, 0) + by).clip(0, page.size).astype(int) for pick, by in ((np.min, -reach), (np.max, reach))
        )
        near = _dark_on_light(page.crop((*origin.tolist(), *np.maximum(end, origin + 1).tolist())))
        guide = Frame(guide.top - origin, guide.bottom - origin)
        mask = None
        if len(outline.polygon) > 2:
            mask = Image.new("L", near.size)
            ImageDraw.Draw(mask).polygon((outline.polygon - origin).ravel().tolist(), 255)
            mask = _straight(mask, guide, 0)
        fit = _fit(_straight(near, guide), mask, 0 if outline.has_baseline else _STEEPEST)
        found.append(_Measured(near, origin, guide, fit, is_doubtful))
    # Most lines of a page are of one size, which all of them together show better than each alone.
    usual = float(np.median([line.fit.height for line in found] or [1]))
    cuts = []
    for near, origin, guide, fit, is_doubtful in found:
        trust = min(0.25 + math.log(fit.height / usual) ** 2, 1)
        image, frame, _ = _cut(near, guide, fit._replace(height=usual * (fit.height / usual) ** trust), height)
        cuts.append(Cut(image, Frame(frame.top + origin, frame.bottom + origin), is_doubtful))
    return cuts


def ink(image: Image.Image) -> np.ndarray:
    """Returns a cut's `(height, width)`, from 0 for the paper and its grain to 1 for the darkest ink."""
    darkness = ~np.asarray(image)
    paper, darkest = _quantiles(darkness, 0.4, 0.997)
    return (darkness.astype(np.float32) - paper) / max(darkest - paper, darkness.max() / 2, 1)


def refuse_page(image: Image.Image) -> None:
    """Raises for what is plainly a page, which would be read as a line of nonsense."""
    may_be_page = image.height >= 150 and image.width < 6 * image.height
    if may_be_page and (min(image.size) >= 1000 or _count_rows(images.eight_bits(image)) >= 5):
        raise ValueError(
            "this looks like a page and not one line; pass --page to ctckit recognize, or its PAGE XML or ALTO file"
        )


def _count_rows(image: Image.Image) -> int:
    """Returns roughly how many lines of writing there are. In narrow strips, slanted ones stay apart."""
    small = _dark_on_light(image.reduce(math.ceil(image.height / 1000)))
    darkness = _darkness(np.asarray(small), 15)
    is_ink = darkness > _FAINTEST * darkness.max()
    counts = []
    for strip in np.array_split(is_ink, math.ceil(4 * small.width / small.height), axis=1):
        profile = strip.sum(1)
        _, heights = np.unique(_bands(profile)[profile > profile.max() / 4], return_counts=True)
        if len(heights) and heights.max() < small.height / 8:  # a single line's letters are taller
            counts.append(int((heights > heights.max() / 3).sum()))
        elif len(heights):
            counts.append(1)
    return int(np.percentile(counts or [0], 75))


def _bands(profile: np.ndarray) -> np.ndarray:
    """Returns for each row, a number that changes at every row with next to no ink."""
    return (profile <= profile.max() / 12).cumsum()


def _fit(strip: Image.Image, mask: Image.Image | None, steepest: float) -> _Fit:
    """Measures the line at a small size, and again at a larger one if it turns out to fill little of the strip."""
    factor = max(strip.height // _MEASURED_HEIGHT, 1)
    fit = _fit_reduced(strip, mask, steepest, factor)
    finer = max(int(fit.height / _MEASURED_HEIGHT), factor // 12, 1)
    return _fit_reduced(strip, mask, steepest, finer) if finer <= factor * 2 / 3 else fit


def _fit_reduced(strip: Image.Image, mask: Image.Image | None, steepest: float, factor: int) -> _Fit:
    darkness = _darkness(np.asarray(strip.reduce(factor)))
    darkness = darkness if mask is None else darkness * (np.asarray(mask.reduce(factor)) > 127)
    (darkest,) = _quantiles(darkness[darkness >= int(darkness.max() * _FAINTEST)], 0.9)
    rows, columns = np.divmod(np.flatnonzero(darkness > max(int(darkest * _FAINTEST), 3)), darkness.shape[1])
    if len(rows) < 4:
        return _Fit(0, strip.width, strip.height / 2, 0, strip.height)
    # A pixel's row is blurred, or rounding would favour no slope at all.
    step = len(rows) // _MOST_POINTS + 1
    x = columns[::step] + 0.5
    y = rows[::step] + (np.arange(0, len(rows), step) // step * 0.618) % 1
    weights = darkness[rows[::step], columns[::step]].clip(max=darkest) - darkest * _FAINTEST / 2
    slope = _slope(x, y, weights, steepest) if steepest else 0.0
    y -= slope * x
    # It starts from the band with most of the ink, so that bits of the neighbouring lines drop out.
    levels = (y - y.min()).astype(int)
    bands = _bands(np.bincount(levels, weights))[levels]
    is_main = bands == np.bincount(bands, weights).argmax()
    # A lesser band that an edge cuts through is a neighbour, however near. Tall letters' tips have less ink there.
    profile = np.bincount(rows, minlength=len(darkness))
    cutting = [edge for edge in (0, len(darkness) - 1) if profile[edge] > profile.max() / 7]
    may_join = is_main | ~np.isin(bands, bands[np.isin(rows[::step], cutting)])
    own = is_main if weights[is_main].sum() >= 0.45 * weights[may_join].sum() else may_join
    for _ in range(3):
        middle = float(np.average(y[own], weights=weights[own]))
        spread = float(np.average(abs(y[own] - middle), weights=weights[own])) + 0.01
        own = may_join & (abs(y - middle) <= 4 * spread)
    height = max(min(_SPREADS * spread, _EXTENTS * float(np.ptp(y[own]))), 8)
    inside = columns[abs(rows + 0.5 - slope * columns - middle) < height / 2]
    left = inside.min() - height / 10
    right = inside.max() + 1 + height / 10
    return _Fit(left * factor, right * factor, (middle - height / 32) * factor, slope, height * factor)


def _slope(x: np.ndarray, y: np.ndarray, weights: np.ndarray, steepest: float) -> float:
    """Returns the slope along which the ink lies in the fewest rows. A short line shows none."""

    def sharpness(slope: float) -> float:
        rows = y - slope * x
        profile = np.convolve(np.bincount(((rows - rows.min()) / size).astype(int), weights), [1, 2, 3, 2, 1])
        return float(profile @ profile) * (1 - abs(slope) / 4)

    if np.ptp(x) < 12 * y.std():
        return 0.0
    best = 0.0
    size = max(float(y.std()) / 12, 0.5)
    for reach in (steepest, steepest / 7, steepest / 28):
        best = max(best + reach * np.linspace(-1, 1, 11 if reach == steepest else 5), key=sharpness)
    return float(best)


def _cut(image: Image.Image, guide: Frame, fit: _Fit, new_height: int) -> Cut:
    width, height = guide.size
    x = np.linspace(fit.left, fit.right, len(guide.top))
    edges = (
        guide.points((x - side * fit.slope) / width, (fit.middle + fit.slope * x + side) / height)
        for side in (-fit.height / 2, fit.height / 2)
    )
    frame = Frame(*edges)
    scale = new_height / fit.height
    size = min(max(round(scale * frame.size[0]), 1), _WIDEST * new_height), new_height
    smaller = image.resize([max(round(min(scale, 1) * each), 1) for each in image.size], Image.Resampling.HAMMING)
    scales = np.divide(smaller.size, image.size)
    # The paper is made white, however it is shaded.
    levels = np.asarray(smaller)
    darkness = _darkness(levels, max(int(min(fit.height, new_height) / 2), 5))
    flat = Image.fromarray(~(darkness * np.float32(255) / np.maximum(levels + darkness, 1)).astype(np.uint8))
    return Cut(_straight(flat, Frame(frame.top * scales, frame.bottom * scales), 255, size), frame)


def _straight(
    image: Image.Image, frame: Frame, fill: int | None = None, size: tuple[int, int] | None = None
) -> Image.Image:
    """Returns what a frame holds as a straight strip. What lies outside the image is as light as its lightest paper."""
    width, height = size or (max(round(each), 1) for each in frame.size)
    edges = np.linspace(0, width, len(frame.top)).round().astype(int).tolist()
    quads = np.concatenate([frame.top[:-1], frame.bottom[:-1], frame.bottom[1:], frame.top[1:]], 1).tolist()
    mesh = [((a, 0, b, height), quad) for a, b, quad in zip(edges, edges[1:], quads, strict=False) if b > a]
    fill = int(np.asarray(image).max()) if fill is None else fill
    filter_ = Image.Resampling.BICUBIC if size else Image.Resampling.NEAREST  # which is enough for measuring
    return image.transform((width, height), Image.Transform.MESH, mesh, filter_, fillcolor=fill)


def _dark_on_light(image: Image.Image) -> Image.Image:
    """Returns the image with dark ink on light paper.

    Ink is the rarer shade, in the picture and along its border. Where those disagree, it is the thinner one.
    """
    levels = np.asarray(image)
    border = np.concatenate([levels[:, [0, -1]].ravel(), levels[[0, -1]].ravel()])
    darkest, usual, lightest = _quantiles(levels[::2, ::2], 0.002, 0.5, 0.998)
    votes = [(each - darkest) / max(lightest - darkest, 1) for each in (usual, *_quantiles(border, 0.5))]
    if max(votes) < 0.25 or min(votes) >= 0.5:
        return ImageOps.invert(image) if max(votes) < 0.25 and lightest > darkest else image
    return (
        ImageOps.invert(image)
        if _darkness(~levels, len(levels)).sum() < _darkness(levels, len(levels)).sum()
        else image
    )


def _quantiles(levels: np.ndarray, *shares: float) -> list[int]:
    return np.bincount(levels.ravel()).cumsum().searchsorted(np.multiply(shares, levels.size)).tolist()


def _darkness(levels: np.ndarray, window: int = 0) -> np.ndarray:
    """Returns how much darker each pixel is than the paper, which is what remains when thin dark marks are closed."""
    reach = (window or max(len(levels) * 2 // 5, 9)) // 2
    paper = np.pad(levels, 2 * reach, "edge")
    for pick in (np.maximum, np.minimum):
        for _ in range(2):
            covered = 1
            while shift := min(covered, 2 * reach + 1 - covered):
                paper = pick(paper[:-shift], paper[shift:])
                covered = covered + shift
            paper = paper.T.copy()
    return paper - levels
