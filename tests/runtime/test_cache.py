"""The compile cache: shared between processes, damaged, or not writable."""

import pytest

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
    (entry,) = folder.iterdir()
    written = entry.stat().st_mtime_ns
    assert run_python(REVERSE) == "[[2], [1]]" and entry.stat().st_mtime_ns == written


def test_new_lengths_compile_nothing(on, monkeypatch):
    import ctckit
    from tests.loss.cases import ragged

    def use(frames, sequences, labels):
        logits, targets, lengths, target_lengths = ragged(frames, sequences, 9, labels).on(on)
        ctckit.ctc_loss_and_grad(logits, targets, lengths, target_lengths)
        ctckit.greedy_decode(logits, lengths)
        ctckit.sequence_mask(logits, lengths)

    use(5, 2, 1)
    monkeypatch.setattr(cache, "fetch", lambda name, *_: pytest.fail(f"{name} was asked for"))
    use(310, 3, 150)
