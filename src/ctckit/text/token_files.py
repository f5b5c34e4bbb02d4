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
    """Returns the tokens that a file's text lists, in the order of their classes.

    `lacks_blank` lets SentencePiece's own list of scores through, and indices that begin at 1.
    """
    if must_be_json or re.match(r'\s*[\[{]\s*"[^"\r\n]*"\s*[,:\]]', text):
        return _from_json(json.loads(text), language)
    if language is not None:
        raise ValueError("it has no languages to choose from")
    return _from_lines(_lines(text), lacks_blank)


def _from_lines(lines: list[str], lacks_blank: bool) -> list[str]:
    """Reads a token from each line: alone, after its index, or before its index or its score."""
    rows = [line for line in lines if line]  # where lines have indices, an empty one shifts nothing
    pairs = []  # of a token and the number after it
    unpaired = []
    for row in rows:
        match = _INDEXED.fullmatch(row)
        if match:
            pairs.append((match[1], match[2]))
        elif row.strip(" \t"):
            unpaired.append(row)
    if unpaired and len(rows) > 1:
        tokens = _tokens_after_indices(rows)
        if tokens is not None:
            return tokens
    if len(pairs) < 2 or 2 * len(unpaired) > len(pairs):
        return [line.strip(" \t") or line[:1] for line in lines]
    if not unpaired and not all(number.isdecimal() for _, number in pairs):
        if lacks_blank:
            return [token for token, _ in pairs]
        raise ValueError("each line has a score after its token, as in SentencePiece's list; say add_blank")
    if unpaired:
        # Some writers' line for the space has only the separator before its index, and editors trim even that.
        if len(unpaired) > 1 or not unpaired[0].strip().isdecimal():
            raise ValueError(f"most lines are a token and its index, but {unpaired[-1][:40]!r} is not")
        pairs.append((" ", unpaired[0]))
    numbered = [(token, int(number)) for token, number in pairs]
    starts_at_one = lacks_blank and min(index for _, index in numbered) == 1
    return _by_index(numbered, first=1 if starts_at_one else 0)


def _tokens_after_indices(rows: list[str]) -> list[str] | None:
    """Returns the tokens, if every row is its own index and then a token."""
    tokens = []
    for index, row in enumerate(rows):
        match = _INDEX_FIRST.fullmatch(row)
        if not match or match[1] != str(index):
            return None
        tokens.append(match[2])
    return tokens


def _lines(text: str) -> list[str]:
    """Returns every line, empty ones too, but for those after the last token and those of double spacing."""
    # Not splitlines(): it also splits at characters that can be tokens. A lone space is one too.
    lines = re.split(r"\r*\n|\r", text.rstrip("\r\n")) if text.strip("\r\n") else []
    is_double_spaced = len(lines) > 3 and all(lines[::2]) and not any(lines[1::2])
    return lines[::2] if is_double_spaced else lines


def _from_json(content: Any, language: str | None) -> list[str]:
    if isinstance(content, dict) and isinstance(content.get("model"), dict) and "vocab" in content["model"]:
        content = _ids_of_tokenizer(content)
    if isinstance(content, dict) and content and all(isinstance(each, dict) for each in content.values()):
        content = content[chosen_language(list(content), language)]
    elif language is not None:
        raise ValueError("it has no languages to choose from")
    if isinstance(content, list):
        return content
    if not isinstance(content, dict) or not all(type(index) is int for index in content.values()):
        raise ValueError("expected a list of tokens, or a map of token to index")
    return in_order(content)


def _ids_of_tokenizer(content: dict[str, Any]) -> dict[str, int]:
    """Returns each token's index from a tokenizer.json, which has a map of them or a list of pieces with scores."""
    pieces = content["model"]["vocab"]
    ids = pieces if isinstance(pieces, dict) else {piece: index for index, (piece, _) in enumerate(pieces)}
    added_tokens = content.get("added_tokens") or []
    return ids | {added["content"]: added["id"] for added in added_tokens}


def chosen_language(languages: list[str], language: str | None) -> str:
    """Returns `language`, or the only one there is. Failing that, it raises with some that are alike."""
    if language in languages or (language is None and len(languages) == 1):
        return language or languages[0]
    prefix = (language or "")[:2].lower()
    alike = [each for each in languages if each.startswith(prefix)] or languages
    problem = "choose a language" if language is None else f"there is no language {language!r}"
    raise ValueError(f"{problem}; it has {len(languages):,}, such as {', '.join(alike[:8])}")


def in_order(tokens: Iterable[str] | Mapping[str, int]) -> list[str]:
    """Returns the tokens as a list. A mapping gives each its index."""
    return _by_index(list(tokens.items())) if isinstance(tokens, Mapping) else list(tokens)


def _by_index(pairs: list[tuple[str, int]], first: int = 0) -> list[str]:
    missing = set(range(first, first + len(pairs))) - {index for _, index in pairs}
    if missing:
        raise ValueError(f"no token has index {min(missing)}")
    return [token for token, _ in sorted(pairs, key=lambda pair: pair[1])]


def likeliest_blank(tokens: list[str]) -> int:
    """Returns class 0, unless another is named like a blank.

    fairseq's blank is `<s>` though it has a `<pad>`, and k2's is `<eps>`.
    """
    names = [str(token).lower() for token in tokens]
    if not names or names[0] == "":
        return 0
    wanted = _SURE_BLANKS if names[0] in ("<s>", "<eps>") else _SURE_BLANKS + _LIKELY_BLANKS
    return next((names.index(name) for name in wanted if name in names), 0)
