"""The `forward` of transformers' transducers, with our losses.

Their own `forward` still runs, so that each model's arguments and outputs stay as they are. It runs on a shallow copy
of the model, whose loss function is ours, and whose joint in training only notes what it is given.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ctckit.nn.hugging_face.models import ACTIVATIONS
from ctckit.transducer import joint_transducer_loss, transducer_loss


def forward(stock_forward: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """Runs transformers' `forward`, with our loss if there are labels and the model has no loss of the user's."""
    by_position = dict(zip(inspect.signature(stock_forward).parameters, (model, *arguments), strict=False))
    has_own_loss = "_loss_function" in vars(model)
    labels = options.get("labels", by_position.get("labels"))
    if labels is None or has_own_loss:
        return stock_forward(model, *arguments, **options)

    loss = _Loss(model, is_fused=model.training and _has_plain_joint(model))
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), _loss_function=loss)
    if not loss.is_fused:
        return stock_forward(stand_in, *arguments, **options)

    vars(stand_in)["joint"] = loss.note_joints_inputs
    return_dict = options.pop("return_dict", None)
    output = stock_forward(stand_in, *arguments, **options, return_dict=True)
    output = type(output)(**{name: value for name, value in output.items() if name != "logits"})
    wants_dict = model.config.return_dict if return_dict is None else return_dict
    return output if wants_dict else output.to_tuple()


def _has_plain_joint(model: Any) -> bool:
    """Says whether the fused loss computes what the model's joint does.

    It does not call the joint, so it would pass over an adapter, or a hook that gathers the weights.
    """
    if type(model.joint.head) is not torch.nn.Linear or model.config.hidden_act not in ACTIVATIONS:
        return False
    return not any(_is_hooked(module) for module in model.joint.modules())


def _is_hooked(module: torch.nn.Module) -> bool:
    """Says whether calling the module runs more than its class's `forward`. If torch no longer tells, it may."""
    hooks = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return "forward" in vars(module) or any(getattr(module, name, True) for name in hooks)


class _Loss:
    """Stands in for transformers' loss function, and takes its arguments. Nemotron's models pass fewer."""

    def __init__(self, model: Any, is_fused: bool) -> None:
        self._model = model
        self.is_fused = is_fused

    def note_joints_inputs(self, decoder_hidden_states: Tensor, encoder_hidden_states: Tensor) -> Tensor:
        """Stands in for the joint: keeps its inputs for the fused loss, and returns logits of no classes."""
        self._encoder = encoder_hidden_states[:, :, 0]
        self._predictor = decoder_hidden_states[:, 0]
        return self._encoder.new_empty(*self._encoder.shape[:2], self._predictor.shape[1], 0)

    def __call__(self, labels: Tensor, **given: Any) -> Tensor:
        config = self._model.config
        durations = given.get("durations")
        if "logit_lengths" in given:
            frames = given["logit_lengths"]
            lengths = given["label_lengths"]
        else:
            mask = getattr(given["encoder_outputs"], "attention_mask", None)
            frames = None if mask is None else mask.sum(-1)
            lengths = (labels != config.blank_token_id).sum(-1)
        options = {
            "blank": config.blank_token_id,
            "durations": durations,
            "reduction": given.get("reduction", "mean" if durations else "mean_volume"),
            "sigma": given.get("sigma", 0.0) if durations else 0.0,
        }

        if self.is_fused:
            head = self._model.joint.head
            activation = ACTIVATIONS[config.hidden_act]
            inputs = self._encoder, self._predictor, head.weight, head.bias
            return joint_transducer_loss(*inputs, labels, frames, lengths, activation=activation, **options)
        logits = given["token_logits" if durations else "logits"]
        return transducer_loss(logits, labels, frames, lengths, duration_logits=given.get("duration_logits"), **options)
