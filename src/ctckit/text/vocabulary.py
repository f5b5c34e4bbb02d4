"""The names of a recogniser's classes, and the way between text and labels."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ctckit.runtime.arrays import is_opencl
from ctckit.runtime.checks import blank_index, on_host
from ctckit.text.results import Tokens, Word
from ctckit.text.unicode import decode_text

LARGEST_FILE_BYTES = 64 << 20
_STARTS_WORD, _CONTINUES_WORD = "▁", "##"


class Vocabulary:
    """One token for each class, the blank among them.

    Args:
        tokens: Characters, sentence pieces (`"▁"` starts a word) or word pieces (`"##"` continues one). Either in
            order, or as a mapping of each to its index.
        blank: The blank's index. Negative counts from the end.
        separator: The token between words. By default it is `" "` if that is a token, or else `"|"` if
            that is one and the tokens are not pieces.

    Example:
        >>> vocabulary = Vocabulary(["<blank>", "|", "a", "b", "ch"])
        >>> vocabulary.encode("a bach")
        [2, 1, 3, 2, 4]
        >>> vocabulary.decode([2, 1, 3, 2, 4])
        'a bach'
    """

    def __init__(
        self, tokens: Iterable[str] | Mapping[str, int], *, blank: int = 0, separator: str | None = None
    ) -> None:
        self.tokens = tuple(in_order(tokens))
        if not self.tokens:
            raise ValueError("there are no tokens")
        self.blank = blank_index(blank, len(self.tokens))
        self._ids: dict[str, int] = {}
        for index, token in enumerate(self.tokens):
            if not isinstance(token, str):
                raise TypeError(f"token {index} must be text, not {token!r}")
            if index != self.blank and self._ids.setdefault(token, index) != index:
                raise ValueError(f"tokens {self._ids[token]} and {index} are both {token!r}")
        # Beside a space, the marks of pieces are ordinary characters.
        marked = [] if " " in self._ids else [token for token in self._ids if token != _CONTINUES_WORD]
        self._sentence_pieces = any(token.startswith(_STARTS_WORD) for token in marked)
        self._word_pieces = not self._sentence_pieces and any(t.startswith(_CONTINUES_WORD) for t in marked)
        if separator is None:
            usual = [] if self._sentence_pieces or self._word_pieces else [" ", "|"]
            separator = next((token for token in usual if token in self._ids), None)
        elif separator not in self._ids:
            raise ValueError(f"the separator {separator!r} is not among the tokens")
        self.separator = separator
        self._longest = max(map(len, self._ids), default=0)
        self._pieces = [self._piece(token) for token in self.tokens]
        self._pieces[self.blank] = False, ""
        # Special tokens such as <unk> lend no letters.
        self._letters = frozenset("".join(text for _, text in self._pieces if not re.fullmatch(r"<.+>|\[.+\]", text)))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, blank: int = 0, separator: str | None = None) -> "Vocabulary":
        """Reads a JSON list, a JSON map of token to index, or one token a line, with or without its index."""
        file = Path(path)
        try:
            if file.stat().st_size > LARGEST_FILE_BYTES:
                raise ValueError(f"it is over the limit of {LARGEST_FILE_BYTES >> 20} MB")
            tokens = _parse(decode_text(file.read_bytes()), file.suffix.lower() == ".json")
            return cls(tokens, blank=blank, separator=separator)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{file} is not a vocabulary: {error}") from None

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} tokens, blank={self.blank}, separator={self.separator!r})"

    def encode(self, text: str) -> list[int]:
        """The labels that spell `text`, preferring longer tokens. Raises if there is no spelling."""
        ids: list[int] = []
        for word in text.split():
            if ids and self.separator is not None:
                ids.append(self._ids[self.separator])
            elif ids and not (self._sentence_pieces or self._word_pieces):
                raise ValueError(f"cannot spell {text!r}: the vocabulary has no separator between words")
            ids += self._spell(word)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of labels that are already collapsed. Blanks and negative padding are passed over."""
        ids = on_host("ids", ids) if is_opencl(ids) else ids
        labels = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if not isinstance(labels, list) or any(isinstance(label, list | tuple) for label in labels):
            raise ValueError("ids must be one sequence's labels; decode a batch row by row")
        return " ".join(text for text, _ in self._group(labels))

    def words(self, tokens: Tokens) -> list:
        """For each sequence, its `Word`s with their frames; for one sequence, its words."""
        fields = [tokens.unpadded(field) for field in (tokens.ids, tokens.starts, tokens.ends)]
        if tokens.confidences is not None:
            fields.append(tokens.unpadded(tokens.confidences))
        if tokens.ids.ndim == 1:
            return self._words(*fields)
        return [self._words(*sequence) for sequence in zip(*fields, strict=True)]

    def _check_classes(self, name: str, classes: int) -> None:
        if classes != len(self):
            raise ValueError(
                f"{name} has {classes} classes, but the vocabulary has {len(self)} tokens; "
                "it needs one for each class, the blank included"
            )

    def _words(
        self, ids: list[int], starts: list[int], ends: list[int], confidences: list[float] | None = None
    ) -> list[Word]:
        words = []
        for text, at in self._group(ids):
            confidence = sum([confidences[position] for position in at]) / len(at) if confidences else None
            words.append(Word(text, starts[at[0]], ends[at[-1]], confidence))
        return words

    def _group(self, ids: Sequence[int]) -> list[tuple[str, list[int]]]:
        """Each word's text and the positions of its tokens."""
        if ids and (highest := max(ids)) >= len(self):
            raise ValueError(f"id {highest} at position {ids.index(highest)} is outside 0..{len(self) - 1}")
        words: list[tuple[str, list[int]]] = []
        positions: list[int] = []
        word, pieces = "", self._pieces
        for position, index in enumerate(ids):
            if index < 0:
                continue
            ends_word, text = pieces[index]
            if ends_word and word:
                words.append((word, positions))
                word, positions = "", []
            if text:
                word += text
                positions.append(position)
        return [*words, (word, positions)] if word else words

    def _piece(self, token: str) -> tuple[bool, str]:
        """Whether a token ends the word before it, and the text that it then adds."""
        if token == self.separator:
            return True, ""
        if self._sentence_pieces:
            return token.startswith(_STARTS_WORD), token.removeprefix(_STARTS_WORD)
        if self._word_pieces:
            return not token.startswith(_CONTINUES_WORD), token.removeprefix(_CONTINUES_WORD)
        return False, token

    def _spell(self, word: str) -> list[int]:
        marked = _STARTS_WORD + word if self._sentence_pieces else word
        # From the end, so that a long token is taken only where the rest can still be spelled.
        onward: dict[int, tuple[int, int]] = {len(marked): (-1, -1)}
        for start in reversed(range(len(marked))):
            prefix = _CONTINUES_WORD if self._word_pieces and start else ""
            for end in range(min(len(marked), start + self._longest), start, -1):
                token = prefix + marked[start:end]
                if end in onward and token in self._ids and token != self.separator:
                    onward[start] = self._ids[token], end
                    break
        if 0 not in onward:
            raise ValueError(f"cannot spell {word!r}: no token fits at {marked[min(onward) - 1]!r}")
        ids, start = [], 0
        while start < len(marked):
            index, start = onward[start]
            ids.append(index)
        return ids


def _parse(text: str, must_be_json: bool) -> list[str]:
    if not (must_be_json or re.match(r'\s*[\[{]\s*"[^"\r\n]*"\s*[,:\]]', text)):
        # Not splitlines(): it also splits at characters that can be tokens. A lone space is one too.
        lines = [line.strip(" \t") or line[0] for line in re.split(r"[\r\n]+", text) if line]
        columns = [re.fullmatch(r"(\S+)[ \t]+(-?[\d.]+(?:e[-+]?\d+)?)", line) for line in lines]
        pairs = [(match[1], match[2]) for match in columns if match]
        if len(pairs) < max(2, sum(not line.isspace() for line in lines)):
            return lines
        if not all(number.isdecimal() for _, number in pairs):
            raise ValueError("each line has a score after its token; keep the tokens alone, the blank among them")
        return _by_index([(token, int(number)) for token, number in pairs])
    content = json.loads(text)
    if isinstance(content, list):
        return content
    if not isinstance(content, dict) or not all(type(index) is int for index in content.values()):
        raise ValueError("expected a list of tokens, or a map of token to index")
    return _by_index(list(content.items()))


def in_order(tokens: Iterable[str] | Mapping[str, int]) -> list[str]:
    return _by_index(list(tokens.items())) if isinstance(tokens, Mapping) else list(tokens)


def _by_index(pairs: list[tuple[str, int]]) -> list[str]:
    if missing := set(range(len(pairs))) - {index for _, index in pairs}:
        raise ValueError(f"no token has index {min(missing)}")
    return [token for token, _ in sorted(pairs, key=lambda pair: pair[1])]
