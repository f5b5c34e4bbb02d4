"""Says why a sequence's loss is infinite or NaN."""

from dataclasses import dataclass

import numpy as np

from ctckit.lattice.targets import (
    Labelling,
    as_rows,
    count_labels,
    frames_needed,
    is_end_to_end,
    label_fault,
    read_labels,
)
from ctckit.loss import plan
from ctckit.loss.options import Options
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.devices import NUMPY
from ctckit.runtime.frontends import as_array
from ctckit.runtime.untraced import untraced


@dataclass(frozen=True)
class Problem:
    """What is wrong with the sequence at `index` in the batch."""

    index: int
    message: str


@untraced
def explain(
    logits: Array,
    targets: Integers,
    input_lengths: Integers = None,
    target_lengths: Integers = None,
    blank: int = 0,
    *,
    batch_first: bool = False,
    merge_repeated: bool = True,
) -> list[Problem]:
    """Returns one `Problem` for each sequence that `ctc_loss` or `forced_align` would refuse or fail on; empty if none.

    Everything is copied to the host, so this is for after a bad step, not for every step.

    Example:
        >>> explain(np.zeros((2, 1, 3)), [[1, 1]])
        [Problem(index=0, message='the target needs 3 frames (2 labels, 1 repeated), but has 2')]
    """
    logits = checks.on_host("logits", as_array("logits", logits))
    frames, sequences, classes = checks.scores_view("logits", logits, NUMPY, batch_first).shape
    blank = checks.blank_index(blank, classes)
    if logits.ndim == 2:
        logits = logits[None]
    elif not batch_first:
        logits = logits.swapaxes(0, 1)
    lengths = checks.sequence_lengths("input_lengths", input_lengths, sequences, limit=None)
    options = Options(blank, merge_repeated=bool(merge_repeated))
    problems = []
    for index, (target, fault) in enumerate(_split_targets(targets, target_lengths, sequences)):
        length = frames if lengths is None else int(lengths[index])
        if not 0 <= length <= frames:
            fault = f"the input length is {length}, outside 0..{frames}"
        if fault is None:
            fault = _fault(logits[index, :length], target, options)
        if fault is not None:
            problems.append(Problem(index, fault))
    return problems


def _split_targets(targets: Integers, lengths: Integers, sequences: int) -> list[tuple[np.ndarray, str | None]]:
    """Returns each sequence's target, with what is wrong with its length or None."""
    labels = read_labels(targets, NUMPY)
    lengths = checks.sequence_lengths("target_lengths", lengths, sequences, limit=None)
    if is_end_to_end(labels, sequences) and lengths is not None:
        ends = lengths.clip(min=0).cumsum()
        *rows, _unused = np.split(labels, ends)
    else:
        padded = as_rows(labels, sequences, "be end to end with target_lengths")
        rows = list(padded)
        if lengths is None:
            lengths = count_labels(padded)

    split = []
    for row, length in zip(rows, lengths, strict=True):
        fault = None if 0 <= length <= len(row) else f"the target length is {length}, outside 0..{len(row)}"
        split.append((row[:length], fault))
    return split


def _fault(logits: np.ndarray, target: np.ndarray, options: Options) -> str | None:
    """Says why one sequence of `(T, C)` logits has no finite loss, or returns None if it has one."""
    frames, classes = logits.shape
    for position, label in enumerate(target.tolist()):
        fault = label_fault(label, position, classes, options.blank)
        if fault:
            return fault
    needed = frames_needed(target, options.merge_repeated)
    if needed > frames:
        parts = f"{len(target)} labels, {needed - len(target)} repeated"
        return f"the target needs {needed} frames ({parts}), but has {frames}"
    call, view = plan.checked(NUMPY, logits, Labelling(target, input_lengths=None, target_lengths=None), options)
    loss, _ = call.loss(view)
    if np.isfinite(loss):
        return None
    bad_scores = np.argwhere(np.isnan(logits) | np.isposinf(logits))
    if len(bad_scores):
        frame, index = bad_scores[0]
        return f"the score of class {index} at frame {frame} is {logits[frame, index]}"
    return "every alignment of the target passes through a class whose score is -inf or vanishingly low"
