"""Reads the files that list a model's tokens."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

_SURE_BLANKS = ("<blk>", "<blank>", "<ctc>")
_LIKELY_BLANKS = ("<pad>", "[pad]")
_INDEXED = re.compile(r"[ \t]{0,20}?([^ \t]+|[ \t])[ \t]+(-?[\d.]+(?:e[-+]?\d+)?)[ \t]*")
_INDEX_FIRST = re.compile(r" {0,20}(\d+)[ \t]{1,20}([^ \t]+|[ \t])[ \t]{0,20}")


def parse(text: str, must_be_json: bool, language: str | None, lacks_blank: bool) -> list[str]:
    """`lacks_blank` lets SentencePiece's own list of scores through, and indices that begin at 1."""
    if must_be_json or re.match(r'\s*[\[{]\s*"[^"\r\n]*"\s*[,:\]]', text):
        return _from_json(json.loads(text), language)
    if language is not None:
        raise ValueError("it has no languages to choose from")
    lines = _lines(text)
    rows = [line for line in lines if line]  # where lines have indices, an empty one shifts nothing
    pairs = [(match[1], match[2]) for match in map(_INDEXED.fullmatch, rows) if match]
    lone = [row for row in rows if row.strip(" \t") and not _INDEXED.fullmatch(row)]
    after = [match[2] for at, row in enumerate(rows) if (match := _INDEX_FIRST.fullmatch(row)) and match[1] == str(at)]
    if lone and len(after) == len(rows) > 1:
        return after
    if len(pairs) < 2 or 2 * len(lone) > len(pairs):
        return [line.strip(" \t") or line[:1] for line in lines]
    if not all(number.isdecimal() for _, number in pairs) and not lone:
        if lacks_blank:
            return [token for token, _ in pairs]
        raise ValueError("each line has a score after its token, as in SentencePiece's list; say add_blank")
    # Some writers' line for the space has only the separator before its index, and editors trim even that.
    if len(lone) > 1 or (lone and not lone[0].strip().isdecimal()):
        raise ValueError(f"most lines are a token and its index, but {lone[-1][:40]!r} is not")
    numbered = [(token, int(number)) for token, number in pairs + [(" ", row) for row in lone]]
    return _by_index(numbered, int(lacks_blank and min(index for _, index in numbered) == 1))


def _lines(text: str) -> list[str]:
    """Returns every line, empty ones too, but for those after the last token and those of double spacing."""
    # Not splitlines(): it also splits at characters that can be tokens. A lone space is one too.
    lines = re.split(r"\r*\n|\r", text.rstrip("\r\n")) if text.strip("\r\n") else []
    is_double_spaced = len(lines) > 3 and all(lines[::2]) and not any(lines[1::2])
    return lines[::2] if is_double_spaced else lines


def _from_json(content: Any, language: str | None) -> list[str]:
    if isinstance(content, dict) and isinstance(content.get("model"), dict) and "vocab" in content["model"]:
        pieces = content["model"]["vocab"]  # a tokenizer.json
        ids = pieces if isinstance(pieces, dict) else {piece: index for index, (piece, _) in enumerate(pieces)}
        content = ids | {added["content"]: added["id"] for added in content.get("added_tokens") or []}
    if isinstance(content, dict) and content and all(isinstance(each, dict) for each in content.values()):
        content = content[chosen_language(list(content), language)]
    elif language is not None:
        raise ValueError("it has no languages to choose from")
    if isinstance(content, list):
        return content
    if not isinstance(content, dict) or not all(type(index) is int for index in content.values()):
        raise ValueError("expected a list of tokens, or a map of token to index")
    return in_order(content)


def chosen_language(languages: list[str], language: str | None) -> str:
    if language in languages or (language is None and len(languages) == 1):
        return language or languages[0]
    alike = [each for each in languages if each.startswith((language or "")[:2].lower())] or languages
    problem = "choose a language" if language is None else f"there is no language {language!r}"
    raise ValueError(f"{problem}; it has {len(languages):,}, such as {', '.join(alike[:8])}")


def in_order(tokens: Iterable[str] | Mapping[str, int]) -> list[str]:
    return _by_index(list(tokens.items())) if isinstance(tokens, Mapping) else list(tokens)


def _by_index(pairs: list[tuple[str, int]], first: int = 0) -> list[str]:
    missing = set(range(first, first + len(pairs))) - {index for _, index in pairs}
    if missing:
        raise ValueError(f"no token has index {min(missing)}")
    return [token for token, _ in sorted(pairs, key=lambda pair: pair[1])]


def likeliest_blank(tokens: list[str]) -> int:
    """Class 0, unless another is named like a blank. fairseq's is `<s>` though it has a `<pad>`, and k2's `<eps>`."""
    names = [str(token).lower() for token in tokens]
    if not names or names[0] == "":
        return 0
    wanted = _SURE_BLANKS if names[0] in ("<s>", "<eps>") else _SURE_BLANKS + _LIKELY_BLANKS
    return next((names.index(name) for name in wanted if name in names), 0)
