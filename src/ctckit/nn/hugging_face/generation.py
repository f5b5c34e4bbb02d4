"""The `generate` of transformers' transducers, on our search."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ctckit.frontends.torch import gate
from ctckit.nn.hugging_face.models import decoder_arguments
from ctckit.nn.transducer_modules import Modules
from ctckit.output_layer.options import JOINT_ACTIVATIONS
from ctckit.transducer_search.network import Found, Rules

_KNOWN_CRITERIA = {"MaxLengthCriteria", "EosTokenCriteria", "EncoderExhaustedCriteria"}
_OTHER_LOOPS = {"custom_generate", "streamer", "assistant_model", "synced_gpus"}  # arguments of `generate`
_NO_LIMIT = 2**30


def generate(stock_generate: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """Runs transformers' `generate`, which prepares the call and runs the encoder, with our loop for its own."""
    asks_for_another_loop = any(options.get(name) is not None for name in _OTHER_LOOPS)
    if not (asks_for_another_loop or _is_sharded(model)) and len(arguments) <= 2:
        options["custom_generate"] = _generation_loop
    return stock_generate(model, *arguments, **options)


def _is_sharded(model: Any) -> bool:
    """Says whether the weights are spread over processes.

    transformers' loop then keeps those in step, since each call of a module gathers its weights.
    """
    from transformers import integrations

    return integrations.is_deepspeed_zero3_enabled() or integrations.is_fsdp_managed_module(model)


def _generation_loop(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Returns every step's class, and leaves every step's duration where the model's `generate` collects them."""
    found = None
    if _is_plain_search(model, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs):
        start = int(input_ids[0, 0])
        most_steps = generation_config.max_length - 1
        found = _every_step(model, start, most_steps, model_kwargs)
    if found is None:
        return model._sample(input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs)

    steps = int(found.counts.max())
    classes = found.ids[:, :steps]
    durations = (found.ends - found.starts)[:, :steps]
    has_ended = classes < 0
    if generation_config.eos_token_id is not None:
        is_end = torch.isin(classes, classes.new_tensor(generation_config.eos_token_id))
        has_ended |= is_end.cumsum(1) > is_end.long()  # after the first end token, which itself is kept
        steps = int((~has_ended).sum(1).max())
    padding = generation_config._pad_token_tensor
    classes = classes.masked_fill(has_ended, model.config.blank_token_id if padding is None else int(padding))
    durations = durations.masked_fill(has_ended, 0)
    model._step_durations.extend(durations[:, :steps].unbind(1))
    return torch.cat([input_ids, classes[:, :steps].to(input_ids.device)], dim=1)


def _is_plain_search(
    model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any, model_kwargs: dict[str, Any]
) -> bool:
    """Says whether the call asks for a greedy search from one start label, and nothing else."""
    has_known_parts = hasattr(model, "_step_durations") and hasattr(config, "_pad_token_tensor")
    if not has_known_parts or "encoder_valid_lengths" not in model_kwargs or "input_features_generator" in model_kwargs:
        return False
    if config.do_sample or (config.num_beams or 1) > 1 or input_ids.shape[1] != 1 or config.max_length < 2:
        return False
    if not {type(each).__name__ for each in criteria} <= _KNOWN_CRITERIA:
        return False
    # The durations' logits follow the classes', and a processor keeps those from being chosen as a class.
    durations = list(range(model.config.vocab_size, model.joint.head.out_features))
    wanted = [("SuppressTokensLogitsProcessor", durations)] if durations else []
    present = []
    for processor in processors:
        suppressed = sorted(int(token) for token in getattr(processor, "suppress_tokens", []))
        present.append((type(processor).__name__, suppressed))
    return present == wanted and bool((input_ids == input_ids[0]).all())


def _every_step(model: Any, start: int, most_steps: int, model_kwargs: dict[str, Any]) -> Found | None:
    """Searches by transformers' rules, blanks included. Returns None where only its own loop gives its result."""
    encoded = model_kwargs["encoder_outputs"].pooler_output
    lengths = model_kwargs["encoder_valid_lengths"]
    if gate.lacks_kernels(encoded):
        return None
    try:
        arguments = decoder_arguments(model)
        # Its TDT has no limit on one frame's labels, and takes a duration's index for the duration.
        durations = tuple(range(len(arguments["durations"] or ())))
        room = min(most_steps, encoded.shape[1] * arguments["max_symbols"])
        max_symbols = _NO_LIMIT if durations else arguments["max_symbols"]
        rules = Rules(model.config.blank_token_id, start, max_symbols, most_steps=room)
        parts = {name: arguments[name] for name in ("embedding", "predictor", "projection", "joint")}
        modules = Modules(**parts, activation=JOINT_ACTIVATIONS.index(arguments["activation"]), durations=durations)
        found = modules.search(rules, encoded, lengths)
    except (TypeError, ValueError, NotImplementedError):  # as for adapters, and quantised or offloaded weights
        return None
    counts = found.counts.tolist()
    has_run_out_of_room = bool(durations) and room < most_steps and max(counts) == room
    return None if min(counts) <= 0 or has_run_out_of_room else found
