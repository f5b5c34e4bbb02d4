"""How pyctcdecode reads a list of labels. transformers imports the first three names."""

import re
from typing import NamedTuple

from ctckit.text import pieces
from ctckit.text.vocabulary import Vocabulary

BLANK_TOKEN_PTN, UNK_TOKEN_PTN = (re.compile(rf"[<\[]{name}[>\]]$", re.IGNORECASE) for name in ("pad", "unk"))
UNK_TOKEN = "⁇"


class Alphabet(NamedTuple):
    """As alphabet.json has it: `""` is the blank, `" "` parts words, and `"▁"` starts a piece's word."""

    labels: list[str]
    is_bpe: bool


def vocabulary_of(labels: list[str]) -> Vocabulary:
    are_pieces = any(label.startswith(("▁", "##")) for label in labels)
    blanks = [index for index, label in enumerate(labels) if not label or BLANK_TOKEN_PTN.match(label)]
    blank = blanks[0] if blanks else labels.index("_") if "_" in labels and not are_pieces else len(labels)
    unknown = f"▁{UNK_TOKEN}▁" if pieces.scheme_of(labels) is pieces.SENTENCE_PIECES else UNK_TOKEN
    tokens = [
        unknown if UNK_TOKEN_PTN.match(label) else "" if at in blanks else label for at, label in enumerate(labels)
    ]
    return Vocabulary([*tokens[:blank], "", *tokens[blank + 1 :]], blank=blank)


def alphabet_of(vocabulary: Vocabulary) -> Alphabet:
    is_bpe = vocabulary._scheme is not pieces.PLAIN
    gap = "▁" if is_bpe else " "
    labels = ["".join(gap * ends_word + text for ends_word, text in parts) for parts in vocabulary._parts]
    return Alphabet(labels, is_bpe)
