"""Searchable PDFs, read back with PDFium, which has no part in writing them."""

import io

import numpy as np
import pypdfium2
import pytest
from PIL import Image, ImageOps

from tests.helpers import optional
from tests.recognizer import sheets
from tests.recognizer.sheets import (
    FIRST,
    SECOND,
    SHEET_FONT,
    THIRD,
    line,
    paddle,
    page_text,
    put,
    reading,
    region,
    sheet,
)

TEXTS = [FIRST, SECOND, THIRD] * 2


@pytest.fixture(autouse=True)
def tools():
    optional("pikepdf")
    sheets.needs_tesseract()


def searchable(command, path, *more, status=0):
    out = path.parent / f"{path.stem}-out"
    command("recognize", paddle(), path, "--format", "pdf", "--out-dir", out, *more, status=status)
    return out / f"{path.stem}.pdf"


def pages(path):
    return list(pypdfium2.PdfDocument(path.read_bytes()))


def lines_of(page):
    return page.get_textpage().get_text_bounded().splitlines()


def drawn(page):
    return page.render(300 / 72).to_pil()


def assert_selects_its_ink(page, word, row, upright_size, degrees=0):
    """The box that a search finds lies where the font put the word, on the page as it is shown."""
    text = page.get_textpage()
    first, count = text.search(word).get_next()
    boxes = np.array([text.get_charbox(at) for at in range(first, first + count)]).reshape(-1, 2)
    bitmap = page.render(300 / 72)
    corners = np.array([bitmap.get_posconv(page).to_bitmap(*point) for point in boxes])
    (marked := Image.new("L", (bitmap.width, bitmap.height))).paste(255, (*corners.min(0), *corners.max(0)))
    left, top, right, bottom = marked.rotate(-degrees, expand=True).resize(upright_size).getbbox()
    start = 100 + SHEET_FONT.getlength(TEXTS[row].partition(word)[0])
    assert left == pytest.approx(start, abs=12) and right == pytest.approx(start + SHEET_FONT.getlength(word), abs=12)
    assert 100 * row + 55 < top < 100 * row + 80 and 100 * row + 98 < bottom < 100 * row + 120


@pytest.mark.parametrize("scanned, rotate", [(0, 0), (90, 90), (180, 0), (0, 90)])
def test_a_pdf_keeps_its_pages_and_gains_text_in_place(command, tmp_path, scanned, rotate):
    pikepdf, upright = optional("pikepdf"), sheet(*TEXTS)
    upright.rotate(scanned, expand=True).save(
        plain := io.BytesIO(), "PDF", resolution=300, save_all=True, append_images=[sheet("")]
    )
    with pikepdf.open(plain) as document:
        own = document.pages[0]
        own.Rotate, own.CropBox, own.MediaBox = rotate, list(own.MediaBox), [-20, -30, 400, 400]
        own.contents_add(b"2 0 0 2 9 9 cm q")  # which it never undoes
        document.docinfo["/Title"] = "Ledger"
        document.save(path := tmp_path / "book.pdf")
    out = searchable(command, path, status=2)  # for the blank page
    assert [drawn(page) for page in pages(out)] == [drawn(page) for page in pages(path)]
    with pikepdf.open(path) as before, pikepdf.open(out) as after:
        assert not after.check_pdf_syntax() and after.docinfo["/Title"] == "Ledger"
        scan, kept = (each.pages[0].Resources.XObject["/image"].read_raw_bytes() for each in (before, after))
        assert scan == kept
    first, blank = pages(out)
    assert sorted(" ".join(lines_of(first)).split()) == sorted(" ".join(TEXTS).split()) and not lines_of(blank)
    assert_selects_its_ink(first, "barrels", 1, upright.size, scanned - rotate)
    if not scanned + rotate:
        assert lines_of(first) == TEXTS
        for more in ((), ("--only-empty", "--overwrite")):
            assert lines_of(pages(searchable(command, out, *more, status=2))[0]) == TEXTS


@pytest.mark.parametrize(
    "name, mode", [("a.png", "RGB"), ("a.png", "P"), ("a.jpg", "RGB"), ("a.jp2", "L"), ("a.tif", "1")]
)
def test_a_scan_goes_in_unchanged(command, tmp_path, name, mode):
    image = sheet(*TEXTS)
    image = ImageOps.colorize(image, "navy", "wheat") if mode in ("RGB", "P") else image
    out = searchable(command, path := put(tmp_path / name, image.convert(mode, dither=Image.Dither.NONE)), "--page")
    (page,) = pages(out)
    (picture,) = page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
    shown, stored = (np.asarray(each.convert("RGB"), int) for each in (picture.get_bitmap().to_pil(), Image.open(path)))
    assert path.read_bytes() in out.read_bytes() if name in ("a.jpg", "a.jp2") else (shown == stored).all()
    assert lines_of(page) == TEXTS and page.get_size() == pytest.approx(np.multiply(image.size, 72 / 300), abs=0.1)
    assert_selects_its_ink(page, "ferry", 2, image.size)


@pytest.mark.parametrize("degrees, orientation", [(90, 1), (90, 6), (180, 3), (270, 8)])
def test_a_turned_scan_is_shown_upright(command, tmp_path, degrees, orientation):
    upright, exif = sheet(*TEXTS), Image.Exif()
    exif[274] = orientation
    upright.rotate(degrees, expand=True).save(path := tmp_path / "a.jpg", exif=exif, dpi=(300, 300))
    (page,) = pages(searchable(command, path, "--page"))
    shown = np.asarray(drawn(page).convert("L").resize(upright.size))
    assert np.corrcoef(shown.ravel(), np.asarray(upright).ravel())[0, 1] > 0.8 and lines_of(page) == TEXTS
    assert_selects_its_ink(page, "dues", 0, upright.size)


def test_each_page_of_a_tiff(command, tmp_path):
    sheet(FIRST).save(path := tmp_path / "a.tif", save_all=True, append_images=[sheet(SECOND)])
    assert list(map(lines_of, pages(searchable(command, path, "--page")))) == [[FIRST], [SECOND]]
    assert "pass --out-dir" in command("recognize", paddle(), path, path, "--page", "--format", "pdf", status=2).err


def test_any_script_can_be_searched(command, tmp_path):
    texts = ["Ελληνικά и кириллица", "漢字とかな𠮷", "שלום", "كتاب", "हिन्दी (ſ) \\ Tj"]
    put(tmp_path / "p.png", image := sheet(*[FIRST] * len(texts)))
    path = put(tmp_path / "p.xml", page_text(image.size, region("".join(map(line, range(5), map(reading, texts))))))
    (page,) = pages(searchable(command, path, "--only-empty"))
    assert lines_of(page) == texts


def test_a_pdf_that_cannot_be_opened_leaves_nothing(command, tmp_path):
    pikepdf = optional("pikepdf")
    sheet(FIRST).save(plain := io.BytesIO(), "PDF", resolution=300)
    with pikepdf.open(plain) as document:
        document.save(tmp_path / "locked.pdf", encryption=pikepdf.Encryption(user="secret", owner="secret"))
        document.save(tmp_path / "guarded.pdf", encryption=pikepdf.Encryption(user="", owner="secret"))
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    for name in ("locked.pdf", "broken.pdf"):
        assert not searchable(command, tmp_path / name, status=2).exists()
    with pikepdf.open(out := searchable(command, tmp_path / "guarded.pdf")) as document:
        assert document.is_encrypted and lines_of(pages(out)[0]) == [FIRST]
