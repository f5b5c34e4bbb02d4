"""How tokenisers mark where words begin and end, and so what text each token stands for."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

GAP = "\ud800"  # between words. It is no character, so no token has it.
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_SPECIAL = re.compile(r"<.+>|\[.+\]")
# Byte-level BPE writes a byte as its Latin-1 character if that is visible, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))}


def is_special(token: str) -> bool:
    """Says whether it is a token such as `<unk>`."""
    return _SPECIAL.fullmatch(token) is not None


def _of_bytes(content: bytes) -> str:
    """Returns the text of a token's bytes. A part of a character is kept as surrogates, which `whole` joins."""
    return re.sub(r"\s", GAP, content.decode("utf-8", "surrogateescape"), flags=re.ASCII)


def whole(word: str) -> str:
    """Returns the text with the bytes of each character joined, and U+FFFD for those that make none."""
    return word.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def as_bytes(text: str) -> str:
    """Returns the text with a character for each of its UTF-8 bytes: ASCII as it is, and the others as surrogates."""
    return text.encode("utf-8", "surrogateescape").decode("ascii", "surrogateescape")


def has_bytes(text: str) -> bool:
    """Says whether the text holds parts of characters, as surrogates."""
    return re.search("[\udc80-\udcff]", text) is not None


def _sentence_piece(token: str) -> str:
    byte = _BYTE.fullmatch(token)
    return _of_bytes(bytes.fromhex(byte[1])) if byte else token.replace("▁", GAP)


def _word_piece(token: str) -> str:
    return token[2:] if token.startswith("##") else GAP + token.removeprefix("▁")


def _is_byte_level(token: str) -> bool:
    return _BYTES.keys() >= set(token)


def _byte_level(token: str) -> str:
    if not _is_byte_level(token):
        return token
    return _of_bytes(bytes(_BYTES[character] for character in token))


def _subword(token: str) -> str:
    return token[:-2] if token.endswith("@@") else token + GAP


class Scheme(NamedTuple):
    """A way to mark words in tokens. `text` gives a token's text, with GAP where a word ends.

    The pattern `mark` finds the tokens that show it is in use. A word is spelled as `before + word + after`.
    """

    mark: str
    text: Callable[[str], str]
    before: str = ""
    after: str = ""


PLAIN = Scheme("", lambda token: _sentence_piece(token) if _BYTE.fullmatch(token) else token)
EACH_A_WORD = Scheme("", lambda token: GAP + token, before=GAP)
SENTENCE_PIECES = Scheme("^▁.", _sentence_piece, before=GAP)
BYTE_LEVEL = Scheme("^Ġ.", _byte_level, before=GAP)
_SCHEMES = (
    SENTENCE_PIECES,
    Scheme(".▁$", _sentence_piece, after=GAP),
    Scheme("^##[^#]", _word_piece, before=GAP),
    BYTE_LEVEL,
    Scheme("[^@]@@$", _subword, after=GAP),
    Scheme(".</w>$", lambda token: token.replace("</w>", GAP), after=GAP),
)


def scheme_of(tokens: Collection[str]) -> Scheme:
    """Returns the scheme whose mark most tokens have. Beside a space, marks are ordinary characters."""
    if " " in tokens:
        return PLAIN
    lines = "\n".join(tokens)
    counts = {scheme: len(re.findall(scheme.mark, lines, re.MULTILINE)) for scheme in _SCHEMES}
    if counts[BYTE_LEVEL] and not all(_is_byte_level(token) or is_special(token) for token in tokens):
        counts[BYTE_LEVEL] = 0  # Ġ is also a letter of Maltese
    if any(counts.values()):
        return max(counts, key=lambda scheme: counts[scheme])
    return SENTENCE_PIECES if "▁" in tokens else PLAIN


def parts_of(text: str) -> list[tuple[bool, str]]:
    """Returns, for each stretch of a token's text, whether it ends the word before it, and its letters."""
    first, *rest = text.split(GAP)
    parts = [(True, letters) for letters in rest]
    if first or not rest:
        parts.insert(0, (False, first))
    return parts
