"""Images, transcripts and archives as people really save them."""

import io
import os
import random
import shutil
import tarfile
import threading
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

from ctckit.recognizer.data import preparing, sources
from ctckit.recognizer.data.finding import read_transcript
from ctckit.recognizer.data.rendering import render
from ctckit.recognizer.features import images
from ctckit.recognizer.features.inputs import LineImages
from ctckit.recognizer.training import loop
from tests.recognizer.conftest import TEXTS, contents, read

CLEAN = render("Quick fox 12", random.Random(0)).point(lambda level: 255 * (level > 140))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def on_nothing(shade):
    return Image.merge("LA", [Image.new("L", CLEAN.size, shade), ImageOps.invert(CLEAN)])


def rotated_by_exif():
    exif = Image.Exif()
    exif[274] = 6
    return saved(CLEAN.rotate(90, expand=True), "JPEG", exif=exif, quality=100)


FORMS = {
    "colour": lambda: saved(ImageOps.colorize(CLEAN, "navy", "wheat")),
    "palette": lambda: saved(CLEAN.convert("P")),
    "one bit": lambda: saved(CLEAN.convert("1"), "TIFF", compression="group4"),
    "sixteen bits": lambda: saved(Image.fromarray(np.asarray(CLEAN).astype(np.uint16) * 200 + 3000)),
    "lab": lambda: saved(Image.merge("LAB", [CLEAN] * 3), "TIFF"),
    "cmyk": lambda: saved(CLEAN.convert("CMYK"), "JPEG", quality=100),
    "black on nothing": lambda: saved(on_nothing(0).convert("RGBA")),
    "white on nothing": lambda: saved(on_nothing(255)),
    "white on black": lambda: saved(ImageOps.invert(CLEAN)),
    "exif": rotated_by_exif,
    "float array": lambda: np.asarray(CLEAN) / 255,
    "boolean array": lambda: np.asarray(CLEAN) > 0,
    "colour array": lambda: np.asarray(CLEAN.convert("RGB")) / 255,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_reads_alike(form):
    want = images.line_columns(CLEAN, 40)
    assert want.max() == 255 and np.median(want) == 0
    np.testing.assert_allclose(images.line_columns(FORMS[form](), 40), want, atol=4)


def test_blank_page_has_no_ink():
    assert not any(images.line_columns(np.full((9, 30), level), 40).any() for level in (0, 255))


@pytest.mark.parametrize(
    "source, message",
    [
        (b"", "not a PNG"),
        (saved(CLEAN)[:200], "damaged"),
        (b"P5 8000 8000 255 ", "must have 1 to 50,000,000 pixels"),
        (b"P5 90000 90000 255 ", "over the limit"),
        (np.zeros((2, 1002)), "over 500 times as wide"),
        (np.zeros((0, 9)), "must have 1 to"),
        (np.zeros((3, 40, 200)), r"shaped \(H, W\)"),
        (np.full((9, 9), np.nan), "NaN"),
    ],
    ids=range(8),
)
def test_bad_images(source, message):
    with pytest.raises(ValueError, match=message):
        images.line_columns(source, 40)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", "\n\n {} \r\r"])
def test_every_form_of_a_transcript_reads_alike(form, encoding):
    text = form.format(unicodedata.normalize("NFD", "ſé\u00a0 ¬"))
    assert read_transcript(text.encode(encoding)) == "ſ\u00e9 ¬"


@pytest.mark.parametrize("kind", ["folder", "gztar", "zip"])
def test_folders_and_archives_with_splits(lines, tmp_path, kind):
    shutil.copytree(lines / "book", lines / "book-2")
    (lines / "book" / "._0.png").write_bytes(b"a resource fork")
    (lines / "book" / "1.png").rename(lines / "book" / "1.bin.PNG")
    (lines / "book" / "2.gt.txt").rename(lines / "book" / "2.png.GT.TXT")
    path = lines if kind == "folder" else tmp_path / shutil.make_archive(tmp_path / "all", kind, lines)
    found, skipped = read(path, "book")
    assert [line.text for line in found] == TEXTS and not skipped
    assert len(read(path)[0]) == 10
    with pytest.raises(ValueError, match="no folder named 'test'; its folders are: book, book-2"):
        read(path, "test")


def test_unusable_lines_are_named_and_skipped(lines):
    book = lines / "book"
    for name, transcript in {
        "latin": b"caf\xe9",
        "empty": b" \n",
        "two": b"a\nb",
        "narrow": b"aa" * 20,
        "big": b"a" * 70_000,
    }.items():
        shutil.copy(book / "0.png", book / f"{name}.png")
        (book / f"{name}.gt.txt").write_bytes(transcript)
    (book / "0.png").write_bytes(b"not an image")
    (book / "1.png").unlink()
    (book / "2.gt.txt").unlink()
    found, skipped = read(lines)
    assert [line.text for line in loop.trainable(found, skipped.__setitem__)] == TEXTS[3:]
    causes = {
        "0.png": "not a PNG",
        "1.gt.txt": "no image",
        "2.png": "no 2.gt.txt",
        "latin.gt.txt": "save it as UTF-8",
        "empty.gt.txt": "empty",
        "two.gt.txt": "2 lines",
        "narrow.png": "needs 79 frames",
        "big.gt.txt": "over the limit",
    }
    assert len(skipped) == len(causes) and all(cause in skipped[f"book/{name}"] for name, cause in causes.items())


def test_data_that_cannot_be_used_at_all(lines, tmp_path):
    archive = tmp_path / shutil.make_archive(tmp_path / "cut", "gztar", lines)
    archive.write_bytes(archive.read_bytes()[:-2000])
    plain = tmp_path / shutil.make_archive(tmp_path / "cut", "tar", lines)
    with tarfile.open(plain) as members:
        last_header = members.getmembers()[-1].offset
    plain.write_bytes(plain.read_bytes()[: last_header + 100])
    (tmp_path / "empty").mkdir()
    for path, message in [
        (archive, "damaged"),
        (plain, "damaged"),
        (tmp_path / "nothing", "does not exist"),
        (tmp_path / "empty", "no line images"),
        (lines / "book" / "0.png", "not a folder, a tar or a zip"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(path)


def test_folder_that_cannot_be_listed_is_reported(lines, monkeypatch):
    def scandir(path, allowed=os.scandir):  # root may list anything, so permissions would not do
        if path.endswith("book"):
            raise PermissionError(13, "Permission denied", path)
        return allowed(path)

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="book"):
        patch.setattr(os, "scandir", scandir)
        read(lines)


def test_nothing_in_an_archive_is_written_out_and_links_are_followed(lines, tmp_path, monkeypatch):
    monkeypatch.chdir(lines)
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        for name, stored in (("0.png", "../a.png"), ("0.gt.txt", "../a.gt.txt"), ("1.gt.txt", "../b.gt.txt")):
            archive.add(lines / "book" / name, stored)
        link = tarfile.TarInfo("../b.png")
        link.type, link.linkname = tarfile.SYMTYPE, "a.png"
        archive.addfile(link)
    before = set(tmp_path.rglob("*"))
    first, second = read(tmp_path / "odd.tar")[0]
    assert (first.text, second.text) == ("007", "NA") and (first.columns == second.columns).all()
    assert set(tmp_path.rglob("*")) == before
    monkeypatch.setattr(sources, "MOST_FILES", 3)
    with pytest.raises(ValueError, match="more than 3 files"):
        read(tmp_path / "odd.tar")


def test_images_are_preferred_to_recordings_beside_them(lines):
    (lines / "book" / "0.wav").write_bytes(b"")
    with pytest.warns(UserWarning, match="both images and recordings; the images are used"):
        found, skipped = read(lines)
    assert [line.text for line in found] == TEXTS and not skipped


def test_workers_and_shares_give_the_same_lines(lines, monkeypatch):
    (lines / "book" / "4.png").write_bytes(b"")
    want, skipped = read(lines)
    monkeypatch.setattr(preparing, "WITHOUT_WORKERS", 1)
    monkeypatch.setattr(preparing, "_FILES_A_TASK", 1)
    found, also_skipped = read(lines, workers=1)
    assert contents(found) == contents(want) and also_skipped == skipped
    shares = [read(lines, share=(index, 3)) for index in range(3)]
    assert sorted(line for share, _ in shares for line in contents(share)) == contents(want)
    assert sum(len(skipped) for _, skipped in shares) == 1


def test_tasks_are_drawn_on_the_callers_thread_and_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(preparing, "WITHOUT_WORKERS", 1)
    monkeypatch.setattr(preparing, "_FILES_A_TASK", 1)
    threads = []

    def tasks():
        for number in range(20):
            threads.append(threading.current_thread())
            yield preparing.Task(number, LineImages(40), b"")

    for taken, (number, _) in enumerate(preparing.prepared(tasks(), workers=1)):
        assert number == taken and len(threads) <= taken + 3
    assert threads == [threading.current_thread()] * 20


class Fatal:
    """A source that ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_dead_worker_is_reported(monkeypatch):
    monkeypatch.setattr(preparing, "WITHOUT_WORKERS", 1)
    tasks = [preparing.Task(0, LineImages(40), b""), preparing.Task(1, LineImages(40), Fatal())]
    with pytest.raises(ValueError, match="a worker process died"):
        list(preparing.prepared(tasks, workers=1))
