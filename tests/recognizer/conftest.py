import random

import pytest

from ctckit.recognizer.rendering import render
from tests.helpers import ctckit_output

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


@pytest.fixture(scope="session")
def ocr(real_data, tmp_path_factory):
    """The real lines, and a model trained on them with the defaults. For tests marked slow."""
    data, model = real_data("ocr/ocr17-lines.tar.gz"), tmp_path_factory.mktemp("ocr")
    ctckit_output("train", data, "--split", "train", "--out", model)
    return data, model
