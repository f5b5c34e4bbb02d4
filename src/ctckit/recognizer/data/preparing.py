"""Turns files into features, on worker processes once there are enough of them to pay for starting those."""

import hashlib
import multiprocessing
import os
import signal
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ctckit.recognizer.features import images, line_normalization
from ctckit.recognizer.features.inputs import Input
from ctckit.recognizer.features.outlines import Outline
from ctckit.recognizer.pages import layout

WITHOUT_WORKERS = 500  # lines, at the start
_FILES_A_TASK = 32
_BYTES_A_TASK = 8 << 20
Item = TypeVar("Item")


class Task(NamedTuple):
    """An input whose features are wanted. `number` is its line's id in the store."""

    number: int
    kind: Input
    source: Any


class PageLines(NamedTuple):
    """A source of several lines, whose numbers follow their task's."""

    image: Path | bytes
    outlines: list[Outline]
    size: tuple[float, float] | None
    is_in_pixels: bool
    unit: str

    def cuts(self, height: int) -> list[line_normalization.Cut | str]:
        """Cuts the lines out. A string says why a line cannot be cut out."""
        image = images.open_page(self.image, self.size)
        outlines, _ = layout.in_pixels(self.outlines, self.size, self.is_in_pixels, image, self.unit)
        faults = [layout.fault_in_image(outline, image.size) for outline in outlines]
        placed = [outline for outline, fault in zip(outlines, faults, strict=True) if not fault]
        cuts = iter(line_normalization.cut_lines(images.eight_bits(image), placed, height))
        return [fault or next(cuts) for fault in faults]


class Features(NamedTuple):
    """A line's features as they are stored, with their number of columns and a hash."""

    width: int
    digest: int
    packed: bytes


Prepared = tuple[int, Features | str]  # a line's number, with its features or the reason that it has none


def pack(rows: np.ndarray) -> Features:
    content = rows.tobytes()
    digest = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
    level = 1 if rows.dtype == np.uint8 else 0
    return Features(len(rows), digest, zlib.compress(content, level))


def unpack(packed: bytes, kind: Input) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), kind.dtype).reshape(-1, kind.channels * kind.height)


def reason(error: Exception) -> str:
    """Returns an error's message without the path, which the caller names."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def prepared(tasks: Iterable[Task], workers: int) -> Iterator[Prepared]:
    """Yields each line's number, with its features or the reason that it has none. Few files are held at a time."""
    remaining = iter(tasks)
    count = 0
    for task in remaining:
        results = _prepare([task])
        yield from results
        count += len(results)
        if workers and count >= WITHOUT_WORKERS:
            yield from _prepared_by_workers(remaining, workers)
            return


def _prepared_by_workers(tasks: Iterator[Task], workers: int) -> Iterator[Prepared]:
    """Yields the results in order. Tasks are drawn on the caller's thread, and only as it takes results.

    `Executor.map` and joblib both draw tasks however far the caller lags, and joblib does so on another thread.
    """
    running: deque[Future] = deque()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=_follow_parent) as pool:
        try:
            for batch in batches_by_size(tasks, _bytes_of, _BYTES_A_TASK, _FILES_A_TASK):
                running.append(pool.submit(_prepare, batch))
                if len(running) > 2 * workers:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        except BrokenProcessPool:
            raise ValueError("a worker process died, perhaps for lack of memory; try fewer --workers") from None


def batches_by_size(
    items: Iterable[Item], size_of: Callable[[Item], int], full_size: int, most_items: int | None = None
) -> Iterator[list[Item]]:
    """Yields the items in batches. A batch ends with the item that brings it to `full_size` or to `most_items`."""
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == most_items or size >= full_size:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _bytes_of(task: Task) -> int:
    """Returns what a task counts for in a batch. A page fills one, and a file that is still unread an eighth."""
    if isinstance(task.source, PageLines):
        return _BYTES_A_TASK
    if isinstance(task.source, bytes):
        return len(task.source)
    return _BYTES_A_TASK // 8


def _prepare(batch: list[Task]) -> list[Prepared]:
    results: list[Prepared] = []
    for task in batch:
        results += enumerate(_features_of_lines(task.kind, task.source), start=task.number)
    return results


def _features_of_lines(kind: Input, source: Any) -> list[Features | str]:
    """Returns for each line of a source its features, or the reason that it has none."""
    is_page = isinstance(source, PageLines)
    try:
        if not is_page:
            return [pack(kind.features(source))]
        return [cut if isinstance(cut, str) else pack(kind.features(cut)) for cut in source.cuts(kind.height)]
    except (ValueError, OSError) as error:
        count = len(source.outlines) if is_page else 1
        return [reason(error)] * count


def _follow_parent() -> None:
    """Makes a worker leave Ctrl-C to its parent, and end with the parent even if that is killed."""
    parent: Any = multiprocessing.parent_process()

    def exit_after_parent() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_after_parent, daemon=True).start()
