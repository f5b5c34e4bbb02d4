"""Manifests as people really save them."""

import csv
import io
import json
import shutil

import pytest
import soundfile

from tests.recognizer.conftest import contents, read, tones

TEXTS = ["007", "NA", '"Well," he said; "no"', "café", '5" =1+1']
ROWS = [(f"book/{index}.png", text) for index, text in enumerate(TEXTS)]


def table(rows=ROWS, header=("path", "text"), **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([header, *rows] if header else rows)
    return file.getvalue()


def objects(**extra):
    return "".join(json.dumps({"Image": path, "TEXT": text} | extra) + "\r\n\r\n" for path, text in ROWS)


FORMS = {
    "bom.csv": "\ufeff" + table(),
    "semicolons.CSV": "sep=;\r\n" + table(delimiter=";", header=("File Name", " Transcription ")),
    "title.csv": "Lines of a book, 1694,\n,,\n\n" + table([row for row in ROWS for row in ((*row, ""), ("", ""))]),
    "old-mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "bare.tsv": "".join(f"{text}\tx\t{path}\n" for path, text in [("path", "sentence"), *ROWS]),
    "headless.tsv": "".join(f"{path}\t{text}\n" for path, text in ROWS),
    "windows.csv": table([(path.replace("/", "\\"), text.replace(" ", "\n")) for path, text in reversed(ROWS)]),
    "breaks.tsv": table([(path, text.replace(" ", "\n")) for path, text in ROWS], delimiter="\t"),
    "lines.jsonl": "\ufeff" + objects(),
    "nemo.json": objects(duration=1.5).encode("utf-16"),
}


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_like_a_clean_one(lines, name):
    found, skipped = read(write(lines, name, FORMS[name]))
    assert [line.text for line in found] == TEXTS and not skipped
    assert contents(found) == contents(read(write(lines, "clean.csv", table()))[0])


def test_splits_by_column_or_by_folder(lines):
    path = write(
        lines, "all.csv", table([(*row, "ab"[index % 2]) for index, row in enumerate(ROWS)], ("path", "text", "Split"))
    )
    assert [line.text for line in read(path, "b")[0]] == TEXTS[1::2]
    assert len(read(write(lines, "all.csv", table()), "book")[0]) == 5


def test_bad_rows_are_named_and_skipped(lines):
    found, skipped = read(
        write(lines, "m.csv", "path,text\nbook/0.png,a\nbook/1.png,a,b\nbook/2.png\n,a\ngone.png,a\n")
    )
    causes = {
        "m.csv, line 3": "more cells",
        "m.csv, line 4": "empty",
        "m.csv, line 5": "needs both",
        "gone.png": "No such",
    }
    assert len(found) == 1 and all(cause in skipped.pop(name) for name, cause in causes.items()) and not skipped
    rows = (
        '{"path": "book/0.png", "text": 1.50}',
        '{"path": "book/1.png"',
        "[1]",
        '{"path": "book/1.png", "text": "\\ud800"}',
    )
    found, skipped = read(write(lines, "m.jsonl", "\n".join(rows)))
    assert [line.text for line in found] == ["1.50"] and len(skipped) == 3
    assert "more cells" in read(write(lines, "m.csv", "book/0.png,a, b\nbook/1.png,c"))[1]["m.csv, line 1"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("m.csv", "path,text,Sentence\na.png,a,b", "ambiguous: both 'text' and 'sentence' could be the text"),
        ("m.jsonl", '{"image": "a.png", "path": "b.png", "text": "a"}', "could be the file"),
        ("m.csv", "name,words\na,b", "no header with a column of files"),
        ("m.csv", 'path,text\nbook/0.png,"open\nbook/1.png,b', "quotes of the row after line 1 do not match"),
        ("m.csv", b"path,text\nbook/0.png,caf\xe9", "line 2 is not UTF-8"),
        ("m.csv", "path,speaker\nbook/0.png,Ann", "no header with a column of files"),
        ("m.csv", 'path,text\nbook/0.png,"a\nbook/1.png,b"', "closes on line 3 takes in other rows"),
        ("m.csv", "path,text\n", "no rows with both"),
        ("m.json", "[]", "one object on each line"),
        ("m.csv", "path,text\na.png,a\nb.wav,b", "both images and recordings"),
    ],
)
def test_a_manifest_that_cannot_be_read_names_the_cause(lines, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(write(lines, name, content))


def test_the_layouts_of_speech_corpora(tmp_path):
    (clips := tmp_path / "clips").mkdir()
    for name, text in (("1-2-0", "ab"), ("1-2-1", "ca")):
        soundfile.write(clips / f"{name}.flac", tones(text), 16000)
    soundfile.write(tmp_path / "whole.flac", tones("abca"), 16000)
    (clips / "1-2.trans.txt").write_text('1-2-0 "ab"\r\n\r\n1-2-1 ca\r\n1-2-9 lost')
    shutil.copy(clips / "1-2-0.flac", clips / "cover.png")
    librispeech, skipped = read(clips)
    assert skipped == {"1-2-9 in 1-2.trans.txt": "there is no recording beside it"}
    voice = write(tmp_path, "train.tsv", 'client_id\tpath\tsentence\tage\nx\t1-2-0.flac\t"ab"\t\nx\t1-2-1.flac\tca\t\n')
    rows = [
        {"audio_filepath": "whole.flac", "offset": at, "duration": 0.4, "text": text}
        for at, text in ((0, '"ab"'), (0.4, "ca"))
    ]
    nemo = write(tmp_path, "nemo.json", "\n".join(map(json.dumps, rows)))
    (clips / "1-2.trans.txt").unlink()
    (clips / "1-2-0.txt").write_text('"ab"')
    (clips / "1-2-1.LAB").write_text("ca")
    for path in (voice, nemo, clips):
        assert [line[1:] for line in contents(read(path)[0])] == [line[1:] for line in contents(librispeech)]
