"""A data set's features and texts, kept on disk. Memory holds only three integers for each line."""

import contextlib
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctckit.recognizer.data import preparing
from ctckit.recognizer.features.inputs import Input

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE lines (id INTEGER PRIMARY KEY, name BLOB, kind TEXT, text TEXT, width INT, digest INT, fault BLOB);
    CREATE TABLE features (id INTEGER PRIMARY KEY, packed BLOB);
    CREATE TABLE transcripts (key BLOB PRIMARY KEY, name BLOB, text TEXT, fault BLOB, is_used INT);
"""
INDEX = np.dtype([("id", "i8"), ("width", "i8"), ("digest", "i8")])


class Line(NamedTuple):
    """A line of text or an utterance."""

    name: str
    columns: np.ndarray  # as its kind of input gives them
    text: str


def stored(text: str) -> bytes:
    """Encodes a name for the database. SQLite's text must be Unicode, which file names need not be."""
    return text.encode("utf-8", "surrogatepass")


def restored(content: bytes) -> str:
    return content.decode("utf-8", "surrogatepass")


class Store:
    """A temporary database. SQLite unlinks its file at once where it can, so not even a kill leaves it behind."""

    def __init__(self, copy: Path | None = None) -> None:
        """Makes a new store, or else opens a copy to read, whose file may then be unlinked."""
        name = f"{copy.as_uri()}?immutable=1" if copy else ""
        self._connection = sqlite3.connect(name, check_same_thread=False, uri=True)
        self._connection.executescript("SELECT 1 FROM lines LIMIT 1" if copy else _SCHEMA)
        self.execute = self._connection.execute
        weakref.finalize(self, self._connection.close)

    def copy_to(self, path: Path) -> None:
        self._connection.commit()
        with contextlib.closing(sqlite3.connect(path)) as other:
            self._connection.backup(other)

    def add(self, name: str, kind: Input, text: str | None = None, fault: str | None = None) -> int:
        """Adds a line that has no features yet, and returns its number."""
        values = stored(name), kind.name, text, stored(fault) if fault else None
        return self.execute("INSERT INTO lines (name, kind, text, fault) VALUES (?, ?, ?, ?)", values).lastrowid or 0

    def complete(self, number: int, features: preparing.Features | str) -> None:
        """Gives a line its features, or the reason that it has none."""
        if isinstance(features, str):
            self.execute("UPDATE lines SET fault = ? WHERE id = ?", (stored(features), number))
        else:
            self.execute(
                "UPDATE lines SET width = ?, digest = ? WHERE id = ?", (features.width, features.digest, number)
            )
            self.execute("INSERT INTO features VALUES (?, ?)", (number, features.packed))


class Lines:
    """Some of a store's lines, in order. A line's features are read when it is asked for."""

    def __init__(self, store: Store, kind: Input, index: np.ndarray) -> None:
        self.store = store
        self.kind = kind
        self.index = index

    @classmethod
    def of(cls, lines: Iterable[Line], kind: Input) -> "Lines":
        """Puts lines that are in memory into a new store."""
        store = Store()
        index = []
        for line in lines:
            number = store.add(line.name, kind, line.text)
            features = preparing.pack(line.columns)
            store.complete(number, features)
            index.append((number, features.width, features.digest))
        return cls(store, kind, np.array(index, INDEX))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Line:
        query = "SELECT name, packed, text FROM lines JOIN features USING (id) WHERE id = ?"
        name, packed, text = self.store.execute(query, (int(self.index["id"][position]),)).fetchone()
        return Line(restored(name), preparing.unpack(packed, self.kind), text)

    def __iter__(self) -> Iterator[Line]:
        return map(self.__getitem__, range(len(self)))

    def labels(self) -> Iterator[tuple[str, str]]:
        """Yields each line's name and text."""
        for number in self.index["id"]:
            name, text = self.store.execute("SELECT name, text FROM lines WHERE id = ?", (int(number),)).fetchone()
            yield restored(name), text

    def only(self, chosen: np.ndarray | slice) -> "Lines":
        """Returns the lines at those positions, in the same store."""
        return Lines(self.store, self.kind, self.index[chosen])
