"""Greedy decoding as a torch operator, so that it can sit inside a compiled graph. It has no gradient."""

from typing import Any

import torch
from torch import Tensor

from ctckit.greedy import dispatch
from ctckit.runtime import operators
from ctckit.runtime.tensors import as_tensor, is_traced


def decode(scores: Tensor, lengths: Any, allowed: Any, *settings: Any) -> list[Tensor]:
    if is_traced(scores):
        return _operator(scores.detach(), as_tensor(lengths), as_tensor(allowed), *settings)
    return dispatch.decode(scores, lengths, allowed, *settings)


def _shapes(scores: Tensor, *arguments: Any) -> list[Tensor]:
    batch_first, confidence = arguments[-2:]
    shape = scores.shape[:-1] if batch_first else scores.shape[:-1][::-1]
    results = [scores.new_empty(size, dtype=torch.int64) for size in (shape, shape[:-1], shape, shape)]
    if confidence:
        results.append(scores.new_empty(shape, dtype=torch.promote_types(scores.dtype, torch.float32)))
    return results


_operator = operators.define(
    "greedy_decode(Tensor scores, Tensor? lengths, Tensor? allowed, SymInt? blank, bool merge_repeated, "
    "bool batch_first, bool confidence) -> Tensor[]",
    dispatch.decode,
    _shapes,
)
