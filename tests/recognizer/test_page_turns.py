"""Lines and pages are read the right way up, and in their order."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from ctckit.recognizer.features import line_normalization
from ctckit.recognizer.features.outlines import Outline
from ctckit.recognizer.pages import layout, opening, scans, tesseract
from tests.recognizer import sheets
from tests.recognizer.conftest import read
from tests.recognizer.sheets import FIRST, SECOND, THIRD, alto_line, alto_text, line, paddle, page, region, sheet

FOOT, MIDDLE, TOP = 100, 88, 72
POLYGON = np.array([[96, 64], [600, 64], [600, 112], [96, 112]], float)


def turned(points, size, degrees):
    """Where points lie once an image of that size is turned anticlockwise, found by turning a picture of each."""
    found = []
    for point in np.reshape(points, (-1, 2)).astype(int).tolist():
        (marked := Image.new("L", size)).putpixel(point, 255)
        found.append(np.argwhere(np.asarray(marked.rotate(degrees, expand=True)))[0, ::-1])
    return np.array(found)


def listed(points):
    return " ".join(f"{x},{y}" for x, y in points)


def likeness(cut, other):
    levels = [np.asarray(each.image.resize((120, 10))).ravel() for each in (cut, other)]
    return np.corrcoef(levels)[0, 1]


@pytest.mark.parametrize("height", [FOOT, MIDDLE, TOP])
@pytest.mark.parametrize("step", [1, -1])
def test_any_baseline_gives_the_same_upright_line(command, tmp_path, height, step):
    baseline = np.array([[100, height], [596, height]])[::step]
    (cut,) = line_normalization.cut_lines(sheet(FIRST), [Outline(baseline.astype(float), POLYGON)], 40)
    (boxed,) = line_normalization.cut_lines(sheet(FIRST), [Outline(np.zeros((0, 2)), POLYGON)], 40)
    assert likeness(cut, boxed) > 0.9
    path = page(tmp_path, sheet(FIRST), region(line(0, f'<Baseline points="{listed(baseline)}"/>')))
    assert command("recognize", paddle(), path).out == FIRST + "\n"


def test_real_baselines_give_the_same_lines_from_either_end(real_data, tmp_path):
    shutil.unpack_archive(real_data("ocr/bronod-pages.tar.gz"), tmp_path, filter="data")
    found, scan = opening.described(tmp_path / "bronod/test/0010.xml", scans.Scans())
    outlines = [each.outline for each in found.lines]
    backwards = [each._replace(baseline=each.baseline[::-1]) for each in outlines]
    cuts, others = (line_normalization.cut_lines(scan.grey, own, 40) for own in (outlines, backwards))
    assert len(cuts) > 40 and [cut.image for cut in cuts] == [cut.image for cut in others]


def test_a_line_against_the_custom_of_its_page_is_upside_down_for_training_too():
    image = sheet(*[FIRST] * 6)
    image.paste(image.crop((96, 564, 600, 612)).rotate(180), (96, 564))
    baselines = [[[100, FOOT], [596, FOOT]]] * 5 + [[[596, 76], [100, 76]]]
    outlines = [
        Outline(np.add(own, (0.0, 100 * row)), POLYGON + np.array([0, 100 * row])) for row, own in enumerate(baselines)
    ]
    cuts = line_normalization.cut_lines(image, outlines, 40)
    assert likeness(cuts[0], cuts[5]) > 0.9


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("marks", ["region", "page", "alto", "baseline", "backwards"])
def test_turned_lines(command, tmp_path, degrees, marks):
    upright = sheet(FIRST)
    polygon, image = turned(POLYGON, upright.size, degrees), upright.rotate(degrees, expand=True)
    baseline = turned([[100, FOOT], [596, FOOT]], upright.size, degrees)[:: -1 if marks == "backwards" else 1]
    angle, inner = degrees - 360 * (degrees > 180), f'<Coords points="{listed(polygon)}"/>'
    if marks == "alto":
        shape = f'<Shape><Polygon POINTS="{listed(polygon)}"/></Shape>'
        path = page(
            tmp_path, image, f'<TextBlock ROTATION="{degrees}"><TextLine>{shape}</TextLine></TextBlock>', alto_text
        )
    elif marks in ("region", "page"):
        own = dict.fromkeys(("region", "page"), "") | {marks: f'orientation="{angle}"'}
        path = page(tmp_path, image, region(f"<TextLine>{inner}</TextLine>", more=own["region"]), more=own["page"])
    else:
        path = page(tmp_path, image, region(f'<TextLine>{inner}<Baseline points="{listed(baseline)}"/></TextLine>'))
    assert command("recognize", paddle(), path).out == FIRST + "\n"


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_bare_page_is_turned_and_its_boxes_are_the_scans(command, tmp_path, degrees):
    sheets.needs_tesseract()
    upright = sheet(*[FIRST, SECOND, THIRD] * 2)
    path = sheets.put(tmp_path / "scan.png", upright.rotate(degrees, expand=True))
    found = json.loads(command("recognize", paddle(), path, "--page", "--format", "json").out)
    assert found["text"].splitlines() == [FIRST, SECOND, THIRD] * 2
    left, top, right, bottom = found["lines"][0]["words"][0]["box"]
    (x, y), (other_x, other_y) = turned([[160, 88], [290, 88]], upright.size, degrees)
    assert left < x < right and top < y < bottom and not (left < other_x < right and top < other_y < bottom)
    if degrees == 270:
        command("recognize", paddle(), path, "--page", "--format", "page", "--out-dir", tmp_path / "out")
        written = layout.parse((tmp_path / "out/scan.xml").read_bytes())
        sheets.schema(written.root.nsmap[None]).assertValid(written.root)
        assert {each.outline.turn for each in written.lines} == {-90}


@pytest.mark.parametrize("direction", ["ltr", "rtl"])
def test_columns_follow_the_direction_and_tesseract_gets_the_resolution(monkeypatch, direction):
    sheets.needs_tesseract()
    image, column = Image.new("L", (1400, 900), 255), sheet(*[FIRST, SECOND] * 7).crop((0, 50, 700, 1450))
    for row in range(14):
        for left in (0, 700):
            image.paste(column.crop((0, 100 * row + 10, 700, 100 * row + 65)), (left, 50 + 55 * row))
    image.info["dpi"], commands, run = (240, 240), [], tesseract.subprocess.run
    monkeypatch.setattr(tesseract.subprocess, "run", lambda own, **more: commands.append(own) or run(own, **more))
    found = tesseract.find_lines(opening.Scan.of(image, None), "", direction, lambda outlines: False)
    on_the_right = [each.outline.polygon[:, 0].min() > 700 for each in found.lines]
    assert on_the_right == [direction == "rtl"] * 14 + [direction == "ltr"] * 14
    assert "user_defined_dpi=240" in commands[0]


@pytest.mark.parametrize(
    "version, unit, scale, has_size",
    [
        (4, "mm10", 254 / 300, False),
        (4, "inch1200", 4, False),
        (2, "", 254 / 300, True),
        (2, "", 254 / 300, False),
        (2, "", 1, True),
        (3, "", 1, False),
    ],
)
def test_altos_units(command, tmp_path, version, unit, scale, has_size):
    image, body = (
        sheet(FIRST, SECOND),
        "<TextBlock>" + alto_line(1, f'<String CONTENT="{SECOND}"/>', scale=scale) + "</TextBlock>",
    )
    sheets.put(tmp_path / "p.png", image)
    size = np.multiply(image.size, scale).tolist() if has_size else None
    path = sheets.put(tmp_path / "p.xml", alto_text(size, body, version=version, unit=unit))
    assert command("recognize", paddle(), path).out == SECOND + "\n"
    assert len(read(path)[0]) == 1
    if scale != 1 and not has_size:
        image.save(tmp_path / "p.png")
        assert "no resolution" in command("recognize", paddle(), path, status=2).err


@pytest.mark.parametrize(
    "links, expected", [("", "acbd"), ("ab bc", "abcd"), ("da ac", "bdac"), ("ab bc ca", "dabc"), ("ax", "acbd")]
)
def test_idnext_orders_blocks_and_loses_none(links, expected):
    following = {own: f'IDNEXT="{other}"' for own, other in links.split()}
    blocks = "".join(
        f'<TextBlock ID="{name}" {following.get(name, "")}>{alto_line(0, "")}</TextBlock>' for name in "acbd"
    )
    assert "".join(each.id for each in layout.parse(alto_text(None, blocks).encode()).regions) == expected


@pytest.mark.parametrize("form", ["roles", "transkribus", "unnumbered", "alto"])
def test_tables_go_row_by_row(command, tmp_path, form):
    texts, image, cells = [["Oak", "Ash"], ["Elm", "Yew"]], Image.new("L", (1400, 300), 255), ""
    for column in (0, 1):  # as Transkribus lists them
        image.paste(sheet(*(own[column] for own in texts), width=700), (700 * column, 0))
        for row in (0, 1):
            points = listed((POLYGON + np.array([700 * column, 100 * row + 3 * column])).astype(int))
            coords, shape = f'<Coords points="{points}"/>', f'<Shape><Polygon POINTS="{points}"/></Shape>'
            role = f'<Roles><TableCellRole rowIndex="{row}" columnIndex="{column}"/></Roles>' * (form == "roles")
            cells += {
                "transkribus": f'<TableCell row="{row}" col="{column}"><TextLine>{coords}</TextLine></TableCell>',
                "alto": f"<TextBlock>{shape}<TextLine>{shape}</TextLine></TextBlock>",
            }.get(form, f"<TextRegion>{coords * (not role)}{role}<TextLine>{coords}</TextLine></TextRegion>")
    if form == "alto":
        path = page(tmp_path, image, f'<ComposedBlock ID="t" TYPE="table">{cells}</ComposedBlock>', alto_text)
    else:
        empty = '<TableCell row="2" col="0"/>' * (form == "transkribus")
        path = page(tmp_path, image, f'<TableRegion id="t">{cells}{empty}</TableRegion>')
    lines = json.loads(command("recognize", paddle(), path, "--format", "json").out)["lines"]
    found = [(each["table"], each["row"], each["column"], each["text"]) for each in lines]
    assert found == [("t", row, column, texts[row][column]) for row in (0, 1) for column in (0, 1)]
