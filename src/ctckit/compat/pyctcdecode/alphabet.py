"""How pyctcdecode reads a list of labels. transformers imports the first three names."""

import re
from typing import NamedTuple

from ctckit.text import pieces
from ctckit.text.vocabulary import Vocabulary

BLANK_TOKEN_PTN = re.compile(r"[<\[]pad[>\]]$", re.IGNORECASE)
UNK_TOKEN_PTN = re.compile(r"[<\[]unk[>\]]$", re.IGNORECASE)
UNK_TOKEN = "⁇"


class Alphabet(NamedTuple):
    """The content of alphabet.json: `""` is the blank, `" "` parts words, and `"▁"` starts a piece's word."""

    labels: list[str]
    is_bpe: bool


def vocabulary_of(labels: list[str]) -> Vocabulary:
    """Returns our vocabulary for pyctcdecode's labels, with a blank added if they have none."""
    are_pieces = any(label.startswith(("▁", "##")) for label in labels)
    blanks = [index for index, label in enumerate(labels) if not label or BLANK_TOKEN_PTN.match(label)]
    if blanks:
        blank = blanks[0]
    elif "_" in labels and not are_pieces:
        blank = labels.index("_")
    else:
        blank = len(labels)
    unknown = f"▁{UNK_TOKEN}▁" if pieces.scheme_of(labels) is pieces.SENTENCE_PIECES else UNK_TOKEN
    tokens = [unknown if UNK_TOKEN_PTN.match(label) else label for label in labels]
    for index in blanks:
        tokens[index] = ""
    return Vocabulary([*tokens[:blank], "", *tokens[blank + 1 :]], blank=blank)


def alphabet_of(vocabulary: Vocabulary) -> Alphabet:
    """Returns pyctcdecode's labels for our vocabulary."""
    is_bpe = vocabulary._scheme is not pieces.PLAIN
    gap = "▁" if is_bpe else " "
    labels = ["".join(gap + text if ends_word else text for ends_word, text in parts) for parts in vocabulary._parts]
    return Alphabet(labels, is_bpe)
