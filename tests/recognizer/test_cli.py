"""The commands, as a user runs them."""

import json
import re
import shutil
import tarfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import ctckit
from ctckit.runtime.cpu.kernel import Kernel
from tests.helpers import ctckit_output
from tests.recognizer.conftest import TEXTS
from tests.recognizer.test_model import LINE, MODEL, TEXT


def test_train_then_evaluate_and_recognize(command, lines, tmp_path, on_hardware):
    model, device = tmp_path / "new" / "model", ["--device", on_hardware.name]
    (lines / "book" / "[red]lost.png").write_bytes(b"")
    trained = command("train", lines, "--out", model, "--epochs", 400, *device)
    assert trained.out == f"{model}\n" and "skipped book/[red]lost.png" in trained.err
    assert re.search(r"epoch 400  loss [\d.]+  character errors [\d.]+%", trained.err)
    read = command("recognize", model, *[lines / "book" / f"{index}.png" for index in range(5)], *device).out
    rates = json.loads(command("evaluate", model, lines, "--json", *device).out)
    assert rates["cer"] == ctckit.error_rates(TEXTS, read.splitlines()).cer < 0.1
    assert (rates["characters"], rates["lines"], rates["skipped"]) == (23, 5, 1)


def test_validation_lines_are_held_out_and_time_is_kept(command, lines, tmp_path):
    (lines / "held").mkdir()
    for file in list(lines.glob("book/[01].*")):
        shutil.move(file, lines / "held")
    for way in (["--valid-split", "held"], ["--valid", lines / "held"]):
        log = command("train", lines, "--out", tmp_path / way[0], *way, "--minutes", 0.01).err
        assert "Training on 3 lines" in log and "on validation lines" in log
        losses = re.findall(r"loss ([\d.]+)", log)
        assert len(set(losses[:3])) == len(losses[:3])
    assert "none to train on" in command("train", lines, "--out", tmp_path / "no", "--valid", lines, status=2).err


def test_same_seed_same_model_and_no_overwriting_unasked(command, lines, tmp_path):
    train = "train", lines, "--out", tmp_path, "--epochs", 2, "--device", "cpu"
    weights = []
    for options in ([], ["--overwrite"], ["--overwrite", "--seed", 1]):
        command(*train, *options)
        weights.append((tmp_path / "model.safetensors").read_bytes())
    assert weights[0] == weights[1] != weights[2]
    assert "pass --overwrite" in command(*train, status=2).err
    assert (tmp_path / "model.safetensors").read_bytes() == weights[2]


def test_one_bad_file_does_not_stop_the_rest(command, tmp_path):
    result = command("recognize", MODEL, LINE, tmp_path / "gone.png", LINE, status=2)
    assert result.out == f"{TEXT}\n\n{TEXT}\n" and "gone.png: No such file" in result.err
    first, second = map(
        json.loads, command("recognize", MODEL, LINE, tmp_path, "--format", "json", status=2).out.splitlines()
    )
    assert (first["file"], first["text"], first["words"][0]["text"]) == (str(LINE), TEXT, "2718")
    assert second["error"].startswith("the folder holds no")
    assert "the folder holds no" in command("recognize", MODEL, tmp_path, "--format", "alto", status=2).err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["train", "nowhere", "--out", "model"], "nowhere does not exist"),
        (["train", "."], "--out"),
        (["train", ".", "--out", "model", "--epochs", "0"], "--epochs"),
        (["train", ".", "--out", "model", "--minutes", "nan"], "--minutes must be above 0"),
        (["train", ".", "--out", "model", "--device", "gpu"], "try cpu or cuda"),
        (["train", ".", "--out", "model", "--device", "cuda:99"], "not available"),
        (["train", ".", "--out", LINE / "model"], "not a writable folder"),
        (["evaluate", ".", "."], "it has no ctckit.json"),
        (["recognize", MODEL, LINE, "--format", "docx"], "--format"),
        (["recognize", MODEL, LINE, "--format", "srt"], "this model reads images"),
        (["recognize", MODEL, LINE, LINE, "--format", "vtt"], "pass --out-dir"),
        (["recognize", MODEL, LINE, "--plot", "picture.gif"], "--plot must end in"),
        (["recognize", MODEL, LINE, "--plot", LINE, "--overwrite"], "is an input"),
        (["recognize", MODEL, LINE, "--lm", LINE], "not an ARPA file"),
        (["align", MODEL, LINE, "words.txt"], "words.txt: No such file"),
        (["align", MODEL, LINE, "talk.srt"], "talk.srt: No such file"),
        (["lm", "text", "--out", "text", "--overwrite"], "is the text itself"),
        (["align", MODEL, LINE, "1" * 99], "needs 197 frames"),
        (["train", ".", "--out", "model", "--patience", 2], "--patience needs --valid"),
        (["recognise"], "No such command"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = command(*arguments, status=2)
    assert not result.out and result.err.count("\n") == 1 and message in result.err and not list(tmp_path.iterdir())


def test_evaluate_lists_confusions_and_the_worst_lines(command, tmp_path):
    shutil.copy(LINE, tmp_path)
    texts = "2718 904 356", "2118 914 356.", "x", "2718 90 356"
    (tmp_path / "all.csv").write_text("\n".join(["file,text", *(f"line.png,{text}" for text in texts), "gone.png,1"]))
    report = json.loads(command("evaluate", MODEL, tmp_path / "all.csv", "--json", "--list", 2).out)
    assert [(line["errors"], line["reference"]) for line in report["worst"]] == [(12, "x"), (3, texts[1])]
    assert report["confusions"][0] == {"reference": "", "hypothesis": " ", "count": 2}
    text = command("evaluate", MODEL, tmp_path / "all.csv", "--strict", "--loose", "--list", 99, status=2).out
    assert "1 skipped" in text and "'1' read as '7'" in text and "'.'" not in text and "text: 2718 90 356" in text


def test_align_and_plot_a_line(command, tmp_path):
    rows = command("align", MODEL, LINE, "2718, 904 356", "--plot", tmp_path / "line.png").out.splitlines()
    read = json.loads(command("recognize", MODEL, LINE, "--format", "json").out)["words"]
    assert rows == [
        f"{word['start']}\t{word['end']}\t{text}" for word, text in zip(read, ["2718,", "904", "356"], strict=True)
    ]
    assert Image.open(tmp_path / "line.png").width > 300


def test_warming_leaves_nothing_to_compile(command, monkeypatch):
    assert "Compiling bfloat16 on cpu" in command("info", "--warm").err
    monkeypatch.setattr(Kernel, "_load", lambda *_: pytest.fail("a kernel was left out"))
    scores = torch.zeros(9, 2, 5, dtype=torch.bfloat16, requires_grad=True)
    ctckit.ctc_loss(ctckit.sequence_mask(scores, [3, 2]), [[1], [2]]).backward()
    command("recognize", MODEL, LINE, "--beam", 2, "--device", "cpu")


def test_info_help_and_version(command):
    report = command("info").out
    assert torch.__version__.split("+")[0] in report and "SIMD kernels" in report
    assert ("CUDA kernels for sm_" in report) == torch.cuda.is_available()
    assert all(name in command().out for name in ("demo", "train", "evaluate", "recognize", "info"))
    assert command("--version").out == f"{ctckit.__version__}\n"


@pytest.mark.slow
@pytest.mark.xdist_group("ocr")
def test_defaults_learn_seventeenth_century_print(ocr):
    data, model = ocr
    for split, count, most in (("test", 215, 0.035), ("test-unseen-book", 100, 0.05)):
        rates = json.loads(ctckit_output("evaluate", model, data, "--split", split, "--json"))
        print(split, rates)
        assert rates["lines"] == count and rates["cer"] <= most


def test_beam_search_options(command, tmp_path):
    ctckit.NgramLM.estimate([TEXT], 2).save(tmp_path / "lm")
    for options in (["--beam", 4], ["--lm", tmp_path / "lm"], ["--hotword", "904", "--hotword", "2718"]):
        reading = json.loads(command("recognize", MODEL, LINE, "--format", "json", *options).out)
        bonus = reading["score"] - reading["acoustic_score"] - 0.5 * reading["lm_score"]
        assert reading["text"] == TEXT and bonus == pytest.approx(
            {"--beam": 0, "--lm": 4.5, "--hotword": 20}[options[0]]
        )
    assert "ctckit: warning: 0% of the hotwords" in command("recognize", MODEL, LINE, "--hotword", "é").err


@pytest.mark.slow
@pytest.mark.xdist_group("ocr")
def test_a_character_model_of_the_training_text_lowers_the_error(command, ocr, tmp_path):
    data, model = ocr
    with tarfile.open(data) as archive:
        texts = [archive.extractfile(file).read() for file in archive if re.search("/train/.*txt$", file.name)]
        archive.extractall(tmp_path / "coarse", [file for file in archive if "/test/" in file.name], filter="data")
    # Sharp lines leave so few errors that the gain is less than what two runs of training differ by.
    for path in (tmp_path / "coarse").rglob("*.png"):
        image = Image.open(path).convert("L")
        image.resize((image.width * 14 // image.height, 14)).save(path)
    (tmp_path / "text").write_bytes(b"\n".join(texts))
    command("lm", tmp_path / "text", "--chars", "--out", tmp_path / "lm.arpa")
    evaluation = "evaluate", model, tmp_path / "coarse", "--json"
    greedy, searched = (json.loads(command(*evaluation, *more).out) for more in ([], ["--lm", tmp_path / "lm.arpa"]))
    assert searched["cer"] < 0.85 * greedy["cer"]


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_is_one_line(command, monkeypatch, allocate):
    monkeypatch.setattr(ctckit.Recognizer, "_read_several", lambda *_: allocate(1 << 58))
    assert command("recognize", MODEL, LINE, status=2).err.startswith("ctckit: out of memory")


def test_threads_leave_the_warning_filters_alone():
    read = ctckit.Recognizer.load(MODEL).recognize
    before = read(LINE) and list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert {found[0].text for found in pool.map(read, [LINE] * 100)} == {TEXT}
    assert warnings.filters == before
