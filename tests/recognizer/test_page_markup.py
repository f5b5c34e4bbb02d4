"""Writing back loses nothing, and whatever is not read is named."""

import json
import random

import pytest
from lxml import etree, html

from ctckit.recognizer.pages import layout
from tests.recognizer import sheets
from tests.recognizer.conftest import read
from tests.recognizer.sheets import (
    FIRST,
    SECOND,
    THIRD,
    alto_line,
    alto_text,
    line,
    paddle,
    page,
    reading,
    region,
    sheet,
)


def written(command, path, form, *more, status=0, is_valid=True):
    root = etree.fromstring(command("recognize", paddle(), path, "--format", form, *more, status=status).out.encode())
    if is_valid:
        sheets.schema(root.nsmap[None]).assertValid(root)
    return root


def readings(element):
    return [
        (each.findtext("{*}Unicode"), each.get("comments", "").split(" ")[0])
        for each in element.findall("{*}TextEquiv")
    ]


@pytest.mark.parametrize("version", ["2016-07-15", "2017-07-15", "2019-07-15"])
def test_other_readings_keep_their_labels_and_a_region_follows_the_order(command, tmp_path, version):
    earlier = reading("Second", 'index="5" comments="guess"') + reading("First", 'index="2" comments="checked"')
    lines = line(1, reading(SECOND, 'comments="checked"'), 'custom="readingOrder {index:1;}"') + line(0, earlier)
    body = region(lines + reading("Whole", 'comments="checked"') + "<TextStyle/>")
    root = written(command, page(tmp_path, sheet(FIRST, SECOND), body, version=version), "page")
    second, first = root.iter("{*}TextLine")
    assert readings(first) == [(FIRST, "ctckit"), ("First", "checked"), ("Second", "guess")]
    assert readings(second) == [(SECOND, "checked")]
    assert readings(first.getparent()) == [(f"{FIRST}\n{SECOND}", "ctckit"), ("Whole", "checked")]
    assert layout.parse(etree.tostring(root)).lines[0].text == FIRST
    assert b"ctckit" in etree.tostring(root[0]) and not root.findtext(".//{*}LastChange").startswith("2020")


def test_transkribus_keeps_its_text_and_tags_but_is_no_longer_ground_truth(command, tmp_path):
    tags = 'custom="place {offset:0; length:3;} date {offset:14; length:8;} sum {offset:4; length:4;}"'
    body = region(line(0, reading("Bay dues paid in March"), tags))
    path = page(tmp_path, sheet(FIRST), body, version="2013-07-15", metadata='<TranskribusMetadata status="GT"/>')
    root = written(command, path, "page", is_valid=False)
    (element,) = root.iter("{*}TextLine")
    assert readings(element) == [(FIRST, "")] and "Bay dues paid in March" in element.get("comments")
    assert element.get("custom") == f"date {{offset:{FIRST.index('in')}; length:8;}} sum {{offset:8; length:4;}}"
    assert root.find(".//{*}TranskribusMetadata").get("status") == "IN_PROGRESS"
    assert "ctckit" in root.findtext(".//{*}Comments")


@pytest.mark.parametrize("form", ["page", "alto"])
@pytest.mark.parametrize("seed", range(3))
def test_words_that_do_not_change_keep_their_markup(command, tmp_path, form, seed):
    choose, texts, lines, expected = random.Random(seed).choice, [FIRST, SECOND, THIRD], "", set()
    for row, text in enumerate(texts):
        old = [each for word in text.split() for each in choose([[word], [word], [], ["x"], [word, "y"]])] or ["z"]
        names = [f"l{row}_w{at + 1}" for at in range(len(old))]  # which new words would also like to have
        expected |= {(name, word) for name, word in zip(names, old, strict=True) if word in text.split()}
        if form == "alto":
            words = (
                f'<String ID="{name}" CONTENT="{word}" STYLE="bold"/>' for name, word in zip(names, old, strict=True)
            )
            lines += alto_line(row, "<SP/>".join(words))
        else:
            shape, style = '<Coords points="0,0 1,1 0,1"/>', '<TextStyle bold="true"/>'
            words = (
                f'<Word id="{name}">{shape}{reading(word)}{style}</Word>' for name, word in zip(names, old, strict=True)
            )
            lines += line(row, "".join(words))
    if form == "alto":
        path = page(tmp_path, sheet(*texts), f'<TextBlock ID="b">{lines}</TextBlock>', alto_text)
    else:
        path = page(tmp_path, sheet(*texts), region(lines))
    root = written(command, path, form)
    bold = {(each.get("ID"), each.get("CONTENT")) for each in root.xpath("//*[@STYLE]")}
    bold |= {(each.get("id"), layout.text_of(each)) for each in root.xpath("//*[*/@bold]")}
    assert bold == expected and [each.text for each in layout.parse(etree.tostring(root)).lines] == texts
    for before in layout.parse(path.read_bytes()).lines:
        assert before.text in texts or before.text in root.xpath("//text()")


@pytest.mark.parametrize("version", [2, 4])
def test_alto_keeps_hyphenation_and_alternatives_and_records_us(command, tmp_path, version):
    place = 'HPOS="1" VPOS="2" WIDTH="3" HEIGHT="4"'
    words = f"""<String {place} CONTENT="Bay"><ALTERNATIVE>Day</ALTERNATIVE></String><SP WIDTH="1" HPOS="1" VPOS="1"/>
    <String {place} CONTENT="dues" WC="0.5"/><SP WIDTH="7" HPOS="1" VPOS="1"/>
    <String {place} CONTENT="col" SUBS_TYPE="HypPart1" SUBS_CONTENT="collected"/><HYP CONTENT="¬"/>"""
    body = f'<TextBlock ID="b" {place}>{alto_line(0, words)}</TextBlock>'
    path = page(tmp_path, sheet("Harbour dues col-"), body, alto_text, version=version)
    path.write_text(path.read_text("utf-8").replace("<PrintSpace>", f"<PrintSpace {place}>"), "utf-8")
    root = written(command, path, "alto", is_valid=version == 4)
    first, _, second, space, third, hyphen = root.find(".//{*}TextLine")
    assert [each.text for each in first.iter("{*}ALTERNATIVE")] == ["Bay dues col¬", "Day"]
    assert (first.get("CONTENT"), second.get("WC"), second.get("HPOS"), space.get("WIDTH")) == (
        "Harbour",
        "0.5",
        "1",
        "7",
    )
    assert (third.get("CONTENT"), third.get("SUBS_CONTENT"), hyphen.get("CONTENT")) == ("col", "collected", "¬")
    assert root.findtext(".//{*}softwareName") == "ctckit"
    assert (root.find(".//{*}OCRProcessing") is not None) == (version == 2)


def test_machine_words_are_not_marked_as_corrected(command, tmp_path):
    lines = alto_line(0, '<String CONTENT="Bay dues" STYLE="bold"/>') + alto_line(1, f'<String CONTENT="{SECOND}"/>')
    path = page(tmp_path, sheet("Harbour dues", SECOND), f'<TextBlock ID="b" CS="true">{lines}</TextBlock>', alto_text)
    root = written(command, path, "alto")
    corrected = root.xpath("//*[@CONTENT][local-name() = 'String'][ancestor-or-self::*/@CS = 'true']/@CONTENT")
    assert corrected == ["dues", *SECOND.split()] and root.xpath("//*[@STYLE]/@CONTENT") == ["dues"]


def test_only_empty_leaves_transcribed_lines_alone(command, tmp_path):
    kept = line(0, reading("By <!-- or hand -->hand", 'comments="checked"'))
    path = page(tmp_path, sheet(FIRST, SECOND), region(kept + line(1, reading(""))))
    assert command("recognize", paddle(), path, "--only-empty").out.splitlines() == ["By hand", SECOND]
    lines = json.loads(command("recognize", paddle(), path, "--only-empty", "--format", "json").out)["lines"]
    assert [each.get("kept") for each in lines] == [True, None]
    for form in ("page", "alto"):
        result = layout.parse(etree.tostring(written(command, path, form, "--only-empty")))
        assert [each.text for each in result.lines] == ["By hand", SECOND]
    first, second = written(command, path, "page", "--only-empty").iter("{*}TextLine")
    assert etree.tostring(first).split(b"<TextEquiv")[1].count(b"<!-- or hand -->") == 1 and len(first) == 2
    assert readings(second) == [(SECOND, "ctckit")]
    assert [each.text for each in read(path)[0]] == ["By hand"]


@pytest.mark.parametrize(
    "points, message",
    [
        ("", "no outline"),
        ("5,nan 9,9", "where numbers belong"),
        ("1,2 3", "odd number"),
        ("0,0 4000000,40", "far outside"),
        ("910,5 990,5 990,50", "lies outside"),
    ],
)
def test_a_faulty_line_is_named_and_does_not_cost_the_page(command, tmp_path, points, message):
    faulty = f'<TextLine id="lost"><Coords points="{points}"/>{reading("Typed")}</TextLine>'
    path = page(tmp_path, sheet(FIRST), region(faulty + line(0, reading(FIRST))) + region("", "bare"))
    result = command("recognize", paddle(), path, status=2)
    assert result.out == FIRST + "\n"
    named, bare, count = result.err.splitlines()
    assert "text line lost" in named and message in named and "region bare" in bare and count == "2 skipped in all"
    assert "Typed" in written(command, path, "page", status=2, is_valid=False).xpath("//text()")
    lines, skipped = read(path)
    assert [each.text for each in lines] == [FIRST] and message in skipped["p.xml, text line lost"]


def test_pages_without_lines_are_named(command, tmp_path):
    sheets.needs_tesseract()
    assert "marks no line" in command("recognize", paddle(), page(tmp_path, sheet(FIRST), ""), status=2).err
    sheet("").save(tmp_path / "a.tif", save_all=True, append_images=[sheet(FIRST)])
    result = command("recognize", paddle(), tmp_path / "a.tif", "--page", status=2)
    assert result.out == FIRST + "\n" and "a.tif, page 1: no line was found" in result.err


def test_hocr_has_paragraphs_baselines_and_the_resolution(command, tmp_path):
    path = page(tmp_path, sheet(FIRST, SECOND), region(line(0) + line(1)))
    command("recognize", paddle(), path, "--format", "hocr", "--out-dir", tmp_path / "out")
    tree = html.fromstring((tmp_path / "out/p.hocr").read_bytes())
    assert tree.find_class("ocr_page")[0].get("title") == 'image "../p.png"; bbox 0 0 900 300; scan_res 300 300'
    (paragraph,) = tree.find_class("ocr_par")
    for row, element in enumerate(paragraph.find_class("ocr_line"), 1):
        box, baseline = (part.split()[1:] for part in element.get("title").split(";"))
        assert abs(float(baseline[0])) < 0.01 and int(box[3]) + int(baseline[1]) == pytest.approx(100 * row, abs=3)
    assert row == 2


def test_a_table_without_any_line_is_named(command, tmp_path):
    table = '<TableRegion id="t"><TableCell id="c" row="0" col="0"/></TableRegion>'
    path = page(tmp_path, sheet(FIRST), region(line(0)) + table)
    assert "region c: it has no lines" in command("recognize", paddle(), path, status=2).err
