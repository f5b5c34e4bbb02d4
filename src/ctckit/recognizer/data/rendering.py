"""Renders lines of text for the demo, in the typeface that Pillow carries, and pictures of what was read."""

import functools
import random
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from ctckit.recognizer.data.lines import Line
from ctckit.recognizer.features.inputs import LineImages
from ctckit.text.results import Hypothesis

_WORDS = """
    the a of and to in was with for on at by from over under after before near every few many some old new quiet
    bright heavy narrow frozen golden lazy quick brown major exact river harbour market garden window letter
    engine bridge valley journey kitchen village winter morning judge queen fox zebra sailor doctor printer box
    jacket puzzle voyage square carried opened watched crossed followed painted measured jumped mixed vanished
    wrote kept found slowly always never again twice quite almost
""".split()  # noqa: SIM905


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _sentence(rng: random.Random) -> str:
    """Returns words, numbers and random strings, so that the letters must be read and cannot be guessed."""
    words = []
    for _ in range(rng.randint(3, 6)):
        kind = rng.random()
        if kind < 0.1:
            word = str(rng.randrange(10 ** rng.randint(1, 4)))
        elif kind < 0.3:
            word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 6)))
        else:
            word = rng.choice(_WORDS)
        if rng.random() < 0.25:
            word = word.capitalize()
        if rng.random() < 0.08:
            word += ","
        words.append(word)
    return " ".join(words).rstrip(",") + rng.choice(["", ".", ".", "?", "!"])


def render(text: str, rng: random.Random) -> Image.Image:
    """Returns a line as a worn scan might show it: slanted, blurred and grainy."""
    size = rng.randint(24, 34)
    font = _font(size)
    paper = rng.randint(215, 255)
    canvas = Image.new("L", (int(font.getlength(text)) + size, round(1.35 * size)), paper)
    top = rng.randint(-1, 2)
    ink = rng.randint(0, 70)
    ImageDraw.Draw(canvas).text((size // 2, top), text, ink, font)
    slant = rng.uniform(-0.1, 0.25)
    shear = 1, slant, -slant * canvas.height / 2, 0, 1, 0
    canvas = canvas.transform(canvas.size, Image.Transform.AFFINE, shear, Image.Resampling.BILINEAR, fillcolor=paper)
    blur = ImageFilter.GaussianBlur(rng.uniform(0, 0.9))
    levels = np.asarray(canvas.filter(blur))
    grain_rng = np.random.default_rng(rng.getrandbits(32))
    grain = grain_rng.normal(0, rng.uniform(0, 12), levels.shape)
    return Image.fromarray((levels + grain).clip(0, 255).astype(np.uint8))


def demo_lines(training: int, unseen: int, kind: LineImages) -> tuple[list[Line], list[Line]]:
    """Returns two sets of lines with no text in common."""
    rng = random.Random(0)
    texts: dict[str, None] = {}
    while len(texts) < training + unseen:
        texts[_sentence(rng)] = None
    lines = [Line(str(index), kind.features(render(text, rng)), text) for index, text in enumerate(texts)]
    return lines[:training], lines[training:]


def draw_readings(lines: Sequence[Line], readings: Sequence[Hypothesis]) -> Image.Image:
    """Draws each line beside what was read from it: green where that is right, red where it is not."""
    margin = 16
    pitch = lines[0].columns.shape[1] + 12
    font = _font(22)
    left = max(len(line.columns) for line in lines) + 2 * margin
    width = left + int(max(font.getlength(reading.text) for reading in readings)) + margin
    picture = Image.new("RGB", (width, pitch * (len(lines) + 1) + margin), "white")
    draw = ImageDraw.Draw(picture)
    for x, heading in ((margin, "Unseen line"), (left, "What was read")):
        draw.text((x, margin), heading, "grey", _font(16))
    for row, (line, reading) in enumerate(zip(lines, readings, strict=True), 1):
        picture.paste(Image.fromarray(255 - line.columns.T), (margin, row * pitch))
        draw.text((left, row * pitch + 6), reading.text, "darkgreen" if reading.text == line.text else "red", font)
    return picture
