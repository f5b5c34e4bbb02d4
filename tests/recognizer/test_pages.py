"""PAGE XML and ALTO in and out, bare pages, and lines that are not neatly cropped."""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from lxml import etree, html
from PIL import Image, ImageDraw, ImageFont, ImageOps

import ctckit
from ctckit import Recognizer
from ctckit.recognizer.pages import layout
from tests.helpers import optional, package_folder, unavailable
from tests.recognizer.conftest import contents, read
from tests.recognizer.sheets import FIRST, SECOND, SHEET_FONT, paddle, schema, sheet
from tests.recognizer.test_model import FRAMED_MODEL, LINE, TEXT

TEXTS = ["2718 904 356", "31 41592 65", "8080 17 2024"]
FONT = ImageFont.load_default(30)
SIZE = 400, 300


def box(row):
    return 40, 40 + 70 * row, 40 + round(FONT.getlength(TEXTS[row])), 80 + 70 * row


def picture():
    image = Image.new("L", SIZE, 200)
    for row, text in enumerate(TEXTS):
        ImageDraw.Draw(image).text(box(row)[:2], text, 40, FONT)
    return image


def page_xml(version="2019-07-15", image="scan.png"):
    """Its reading order puts the second region first."""

    def line(row):
        left, top, right, bottom = box(row)
        return f"""<TextLine id="l{row}" custom="readingOrder {{index:{row};}}">
            <Coords points="{left},{top} {right},{top} {right},{bottom} {left},{bottom}"/>
            <Baseline points="{left},{bottom - 10} {right},{bottom - 10}"/>
            <TextEquiv><Unicode>{TEXTS[row]}</Unicode></TextEquiv><TextStyle bold="true"/></TextLine>"""

    return f"""<?xml version="1.0" encoding="UTF-8"?>
    <PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/{version}"><Metadata><Creator>x</Creator>
    <Created>2024-01-01T00:00:00</Created><LastChange>2024-01-01T00:00:00</LastChange></Metadata>
    <Page imageFilename="{image}" imageWidth="400" imageHeight="300"><ReadingOrder><OrderedGroup id="o">
    <RegionRefIndexed index="1" regionRef="b"/><RegionRefIndexed index="0" regionRef="a"/></OrderedGroup></ReadingOrder>
    <TextRegion id="b" custom="structure {{type:Note;}}"><Coords points="0,170 399,170 399,299"/>{line(2)}</TextRegion>
    <TextRegion id="a"><Coords points="0,0 399,0 399,170"/>{line(1)}{line(0)}</TextRegion></Page></PcGts>"""


def alto(version=4, unit="pixel", scale=1):
    def line(row):
        left, top, right, bottom = (scale * each for each in box(row))
        words = "<SP/>".join(f'<String CONTENT="{word}"/>' for word in TEXTS[row].split())
        place = f'HPOS="{left}" VPOS="{top}" WIDTH="{right - left}" HEIGHT="{bottom - top}" BASELINE="{bottom}"'
        return f'<TextLine ID="l{row}" {place}>{words}</TextLine>'

    return f"""<alto xmlns="http://www.loc.gov/standards/alto/ns-v{version}#"><Description>
    <MeasurementUnit>{unit}</MeasurementUnit><sourceImageInformation><fileName>C:\\scans\\scan.png</fileName>
    </sourceImageInformation></Description><Layout>
    <Page ID="p" PHYSICAL_IMG_NR="1" WIDTH="{400 * scale}" HEIGHT="{300 * scale}"><PrintSpace>
    <TextBlock ID="a">{line(0)}{line(1)}</TextBlock><TextBlock ID="b">{line(2)}</TextBlock>
    </PrintSpace></Page></Layout></alto>"""


FORMS = {
    "escriptorium": page_xml().encode("utf-8-sig"),
    "transkribus": page_xml("2013-07-15", "renamed.jpg").replace("\n", "\r\n").encode(),
    "utf-16": page_xml().replace("UTF-8", "UTF-16").encode("utf-16"),
    "alto-4": alto().encode(),
    "alto-3": alto(3, "inch1200", 4).encode(),
}


def write(folder, content):
    (folder / "page").mkdir(parents=True)
    picture().save(folder / "scan.png")
    (folder / "mets.xml").write_text("<mets/>")
    (path := folder / "page" / "scan.xml").write_bytes(content)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_pages_as_data_and_as_input(command, tmp_path, form):
    path = write(folder := tmp_path / "export", FORMS[form])
    assert command("recognize", FRAMED_MODEL, folder).out.splitlines() == TEXTS
    found, skipped = read(folder)
    assert [line.text for line in found] == TEXTS and not skipped
    for other in (path, path.parent, *(shutil.make_archive(tmp_path / "a", kind, folder) for kind in ("zip", "gztar"))):
        assert [line[1:] for line in contents(read(tmp_path / other)[0])] == [line[1:] for line in contents(found)]
    assert json.loads(command("evaluate", FRAMED_MODEL, folder, "--json").out)["cer"] == 0


def assert_boxes_fit(words):
    """Each digit's middle, by the font's measures, is in its box."""
    middles = [
        (40 + FONT.getlength(text[: at + 1]) - FONT.getlength(letter) / 2, 60 + 70 * row)
        for row, text in enumerate(TEXTS)
        for at, letter in enumerate(text)
        if letter != " "
    ]
    for (x, y), (left, top, right, bottom) in zip(middles, words, strict=True):
        assert left - 3 <= x <= right + 3 and right - left < 30 and y - 35 < top < y < bottom < y + 35


@pytest.mark.parametrize("form", ["escriptorium", "alto-4", "alto-3"])
@pytest.mark.parametrize("output", ["alto", "page"])
def test_results_are_valid_and_keep_regions_ids_and_order(command, tmp_path, form, output):
    path = write(tmp_path, FORMS[form].replace(b"904", b"wrong"))
    command("recognize", FRAMED_MODEL, path, "--format", output, "--out-dir", tmp_path / "out")
    page = layout.parse(content := (tmp_path / "out" / "scan.xml").read_bytes())
    if not (form == "alto-3" and output == "alto"):
        schema(etree.QName(page.root).namespace).assertValid(page.root)
    assert [(region.id, [line.id for line in region.lines]) for region in page.regions] == [
        ("a", ["l0", "l1"]),
        ("b", ["l2"]),
    ]
    assert [line.text for line in page.lines] == TEXTS
    assert (b"type:Note" in content) == (form == "escriptorium" and output == "page")
    glyphs = [glyph for line in page.lines for glyph in line.element.iter("{*}Glyph")]
    if output == "page":
        points = [[point.split(",") for point in glyph[0].get("points").split()] for glyph in glyphs]
        assert_boxes_fit(np.array(points, int)[:, [0, 2]].reshape(-1, 4))
    elif form == "alto-3":
        assert not glyphs and 120 < int(page.root.find(".//{*}String").get("HPOS")) < 200
    else:
        boxes = np.array([[glyph.get(name) for name in ("HPOS", "VPOS", "WIDTH", "HEIGHT")] for glyph in glyphs], int)
        assert_boxes_fit(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]))


def test_json_hocr_and_a_picture(command, tmp_path):
    path = write(tmp_path, FORMS["escriptorium"])
    page = json.loads(command("recognize", FRAMED_MODEL, path, "--format", "json", "--plot", tmp_path / "p.png").out)
    assert page["text"].splitlines() == TEXTS and Image.open(tmp_path / "p.png").size == (1600, 2400)
    assert_boxes_fit([each["box"] for line in page["lines"] for word in line["words"] for each in word["characters"]])
    tree = html.fromstring(command("recognize", FRAMED_MODEL, path, "--format", "hocr", "--beam", 4).out.encode())
    assert [" ".join(line.text_content().split()) for line in tree.find_class("ocr_line")] == TEXTS
    first = page["lines"][0]["words"][0]["box"]
    assert tree.find_class("ocrx_word")[0].get("title").startswith("bbox {} {} {} {}; x_wconf".format(*first))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('imageWidth="400" imageHeight="300"', 'imageWidth="1200" imageHeight="900"', "for a page of 1200 x 900"),
        ("</Page>", "", "not well-formed"),
        ("<PcGts", '<!DOCTYPE x [<!ENTITY e SYSTEM "mets.xml">]><PcGts', "entities"),
        ("scan.png", "gone.png", "'gone.png' is neither beside it"),
    ],
)
def test_pages_that_cannot_be_used(command, tmp_path, old, new, message):
    path = write(tmp_path, page_xml().replace(old, new).encode()).rename(tmp_path / "other.xml")
    assert message in command("recognize", FRAMED_MODEL, path, status=2).err
    assert message in command("evaluate", FRAMED_MODEL, tmp_path, status=2).err


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pdf"])
def test_tesseract_finds_the_lines_of_bare_pages(command, tmp_path, name):
    if not shutil.which("tesseract"):
        unavailable("Tesseract is not installed")
    more = {} if name == "a.png" else {"save_all": True, "append_images": [picture()], "resolution": 200}
    picture().save(path := tmp_path / name, **more)
    assert command("recognize", FRAMED_MODEL, path, "--page").out.splitlines() == TEXTS * (1 + bool(more))
    command("recognize", FRAMED_MODEL, path, "--page", "--format", "alto", "--out-dir", out := tmp_path / "out")
    assert not more or command("recognize", FRAMED_MODEL, out).out.splitlines() == TEXTS * 2


def test_tags_on_letters_go_with_the_text_that_they_counted(command, tmp_path):
    content = page_xml().replace(';}">\n', ';} person {offset:0; length:2;}">').replace(f">{TEXTS[1]}<", ">wrong<")
    path = write(tmp_path, content.replace("<PcGts", "<!--a remark--><PcGts").encode())
    result = command("recognize", FRAMED_MODEL, path, "--format", "page").out
    tags = [line.element.get("custom") for line in layout.parse(result.encode()).lines]
    assert ["person" in each for each in tags] == [True, False, True] and tags[1] == "readingOrder {index:1;}"
    assert "<!--a remark-->" in result


def test_hints_about_pages(command, tmp_path, monkeypatch):
    (line := picture().crop(box(0))).save(tmp_path / "a.tif", save_all=True, append_images=[line])
    assert "has 2 pages" in command("recognize", FRAMED_MODEL, tmp_path / "a.tif", status=2).err
    Image.fromarray(np.tile(picture(), (2, 1))).save(tmp_path / "a.png")
    assert "pass --page" in command("recognize", FRAMED_MODEL, tmp_path / "a.png", status=2).err
    recognizer = Recognizer.load(FRAMED_MODEL)
    for source, message in (("a.tif", "has 2 pages"), ("a.png", "looks like a page")):
        with pytest.raises(ValueError, match=message):
            recognizer.recognize(tmp_path / source)
    with pytest.raises(ValueError, match="looks like a page"):
        recognizer.scores(np.tile(picture(), (2, 1)))
    monkeypatch.setenv("PATH", "")
    assert "apt install tesseract-ocr" in command("recognize", FRAMED_MODEL, tmp_path / "a.png", "--page", status=2).err


def translucent(image):
    return Image.fromarray(np.dstack([0 * np.asarray(image)] * 3 + [(0.45 * (255 - np.asarray(image))).astype("u1")]))


def crowded(image):
    """With half of another line above it and below, as a loose crop has."""
    levels, half = np.asarray(image), image.height // 2
    return Image.fromarray(np.vstack([levels[-half:, ::-1], levels, levels[:half, ::-1]]))


SPOILED = {
    "margins": lambda image: ImageOps.expand(image, (150, 60, 20, 2 * image.height), 255),
    "skew": lambda image: image.rotate(2, Image.Resampling.BICUBIC, True, fillcolor=255),
    "other skew": lambda image: image.rotate(-2, Image.Resampling.BICUBIC, True, fillcolor=255),
    "grey": lambda image: Image.fromarray(np.uint8(np.asarray(image) * np.linspace(0.3, 0.5, image.width) + 50)),
    "inverted": ImageOps.invert,
    "translucent": translucent,
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_spoiled_line_reads_like_a_clean_one(name):
    assert Recognizer.load(FRAMED_MODEL).recognize(SPOILED[name](Image.open(LINE).convert("L")))[0].text == TEXT


@pytest.mark.parametrize("gap", [1, 2, 4])
def test_bits_of_the_neighbouring_lines_are_not_read(gap):
    line = Image.open(LINE).convert("L")
    inked = np.flatnonzero((np.asarray(line) < 128).any(1))
    tight = line.crop((0, inked[0] - gap, line.width, inked[-1] + 1 + gap))
    assert Recognizer.load(FRAMED_MODEL).recognize(crowded(tight))[0].text == TEXT


@pytest.mark.slow
@pytest.mark.xdist_group("ocr")
def test_spoiling_real_lines_costs_under_a_point(ocr):
    data, model = ocr
    with tarfile.open(data) as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive if "/test/" in each.name}
    names, recognizer = [name for name in files if name.endswith(".png")], Recognizer.load(model)
    texts, images = (
        [files[name[:-3] + "gt.txt"].decode() for name in names],
        [Image.open(io.BytesIO(files[name])) for name in names],
    )
    clean = ctckit.error_rates(texts, recognizer.recognize(images)).cer
    for name, spoil in SPOILED.items():
        assert ctckit.error_rates(texts, recognizer.recognize(list(map(spoil, images)))).cer <= clean + 0.01, name
    # Where these lines already had bits of their neighbours, they now have two.
    assert ctckit.error_rates(texts, recognizer.recognize(list(map(crowded, images)))).cer <= clean + 0.05


def test_real_pages_read_alike_from_page_xml_and_alto(real_data):
    archive = real_data("ocr/bronod-pages.tar.gz")
    (own, skipped), (other, _) = (read(archive, split) for split in ("test", "test-alto"))
    assert len(own) == 184 and not skipped
    assert [line[1:] for line in contents(own)] == [line[1:] for line in contents(other)]


def test_paddleocr_reads_lines_and_pages(command, tmp_path):
    model = paddle()
    picture().crop(box(0)).convert("RGB").save(tmp_path / "line.png")
    assert command("recognize", model, tmp_path / "line.png", "--beam", 4).out.replace(" ", "") == "2718904356\n"
    page = json.loads(command("recognize", model, write(tmp_path, alto().encode()), "--format", "json").out)
    assert page["text"].replace(" ", "").splitlines() == [text.replace(" ", "") for text in TEXTS]
    assert_boxes_fit([each["box"] for line in page["lines"] for word in line["words"] for each in word["characters"]])

    bare, tokens = optional("onnx").load(model), Recognizer.load(model).vocabulary.tokens
    del bare.metadata_props[:]
    optional("onnx").save(bare, path := tmp_path / "bare.onnx")
    assert "beside it as bare.txt" in command("recognize", path, tmp_path / "line.png", status=2).err
    (tmp_path / "keys.txt").write_text("\n".join(tokens[1:-1]), "utf-8-sig", newline="\r\n")
    assert Recognizer.load(path).vocabulary.tokens == tokens


def test_a_tiffs_preview_is_no_page(tmp_path):
    preview = (line := picture().crop(box(0))).reduce(2)
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    line.save(tmp_path / "a.tif", save_all=True, append_images=[preview])
    assert Recognizer.load(FRAMED_MODEL).recognize(tmp_path / "a.tif")[0].text == TEXTS[0]


@pytest.mark.parametrize("width", [160, 320])
def test_a_paddleocr_model_of_fixed_width_reads_lines_of_any_length(tmp_path, width):
    model = optional("onnx").load(paddle())
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = width
    optional("onnx").save(model, tmp_path / "fixed.onnx")
    texts = ["Oak", FIRST, f"{FIRST} and {SECOND}"]
    lines = [sheet(text, width=1400).crop((90, 64, 110 + SHEET_FONT.getlength(text), 112)) for text in texts]
    assert [found.text for found in Recognizer.load(tmp_path / "fixed.onnx").recognize(lines)] == texts


@pytest.mark.parametrize("name", ["hand.mlmodel", "eng.traineddata", "damaged.onnx", "detector.onnx", "folder"])
def test_a_refused_model_gets_the_kinds_that_open(tmp_path, name):
    path = tmp_path / name
    if name == "detector.onnx":
        (path,) = package_folder("rapidocr").glob("models/*det*.onnx")
    elif name == "folder":
        path.mkdir()
    else:
        path.write_bytes(b"no model")
    with pytest.raises(ValueError, match=r"These open: .*ctckit train.*ctckit export.*PaddleOCR.*Hugging Face"):
        Recognizer.load(path)
