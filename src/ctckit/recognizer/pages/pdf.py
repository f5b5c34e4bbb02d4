"""Makes a searchable PDF: scans, with invisible text where their words lie.

The text's font has one glyph, which draws nothing. Each character gets a code of its own for that glyph, and a table
tells readers which character a code means. So any script works, and no real font is needed.
"""

import contextlib
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pikepdf
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from pikepdf import Dictionary, Name
from PIL import ExifTags, Image

from ctckit.recognizer.features import images
from ctckit.recognizer.features.outlines import Frame
from ctckit.recognizer.pages.opening import POINTS_AN_INCH, USUAL_DOTS_AN_INCH, Scan, is_pdf
from ctckit.recognizer.pages.results import BASELINE_DEPTH, ReadLine, ReadPage
from ctckit.text import direction

_FONT_NAME = "CtckitInvisible"
_EM = 1000
_ADVANCE = 500
_ASCENT = round(BASELINE_DEPTH * _EM)
_MOST_CODES = 0xFFFF
_MOST_PAIRS_A_SECTION = 100  # of a ToUnicode table, as the format says
_COLOUR_SPACES = {"1": Name.DeviceGray, "L": Name.DeviceGray, "RGB": Name.DeviceRGB, "CMYK": Name.DeviceCMYK}
_FILTERS = {"JPEG": Name.DCTDecode, "JPEG2000": Name.JPXDecode}
_UPRIGHT = 1  # EXIF's orientation of a picture that needs no turn
# For each turn that EXIF can ask for, the matrix that turns the unit square so.
_EXIF_TURNS = {1: "1 0 0 1 0 0", 3: "-1 0 0 -1 1 1", 6: "0 -1 1 0 0 1", 8: "0 1 -1 0 1 0"}


@contextlib.contextmanager
def searchable(source: Path) -> Iterator["SearchablePdf"]:
    """Opens a document to add pages' text to. A PDF keeps its own pages, and any other file gets new ones."""
    try:
        with pikepdf.open(source) if is_pdf(source) else pikepdf.new() as document:
            yield SearchablePdf(document)
    except (pikepdf.PdfError, pikepdf.PasswordError) as error:
        raise ValueError(f"the PDF cannot be read ({error})") from None


class SearchablePdf:
    """A document that gets a layer of text on each page, all in one font that is completed on saving."""

    def __init__(self, document: pikepdf.Pdf) -> None:
        self._document = document
        self._codes = dict[str, int]()
        self._font = document.make_indirect(Dictionary(Type=Name.Font, Subtype=Name.Type0))

    def add(self, index: int, scan: Scan, read: ReadPage) -> None:
        """Adds what was read to the page at `index`. A scan that is not from a PDF first gets a new page."""
        if scan.pdf is None:
            to_points = self._add_picture(scan, read)
        elif index < len(self._document.pages):
            to_points = scan.pdf.to_points
        else:
            raise ValueError("the PDF's list of pages is damaged")
        runs = []
        for line in read.lines:
            present = line.source.text if scan.pdf else ""  # which a search would otherwise find twice
            words = _from_the_left(line, present, read.direction)
            for number, (text, frame) in enumerate(words, 1):
                top, bottom = (edge @ to_points[:2] + to_points[2] for edge in frame)
                space = " " if number < len(words) else ""
                runs.append(self._shown(text, space, Frame(top, bottom)))
        if runs:
            self._add_text(self._document.pages[index], runs)

    def save(self, file: BinaryIO) -> None:
        self._complete_font()
        self._document.save(file, encryption=self._document.is_encrypted, fix_metadata_version=False, min_version="1.5")

    def _add_picture(self, scan: Scan, read: ReadPage) -> np.ndarray:
        """Appends a page that shows the scan. Returns the matrix from its pixels to the page's points."""
        resolution = np.full(2, USUAL_DOTS_AN_INCH) if read.resolution is None else read.resolution
        across, down = (POINTS_AN_INCH / resolution).tolist()
        width = scan.picture.width * across
        height = scan.picture.height * down
        picture, turn = self._as_stored(scan) or (self._compressed(scan), _EXIF_TURNS[_UPRIGHT])
        page = Dictionary(Type=Name.Page, MediaBox=[0, 0, width, height], Resources={"/XObject": {"/Scan": picture}})
        page.Contents = self._document.make_stream(f"q {width:f} 0 0 {height:f} 0 0 cm {turn} cm /Scan Do Q".encode())
        if read.lines:
            quarter_turns = [round(line.outline.turn / 90) % 4 for line in read.lines]
            page.Rotate = 90 * int(np.median(quarter_turns))
        self._document.pages.append(pikepdf.Page(page))
        return np.array([[across, 0], [0, -down], [0, height]])

    def _as_stored(self, scan: Scan) -> tuple[pikepdf.Stream, str] | None:
        """Returns the scan's own file and the turn that it needs, if a PDF can hold it: a JPEG or a JPEG 2000."""
        if scan.file is None or not scan.file.is_file():
            return None
        with images.opened(scan.file) as stored:
            turn = _UPRIGHT
            # A picture that still has its orientation was read without being turned.
            if stored.format == "JPEG" and ExifTags.Base.Orientation not in scan.picture.getexif():
                turn = stored.getexif().get(ExifTags.Base.Orientation, _UPRIGHT)
            if stored.format not in _FILTERS or stored.mode not in ("L", "RGB") or turn not in _EXIF_TURNS:
                return None
            return self._image(scan.file.read_bytes(), stored, _FILTERS[stored.format]), _EXIF_TURNS[turn]

    def _compressed(self, scan: Scan) -> pikepdf.Stream:
        """Returns the scan's pixels, packed without loss. One with transparent parts is stored in grey."""
        picture = scan.picture
        if picture.mode not in _COLOUR_SPACES:
            may_have_colour = picture.mode in ("P", "RGBA", "YCbCr")
            has_colour = may_have_colour and np.asarray(picture.convert("RGBA"))[..., 3].min() == 255
            picture = picture.convert("RGB") if has_colour else scan.grey
        return self._image(zlib.compress(picture.tobytes()), picture, Name.FlateDecode)

    def _image(self, content: bytes, picture: Image.Image, filter_: Name) -> pikepdf.Stream:
        return self._document.make_stream(
            content,
            Type=Name.XObject,
            Subtype=Name.Image,
            Width=picture.width,
            Height=picture.height,
            ColorSpace=_COLOUR_SPACES[picture.mode],
            BitsPerComponent=1 if picture.mode == "1" else 8,
            Filter=filter_,
        )

    def _shown(self, text: str, space: str, frame: Frame) -> str:
        """Returns the operators that stretch a text over a frame. The space after it lies beyond that."""
        start, end = frame.points(np.array([0.0, 1.0]), BASELINE_DEPTH)
        up = (frame.top - frame.bottom).mean(0)
        size = max(float(np.hypot(*up)), 0.01)
        up_x, up_y = up / size
        width = max(np.hypot(*(end - start)), 0.01)
        unstretched_width = len(text) * size * _ADVANCE / _EM
        stretch = 100 * width / unstretched_width
        matrix = " ".join(f"{number:.4f}" for number in (up_y, -up_x, up_x, up_y, *start))
        codes = ""
        for letter in text + space:
            code = self._codes.setdefault(letter, len(self._codes) + 1)
            codes += f"{code:04x}"
        if len(self._codes) > _MOST_CODES:
            raise ValueError(f"its text is over the limit of {_MOST_CODES:,} different characters")
        return f"/Font {size:.2f} Tf {stretch:.2f} Tz {matrix} Tm <{codes}> Tj"

    def _add_text(self, page: pikepdf.Page, runs: list[str]) -> None:
        """Adds a layer of text to a page.

        It goes before the page's own content, which can then neither move it nor be changed by it.
        """
        content = "\n".join(["BT 3 Tr", *runs, "ET"]).encode()
        resources = {"/Font": {"/Font": self._font}}
        layer = self._document.make_stream(
            content, Type=Name.XObject, Subtype=Name.Form, BBox=page.mediabox, Resources=resources
        )
        name = page.add_resource(layer, Name.XObject, prefix="Text", replace_existing=False)
        page.contents_add(b"q " + name.unparse() + b" Do Q\n", prepend=True)

    def _complete_font(self) -> None:
        stream = self._document.make_stream
        name = Name("/" + _FONT_NAME)
        program = _font_program()
        descriptor = Dictionary(
            Type=Name.FontDescriptor,
            FontName=name,
            Flags=5,  # of fixed width, and not in the standard Latin set
            FontBBox=[0, _ASCENT - _EM, _ADVANCE, _ASCENT],
            Ascent=_ASCENT,
            Descent=_ASCENT - _EM,
            CapHeight=_ASCENT,
            ItalicAngle=0,
            StemV=80,
            FontFile2=stream(program, Length1=len(program)),
        )
        glyphs = Dictionary(
            Type=Name.Font,
            Subtype=Name.CIDFontType2,
            BaseFont=name,
            CIDSystemInfo=Dictionary(Registry="Adobe", Ordering="Identity", Supplement=0),
            FontDescriptor=self._document.make_indirect(descriptor),
            DW=_ADVANCE,
            CIDToGIDMap=stream(b"\0\1" * (len(self._codes) + 1)),
        )
        self._font.BaseFont = name
        self._font.Encoding = Name("/Identity-H")
        self._font.DescendantFonts = [self._document.make_indirect(glyphs)]
        self._font.ToUnicode = stream(_meanings(self._codes))


def _from_the_left(line: ReadLine, present: str, page_direction: str | None) -> list[tuple[str, Frame]]:
    """Returns the words that are not `present` yet. They and their letters go from left to right, as in any PDF."""
    if present and not line.is_read:
        return []
    line_direction = page_direction if page_direction and line.is_read else direction.main_direction([line.text])
    along = line.frame.top[-1] - line.frame.top[0]
    known = set(present.split())
    words = []
    for word in line.words:
        if word.frame and word.text not in known:
            words.append((direction.shown(word.text, line_direction), word.frame))

    def distance_along(word: tuple[str, Frame]) -> float:
        _, frame = word
        return frame.top[0] @ along

    return sorted(words, key=distance_along)


def _meanings(codes: dict[str, int]) -> bytes:
    """Returns the ToUnicode table."""
    rows = [
        "/CIDInit /ProcSet findresource begin 12 dict begin begincmap",
        "/CIDSystemInfo << /Registry (Adobe) /Ordering (UCS) /Supplement 0 >> def",
        "/CMapName /Adobe-Identity-UCS def /CMapType 2 def",
        "1 begincodespacerange <0000> <ffff> endcodespacerange",
    ]
    pairs = [f"<{code:04x}> <{letter.encode('utf-16-be', 'replace').hex()}>" for letter, code in codes.items()]
    for start in range(0, len(pairs), _MOST_PAIRS_A_SECTION):
        section = pairs[start : start + _MOST_PAIRS_A_SECTION]
        rows += [f"{len(section)} beginbfchar", *section, "endbfchar"]
    return "\n".join([*rows, "endcmap CMapName currentdict /CMap defineresource pop end end"]).encode()


def _font_program() -> bytes:
    """Returns the TrueType file of the font."""
    pen = TTGlyphPen(None)  # A diagonal has no area, but gives readers the box to select.
    pen.moveTo((0, _ASCENT - _EM))
    pen.lineTo((_ADVANCE, _ASCENT))
    pen.closePath()
    glyph = pen.glyph()
    names = [".notdef", "any"]
    builder = FontBuilder(_EM, isTTF=True)
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({ord(" "): "any"})
    builder.setupGlyf(dict.fromkeys(names, glyph))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (_ADVANCE, 0)))
    builder.setupHorizontalHeader(ascent=_ASCENT, descent=_ASCENT - _EM)
    builder.setupNameTable({"familyName": _FONT_NAME, "styleName": "Regular", "psName": _FONT_NAME})
    builder.setupOS2(usWinAscent=_ASCENT, usWinDescent=_EM - _ASCENT, fsType=0)
    builder.setupPost()
    file = io.BytesIO()
    builder.save(file)
    return file.getvalue()
