"""Back-off n-gram language models: reading, estimating, saving and scoring."""

import functools
import os
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctckit.runtime.files import replacing
from ctckit.runtime.untraced import untraced
from ctckit.text.ngram import arpa, estimation, kenlm, storage, tables
from ctckit.text.ngram.binary_files import Source, Stamp, content_of
from ctckit.text.ngram.tables import Mapped, Marks, Tables


@untraced
class NgramLM:
    """A model of any order. Make one with `load` or `estimate`.

    Example:
        >>> lm = NgramLM.estimate(["the cat sat", "the cat ran"], 2)
        >>> lm.score("the cat sat") > lm.score("cat the sat"), "cat" in lm, lm.order
        (True, True, 2)
    """

    def __init__(self, model: Tables | Mapped, marks: Marks, mapped: Source | None = None) -> None:
        self._tables = model
        self._marks = marks
        self._source = mapped  # the binary file whose bytes the tables are, if there is one

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, verify: bool = True, memory_map: bool = False) -> "NgramLM":
        """Reads an ARPA file, plain or gzipped, a KenLM binary, or what `save` wrote.

        Args:
            path: The file. What happens to it afterwards does not change the model.
            verify: Check all of a saved model against its checksums.
            memory_map: Search a KenLM binary or a saved model where it lies, so that all processes share its memory.
                Nothing may then write into the file while the model is in use.
        """
        resolved = Path(path).resolve()
        stamp = Stamp.of(resolved)
        with open(path, "rb") as file:
            try:
                if not file.seekable():
                    raise ValueError("it is a pipe; give a file")
                magic = file.read(len(storage.MAGIC))
                if magic not in (storage.MAGIC, kenlm.MAGIC):
                    return cls(*arpa.read(file, str(path)))
                content = content_of(file, memory_map)
                loaded = kenlm.read(content) if magic == kenlm.MAGIC else storage.read(content.data, verify)
            except ValueError as error:
                raise ValueError(f"cannot read the language model {path}: {error}") from None
        return cls(loaded.model, loaded.marks, Source(resolved, stamp, loaded.checksum, verify, memory_map))

    @classmethod
    def estimate(
        cls,
        lines: Iterable[str],
        order: int,
        *,
        chars: bool = False,
        normalize: bool = True,
        prune: Sequence[int] | None = None,
    ) -> "NgramLM":
        """Returns an interpolated modified Kneser-Ney model of one sentence a line. Empty lines are passed over.

        Args:
            lines: The text.
            order: The longest n-gram. It is lowered if no sentence is that long.
            chars: Model characters, with `<space>` between words, and not words.
            normalize: Put the text in Unicode NFC, which is what ctckit's recognisers write.
            prune: For each length of n-gram, those seen at most so many times are dropped, as by `lmplz --prune`. The
                last number serves for all greater lengths: `(0, 0, 1)` drops trigrams and longer that were seen once.
        """
        with tempfile.TemporaryFile() as file:  # the tables are only ever filled from ARPA text
            arpa.write(file, *estimation.estimate(lines, order, chars, normalize, prune))
            return cls(*arpa.read(file, "the estimated model"))

    @property
    def order(self) -> int:
        return self._tables.order

    @property
    def words(self) -> list[str]:
        """Returns every unigram, the sentence marks and `<unk>` among them."""
        return tables.spelled(self._tables, np.arange(len(self._tables.word_starts) - 1))

    def __contains__(self, word: str) -> bool:
        return int(self._ids([word])[0]) not in (-1, self._marks.unknown)

    def __repr__(self) -> str:
        return f"NgramLM(order {self.order}, {len(self._tables.word_starts) - 1} words)"

    def score(self, sentence: str | Iterable[str], bos: bool = True, eos: bool = True, *, chars: bool = False) -> float:
        """Returns the log10 probability of a sentence, as KenLM gives it.

        `sentence` has white space between its words, or is a list of them. `bos` starts it at `<s>`, and `eos` also
        scores `</s>`. `chars` splits it as `estimate(chars=True)` does.
        """
        if isinstance(sentence, str):
            sentence = estimation.characters(sentence) if chars else estimation.words_of(sentence)
        words = list(sentence)
        if eos and self._marks.end >= 0:
            words += tables.spelled(self._tables, np.array([self._marks.end]))
        state = self._first_state if bos else -1
        _, scores = tables.look_up(self._tables, words, state, self._marks.unknown)
        return float(scores.sum())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes ctckit's own format, which needs no parsing to open. A KenLM binary is copied."""
        with replacing(Path(path)) as file:
            if isinstance(self._tables, Mapped):
                file.write(self._tables.content.data)
            else:
                storage.write(file, self._tables, self._marks)

    def save_arpa(self, path: str | os.PathLike[str]) -> None:
        """Writes ARPA text for other tools, gzipped if the name ends in `.gz`."""
        if isinstance(self._tables, Mapped):
            raise ValueError("a KenLM binary cannot be written as ARPA; use the ARPA file that it was built from")
        arpa.save(Path(path), self.words, arpa.orders_of(self._tables))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the tables. A model from a binary file may travel as that file's path, while it is unchanged."""
        source = self._source
        if source is None or not source.is_unchanged():
            return NgramLM, (self._tables, self._marks)
        return _reopen, (source.path, source.checksum, source.verify, source.memory_map, self._content_checksum)

    @functools.cached_property
    def _content_checksum(self) -> int | None:
        """Covers a KenLM binary's probabilities, which have no checksum of their own. Mapped ones are left unread."""
        if isinstance(self._tables, Mapped) and self._source and not self._source.memory_map:
            return zlib.crc32(self._tables.content.data)
        return None

    @property
    def _first_state(self) -> int:
        return self._tables.state_after(self._marks.begin) if self._marks.begin >= 0 else -1

    def _ids(self, words: list[str]) -> np.ndarray:
        """Returns each word's id, or -1 for one that the model lacks."""
        ids, _ = tables.look_up(self._tables, words, state=-1, unknown=self._marks.unknown)
        return ids


def _reopen(
    path: Path, checksum: int, verify: bool = True, memory_map: bool = False, content_checksum: int | None = None
) -> NgramLM:
    """Unpickles a model. Releases up to 0.3.0 gave only the first two arguments."""
    model = NgramLM.load(path, verify=verify, memory_map=memory_map)
    is_same = model._source is not None and model._source.checksum == checksum
    if not is_same or (content_checksum is not None and model._content_checksum != content_checksum):
        raise ValueError(f"{path} has changed since the language model was loaded from it")
    return model
