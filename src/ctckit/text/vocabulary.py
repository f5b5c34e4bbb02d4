"""The names of a recogniser's classes, and the way between text and labels."""

import copy
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from ctckit.runtime.arrays import is_opencl
from ctckit.runtime.checks import blank_index, on_host
from ctckit.text import pieces, token_files
from ctckit.text.results import Hypothesis, TimedReading, Tokens, TokenTimes, Word, timed_words
from ctckit.text.unicode import decode_text

LARGEST_FILE_BYTES = 64 << 20
_SEPARATORS = " ", "<space>", "<SPACE>", "|"
_GAPS = re.compile(f"{pieces.GAP}+")


class Vocabulary:
    """One token for each class, the blank among them.

    Args:
        tokens: Characters, or pieces as SentencePiece, Hugging Face's tokenizers or subword-nmt mark them. Either in
            order, or as a mapping of each to its index. Two classes may have the same token.
        blank: The blank's index. Negative counts from the end.
        separator: The token between words. By default it is the first of `" "`, `"<space>"` and `"|"` that is a
            token, unless the tokens are pieces.

    Example:
        >>> vocabulary = Vocabulary(["<blank>", "|", "a", "b", "ch"])
        >>> vocabulary.encode("a bach")
        [2, 1, 3, 2, 4]
        >>> vocabulary.decode([2, 1, 3, 2, 4])
        'a bach'
    """

    # What a Hugging Face tokeniser may do to its tokens.
    _lower_case = False
    _each_a_word = False
    _unwritten: frozenset[str] = frozenset()  # its special tokens, which add nothing to a text
    _tokenizer: Callable[[str], list[int]] | None = None  # how it splits a word into pieces; this is not stored

    def __init__(
        self, tokens: Iterable[str] | Mapping[str, int], *, blank: int = 0, separator: str | None = None
    ) -> None:
        self.tokens = tuple(token_files.in_order(tokens))
        if not self.tokens:
            raise ValueError("there are no tokens")
        for index, token in enumerate(self.tokens):
            if not isinstance(token, str):
                raise TypeError(f"token {index} must be text, not {token!r}")
        self.blank = blank_index(blank, len(self.tokens))
        labels = {*self.tokens[: self.blank], *self.tokens[self.blank + 1 :]}
        if separator is None and pieces.scheme_of(labels) is pieces.PLAIN:
            separator = next((token for token in _SEPARATORS if token in labels), None)
        elif separator is not None and separator not in labels:
            raise ValueError(f"the separator {separator!r} is not among the tokens")
        self.separator = separator
        self._derive()

    def _derive(self) -> None:
        """Works out the tables for decoding and spelling, from the attributes that are stored."""
        # Backwards, so that the first of two classes with the same token is the one that a dictionary keeps.
        labels = [index for index in reversed(range(len(self))) if index != self.blank]
        self._ids = {self.tokens[index]: index for index in labels}
        self._scheme = pieces.EACH_A_WORD if self._each_a_word else pieces.scheme_of(self._ids)
        texts = [self._text_of(token) for token in self.tokens]
        texts[self.blank] = ""
        self._texts = texts
        self._parts = list(map(pieces.parts_of, texts))
        self._joiner: Any = None  # made when a batch is first decoded
        self._has_bytes = pieces.has_bytes("".join(texts))
        # Special tokens lend no letters, and a byte is the last resort for spelling.
        special = [index for index in labels if pieces.is_special(self.tokens[index])]
        ordinary = sorted(set(labels) - set(special), reverse=True)
        byte_tokens = [index for index in special if pieces.has_bytes(texts[index])]
        letters = "".join([texts[index] for index in ordinary + byte_tokens])
        self._letters = frozenset(letters) - {pieces.GAP}
        self._has_marks = any(map(unicodedata.combining, self._letters))
        spelling = [index for index in special + ordinary if self.tokens[index] != self.separator]
        self._ids_by_text = {self._key(texts[index]): index for index in spelling}
        self._longest = max(map(len, self._ids_by_text), default=0)

    def _text_of(self, token: str) -> str:
        """Returns what a token adds to a text, with GAP where a word ends."""
        if token in self._unwritten:
            return ""
        text = pieces.GAP if token == self.separator else self._scheme.text(token)
        return text.lower() if self._lower_case else text

    def _styled(self, **attributes: object) -> "Vocabulary":
        """Returns a copy with those attributes replaced, such as `_lower_case`."""
        other = copy.copy(self)
        other.__setstate__(attributes)
        return other

    def __getstate__(self) -> dict[str, object]:
        names = "tokens", "blank", "separator", "_lower_case", "_each_a_word", "_unwritten"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._derive()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        blank: int | None = None,
        separator: str | None = None,
        language: str | None = None,
        add_blank: str | None = None,
        add_space: bool = False,
    ) -> "Vocabulary":
        """Reads one token a line, with or without its index; a JSON list or map of token to index; or a tokenizer.json.

        Args:
            path: The file.
            blank: The blank's index. By default it is 0, unless another token is named `<blk>`, `<blank>` or `<ctc>`,
                or else `<pad>` or `[PAD]`.
            separator: As for `Vocabulary`.
            language: Which to take from a file that has a map for each, as MMS's does.
            add_blank: `"first"` or `"last"`, if the file leaves the blank out.
            add_space: Append a space to the file's tokens. PaddleOCR does, and puts the blank first.
        """
        if add_blank not in (None, "first", "last") or (add_blank and blank is not None):
            raise ValueError(f"add_blank must be 'first', 'last' or None, and None beside blank, not {add_blank!r}")
        file = Path(path)
        try:
            if file.stat().st_size > LARGEST_FILE_BYTES:
                raise ValueError(f"it is over the limit of {LARGEST_FILE_BYTES >> 20} MB")
            text = decode_text(file.read_bytes())
            is_json = file.suffix.lower() == ".json"
            tokens = token_files.parse(text, is_json, language, lacks_blank=bool(add_blank))
            if add_space:
                tokens.append(" ")
            if add_blank:
                blank = 0 if add_blank == "first" else len(tokens)
                tokens.insert(blank, "<blank>")
            elif blank is None:
                blank = token_files.likeliest_blank(tokens)
            return cls(tokens, blank=blank, separator=separator)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ValueError(f"{file} is not a vocabulary: {error}") from None

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} tokens, blank={self.blank}, separator={self.separator!r})"

    def encode(self, text: str) -> list[int]:
        """Returns the labels that spell `text`, preferring longer tokens. Raises if there is no spelling."""
        ids: list[int] = []
        for word in text.split():
            if ids and self.separator is not None:
                ids.append(self._ids[self.separator])
            elif ids and self._scheme is pieces.PLAIN:
                raise ValueError(f"cannot spell {text!r}: the vocabulary has no separator between words")
            ids += self._spell(word, is_first=not ids)
        return ids

    @overload
    def decode(self, ids: Iterable[int]) -> str: ...

    @overload
    def decode(self, ids: Tokens) -> Any: ...

    def decode(self, ids: Iterable[int] | Tokens) -> Any:
        """Returns the text of labels that are already collapsed. Blanks and negative padding are passed over.

        For a batch's `Tokens` it returns a list of texts, and is several times quicker than a call for each row.
        """
        if isinstance(ids, Tokens):
            return self._decode_tokens(ids)
        ids = on_host("ids", ids) if is_opencl(ids) else ids
        labels = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        texts = self._texts
        try:
            return self._spaced([texts[label] for label in labels if label >= 0])
        except TypeError:
            raise ValueError("ids must be one sequence's integer labels, or else a batch's Tokens") from None
        except IndexError:
            raise self._out_of_range(labels) from None

    def words(self, tokens: Tokens) -> list:
        """Returns for each sequence its `Word`s with their frames; for one sequence, its words."""
        ids = tokens.unpadded(tokens.ids)
        starts = tokens.unpadded(tokens.starts)
        ends = tokens.unpadded(tokens.ends)
        confidences = None if tokens.confidences is None else tokens.unpadded(tokens.confidences)
        if tokens.ids.ndim == 1:
            return timed_words(self._group(ids), starts, ends, confidences)
        words = []
        for row, row_ids in enumerate(ids):
            row_confidences = None if confidences is None else confidences[row]
            words.append(timed_words(self._group(row_ids), starts[row], ends[row], row_confidences))
        return words

    def _check_classes(self, name: str, classes: int) -> None:
        if classes != len(self):
            raise ValueError(
                f"{name} has {classes} classes, but the vocabulary has {len(self)} tokens; "
                "it needs one for each class, the blank included"
            )

    def _group(self, ids: Sequence[int]) -> list[tuple[str, list[int]]]:
        """Returns each word's text and the positions of its tokens."""
        if ids and max(ids) >= len(self):
            raise self._out_of_range(ids)
        words: list[tuple[str, list[int]]] = []
        positions: list[int] = []
        word = ""
        parts = self._parts
        for position, index in enumerate(ids):
            if index < 0:
                continue
            for ends_word, text in parts[index]:
                if ends_word and word:
                    words.append((word, positions))
                    word = ""
                    positions = []
                if text:
                    word += text
                    positions.append(position)
        if word:
            words.append((word, positions))
        return [(pieces.whole(word), at) for word, at in words] if self._has_bytes else words

    def _out_of_range(self, ids: Sequence[int]) -> ValueError:
        return ValueError(f"id {max(ids)} at position {ids.index(max(ids))} is outside 0..{len(self) - 1}")

    def _decode_tokens(self, tokens: Tokens) -> str | list[str]:
        if tokens.ids.ndim == 1:
            return self.decode(tokens.tolist())
        counts = np.maximum(on_host("lengths", tokens.lengths), 0)
        longest = int(counts.max(initial=0))
        if is_opencl(tokens.ids):
            ids = on_host("ids", tokens.ids)[:, :longest]
        else:
            ids = on_host("ids", tokens.ids[:, :longest])  # less is copied
        if ids.max(initial=0) >= len(self):
            worst_row = ids.max(1).argmax()
            raise self._out_of_range(ids[worst_row].tolist())
        is_label = (ids >= 0) & (np.arange(longest) < counts[:, None])
        row_ends = is_label.sum(1).cumsum().tolist()
        return self._texts_of_runs(ids[is_label], [0, *row_ends])

    def _texts_of_runs(self, ids: np.ndarray, bounds: Sequence[int]) -> list[str]:
        """Returns the text of the labels between each bound and the next."""
        from ctckit.text.batch_texts import Joiner

        if self._joiner is None:
            self._joiner = Joiner(self._texts)
        texts = self._joiner.texts(ids, bounds)
        return list(map(pieces.whole, texts)) if self._has_bytes else texts

    def _spaced(self, token_texts: list[str]) -> str:
        """Joins the tokens' texts, with one space between two words."""
        text = "".join(token_texts).strip(pieces.GAP)
        text = _GAPS.sub(" ", text) if 2 * pieces.GAP in text else text.replace(pieces.GAP, " ")
        return pieces.whole(text) if self._has_bytes else text

    def _hypothesis(self, reading: TimedReading) -> Hypothesis:
        """Spells a reading out. Its words are timed when they are first read."""
        scores = reading.score, reading.acoustic_score, reading.lm_score
        if reading.words is None:
            text = self.decode(reading.tokens.ids)
            return Hypothesis._of_spelling(text, *scores, TokenSpelling(self, reading.tokens))
        text = " ".join(word.text for word in reading.words)
        return Hypothesis(text, tuple(reading.tokens.ids.tolist()), *scores, reading.words)

    def _timed_parts(self, tokens: TokenTimes, parts: Sequence[str]) -> list[Word]:
        """Returns the parts into which the tokens' text was cut, each with the frames of the tokens that wrote it."""
        sizes = [len(pieces.as_bytes(self._texts[label].replace(pieces.GAP, ""))) for label in tokens.ids]
        owners = np.repeat(np.arange(len(sizes)), sizes).tolist()  # of each byte
        groups = []
        start = 0
        for part in parts:
            end = start + len(pieces.as_bytes(part))
            positions = owners[start:end] or owners[-1:]
            groups.append((part, sorted(set(positions))))
            start = end
        return timed_words(groups, tokens.starts.tolist(), tokens.ends.tolist(), tokens.confidences.tolist())

    def _can_spell(self, text: str) -> bool:
        """Says whether each character is among the tokens' letters, whole or byte by byte."""
        missing = "".join(set(text) - self._letters - {" "})
        return not missing or (self._has_bytes and self._letters.issuperset(pieces.as_bytes(missing)))

    def _written(self, text: str) -> str:
        """Returns the text in the Unicode form, and the letter case if it has one, that the tokens would write it."""
        text = text.lower() if self._lower_case else text
        if text.isascii():
            return text
        composed = unicodedata.normalize("NFC", text)
        decomposed = unicodedata.normalize("NFD", text)
        forms = (composed, decomposed) if self._has_marks else (text, composed, decomposed)
        for form in forms:
            if self._letters.issuperset(form.replace(" ", "")):
                return form
        letters = [letter if self._can_spell(letter) else unicodedata.normalize("NFD", letter) for letter in composed]
        return "".join(letters)

    def _spell(self, word: str, is_first: bool = False) -> list[int]:
        """Returns the labels of one word, preferring longer tokens. `is_first` says that it begins its text."""
        before = "" if is_first and self._scheme is pieces.BYTE_LEVEL else self._scheme.before
        marked = self._key(before + word + self._scheme.after)
        # From the end, so that a long token is taken only where the rest can still be spelled.
        # Each place from which it can be has the label to take there, and the place after that token.
        onward: dict[int, tuple[int, int]] = {len(marked): (-1, -1)}
        for start in reversed(range(len(marked))):
            for end in range(min(len(marked), start + self._longest), start, -1):
                if end in onward and marked[start:end] in self._ids_by_text:
                    onward[start] = self._ids_by_text[marked[start:end]], end
                    break
        if 0 not in onward:
            rest = pieces.whole(marked[: min(onward)].replace(pieces.GAP, "")) or word[0]
            raise ValueError(f"cannot spell {word!r}: no token fits at {rest[-1]!r}")
        ids = []
        start = 0
        while start < len(marked):
            index, start = onward[start]
            ids.append(index)
        return ids

    def _key(self, text: str) -> str:
        """Returns a text in the form in which it is matched with tokens: byte by byte, if some tokens are bytes."""
        return pieces.GAP.join(map(pieces.as_bytes, text.split(pieces.GAP))) if self._has_bytes else text


class TokenSpelling(NamedTuple):
    """Gives the ids and the timed words of the tokens from `first` to `end`."""

    vocabulary: Vocabulary
    tokens: TokenTimes
    first: int = 0
    end: int | None = None

    def ids(self) -> tuple[int, ...]:
        return tuple(self.tokens.ids[self.first : self.end].tolist())

    def words(self) -> tuple[Word, ...]:
        ids, starts, ends, confidences = (field[self.first : self.end].tolist() for field in self.tokens)
        return tuple(timed_words(self.vocabulary._group(ids), starts, ends, confidences))
