"""The compile cache: shared between processes, damaged, or not writable."""

import shutil
import sys
import threading
from pathlib import Path

import pytest

import ctckit
from ctckit.runtime import cache
from tests.helpers import output_of, run_python, start_python

REVERSE = "import ctckit; print(ctckit.sequence_reverse([[1], [2]]).tolist())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CTCKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_builds_once_for_each_set_of_ingredients(folder):
    fetched = [cache.fetch("kernel", key, lambda code=code: code) for key, code in [(1, b"a"), (1, b"b"), (2, b"c")]]
    assert fetched == [b"a", b"a", b"c"] and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"!"])
def test_damaged_entry_is_rebuilt(folder, damage):
    cache.fetch("kernel", 1, lambda: b"old")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [cache.fetch("kernel", 1, lambda code=code: code) for code in (b"new", b"newer")] == [
        b"new",
        b"new",
    ]


def test_kernels_run_with_no_writable_cache(folder):
    folder.write_text("a file, which even root cannot make a folder in")
    assert run_python(REVERSE) == "[[2], [1]]"


def test_processes_compile_into_one_cache(folder):
    assert {output_of(process) for process in [start_python("-c", REVERSE) for _ in range(3)]} == {"[[2], [1]]"}
    written = {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}
    assert len(written) == 3  # the kernel, the loop and what starts threads
    assert run_python(REVERSE) == "[[2], [1]]"
    assert {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()} == written


def test_a_constant_changed_in_another_folder_is_compiled_in(folder, tmp_path):
    package = shutil.copytree(Path(ctckit.__file__).parent, tmp_path / "ctckit")
    code = "import ctckit; print(ctckit.ctc_loss([[0.0, 0.0]] * 2, [1], reduction='sum').round(3))"
    assert run_python(code, PYTHONPATH=str(tmp_path)) == "0.288"
    options = package / "loss" / "options.py"  # holds no compiled function, and lies above the kernel's folder
    options.write_text(options.read_text().replace("NONE, SUM, MEAN =", "SUM, MEAN, NONE ="))
    code = code.replace("[[0.0, 0.0]] * 2, [1]", "[[[0.0, 0.0]] * 2] * 2, [[1], [1]]")
    assert run_python(code, PYTHONPATH=str(tmp_path)) == "0.575"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_wait_is_explained_once_on_a_terminal(folder, monkeypatch, capsys, is_terminal):
    def build():
        for timer in [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]:
            timer.join()
        return b""

    monkeypatch.setattr(cache, "_wait", cache._Wait())
    monkeypatch.setattr(cache, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for name in "ab":
        cache.fetch(name, 1, build)
    assert capsys.readouterr().err.count("compiling kernels") == is_terminal
