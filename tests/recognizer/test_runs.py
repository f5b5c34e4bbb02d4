"""Training runs: resuming, fine-tuning, stopping early, logging, and several processes."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from ctckit import Recognizer
from ctckit.recognizer.training import checkpoints, loop
from ctckit.recognizer.training.step import TrainingStep
from tests.helpers import optional, output_of, relative_error, start_python
from tests.recognizer.conftest import read
from tests.recognizer.test_model import LINE, MODEL, STORED, TEXT


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def run(lines):
    """A short run's arguments, with two steps an epoch."""
    (lines / "held").mkdir()
    for file in list(lines.glob("book/0.*")):
        shutil.move(file, lines / "held")
    return "train", lines, "--valid-split", "held", "--batch-size", 2, "--seed", 5, "--device", "cpu", "--out"


@pytest.mark.parametrize("hard_cer, epochs", [(100, {"cpu": 8, "cuda": 8}), (-1, {"cpu": 28, "cuda": 84})])
def test_hard_lines_get_a_longer_run(command, lines, tmp_path, monkeypatch, on_hardware, hard_cer, epochs):
    monkeypatch.setattr(loop, "FEWEST_DEFAULT_STEPS", 1)
    monkeypatch.setattr(loop, "HARD_CER", hard_cer)
    log = command("train", lines, "--device", on_hardware.name, "--out", tmp_path / "model").err
    assert int(re.findall(r"epoch (\d+)", log)[-1]) == epochs[on_hardware.name]


def test_resuming_after_any_step_ends_where_an_unbroken_run_does(command, run, tmp_path, monkeypatch):
    command(*run, tmp_path / "whole", "--epochs", 3)
    monkeypatch.setattr(loop, "FEWEST_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop, "MOST_SECONDS_BETWEEN_CHECKPOINTS", 0)
    step = TrainingStep.__call__
    for attempt, allowed in enumerate([0, 1, 2, 1, 9]):
        steps = iter(range(allowed))

        def interrupted(*arguments, steps=steps):
            if next(steps, None) is None:
                raise OSError(28, "No space left on device")
            return step(*arguments)

        monkeypatch.setattr(TrainingStep, "__call__", interrupted)
        length = ["--epochs", 3] * (attempt == 0)
        log = command(*run, tmp_path / "broken", "--resume", *length, status=0 if allowed == 9 else 2).err
    assert "Resuming after step 4" in log and weights(tmp_path / "broken") == weights(tmp_path / "whole")
    ends = [safetensors.torch.load_file(tmp_path / name / checkpoints.NAME) for name in ("whole", "broken")]
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert "epoch" not in command(*run, tmp_path / "broken", "--resume").err
    assert "epoch 4" in command(*run, tmp_path / "broken", "--resume", "--epochs", 4).err


def test_a_killed_run_opens_and_resumes(command, run, tmp_path, threads):
    threads(1)
    process = start_python("-m", "ctckit", *run, tmp_path / "killed", "--epochs", 40, OMP_NUM_THREADS="1")
    try:
        while "epoch 20 " not in (line := process.stderr.readline()):
            assert line, "it ended early"
        time.sleep(0.02)
    finally:
        process.kill()
        process.communicate()
    Recognizer.load(tmp_path / "killed")
    command(*run, tmp_path / "killed", "--resume")
    command(*run, tmp_path / "whole", "--epochs", 40)
    assert (
        weights(tmp_path / "killed") == weights(tmp_path / "whole") and len(list((tmp_path / "killed").iterdir())) == 3
    )


def test_what_cannot_be_resumed(command, run, lines, tmp_path):
    command(*run, out := tmp_path / "model", "--epochs", 1)
    assert "the seed was 5, and is now 6" in command(*run, out, "--resume", "--seed", 6, status=2).err
    (lines / "book" / "1.gt.txt").write_text("AN")
    assert "not those of the earlier run" in command(*run, out, "--resume", status=2).err
    (out / checkpoints.NAME).write_bytes((out / checkpoints.NAME).read_bytes()[:-1])
    assert "cannot resume from" in command(*run, out, "--resume", status=2).err
    (out / checkpoints.NAME).unlink()
    assert "no checkpoint to resume" in command(*run, out, "--resume", status=2).err


@pytest.mark.parametrize("version", range(1, checkpoints.VERSION + 1))
def test_every_version_of_a_checkpoint_resumes(command, tmp_path, version):
    shutil.copy(STORED / f"checkpoint-{version}.safetensors", tmp_path / checkpoints.NAME)
    (tmp_path / "line.csv").write_text(f"path,text\n{LINE},{TEXT}")
    options = "--out", tmp_path, "--resume", "--epochs", 3, "--learning-rate", 1e-4, "--device", "cpu"
    assert "Resuming after step 2" in command("train", tmp_path / "line.csv", *options).err
    assert Recognizer.load(tmp_path).recognize(LINE)[0].text == TEXT


def test_fine_tuning_adds_characters_and_starts_where_the_model_was(command, lines, tmp_path):
    base = Recognizer.load(MODEL)
    assert Recognizer(loop.new_model(read(lines)[0], 0, base._model)).recognize(LINE)[0].text == TEXT
    command("train", lines, "--from", MODEL, "--out", tmp_path, "--epochs", 2)
    tuned = Recognizer.load(tmp_path)
    assert tuned.vocabulary.tokens[: len(base.vocabulary)] == base.vocabulary.tokens and "é" in tuned.vocabulary.tokens
    assert tuned.height == base.height and tuned.recognize(LINE)[0].text == TEXT


def test_a_failed_fine_tuning_keeps_the_model_given_and_a_young_model_is_not_stopped(command, lines, tmp_path):
    (tmp_path / "valid.csv").write_text(f"path,text\n{LINE},{TEXT}")
    train = "train", lines, "--valid", tmp_path / "valid.csv", "--patience", 1, "--epochs", 4, "--out"
    command(*train, tmp_path / "tuned", "--from", MODEL, "--learning-rate", 5)
    assert Recognizer.load(tmp_path / "tuned").recognize(LINE)[0].text == TEXT
    assert "epoch 4" in command(*train, tmp_path / "young").err


def test_early_stopping_and_tensorboard(command, lines, tmp_path):
    events = optional("tensorboard.backend.event_processing.event_accumulator")
    (tmp_path / "valid.csv").write_text(f"path,text\n{LINE},{TEXT}")
    options = "--valid", tmp_path / "valid.csv", "--patience", 2, "--tensorboard", tmp_path / "logs"
    log = command("train", lines, "--from", MODEL, "--out", tmp_path / "model", *options).err
    assert "Stopped early" in log and re.findall(r"epoch (\d+)", log) == ["1", "2"]
    logged = events.EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("valid/cer")
    assert [event.step for event in logged] == [1, 2] and logged[0].value == 0


# One torchrun for all commands, since starting it takes longer than they do. Each process has a folder of its own,
# as it would on another machine.
SEVERAL = """
import json, os, sys, torch
from ctckit.cli.commands import run

os.chdir(os.environ["RANK"])
torch.distributed.init_process_group("gloo")
torch.distributed.init_process_group = torch.distributed.destroy_process_group = lambda *_, **__: None
with open("output", "w") as sys.stdout:
    for arguments in json.loads(sys.argv[1]):
        sys.argv = ["ctckit", *arguments, "--device", "cpu"]
        print(run())
sys.stdout = sys.__stdout__
"""


def test_two_processes(command, lines, tmp_path, monkeypatch):
    """Five lines in batches of four leave one process two and the other three, and the validation line only one."""
    for rank in "01":
        (tmp_path / rank).mkdir()
    (tmp_path / "valid.csv").write_text(f"path,text\n{LINE},{TEXT}")
    (tmp_path / "several.py").write_text(SEVERAL)
    train = "train", lines, "--valid", tmp_path / "valid.csv", "--dropout", 0, "--out"
    files = [*sorted(lines.rglob("*.png")), tmp_path / "gone.png", LINE]
    reading = [["evaluate", MODEL, lines, "--json"], ["recognize", MODEL, *files]]
    commands = [[*train, "model", "--batch-size", 2, "--epochs", 1], *reading]
    commands += [[*train, "timed", "--batch-size", 1, "--minutes", 0.005]]
    monkeypatch.chdir(tmp_path)
    script = "several.py", json.dumps([list(map(str, each)) for each in commands])
    output_of(start_python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, *script))
    assert [path.name for path in (tmp_path / "1").iterdir()] == ["output"]
    assert (tmp_path / "1" / "output").read_text().split() == ["0", "0", "2", "0"]
    alone = [command(*each, "--device", "cpu", status=status).out for each, status in zip(reading, (0, 2), strict=True)]
    assert (tmp_path / "0" / "output").read_text("utf-8") == "model\n0\n{}0\n{}2\ntimed\n0\n".format(*alone)

    def in_float64(norm, x):  # in float32 torch's statistics are off by 1e-5, enough to tip a ReLU and so the gradient
        running = norm.running_mean.double(), norm.running_var.double()
        result = torch.nn.functional.batch_norm(
            x.double(), *running, norm.weight.double(), norm.bias.double(), norm.training
        )
        norm.running_mean, norm.running_var = (buffer.float() for buffer in running)
        norm.num_batches_tracked += norm.training
        return result.float()

    monkeypatch.setattr(torch.nn.BatchNorm2d, "forward", in_float64)
    command(*train, tmp_path / "alone", "--batch-size", 5, "--epochs", 1, "--device", "cpu")
    paths = [Path(tmp_path, folder, checkpoints.NAME) for folder in ("0/model", "alone")]
    shared, single = (checkpoints.parse(path.read_bytes(), path) for path in paths)
    assert shared.position.steps == 1 and shared.position.loss == pytest.approx(single.position.loss, rel=1e-5)
    for name in [name for name in single.optimizer if name.endswith("exp_avg")]:  # a tenth of the gradient
        assert relative_error(shared.optimizer[name], single.optimizer[name]) < 1e-4, name
    for got, want in zip(shared.model.network.buffers(), single.model.network.buffers(), strict=True):
        assert relative_error(got, want) < 1e-5
