"""Moves an existing model onto ctckit's kernels, and back."""

import contextlib
import importlib
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from ctckit.frontends.torch import ctc_loss, gate, transducer_loss
from ctckit.lattice.targets import Labelling
from ctckit.loss.options import Options
from ctckit.nn import hugging_face
from ctckit.nn.gru import GRU, GRUCell
from ctckit.nn.loss import CTCLoss
from ctckit.nn.lstm import LSTM, LSTMCell
from ctckit.runtime.cuda.gpu import OLDEST_CAPABILITY
from ctckit.transducer.options import Options as TransducerOptions

Model = TypeVar("Model", bound=torch.nn.Module)
_OURS: dict[type, type] = {getattr(torch.nn, ours.__name__): ours for ours in (LSTM, LSTMCell, GRU, GRUCell, CTCLoss)}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
_TORCHAUDIO_REDUCTIONS = {"none": "none", "sum": "sum", "mean": "mean_batch"}


def accelerate(model: Model) -> Model:
    """Turns every `torch.nn.LSTM`, `LSTMCell`, `GRU`, `GRUCell` and `CTCLoss` in `model` into ours, in place.

    Each module stays the same object, so its parameters, its hooks and any optimiser carry on. Subclasses are
    left alone, since they may compute something else. transformers' transducers, such as Parakeet, also get our search
    in `generate` and our loss in `forward`, which in training mode with labels then returns no logits. It returns
    `model`, and warns if it finds nothing. No result changes beyond rounding.

    Example:
        >>> type(accelerate(torch.nn.Sequential(torch.nn.LSTM(4, 8)))[0])
        <class 'ctckit.nn.lstm.LSTM'>
    """
    for module in model.modules():
        if type_before_parametrizations(module) in _OURS:
            _convert(module, _OURS)
            if isinstance(module, CTCLoss):
                module.normalize = None
        elif hugging_face.is_transducer(module):
            hugging_face.take_over(module)
    if not any(isinstance(module, tuple(_STOCK)) for module in model.modules()):
        names = ", ".join(kind.__name__ for kind in _OURS)
        advice = "if it calls F.ctc_loss, as Hugging Face's models do, use ctckit.patch_torch()"
        warnings.warn(f"accelerate found none of torch's {names} in this model; {advice}", stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, as TorchScript and `quantize_dynamic` need.

    No result changes beyond rounding. torch's layers take no `lengths`.

    Raises:
        ValueError: If a module has a setting that torch's lacks, such as peepholes, or is a `CTCLoss` that normalises
            its scores. Nothing is changed then.
    """
    ours = {name: each for name, each in model.named_modules() if type_before_parametrizations(each) in _STOCK}
    for name, module in ours.items():
        extras = module._extras()
        if extras:
            problem = f"{name or 'the model'} has {', '.join(extras)}, which torch's own module lacks"
            if extras == ["normalize=True"]:
                problem += "; if it is given log-probabilities, set its normalize to None first"
            raise ValueError(problem)
    for module in ours.values():
        _convert(module, _STOCK)
        if isinstance(module, torch.nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them side by side
    for module in model.modules():
        if hugging_face.is_transducer(module):
            hugging_face.give_back(module)
    return model


def _convert(module: torch.nn.Module, classes: dict[type, type]) -> None:
    """Changes a module's class to the one that `classes` gives for it."""
    new_class = classes[type_before_parametrizations(module)]
    if is_parametrized(module):  # it has a subclass of its own, which holds a property for each such weight
        subclass = type(module)
        new_class = type(subclass.__name__, (new_class,), dict(vars(subclass)))
    module.__class__ = new_class


def patch_torch() -> contextlib.AbstractContextManager[object]:
    """Makes `torch.nn.functional.ctc_loss` run on our kernels, and with it every model that calls it.

    It takes effect at once. Used in a `with` statement, it is undone at the end. Loss and gradient are torch's, so
    scores are not normalised; only an impossible target's gradient is 0 and not NaN, and a bad label raises.
    Devices that we have no kernels for stay with torch. Where torchaudio is installed, its `rnnt_loss` is replaced too.
    """
    stock = torch.nn.functional.ctc_loss

    def patched(
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> Tensor:
        labelling = Labelling(targets, input_lengths, target_lengths)
        if gate.lacks_kernels(log_probs) or _is_too_old(log_probs):
            return stock(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
        options = Options(blank, reduction, bool(zero_infinity), normalize=False, as_torch=True)
        return ctc_loss(log_probs, labelling, options)

    undoing = contextlib.ExitStack()
    undoing.callback(setattr, torch.nn.functional, "ctc_loss", stock)
    torch.nn.functional.ctc_loss = patched
    _patch_torchaudio(undoing)
    return undoing


def _patch_torchaudio(undoing: contextlib.ExitStack) -> None:
    """Replaces torchaudio's `rnnt_loss`, if there is one, until `undoing` is closed."""
    try:
        functional: Any = importlib.import_module("torchaudio.functional")
        stock = functional.rnnt_loss
    except (ImportError, OSError, AttributeError):  # it is absent, or was built for another torch
        return

    def rnnt_loss(
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        blank: int = -1,
        clamp: float = -1,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
    ) -> Tensor:
        if gate.lacks_kernels(logits) or _is_too_old(logits) or reduction not in _TORCHAUDIO_REDUCTIONS:
            return stock(logits, targets, logit_lengths, target_lengths, blank, clamp, reduction, fused_log_softmax)
        options = TransducerOptions(
            blank, _TORCHAUDIO_REDUCTIONS[reduction], normalize=bool(fused_log_softmax), clamp=float(clamp)
        )
        labelling = Labelling(targets, logit_lengths, target_lengths)
        loss = transducer_loss(logits, duration_logits=None, labelling=labelling, options=options)
        return loss.to(logits.dtype)

    undoing.callback(setattr, functional, "rnnt_loss", stock)
    functional.rnnt_loss = rnnt_loss


def _is_too_old(tensor: Tensor) -> bool:
    """Says whether the tensor is on a GPU that is older than any our kernels run on."""
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) < divmod(OLDEST_CAPABILITY, 10)
