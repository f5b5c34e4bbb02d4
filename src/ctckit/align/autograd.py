"""Forced alignment as a torch operator, so that it can sit inside a compiled graph. It has no gradient."""

from typing import Any

from torch import Tensor

from ctckit.align import dispatch
from ctckit.loss.arguments import padded_rows
from ctckit.runtime import operators
from ctckit.runtime.tensors import DTYPES, NAMES, as_tensor, is_traced


def align(scores: Tensor, targets: Any, input_lengths: Any, target_lengths: Any, *settings: Any) -> list[Tensor]:
    if is_traced(scores):
        tensors = as_tensor(padded_rows(targets)), as_tensor(input_lengths), as_tensor(target_lengths)
        return _operator(scores.detach(), *tensors, *settings)
    return dispatch.align(scores, targets, input_lengths, target_lengths, *settings)


def _shapes(scores: Tensor, *arguments: Any) -> list[Tensor]:
    batch_first = arguments[4]
    *batch, frames = scores.shape[:-1] if batch_first else scores.shape[:-1][::-1]
    layouts = dispatch.result_layouts(tuple(batch), frames, NAMES[scores.dtype])
    return [scores.new_empty(shape, dtype=DTYPES[dtype]) for shape, dtype in layouts]


_operator = operators.define(
    "forced_align(Tensor scores, Tensor targets, Tensor? input_lengths, Tensor? target_lengths, SymInt blank, "
    "bool batch_first, bool wildcard, bool skip_ends, float penalty, SymInt? max_target_length) -> Tensor[]",
    dispatch.align,
    _shapes,
)
