"""Folders as libraries and transcription tools deliver them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.recognizer.conftest import read
from tests.recognizer.sheets import (
    FIRST,
    SECOND,
    alto_line,
    alto_text,
    line,
    paddle,
    page_text,
    put,
    reading,
    region,
    sheet,
)
from tests.recognizer.test_model import FRAMED_MODEL

SIZE = sheet(FIRST).size


def as_page(text, image):
    return page_text(SIZE, region(line(0, reading(text))), image)


def as_alto(text, image):
    words = f'<String CONTENT="{text}"/>'
    return alto_text(SIZE, f'<TextBlock ID="b">{alto_line(0, words)}</TextBlock>', image)


def texts_of(path, **options):
    lines, skipped = read(path, **options)
    return [each.text for each in lines], skipped


def test_a_mets_package_with_both_formats_is_read_once(command, tmp_path):
    for volume, text in (("one", FIRST), ("two", SECOND)):
        put(tmp_path / "all" / volume / "master/0001.jp2", sheet(text))
        put(tmp_path / "all" / volume / "alto/0001.xml", as_alto(text, "file:///gone/0001.tif"))
        put(tmp_path / "all" / volume / "page/0001.xml", as_page(text, "0001.jp2"))
        put(tmp_path / "all" / volume / "mets.xml", "<mets/>")
    assert texts_of(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "all") and tmp_path / "a.zip") == (
        [FIRST, SECOND],
        {},
    )
    put(tmp_path / "all/one/thumbs/0001.jpg", sheet(FIRST).reduce(4))
    result = command("recognize", paddle(), tmp_path / "all")
    assert result.out.splitlines() == [FIRST, SECOND] and not result.err
    assert texts_of(tmp_path / "all") == ([FIRST, SECOND], {})

    command("recognize", paddle(), tmp_path / "all", "--format", "alto", "--out-dir", out := tmp_path / "out")
    assert sorted(path.relative_to(out).as_posix() for path in out.rglob("*.*")) == [
        "one/alto/0001.xml",
        "two/alto/0001.xml",
    ]
    assert "<fileName>file:///gone/0001.tif<" in (out / "two/alto/0001.xml").read_text("utf-8")
    command("recognize", paddle(), out, "--format", "page", "--out-dir", again := tmp_path / "far/again")
    assert command("recognize", paddle(), again).out.splitlines() == [FIRST, SECOND]
    assert texts_of(again) == ([FIRST, SECOND], {})


def test_another_volumes_scan_is_never_taken(command, tmp_path):
    put(tmp_path / "xml/two/0001.png", sheet(SECOND))
    put(tmp_path / "scans/two/0001.png", sheet(SECOND))
    put(tmp_path / "xml/two/0001.xml", as_page(SECOND, "0001.png"))
    path = put(tmp_path / "xml/one/0001.xml", as_page(FIRST, "0001.png"))
    assert "pass --images" in command("recognize", paddle(), path, status=2).err
    assert "not under" in command("recognize", paddle(), path, "--images", tmp_path / "scans", status=2).err


def test_two_scans_that_both_fit_are_refused(command, tmp_path):
    for folder in ("recto", "verso"):
        put(tmp_path / folder / "0001.png", sheet(FIRST))
    path = put(tmp_path / "page/0001.xml", as_page(FIRST, "0001.png"))
    assert "could be" in command("recognize", paddle(), path, status=2).err
    assert command("recognize", paddle(), path, "--images", tmp_path / "recto").out == FIRST + "\n"


def test_images_names_the_folder_of_the_scans(command, tmp_path):
    for volume, text in (("one", FIRST), ("two", SECOND)):
        put(tmp_path / "far/scans" / volume / "tif/0001.tif", sheet(text))
        put(tmp_path / "texts" / volume / "alto/0001.xml", as_alto(text, "0001.tif"))
    data, images = tmp_path / "texts", ("--images", tmp_path / "far/scans")
    assert command("recognize", paddle(), data, *images).out.splitlines() == [FIRST, SECOND]
    for source in (data, shutil.make_archive(tmp_path / "a", "gztar", data)):
        assert json.loads(command("evaluate", paddle(), source, "--json", "--strict", *images).out)["cer"] == 0
    assert "on 2 lines" in command("train", data, "--out", tmp_path / "model", "--epochs", 1, *images).err
    assert "is not a folder" in command("evaluate", FRAMED_MODEL, data, "--images", tmp_path / "no", status=2).err


def test_a_scan_with_no_xml_is_named(command, tmp_path):
    put(tmp_path / "one/1.xml", as_page(FIRST, "1.png"))
    for name in ("one/1.png", "one/2.png", "two/1.png"):
        put(tmp_path / name, sheet(FIRST))
    result = command("recognize", paddle(), tmp_path, status=2)
    assert result.out == FIRST + "\n" and "2.png" in result.err and "2 skipped in all" in result.err
    assert set(texts_of(tmp_path)[1]) == {"one/2.png", "two/1.png"}


def test_results_mirror_the_folders_and_are_not_read_again(command, tmp_path):
    for volume, text in (("one", FIRST), ("two", SECOND)):
        put(tmp_path / volume / "0001.png", sheet(text))
        put(tmp_path / volume / "0001.xml", as_page("", "0001.png"))
    command("recognize", paddle(), tmp_path / "one", tmp_path / "two", "--out-dir", out := tmp_path / "out")
    assert [(out / volume / "0001.txt").read_text("utf-8") for volume in ("one", "two")] == [
        f"{FIRST}\n",
        f"{SECOND}\n",
    ]
    for _ in range(2):
        command("recognize", paddle(), tmp_path, "--format", "page", "--out-dir", out, "--overwrite")
    assert len(list(out.rglob("*.xml"))) == 2


@pytest.mark.parametrize("form", ["pages", "lines", "list"])
def test_a_language_model_needs_no_images(command, tmp_path, form):
    data = tmp_path / "data"
    for number, text in enumerate((FIRST, SECOND, SECOND)):
        if form == "pages":
            put(data / f"page/{number}.xml", as_page(text, f"{number}.png"))
            put(data / f"alto/{number}.xml", as_alto(text, f"{number}.png"))
        elif form == "lines":
            put(data / f"{number}.gt.txt", text)
    if form == "list":
        data = put(tmp_path / "data.tsv", f"0.png\t{FIRST}\n1.png\t{SECOND}\n2.png\t{SECOND}\n")
    command("lm", put(tmp_path / "plain.txt", f"{FIRST}\n{SECOND}\n{SECOND}\n"), "--out", tmp_path / "plain.arpa")
    assert not command("lm", data, "--out", tmp_path / "own.arpa").err
    assert (tmp_path / "own.arpa").read_bytes() == (tmp_path / "plain.arpa").read_bytes()


def test_a_faulty_page_does_not_hide_another_volumes_scan_of_the_same_name(command, tmp_path):
    put(tmp_path / "one/1.xml", as_page(FIRST, "1.png"))
    put(tmp_path / "one/2.xml", "<PcGts>")
    for name in ("one/1.png", "one/2.png", "two/2.png"):
        put(tmp_path / name, sheet(FIRST))
    assert "2 skipped in all" in command("recognize", paddle(), tmp_path, status=2).err
    assert set(texts_of(tmp_path)[1]) == {"one/2.xml", "two/2.png"}


@pytest.mark.parametrize(("first", "second"), [("vol1", "vol2"), ("one", "two"), ("scan_1", "scan_2"), ("gt1", "gt2")])
def test_images_never_lends_the_scan_of_the_volume_beside(command, tmp_path, first, second):
    scans = tmp_path / "far"
    put(scans / "lib" / first / "1.png", sheet(FIRST))
    path = put(tmp_path / "lib" / second / "1.xml", as_page(SECOND, "1.png"))
    assert "not under" in command("recognize", paddle(), path, "--images", scans, status=2).err

    put(tmp_path / "lib" / first / "1.xml", as_page(FIRST, "1.png"))
    for source in (tmp_path / "lib", shutil.make_archive(tmp_path / "a", "zip", tmp_path, "lib")):
        texts, skipped = texts_of(Path(source), scans_folder=scans)
        ((name, why),) = skipped.items()
        assert texts == [FIRST] and name.endswith(f"{second}/1.xml") and "not under" in why


@pytest.mark.parametrize(
    ("xml_folder", "scan_folder"), [("alto", "300"), ("corrected", "Images"), ("OCR-D-GT-PAGE", "OCR-D-IMG")]
)
def test_images_finds_a_volumes_scans_where_either_folder_is_named_for_its_files(tmp_path, xml_folder, scan_folder):
    put(tmp_path / "far/vol1" / scan_folder / "1.png", sheet(FIRST))
    put(tmp_path / "lib/vol1" / xml_folder / "1.xml", as_page(FIRST, "1.png"))
    assert texts_of(tmp_path / "lib", scans_folder=tmp_path / "far") == ([FIRST], {})


def test_a_page_never_takes_the_scan_of_the_volume_beside(command, tmp_path):
    put(tmp_path / "vol1" / "1.png", sheet(FIRST))
    path = put(tmp_path / "vol2" / "1.xml", as_page(SECOND, "1.png"))
    assert "pass --images" in command("recognize", paddle(), path, status=2).err
