"""`warpctc_pytorch.CTCLoss`. docs/from-warpctc.md lists what differs."""

import importlib.util
from typing import Any

import numpy as np

from ctckit import loss
from ctckit.compat.common import feasible, flag, known_as, shaped, zero_unless
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers, is_tensor
from ctckit.runtime.untraced import untraced

__all__ = ["CTCLoss"]


class _WithoutTorch:
    """Stands in for torch's `Module` where torch is not installed."""

    def __call__(self: Any, *arguments: Any, **keywords: Any) -> Array:
        return self.forward(*arguments, **keywords)


# Scripts call .cuda() on the loss and keep it in their models, so it is a module wherever it can be.
_Module: Any = importlib.import_module("torch.nn").Module if importlib.util.find_spec("torch") else _WithoutTorch


class CTCLoss(_Module):
    """The sum of the losses, shaped `[1]` and on the CPU. An item whose label needs more frames counts 0.

    Args:
        blank: The blank class.
        size_average: Divide by the number of items.
        length_average: Divide by the number of frames instead.
        reduce: If false, give each item's loss, `[N, 1]`, and ignore both averages, as ESPnet's fork does.

    Example:
        >>> CTCLoss()(np.zeros((2, 1, 3)), [1], [2], [1]).round(4).tolist()
        [1.0986]
    """

    def __init__(
        self, blank: int = 0, size_average: bool = False, length_average: bool = False, reduce: bool = True
    ) -> None:
        super().__init__()
        self.blank = blank
        self.reduce = flag("reduce", reduce)
        self.size_average = flag("size_average", size_average)
        self.length_average = flag("length_average", length_average)

    @untraced
    def forward(self, acts: Array, labels: Integers, act_lens: Integers, label_lens: Integers) -> Array:
        """Returns the loss. `acts` are logits `[T, N, C]`, and `labels` holds every item's label end to end."""
        acts = shaped("acts", acts, "TNC")
        labels = checks.on_host("labels", labels)
        frames, items, _ = acts.shape
        if labels.ndim != 1 or act_lens is None or label_lens is None:
            raise ValueError("labels must have one axis, with every item's label end to end, and both lengths be given")
        lengths = checks.sequence_lengths("act_lens", act_lens, items, frames)
        widths = checks.sequence_lengths("label_lens", label_lens, items, len(labels), unit="labels")
        if widths.sum() != len(labels):
            raise ValueError(f"label_lens add up to {widths.sum()}, but labels holds {len(labels)}")
        with known_as(logits="acts", targets="labels"):
            losses = loss.ctc_loss(acts, labels, lengths, widths, self.blank, "none")
        losses = losses.cpu() if is_tensor(losses) else losses
        losses = zero_unless(feasible(np.split(labels, widths.cumsum())[:-1], lengths), losses)
        if not self.reduce:
            return losses[:, None]
        divisor = 1
        if self.length_average:
            divisor = int(lengths.sum())
        elif self.size_average:
            divisor = items
        return losses.sum().reshape(1) / max(divisor, 1)
