"""Draws words over the spectrogram of a recording, a line image or a page."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from PIL import Image

from ctckit.recognizer.features import audio, images
from ctckit.recognizer.features.inputs import Input, LineImages
from ctckit.recognizer.output.cues import TimedWord
from ctckit.recognizer.pages.boxes import Boxed
from ctckit.recognizer.pages.opening import POINTS_AN_INCH
from ctckit.recognizer.pages.results import BASELINE_DEPTH, ReadPage
from ctckit.runtime.files import replacing
from ctckit.text.results import Word
from ctckit.text.unicode import printable

SUFFIXES = ".png", ".jpg", ".jpeg", ".svg", ".pdf"
ROW_SECONDS = 8
MOST_ROWS = 10
_BANDS = 64
_DOTS_AN_INCH = 100
_LINE_DOTS = 24  # the least height of a page's usual line
# The least and the most for a page's longer side.
_FEWEST_PAGE_DOTS = 1600
_MOST_PAGE_DOTS = 6000


def draw_recording(clip: audio.Clip, words: Sequence[TimedWord], path: Path) -> None:
    """Draws the words over the spectrogram, in rows, as far as those reach."""
    with audio.opened(clip, audio.MEL_RATE) as (_, blocks):
        size = ROW_SECONDS * MOST_ROWS * audio.MEL_RATE
        samples = next(audio.windows(blocks, size, size)).samples
    seconds = len(samples) / audio.MEL_RATE
    column_seconds = audio.MEL_HOP / audio.MEL_RATE
    columns = audio.log_mel(samples, _BANDS)[images.MARGIN_COLUMNS :]
    rows = math.ceil(seconds / ROW_SECONDS - 1e-3) or 1
    figure = Figure((14, 0.4 + 1.9 * rows), layout="constrained")
    for row in range(rows):
        axes = figure.add_subplot(rows, 1, row + 1, yticks=[])
        start = row * seconds / rows
        end = (row + 1) * seconds / rows
        _draw_row(axes, columns[:, ::-1], column_seconds, words, start, end)
    is_cut = bool(words) and words[-1].start > seconds
    figure.axes[-1].set_xlabel(f"seconds (only the first {seconds:.0f} are shown)" if is_cut else "seconds")
    _save(figure, path)


def draw_line(source: Path, kind: Input, words: Sequence[Word], path: Path) -> None:
    """Draws the words over a line image, as the model sees it."""
    assert isinstance(kind, LineImages)
    columns = kind.features(source)
    if kind.channels != 1:
        columns = 255 - columns[:, 1::3]  # the green channel, as ink
    is_reversed = kind.direction == "rtl"
    if is_reversed:
        columns = columns[::-1]
    width, height = columns.shape
    inches = min(max(1.1 * width / height, 4), 60)
    figure = Figure((inches, 2.1), layout="constrained")
    axes = figure.add_subplot(yticks=[])
    _draw_row(axes, columns, 1 / kind.frame_columns, words, start=0, end=width / kind.frame_columns)
    axes.set_xlabel("frames")
    axes.xaxis.set_inverted(is_reversed)
    _save(figure, path)


def draw_page(scan: Image.Image, read: ReadPage, path: Path) -> None:
    """Draws the scan with each word's box, and beside it a blank page with the words in the same places.

    It is drawn so large that the usual line can be read, however dense the print is.
    """
    line_heights = [line.frame.size[1] for line in read.lines]
    usual_height = float(np.median(line_heights or [scan.height]))
    longest = max(scan.size)
    zoom = max(_LINE_DOTS / usual_height, _FEWEST_PAGE_DOTS / longest)
    zoom = min(zoom, _MOST_PAGE_DOTS / longest)
    width = max(round(scan.width * zoom), 1)
    height = max(round(scan.height * zoom), 1)

    if scan.width > scan.height:  # one above the other
        figure = Figure((width / _DOTS_AN_INCH, 2 * height / _DOTS_AN_INCH))
        scan_axes = figure.add_axes((0, 0.5, 1, 0.5), xticks=[], yticks=[])
        text_axes = figure.add_axes((0, 0, 1, 0.5), xticks=[], yticks=[])
    else:
        figure = Figure((2 * width / _DOTS_AN_INCH, height / _DOTS_AN_INCH))
        scan_axes = figure.add_axes((0, 0, 0.5, 1), xticks=[], yticks=[])
        text_axes = figure.add_axes((0.5, 0, 0.5, 1), xticks=[], yticks=[])
    shown = np.asarray(scan.resize((width, height), Image.Resampling.HAMMING))
    scan_axes.imshow(shown, "gray", vmin=0, vmax=255, aspect="auto", extent=(0, scan.width, scan.height, 0))

    words = [word for line in read.lines for word in line.words]
    outlines = [np.concatenate([word.frame.top, word.frame.bottom[::-1]]) for word in words if word.frame]
    for axes, opacity in ((scan_axes, 0.6), (text_axes, 0.15)):
        axes.add_collection(PolyCollection(outlines, facecolor="none", edgecolor="tab:blue", alpha=opacity, lw=0.5))
        axes.set(xlim=(0, scan.width), ylim=(scan.height, 0))
    for word in words:
        _write_within(text_axes, word, zoom * POINTS_AN_INCH / _DOTS_AN_INCH)
    _save(figure, path)


def _write_within(axes: Any, word: Boxed, points_a_pixel: float) -> None:
    """Writes a word along its frame, and no larger than that, so that it never covers another."""
    assert word.frame is not None
    width, height = word.frame.size
    text = printable(word.text)
    with warnings.catch_warnings(action="ignore"):  # of each letter that the font lacks
        ems, _, _ = text_to_path.get_text_width_height_descent(text, FontProperties(size=1), ismath=False)
    size = min(0.6 * height, width / max(ems, 0.1)) * points_a_pixel
    across, down = word.frame.top[-1] - word.frame.top[0]
    x, y = word.frame.points(np.array([0.5]), BASELINE_DEPTH)[0]
    angle = math.degrees(math.atan2(-down, across))
    axes.text(x, y, text, size=size, ha="center", rotation=angle, rotation_mode="anchor", parse_math=False)


def _draw_row(
    axes: Any,
    columns: np.ndarray,
    column_size: float,
    words: Sequence[TimedWord] | Sequence[Word],
    start: float,
    end: float,
) -> None:
    """Draws the columns from `start` to `end` with their words. All are in the words' unit, as `column_size` is."""
    axes.imshow(columns.T, "gray_r", aspect="auto", extent=(0, len(columns) * column_size, 0, 1))
    axes.set(xlim=(start, end), ylim=(0, 1.36))
    visible = [word for word in words if word.end > start and word.start < end]
    for index, word in enumerate(visible):
        colour = "tab:orange" if word.wildcard else "tab:blue"
        middle = (word.start + word.end) / 2
        axes.axvspan(word.start, word.end, color=colour, alpha=0.2, linewidth=0)
        if start <= middle < end:
            level = 1.04 + 0.16 * (index % 2)  # neighbours take turns in two lines, so that short words have room
            axes.text(middle, level, printable(word.text), ha="center", size=9, parse_math=False, in_layout=False)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as file, warnings.catch_warnings(action="ignore"):  # of each letter that the font lacks
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=_DOTS_AN_INCH)
