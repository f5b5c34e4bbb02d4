"""Vocabularies and error rates."""

import json
import random

import numpy as np
import pytest

from ctckit import Vocabulary, Word, error_rates, greedy_decode

TOKENS = ["<blank>", " ", "a", "é", '"', "中", "007"]


@pytest.mark.parametrize(
    "tokens, text, ids",
    [
        (["_", "|", "a", "c", "ch", "h", "é", "中"], "ché a中", [4, 6, 1, 2, 7]),
        (["_", " ", "|", "▁", "a"], "a| ▁a", [4, 2, 1, 3, 4]),
        (["_", "▁he", "llo", "▁we", "▁", "x"], "hello we x", [1, 2, 3, 4, 5]),
        (["_", "he", "##llo", "we", "llo"], "hello we llo", [1, 2, 3, 4]),
        (["_", "ab", "a", "bc"], "abc", [2, 3]),  # the longest first token leads nowhere
        (["_", "a"], "", []),
    ],
)
def test_text_and_labels(tokens, text, ids):
    vocabulary = Vocabulary(tokens)
    assert vocabulary.encode(text) == ids
    assert vocabulary.decode(np.array([0, *ids, -1])) == text


def test_words_have_frames_and_confidences():
    vocabulary = Vocabulary(["_", "▁he", "llo", "▁we"])
    scores = np.log(0.1 + 0.6 * np.eye(4)[[0, 0, 1, 0, 2, 0, 0, 0, 0, 3]])
    want = [Word("hello", 2, 5, pytest.approx(0.7)), Word("we", 9, 10, pytest.approx(0.7))]
    assert vocabulary.words(greedy_decode(scores, confidence=True)) == want
    assert vocabulary.words(greedy_decode(np.stack([scores] * 2, 1), [3, 0])) == [[Word("he", 2, 3)], []]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name, text",
    [
        ("tokens.json", json.dumps(TOKENS)),
        (
            "tokens",
            json.dumps({token: index for index, token in reversed(list(enumerate(TOKENS)))}, indent=1),
        ),
        ("tokens.txt", "\n".join(TOKENS)),
        ("tokens.txt", "\r\n\r\n".join(TOKENS) + "\r\n"),
    ],
)
def test_load(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert list(Vocabulary.load(tmp_path / name).tokens) == TOKENS


@pytest.mark.parametrize(
    "content, message",
    [
        (b'{"a": 0, "b": 2}', "no token has index 1"),
        (b'["a", 7]', "token 1 must be text"),
        (b"\xe9", "UTF-8"),
        (b"[", "Expecting"),
        (b"[]", "no tokens"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "v.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"v.json is not a vocabulary: .*{message}"):
        Vocabulary.load(tmp_path / "v.json")


def test_second_column_is_an_index_or_is_refused(tmp_path):
    (tmp_path / "tokens.txt").write_text("a 1\n<blk> 0\n  \n7\t2\n")
    assert Vocabulary.load(tmp_path / "tokens.txt").tokens == ("<blk>", "a", "7")
    (tmp_path / "pieces.vocab").write_text("<unk>\t0\nab\t-1.2\n")
    with pytest.raises(ValueError, match="a score after its token"):
        Vocabulary.load(tmp_path / "pieces.vocab")


def test_bad_uses():
    for call, message in [
        (lambda: Vocabulary(["_", "a", "a"]), "tokens 1 and 2 are both 'a'"),
        (lambda: Vocabulary(["_", "a"], separator="|"), "not among the tokens"),
        (lambda: Vocabulary(["_", "a"]).encode("aba"), "no token fits at 'b'"),
        (lambda: Vocabulary(["_", "a"]).encode("a a"), "no separator"),
        (lambda: Vocabulary(["_", "a"]).decode([2]), "id 2 at position 0"),
        (lambda: Vocabulary(["_", "a"]).decode([[1], [1]]), "row by row"),
        (lambda: error_rates(["a"], []), "1 references but 0 hypotheses"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for index, item in enumerate(first, 1):
        above, row = row, [index]
        for column, other in enumerate(second):
            row.append(min(above[column] + (item != other), above[column + 1] + 1, row[-1] + 1))
    return row[-1]


def test_error_rates_are_edit_distances_over_all_lines():
    rng = random.Random(0)
    lines = [" ".join("".join(rng.choices("ab ", k=rng.randrange(14))).split()) for _ in range(100)]
    pairs = list(zip(lines[:50], lines[50:], strict=True))
    rates = error_rates(lines[:50], lines[50:])
    assert rates.cer == sum(edit_distance(*pair) for pair in pairs) / len("".join(lines[:50]))
    assert rates.wer == sum(edit_distance(a.split(), b.split()) for a, b in pairs) / len(" ".join(lines[:50]).split())


def test_error_rates_ignore_unicode_form_and_spacing_but_not_case():
    rates = error_rates("cafe\u0301  noir\n", " caf\u00e9 Noir")
    assert (rates.character_errors, rates.characters, rates.word_errors, rates.words) == (1, 9, 1, 2)
    assert error_rates([""], ["ab"]).cer == 2 and error_rates([], []).wer == 0
