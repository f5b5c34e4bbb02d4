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


def _sizes(scores: Tensor, batch_first: bool) -> tuple[dict[str, int], str, bool]:
    frames, sequences, _ = checks.score_sizes("scores", scores.shape, NAMES[scores.dtype], batch_first)
    return {"frames": frames, "sequences": sequences}, NAMES[scores.dtype], scores.dim() == 3


def _greedy_shapes(scores: Tensor, lengths: Tensor | None, allowed: Tensor | None, *settings: Any) -> list[Tensor]:
    options = greedy.Options(*settings)
    return [*operators.fakes(scores, greedy.outputs(*_sizes(scores, options.batch_first), options.confidence)).values()]


def _align_shapes(
    scores: Tensor, targets: Tensor, frames: Tensor | None, labels: Tensor | None, *settings: Any
) -> list:
    return [*operators.fakes(scores, align.outputs(*_sizes(scores, align.Options(*settings).batch_first))).values()]


_greedy = operators.define(
    "greedy_decode(Tensor scores, Tensor? lengths, Tensor? allowed, SymInt? blank, bool merge_repeated, "
    "bool batch_first, bool confidence) -> Tensor[]",
    lambda scores, lengths, allowed, *rest: greedy.decode(
        device_of(scores), scores, lengths, allowed, greedy.Options(*rest)
    ),
    _greedy_shapes,
)
_align = operators.define(
    "forced_align(Tensor scores, Tensor targets, Tensor? input_lengths, Tensor? target_lengths, SymInt blank, "
    "bool batch_first, bool wildcard, bool skip_ends, float penalty, SymInt? max_target_length) -> Tensor[]",
    lambda scores, *rest: align.align(device_of(scores), scores, Labelling(*rest[:3]), align.Options(*rest[3:])),
    _align_shapes,
)
