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
    width: int
    digest: int
    packed: bytes


def pack(rows: np.ndarray) -> Features:
    content = rows.tobytes()
    digest = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
    return Features(len(rows), digest, zlib.compress(content, 1 if rows.dtype == np.uint8 else 0))


def unpack(packed: bytes, kind: Input) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), kind.dtype).reshape(-1, kind.channels * kind.height)


def reason(error: Exception) -> str:
    """Returns an error's message without the path, which the caller names."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def prepared(tasks: Iterable[Task], workers: int) -> Iterator[tuple[int, Features | str]]:
    """Yields each task's number, with its features or the reason that it has none. Few files are held at a time."""
    tasks = iter(tasks)
    count = 0
    while not workers or count < WITHOUT_WORKERS:
        task = next(tasks, None)
        if task is None:
            return
        results = _prepare([task])
        yield from results
        count += len(results)
    running: deque[Future] = deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent) as pool:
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
    if isinstance(task.source, PageLines):
        return _BYTES_A_TASK
    return len(task.source) if isinstance(task.source, bytes) else _BYTES_A_TASK // 8


def _prepare(batch: list[Task]) -> list[tuple[int, Features | str]]:
    results: list[tuple[int, Features | str]] = []
    for number, kind, source in batch:
        try:
            if isinstance(source, PageLines):
                cuts = source.cuts(kind.height)
                results += enumerate(
                    [cut if isinstance(cut, str) else pack(kind.features(cut)) for cut in cuts], number
                )
            else:
                results.append((number, pack(kind.features(source))))
        except (ValueError, OSError) as error:
            count = len(source.outlines) if isinstance(source, PageLines) else 1
            results += enumerate([reason(error)] * count, number)
    return results


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends with it even if it is killed."""
    parent: Any = multiprocessing.parent_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
