"""The losses as modules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctckit.lattice.targets import Labelling
from ctckit.loss import loss_of
from ctckit.loss.options import Options
from ctckit.nn.compiling import refuse_script
from ctckit.runtime.arrays import Integers
from ctckit.transducer import transducer_loss

# The settings under which CTCLoss is torch's.
_AS_TORCH = {
    "batch_first": False,
    "merge_repeated": True,
    "max_target_length": None,
    "delay_penalty": 0.0,
    "normalize": None,
}


class CTCLoss(torch.nn.CTCLoss):
    """`ctckit.ctc_loss` with its options fixed: a drop-in for `torch.nn.CTCLoss` that also takes raw logits.

    With `normalize=None`, as `accelerate` sets it, the loss and the gradient of any scores are those of torch's.
    """

    # Defaults on the class serve the modules that `accelerate` converts.
    batch_first = False
    normalize: bool | None = True
    merge_repeated = True
    max_target_length: int | None = None
    delay_penalty = 0.0
    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        batch_first: bool = False,
        normalize: bool | None = True,
        merge_repeated: bool = True,
        max_target_length: int | None = None,
        delay_penalty: float = 0.0,
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.batch_first = batch_first
        self.normalize = normalize
        self.merge_repeated = merge_repeated
        self.max_target_length = max_target_length
        self.delay_penalty = delay_penalty

    def forward(  # type: ignore[override]
        self,
        logits: Tensor | None = None,
        targets: Integers = None,
        input_lengths: Integers = None,
        target_lengths: Integers = None,
        *,
        log_probs: Tensor | None = None,
    ) -> Tensor:
        options = Options(
            blank=self.blank,
            reduction=self.reduction,
            zero_infinity=bool(self.zero_infinity),
            batch_first=bool(self.batch_first),
            normalize=bool(self.normalize),
            merge_repeated=bool(self.merge_repeated),
            max_target_length=self.max_target_length,
            as_torch=self.normalize is None,
            delay_penalty=self.delay_penalty,
        )
        return loss_of(logits, log_probs, Labelling(targets, input_lengths, target_lengths), options)

    def _extras(self) -> list[str]:
        """Returns the settings that torch's module lacks."""
        changed = [name for name, value in _AS_TORCH.items() if getattr(self, name) != value]
        if self.reduction not in ("none", "sum", "mean"):
            changed.append("reduction")
        return [f"{name}={getattr(self, name)!r}" for name in changed]


class TransducerLoss(torch.nn.Module):
    """`ctckit.transducer_loss` with its options fixed. They are attributes, which a schedule may change."""

    modified = False  # for modules that were pickled without it

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        durations: Sequence[int] | None = None,
        sigma: float = 0.0,
        delay_penalty: float = 0.0,
        fastemit: float = 0.0,
        modified: bool = False,
    ) -> None:
        super().__init__()
        self.blank = blank
        self.reduction = reduction
        self.zero_infinity = zero_infinity
        self.durations = durations
        self.sigma = sigma
        self.delay_penalty = delay_penalty
        self.fastemit = fastemit
        self.modified = modified

    def forward(
        self,
        logits: Tensor,
        targets: Integers,
        input_lengths: Integers = None,
        target_lengths: Integers = None,
        *,
        duration_logits: Tensor | None = None,
    ) -> Tensor:
        return transducer_loss(
            logits,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
            duration_logits=duration_logits,
            durations=self.durations,
            sigma=self.sigma,
            delay_penalty=self.delay_penalty,
            fastemit=self.fastemit,
            modified=self.modified,
        )
