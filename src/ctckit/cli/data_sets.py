"""Reads the data set that a command names, in one process or for several."""

import os
import sqlite3
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctckit.cli import progress
from ctckit.recognizer.data import finding
from ctckit.recognizer.data.lines import Lines, Store
from ctckit.recognizer.features.inputs import Input
from ctckit.recognizer.training.cluster import Cluster
from ctckit.runtime import threads

_MOST_WORKERS = 16


class _Prepared(NamedTuple):
    """What one process tells the others on its machine, so that they can open the lines that it has read."""

    file: Path
    kind: Input
    rows: np.ndarray  # the lines' index
    skipped: int


class DataReader(NamedTuple):
    """Reads data sets as the options --workers, --root and --images ask."""

    skipped: progress.Skipped
    workers: int | None
    root: Path | None
    images: Path | None

    def read(self, path: Path, split: str | None, kinds: Sequence[Input], share: tuple[int, int] = (0, 1)) -> Lines:
        """Returns the usable lines. `share` is (i, n), for part i of n."""
        workers = self.workers
        if workers is None:
            processes_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = min(threads.cores() // processes_here, _MOST_WORKERS)
        with progress.spinner("Preparing the data"):
            return finding.read_lines(path, split, kinds, self.skipped, workers, share, self.root, self.images)

    def read_together(self, cluster: Cluster, path: Path, split: str | None, kinds: Sequence[Input]) -> Lines:
        """Gives every process all the lines. The first on each machine reads them, and the others open its copy."""
        if cluster.size == 1:
            return self.read(path, split, kinds)
        leader = cluster.rank - int(os.environ.get("LOCAL_RANK", 0))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            outcome: _Prepared | ValueError | None = None
            if cluster.rank == leader:
                try:
                    outcome = self._prepare(path, split, kinds, Path(folder, "lines"))
                except (ValueError, OSError, sqlite3.OperationalError) as error:
                    outcome = ValueError(str(error))
            outcomes = cluster.gather(outcome)
            for outcome in outcomes:
                if isinstance(outcome, ValueError):
                    raise outcome
            prepared = outcomes[leader]
            self.skipped.count = prepared.skipped
            lines = Lines(Store(prepared.file), prepared.kind, prepared.rows)
            cluster.gather(None)  # so that all have opened the file before it goes
        return lines

    def _prepare(self, path: Path, split: str | None, kinds: Sequence[Input], file: Path) -> _Prepared:
        """Reads the lines, by default on all of the machine's cores, and copies them to the file."""
        reader = self
        if self.workers is None:
            reader = self._replace(workers=min(threads.cores(), _MOST_WORKERS))
        lines = reader.read(path, split, kinds)
        lines.store.copy_to(file)
        return _Prepared(file, lines.kind, lines.index, self.skipped.count)
