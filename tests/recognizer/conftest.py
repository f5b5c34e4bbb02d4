import random

import pytest

from ctckit.recognizer.rendering import render

TEXTS = ["007", "NA", "ab ba", "café", "a|b [red]"]


@pytest.fixture
def lines(tmp_path):
    """A folder of five clean lines under `book`."""
    folder = tmp_path / "lines" / "book"
    folder.mkdir(parents=True)
    for index, text in enumerate(TEXTS):
        render(text, random.Random(index)).save(folder / f"{index}.png")
        (folder / f"{index}.gt.txt").write_text(text, encoding="utf-8")
    return folder.parent
