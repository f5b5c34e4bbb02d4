"""Greedy decoding and forced alignment on tensors. Neither has a gradient."""

from typing import Any

from torch import Tensor

from ctckit.align import plan as align
from ctckit.frontends.torch import gate, operators
from ctckit.frontends.torch.devices import NAMES, device_of
from ctckit.frontends.torch.operators import as_tensor
from ctckit.greedy import plan as greedy
from ctckit.lattice.targets import Labelling
from ctckit.runtime import checks
from ctckit.runtime.arrays import Integers


def greedy_decode(scores: Tensor, lengths: Integers, allowed: Integers, options: greedy.Options) -> list[Tensor]:
    if gate.is_direct(scores):
        return greedy.decode(device_of(scores), scores, lengths, allowed, options)
    scores = scores if options.confidence else scores.detach()  # integers have no tangent to lose
    return _greedy(scores, as_tensor("lengths", lengths), as_tensor("allowed", allowed), *options)


def forced_align(scores: Tensor, labelling: Labelling, options: align.Options) -> list[Tensor]:
    if gate.is_direct(scores):
        return align.align(device_of(scores), scores, labelling, options)
    return _align(scores, *operators.as_tensors(labelling), *options)


def _job_of(scores: Tensor, batch_first: bool) -> dict[str, int]:
    """Returns the sizes that the results' shapes follow from."""
    frames, sequences, _ = checks.score_sizes("scores", scores.shape, NAMES[scores.dtype], batch_first)
    return {"frames": frames, "sequences": sequences}


def _run_greedy(scores: Tensor, lengths: Tensor | None, allowed: Tensor | None, *settings: Any) -> list[Tensor]:
    return greedy.decode(device_of(scores), scores, lengths, allowed, greedy.Options(*settings))


def _greedy_shapes(scores: Tensor, lengths: Tensor | None, allowed: Tensor | None, *settings: Any) -> list[Tensor]:
    options = greedy.Options(*settings)
    batched = scores.dim() == 3
    outputs = greedy.outputs(_job_of(scores, options.batch_first), NAMES[scores.dtype], batched, options.confidence)
    return list(operators.fakes(scores, outputs).values())


def _run_align(
    scores: Tensor, targets: Tensor, input_lengths: Tensor | None, target_lengths: Tensor | None, *settings: Any
) -> list[Tensor]:
    labelling = Labelling(targets, input_lengths, target_lengths)
    return align.align(device_of(scores), scores, labelling, align.Options(*settings))


def _align_shapes(
    scores: Tensor, targets: Tensor, input_lengths: Tensor | None, target_lengths: Tensor | None, *settings: Any
) -> list[Tensor]:
    options = align.Options(*settings)
    batched = scores.dim() == 3
    outputs = align.outputs(_job_of(scores, options.batch_first), NAMES[scores.dtype], batched)
    return list(operators.fakes(scores, outputs).values())


_greedy = operators.define(
    "greedy_decode(Tensor scores, Tensor? lengths, Tensor? allowed, SymInt? blank, bool merge_repeated, "
    "bool batch_first, bool confidence) -> Tensor[]",
    _run_greedy,
    _greedy_shapes,
)
_align = operators.define(
    "forced_align(Tensor scores, Tensor targets, Tensor? input_lengths, Tensor? target_lengths, SymInt blank, "
    "bool batch_first, bool wildcard, bool skip_ends, float penalty, SymInt? max_target_length) -> Tensor[]",
    _run_align,
    _align_shapes,
)
