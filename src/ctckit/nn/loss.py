"""The CTC loss as a module."""

from typing import Any

import torch
from torch import Tensor

from ctckit.loss import ctc_loss


class CTCLoss(torch.nn.CTCLoss):
    """`ctckit.ctc_loss` with its options fixed: a drop-in for `torch.nn.CTCLoss` that also takes raw logits."""

    # Defaults on the class serve the modules that `accelerate` converts.
    batch_first = False
    normalize = True
    merge_repeated = True
    max_target_length: int | None = None

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        batch_first: bool = False,
        normalize: bool = True,
        merge_repeated: bool = True,
        max_target_length: int | None = None,
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.batch_first = batch_first
        self.normalize = normalize
        self.merge_repeated = merge_repeated
        self.max_target_length = max_target_length

    def forward(  # type: ignore[override]
        self,
        logits: Tensor | None = None,
        targets: Any = None,
        input_lengths: Any = None,
        target_lengths: Any = None,
        *,
        log_probs: Tensor | None = None,
    ) -> Tensor:
        return ctc_loss(
            logits,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
            batch_first=self.batch_first,
            normalize=self.normalize,
            merge_repeated=self.merge_repeated,
            max_target_length=self.max_target_length,
            log_probs=log_probs,
        )
