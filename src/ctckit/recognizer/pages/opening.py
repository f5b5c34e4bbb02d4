"""Opens the files that hold pages: PAGE XML or ALTO with their scans, images and PDFs."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ctckit.recognizer.features import images, line_normalization
from ctckit.recognizer.features.outlines import Outline
from ctckit.recognizer.pages import layout
from ctckit.recognizer.pages.layout import Page
from ctckit.recognizer.pages.scans import Scans, place
from ctckit.runtime.extras import needs_extra
from ctckit.text.unicode import normalize_text

USUAL_DOTS_AN_INCH = 300
POINTS_AN_INCH = 72


class PdfPage(NamedTuple):
    """What a page of a PDF has beside its picture."""

    to_points: np.ndarray  # (3, 2): a pixel's (x, y, 1) times this is its place on the page
    text: Any

    def text_within(self, polygon: np.ndarray) -> str:
        """Returns the text that the PDF already has there."""
        points = polygon @ self.to_points[:2] + self.to_points[2]
        return normalize_text(self.text.get_text_bounded(*points.min(0), *points.max(0)))


class Scan(NamedTuple):
    """A page's picture in its own colours, and in grey."""

    picture: Image.Image
    grey: Image.Image
    file: Path | None  # None for one of a document's pages
    pdf: PdfPage | None = None

    @classmethod
    def of(cls, picture: Image.Image, file: Path | None) -> "Scan":
        return cls(picture, images.eight_bits(picture), file)


def is_xml(path: PurePath) -> bool:
    return path.suffix.lower() == ".xml"


def is_pdf(path: Path) -> bool:
    return path.suffix.lower() == ".pdf"


def read_layout(path: Path) -> Page:
    if path.stat().st_size > layout.LARGEST_XML_BYTES:
        raise ValueError(f"it is over the limit of {layout.LARGEST_XML_BYTES >> 20} MB")
    return layout.parse(path.read_bytes())


def numbered_pages(path: Path) -> int:
    """Counts the pages of a PDF or a many-page TIFF. Any other file has none that need numbers."""
    with contextlib.suppress(ValueError, OSError):  # which is reported when the file is read
        if is_pdf(path):
            with _pdf(path) as document:
                return len(document)
        if path.is_file() and not is_xml(path):
            with images.opened(path) as image:
                count = len(images.page_frames(image))
            return count if count > 1 else 0
    return 0


def described(path: Path, scans: Scans) -> tuple[Page, Scan]:
    """Returns the page that an XML file describes, with its scan."""
    page = read_layout(path)
    file = Path(scans.find(page, place(path)))
    return page, Scan.of(images.open_page(file, page.size), file)


def as_one_line(path: Path) -> tuple[Page, Scan]:
    """Returns the image of a single line as a page, of which that line fills the whole."""
    image = images.open_line(path)
    line_normalization.refuse_page(image)
    polygon = np.array([[0, 0], [image.width, 0], image.size, [0, image.height]], float)
    line = layout.Line("line_1", Outline(baseline=np.zeros((0, 2)), polygon=polygon), text="")
    region = layout.Region("region_1", polygon, [line])
    return Page(path.name, image.size, [region]), Scan.of(image, path)


def bare(path: Path) -> Iterator[Scan]:
    """Yields the pages of an image file or a PDF, which come with no layout."""
    if not is_pdf(path):
        file = None if numbered_pages(path) else path
        for picture in images.open_pages(path):
            yield Scan.of(picture, file)
        return
    with _pdf(path) as document:
        for page in document:
            with contextlib.closing(page):
                yield _drawn(page)


def _drawn(page: Any) -> Scan:
    """Renders a PDF's page in grey, at the usual resolution unless that takes too many pixels."""
    area = max(math.prod(page.get_size()), 1)
    largest_scale = math.sqrt(images.LARGEST_PAGE_PIXELS / area)
    scale = min(USUAL_DOTS_AN_INCH / POINTS_AN_INCH, largest_scale)
    bitmap = page.render(scale, grayscale=True)
    picture = bitmap.to_pil().copy()
    dots_an_inch = scale * POINTS_AN_INCH
    picture.info["dpi"] = dots_an_inch, dots_an_inch
    to_page = bitmap.get_posconv(page).to_page
    origin, right, below = np.array([to_page(0, 0), to_page(picture.width, 0), to_page(0, picture.height)])
    to_points = np.stack([(right - origin) / picture.width, (below - origin) / picture.height, origin])
    return Scan(picture, grey=picture, file=None, pdf=PdfPage(to_points, page.get_textpage()))


@contextlib.contextmanager
def _pdf(path: Path) -> Iterator[Any]:
    with needs_extra("cli", "Reading a PDF"):
        import pypdfium2
    try:
        with open(path, "rb") as file, contextlib.closing(pypdfium2.PdfDocument(file)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        raise ValueError(f"the PDF cannot be read ({error})") from None
