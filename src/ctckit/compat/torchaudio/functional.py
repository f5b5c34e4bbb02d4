"""torchaudio's forced alignment and RNN-T loss, for tensors and for NumPy arrays."""

import itertools
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from ctckit import align, transducer
from ctckit.compat.common import beside, cast, known_as, shaped
from ctckit.lattice.targets import Labelling
from ctckit.loss import explain
from ctckit.runtime.arrays import Array, Integers, is_tensor
from ctckit.transducer.options import Options


@dataclass
class TokenSpan:
    """A token's frames, the end exclusive, and the mean of their scores."""

    token: int
    start: int
    end: int
    score: float

    def __len__(self) -> int:
        return self.end - self.start


def forced_align(
    log_probs: Array, targets: Integers, input_lengths: Integers = None, target_lengths: Integers = None, blank: int = 0
) -> tuple[Array, Array]:
    """Returns each frame's class and its entry of `log_probs` `[B, T, C]`, both `[B, T]`.

    Padding is blank, with score 0.

    Raises:
        RuntimeError: If a sequence cannot be aligned.
    """
    log_probs = shaped("log_probs", log_probs, "BTC")
    arguments = log_probs, targets, input_lengths, target_lengths, blank
    with known_as(scores="log_probs"):
        alignment = align.forced_align(*arguments, batch_first=True)
    if (alignment.tokens.lengths < 0).any():
        problems = "; ".join(f"sequence {each.index}: {each.message}" for each in explain(*arguments, batch_first=True))
        raise RuntimeError(f"targets cannot be aligned: {problems}")
    path = alignment.path
    padding = alignment.path < 0
    path[padding] = blank % log_probs.shape[2]
    sequences, frames = (beside(path, indices) for indices in np.indices(path.shape, sparse=True))
    scores = (log_probs.detach() if is_tensor(log_probs) else log_probs)[sequences, frames, path]
    scores[padding] = 0
    if str(getattr(targets, "dtype", "")).endswith("int32"):
        path = cast(path, "int32")
    return path, scores


def merge_tokens(tokens: Array, scores: Array, blank: int = 0) -> list[TokenSpan]:
    """Returns one row of `forced_align`'s results as spans, with the blanks dropped.

    Example:
        >>> merge_tokens(np.array([0, 7, 7, 0]), np.array([1, 0.5, 1, 1]))
        [TokenSpan(token=7, start=1, end=3, score=0.75)]
    """
    classes = shaped("tokens", tokens, "T").tolist()
    values = shaped("scores", scores, "T").tolist()
    if len(classes) != len(values):
        raise ValueError(f"tokens and scores must be equally long, not {len(classes)} and {len(values)}")
    spans = []
    start = 0
    for token, run in itertools.groupby(classes):
        end = start + len(list(run))
        if token != blank:
            spans.append(TokenSpan(token, start, end, fmean(values[start:end])))
        start = end
    return spans


def rnnt_loss(
    logits: Array,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Array:
    """Returns the RNN-T loss of `[B, T, U + 1, C]` logits, in their type. `"mean"` is the plain mean over the batch.

    A `clamp` above 0 bounds each entry of each sequence's gradient. Without `fused_log_softmax`, the logits are
    taken as log-probabilities. `RNNTLoss(blank, clamp, reduction, fused_log_softmax)` is the same as a torch module.
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    options = Options(blank, normalize=bool(fused_log_softmax), clamp=float(clamp))
    logits = shaped("logits", logits, "BTUC")
    labelling = Labelling(targets, logit_lengths, target_lengths)
    with known_as(input_lengths="logit_lengths"):
        losses = transducer.loss_with(logits, None, labelling, options)
    return cast(losses if reduction == "none" else getattr(losses, reduction)(), logits.dtype)
