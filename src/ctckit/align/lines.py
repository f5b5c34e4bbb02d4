"""The best path through lines of text, any of which may be unspoken, with other speech between them. On the CPU.

The lattice is cpu.py's. The blank before each line, and the one after the last, is a *gap*. A gap passes over speech at
`penalty` a frame, and after each frame the path may move on from a gap to the next at that price, leaving a line out:

    gap'[i] = max(max(gap[i], the last label of line i - 1) + the score for passing over, gap'[i - 1] - penalty)

Paths end in the last gap. One frame of silence is added for that, so that a line may end with the recording.

Python drives the sweep a stretch at a time, so it can report progress and be interrupted. A stretch whose choices do
not fit in memory is swept with checkpoints, and its parts are traced from the last to the first. No score is positive,
so a path to a known state can come only from states that score at least as much; that leaves each part few pairs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ctckit.align.cpu import Lattice, step, step_back
from ctckit.runtime.arrays import addresses_of, word_of
from ctckit.runtime.compiler import Pointer
from ctckit.runtime.cpu.kernel import Bytes, Float32s, Float64s, Int32s, Int64s, Kernel, inline
from ctckit.runtime.sizes import ceil_div, round_up
from ctckit.runtime.target import LANES

CHOICE_BYTES = 32 << 20
CHECKPOINT_BYTES = 32 << 20
_PAIRS_A_CALL = 1 << 28  # a fifth of a second
_WILDCARD_SURCHARGE = 1.05  # or a wildcard at a line's end would take all the speech that no line covers


class Sweeping(NamedTuple):
    """The job of `sweep_lines`."""

    scores: Float32s
    frames: int
    silence: Float32s  # the scores of one frame more
    frame_stride: int
    classes: int
    blank: int
    penalty: float  # a wildcard's
    gap_penalty: float
    tops: Float64s
    blanks: Float64s
    labels: Float64s
    barriers: Float64s
    emissions: Float64s
    target: Int32s
    used: Int32s
    used_count: int
    gaps: Int64s  # their pairs, from `base` to `highest`
    gap_count: int
    gap_scores: Float64s
    first: int
    end: int
    base: int
    highest: int
    state: int  # at the last frame, to trace back from; or -1 to sweep only
    choices: Int32s
    choice_stride: int
    skips: Bytes  # for each frame and gap, whether the path came from the gap before
    states: Int64s  # frame t's is at t + 1


@inline
def _lattice(job: Sweeping, rows: Pointer) -> Lattice:
    """Returns the lattice as `step` takes it. That reads neither the number of frames nor the target's size."""
    return Lattice(
        rows, 0, 0, job.blanks, job.labels, job.barriers, job.tops, job.emissions, job.target, job.used,
        job.used_count, job.choices,
    )  # fmt: skip


@Kernel
def sweep_lines(job: Sweeping, _task: int, _worker: int) -> None:
    """Advances through frames `first` to `end`. If the job has a state, it then traces the path back from there."""
    heard = _lattice(job, job.scores)
    silent = _lattice(job, job.silence + -job.frames * job.frame_stride)  # so that the added frame's row is `silence`
    traces = job.state >= 0
    for frame in range(job.first, job.end):
        lattice = heard if frame < job.frames else silent
        row = frame - job.first if traces else 0
        for gap in range(job.gap_count):
            job.gap_scores[gap] = max(job.blanks[job.gaps[gap]], job.labels[job.gaps[gap] - 1])
        choices = job.choices + row * job.choice_stride
        base = job.base if traces else -1
        passed = max(step(job, lattice, frame, job.base, job.highest, choices, base), -job.gap_penalty)
        skipping = -math.inf
        for gap in range(job.gap_count):
            staying = job.gap_scores[gap] + passed
            job.skips[row * job.gap_count + gap] = skipping > staying
            job.blanks[job.gaps[gap]] = max(staying, skipping)
            skipping = max(staying, skipping) - job.gap_penalty
    if not traces:
        return

    state = job.state
    gap = job.gap_count - 1
    for frame in range(job.end - 1, job.first - 1, -1):
        row = frame - job.first
        while gap >= 0 and 2 * job.gaps[gap] > state:
            gap -= 1
        while gap > 0 and 2 * job.gaps[gap] == state and job.skips[row * job.gap_count + gap]:
            gap -= 1
            state = 2 * job.gaps[gap]
        job.states[frame + 1] = state
        state = step_back(heard, job.choices + row * job.choice_stride, job.base, state)
        job.states[frame] = state


class Search:
    """The search for the best path through one recording.

    `scores` are contiguous float32, `tops` each frame's best, and `lines` have at least one label each.
    """

    def __init__(
        self, scores: np.ndarray, tops: np.ndarray, lines: Sequence[Sequence[int]], blank: int, penalty: float
    ) -> None:
        frames, classes = scores.shape
        self._gaps = np.cumsum([0, *map(len, lines)])
        label_count = self._gaps[-1]
        self.target = np.full(round_up(label_count + 1, LANES), classes, np.int32)
        self.target[:label_count] = np.concatenate(lines)
        self._values = np.full((2, LANES + len(self.target)), -np.inf)  # blanks and labels, after a vector of nothing
        self._values[0, LANES + self._gaps] = -penalty * np.arange(len(self._gaps))
        self._states = np.empty(frames + 2, np.int64)
        used = np.unique(self.target[self.target < classes])
        # The job has only their addresses, so this keeps them alive.
        self._arrays = {
            "scores": scores,
            "silence": np.where(np.arange(classes) == blank, 0, -np.inf).astype(np.float32),
            "tops": np.append(tops, 0),
            "blanks": self._values[0, LANES:],
            "labels": self._values[1, LANES:],
            "barriers": np.where(self.target == np.roll(self.target, 1), -np.inf, 0),
            "emissions": np.zeros(classes + 1),
            "target": self.target,
            "used": used,
            "gap_scores": np.empty(len(self._gaps)),
            "states": self._states,
        }
        self._job = addresses_of(self._arrays) | {
            "frames": frames,
            "frame_stride": classes,
            "classes": classes,
            "blank": blank,
            "penalty": word_of(_WILDCARD_SURCHARGE * penalty),
            "gap_penalty": word_of(penalty),
            "used_count": len(used),
        }

    def best_path(self, listener: Callable[[float], None]) -> np.ndarray:
        """Returns each frame's state.

        That is 2i + 1 for label i of all the lines together, and an even number for a blank or a gap.
        """
        last_gap = 2 * int(self._gaps[-1])
        self._trace(first=0, end=len(self._states) - 1, base=0, state=last_gap, listener=listener)
        listener(1.0)
        return self._states[1:-1]

    def _trace(self, first: int, end: int, base: int, state: int, listener: Callable[[float], None]) -> int:
        """Traces the path back from its `state` in the frame before `end`, and returns its state before frame `first`.

        The values before frame `first` must be in place from pair `base` on.
        """
        highest = state >> 1
        frames = end - first
        width = round_up(highest + 1 - base, LANES)
        choice_bytes = frames * (4 * width // LANES + len(self._gaps_between(base, highest)))
        if choice_bytes <= CHOICE_BYTES or frames <= 1:
            self._sweep(first, end, base, highest, state)
            return int(self._states[first])

        window = self._values[:, LANES + base : LANES + base + width]
        most_checkpoints = max(CHECKPOINT_BYTES // window.nbytes, 2)
        spacing = max(ceil_div(frames, most_checkpoints), min(frames // 2, 64))
        starts = range(first, end, spacing)
        frames_a_call = max(_PAIRS_A_CALL // width, 1)
        checkpoints = [window.copy()]
        for start in starts:
            stop = min(start + spacing, end)
            for frame in range(start, stop, frames_a_call):
                self._sweep(frame, min(frame + frames_a_call, stop), base, highest, state=-1)
                listener((frame - first) / frames)
            checkpoints.append(window.copy())

        for start in reversed(starts):
            at_end = checkpoints.pop()
            goal = at_end[state & 1, (state >> 1) - base]
            window[:] = checkpoints[-1]
            may_reach_goal = window.max(0) >= goal
            lowest = (base + int(may_reach_goal.argmax())) & -LANES
            self._values[:, lowest : lowest + LANES] = -np.inf  # the vector before pair `lowest`
            state = self._trace(start, min(start + spacing, end), lowest, state, lambda share: None)
        return state

    def _gaps_between(self, base: int, highest: int) -> np.ndarray:
        return self._gaps[self._gaps.searchsorted(base) : self._gaps.searchsorted(highest, "right")]

    def _sweep(self, first: int, end: int, base: int, highest: int, state: int) -> None:
        """Runs the kernel once. `Sweeping` describes the arguments."""
        gaps = self._gaps_between(base, highest)
        rows = end - first if state >= 0 else 1
        stride = (highest - base) // LANES + 1
        arrays = {
            "gaps": gaps,
            "choices": np.empty((rows, stride), np.int32),
            "skips": np.empty((rows, len(gaps)), np.uint8),
        }
        job = {
            "first": first,
            "end": end,
            "base": base,
            "highest": highest,
            "state": state,
            "choice_stride": stride,
            "gap_count": len(gaps),
        }
        sweep_lines.run(self._job | job | addresses_of(arrays))
