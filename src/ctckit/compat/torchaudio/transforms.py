"""torchaudio's RNN-T loss as a module. It needs torch."""

import torch
from torch import Tensor

from ctckit.compat.torchaudio.functional import rnnt_loss


class RNNTLoss(torch.nn.Module):
    """Calls `rnnt_loss` with these options."""

    def __init__(
        self, blank: int = -1, clamp: float = -1.0, reduction: str = "mean", fused_log_softmax: bool = True
    ) -> None:
        super().__init__()
        self.blank = blank
        self.clamp = clamp
        self.reduction = reduction
        self.fused_log_softmax = fused_log_softmax

    def forward(self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        options = self.blank, self.clamp, self.reduction, self.fused_log_softmax
        return rnnt_loss(logits, targets, logit_lengths, target_lengths, *options)
