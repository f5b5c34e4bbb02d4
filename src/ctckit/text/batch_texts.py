"""Joins the tokens of many sequences into their texts at once. Python's own `join` takes ten times as long."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ctckit.runtime.arrays import addresses_of
from ctckit.runtime.cpu.kernel import Int32s, Int64s, Kernel
from ctckit.text.pieces import GAP

_GAP = ord(GAP)
_SPACE = ord(" ")


class Joining(NamedTuple):
    """The job of `join_tokens`."""

    letters: Int32s  # of all tokens, end to end
    letter_starts: Int64s
    ids: Int32s
    sequences: int
    bounds: Int64s  # between the sequences' ids; they are replaced by those between their texts
    texts: Int32s


@Kernel
def join_tokens(job: Joining, task: int, worker: int) -> None:
    size = 0
    first = job.bounds[0]
    job.bounds[0] = 0
    for sequence in range(job.sequences):
        start = size
        end = job.bounds[sequence + 1]
        owes_space = False
        for token in range(first, end):
            for index in range(job.letter_starts[job.ids[token]], job.letter_starts[job.ids[token] + 1]):
                letter = job.letters[index]
                if letter != _GAP:
                    job.texts[size] = _SPACE  # the letter overwrites it unless it is owed, which saves a branch
                    size += owes_space
                    job.texts[size] = letter
                    size += 1
                owes_space = letter == _GAP and size > start
        first = end
        job.bounds[sequence + 1] = size


class Joiner:
    """Turns labels into texts. It is made from each class's text, with GAP where a word ends."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._sizes = np.array([*map(len, texts)], np.int64)
        letters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<i4")
        self._tables = {"letters": letters, "letter_starts": np.concatenate([[0], self._sizes.cumsum()])}

    def texts(self, ids: np.ndarray, bounds: Sequence[int]) -> list[str]:
        """Returns the text of the classes between each bound and the next, with one space between two words."""
        ids = np.ascontiguousarray(ids, np.int32)
        letters = np.empty(self._sizes.take(ids).sum() + 1, np.int32)
        ends = np.array(bounds, np.int64)
        arrays = self._tables | {"ids": ids, "bounds": ends, "texts": letters}
        join_tokens.run(addresses_of(arrays) | {"sequences": len(bounds) - 1})
        size = ends[-1]
        letters[size] = _SPACE  # NumPy would drop a NUL at the end
        whole = letters[: size + 1].view(f"U{size + 1}").item()
        return [whole[start:end] for start, end in pairwise(ends.tolist())]
