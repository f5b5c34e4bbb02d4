"""Back-off n-gram language models: reading, estimating, saving and scoring."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctckit.runtime.files import replacing
from ctckit.runtime.untraced import untraced
from ctckit.text.ngram import arpa, estimation, kenlm, storage, tables
from ctckit.text.ngram.tables import Mapped, Marks, Tables


@untraced
class NgramLM:
    """A model of any order. Make one with `load` or `estimate`.

    Example:
        >>> lm = NgramLM.estimate(["the cat sat", "the cat ran"], 2)
        >>> lm.score("the cat sat") > lm.score("cat the sat"), "cat" in lm, lm.order
        (True, True, 2)
    """

    def __init__(self, model: Tables | Mapped, marks: Marks, mapped: tuple[Path, int] | None = None) -> None:
        self._tables, self._marks, self._mapped = model, marks, mapped

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, verify: bool = False) -> "NgramLM":
        """Reads an ARPA file, plain or gzipped, or maps a KenLM binary or what `save` wrote into memory.

        Of a saved model over 16 MB only a sample is checked for damage, unless `verify` is set.
        """
        with open(path, "rb") as file:
            try:
                if not file.seekable():
                    raise ValueError("it is a pipe; give a file")
                if (magic := file.read(len(storage.MAGIC))) not in (storage.MAGIC, kenlm.MAGIC):
                    return cls(*arpa.read(file, str(path)))
                model, marks, checksum = kenlm.read(file) if magic == kenlm.MAGIC else storage.read(file, verify)
            except ValueError as error:
                raise ValueError(f"cannot read the language model {path}: {error}") from None
        return cls(model, marks, (Path(path).resolve(), checksum))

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
        """An interpolated modified Kneser-Ney model of one sentence a line. Empty lines are passed over.

        Args:
            lines: The text.
            order: The longest n-gram. It is lowered if no sentence is that long.
            chars: Model characters, with `<space>` between words, and not words.
            normalize: Put the text in Unicode NFC, which is what ctckit's recognisers write.
            prune: For each length of n-gram, those seen at most so many times are dropped, as by `lmplz --prune`. The
                last number serves for all greater lengths: `(0, 0, 1)` drops trigrams and longer that were seen once.
        """
        with tempfile.TemporaryFile() as file:
            arpa.write(file, *estimation.estimate(lines, order, chars, normalize, prune))
            return cls(*arpa.read(file, "the estimated model"))

    @property
    def order(self) -> int:
        return self._tables.order

    @property
    def words(self) -> list[str]:
        """Every unigram, the sentence marks and `<unk>` among them."""
        return tables.spelled(self._tables, np.arange(len(self._tables.word_starts) - 1))

    def __contains__(self, word: str) -> bool:
        return int(self._ids([word])[0]) not in (-1, self._marks.unknown)

    def __repr__(self) -> str:
        return f"NgramLM(order {self.order}, {len(self._tables.word_starts) - 1} words)"

    def score(self, sentence: str | Iterable[str], bos: bool = True, eos: bool = True, *, chars: bool = False) -> float:
        """The log10 probability of a sentence, as KenLM gives it.

        `sentence` has white space between its words, or is a list of them. `bos` starts it at `<s>`, and `eos` also
        scores `</s>`. `chars` splits it as `estimate(chars=True)` does.
        """
        if isinstance(sentence, str):
            sentence = estimation.characters(sentence) if chars else estimation.words_of(sentence)
        _, end, unknown = self._marks
        words = [*sentence, *(tables.spelled(self._tables, np.array([end])) if eos and end >= 0 else [])]
        return float(tables.look_up(self._tables, words, self._first_state if bos else -1, unknown)[1].sum())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes ctckit's own format, which opens at once, and which processes share. A KenLM binary is copied."""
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
        """A mapped model travels as its path, so that worker processes share its memory."""
        return (_reopen, self._mapped) if self._mapped else (NgramLM, (self._tables, self._marks))

    @property
    def _first_state(self) -> int:
        return self._tables.state_after(self._marks.begin) if self._marks.begin >= 0 else -1

    def _ids(self, words: list[str]) -> np.ndarray:
        return tables.look_up(self._tables, words, -1, self._marks.unknown)[0]


def _reopen(path: Path, checksum: int) -> NgramLM:
    model = NgramLM.load(path)
    if model._mapped != (path, checksum):
        raise ValueError(f"{path} has changed since the language model was loaded from it")
    return model
