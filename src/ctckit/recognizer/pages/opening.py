"""Opens a file as pages with lines: PAGE XML or ALTO, or an image or a PDF, in which Tesseract finds the lines."""

import contextlib
import dataclasses
import io
import math
import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ctckit.recognizer.features import framing, images
from ctckit.recognizer.pages import layout
from ctckit.recognizer.pages.layout import Page
from ctckit.runtime.extras import needs_extra

PDF_DOTS_AN_INCH = 300
_POINTS_AN_INCH = 72
_LONGEST_SECONDS = 600  # of Tesseract on one page


def is_xml(path: Path) -> bool:
    return path.suffix.lower() == ".xml"


def is_pdf(path: Path) -> bool:
    return path.suffix.lower() == ".pdf"


def read_layout(path: Path) -> Page:
    if path.stat().st_size > layout.LARGEST_XML_BYTES:
        raise ValueError(f"it is over the limit of {layout.LARGEST_XML_BYTES >> 20} MB")
    return layout.parse(path.read_bytes())


def numbered_names(path: Path) -> list[str]:
    """A name for each page of a PDF or a many-page TIFF. Any other file has none."""
    count = 0
    with contextlib.suppress(ValueError, OSError):  # which is reported when the file is read
        if is_pdf(path):
            with _pdf(path) as document:
                count = len(document)
        elif path.is_file() and not is_xml(path):
            with images.opened(path) as image:
                count = images.page_count(image) * (images.page_count(image) > 1)
    return [f"{path.stem}-{number:04}" for number in range(1, count + 1)]


def described(path: Path) -> tuple[Page, Image.Image]:
    page = read_layout(path)
    return page, next(images.open_pages(layout.image_of(page, path.absolute().as_posix(), os.path.isfile), page.size))


def bare(path: Path) -> Iterator[Image.Image]:
    if not is_pdf(path):
        yield from images.open_pages(path)
        return
    with _pdf(path) as document:
        for page in document:
            largest = math.sqrt(images.LARGEST_PAGE_PIXELS / max(math.prod(page.get_size()), 1))
            yield page.render(min(PDF_DOTS_AN_INCH / _POINTS_AN_INCH, largest), grayscale=True).to_pil().copy()


def require_tesseract() -> str:
    if (program := shutil.which("tesseract")) is None:
        raise ValueError(
            "--page needs Tesseract to find the lines: apt install tesseract-ocr, brew install tesseract, "
            "or conda install -c conda-forge tesseract"
        )
    return program


def find_lines(image: Image.Image, name: str) -> Page:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    command = [require_tesseract(), "stdin", "stdout", "-c", "tessedit_create_alto=1", "-c", "tessedit_create_txt=0"]
    environment = {"OMP_THREAD_LIMIT": "1"} | dict(os.environ)  # its threads only slow it down
    try:
        done = subprocess.run(
            command, input=file.getvalue(), capture_output=True, timeout=_LONGEST_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"Tesseract took over {_LONGEST_SECONDS} s on a page") from None
    if done.returncode or not done.stdout:
        raise ValueError(f"Tesseract failed: {' '.join(done.stderr.decode(errors='replace').split())[-200:]}")
    return dataclasses.replace(layout.parse(done.stdout), image_name=name, format="", root=None)


def as_one_line(image: Image.Image, name: str) -> Page:
    polygon = np.array([[0, 0], [image.width, 0], image.size, [0, image.height]], float)
    line = layout.Line("line_1", framing.Outline(np.zeros((0, 2)), polygon), "")
    return Page(name, image.size, [layout.Region("region_1", polygon, [line])])


def open_line(path: Path) -> Image.Image:
    """Refuses what is plainly a page."""
    image = None if is_pdf(path) else images.open_line(path)
    if image is None or (
        image.height >= 150
        and image.width < 6 * image.height
        and (min(image.size) >= 1000 or framing.count_rows(images.eight_bits(image)) >= 5)
    ):
        raise ValueError("this looks like a page and not one line; pass --page, or its PAGE XML or ALTO file")
    if path.suffix.lower() in (".tif", ".tiff") and numbered_names(path):
        warnings.warn(f"only the first page of {path} is read; --page reads them all", stacklevel=1)
    return image


@contextlib.contextmanager
def _pdf(path: Path) -> Iterator[Any]:
    with needs_extra("cli", "Reading a PDF"):
        import pypdfium2
    try:
        with open(path, "rb") as file, contextlib.closing(pypdfium2.PdfDocument(file)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        raise ValueError(f"the PDF cannot be read ({error})") from None
