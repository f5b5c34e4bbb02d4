"""Reads transformers' speech models: their tokens, their frames, and their transducers' modules."""

import functools
from typing import Any

from torch import Tensor

from ctckit.output_layer.options import JOINT_ACTIVATIONS
from ctckit.text import pieces
from ctckit.text.vocabulary import Vocabulary

ACTIVATIONS = {name: name for name in JOINT_ACTIVATIONS} | {"swish": "silu", "gelu_python": "gelu"}


def vocabulary_of(tokenizer: Any, config: Any, classes: int, writes_unknown: bool = False) -> Vocabulary:
    """Returns a vocabulary that writes what the tokeniser does, without its special tokens, or with only `<unk>`."""
    is_multilingual = bool(getattr(tokenizer, "target_lang", None))
    names = {index: token for token, index in tokenizer.get_vocab().items()}
    if is_multilingual:
        names |= getattr(tokenizer, "decoder", {})
    tokens = [names.get(index, f"<{index}>") for index in range(classes)]

    delimiter = getattr(tokenizer, "word_delimiter_token", None)
    separator = str(delimiter) if delimiter and str(delimiter) in tokens else None
    blank = getattr(config, "blank_token_id", None)
    if blank is None:
        blank = config.pad_token_id
    if is_multilingual and str(tokenizer.pad_token) in tokens:
        blank = tokens.index(str(tokenizer.pad_token))  # the configuration has only the first language's

    special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
    written = {separator, str(tokenizer.unk_token)} if writes_unknown else {separator}
    vocabulary = Vocabulary(tokens, blank=blank, separator=separator)._styled(
        _lower_case=bool(getattr(tokenizer, "do_lower_case", False)),
        _each_a_word=hasattr(tokenizer, "phone_delimiter_token"),
        _unwritten=frozenset(special.union(tokenizer.all_special_tokens) - written),
    )
    if vocabulary._scheme not in (pieces.PLAIN, pieces.EACH_A_WORD):
        vocabulary._tokenizer = functools.partial(tokenizer.encode, add_special_tokens=False)
    return vocabulary


def frame_counts(model: Any, mask: Tensor | None, frames: int) -> Tensor | None:
    """Returns how many of a CTC model's frames stand for each input, or None if it does not say."""
    if mask is not None and hasattr(model, "_get_output_attention_mask"):
        return model._get_output_attention_mask(mask, target_length=frames).sum(1)
    if mask is not None and hasattr(model, "_get_feat_extract_output_lengths"):
        return model._get_feat_extract_output_lengths(mask.sum(1)).long().clamp(0, frames)
    return None


def is_transducer(model: object) -> bool:
    """Says whether it is one of the models that share Parakeet's predictor, joint and `generate`."""
    if not any(kind.__name__ == "ParakeetRNNTGenerationMixin" for kind in type(model).__mro__):
        return False
    parts: tuple[Any, ...] = model, getattr(model, "decoder", None), getattr(model, "joint", None)
    return all(part is not None and type(part).forward.__module__.startswith("transformers.") for part in parts)


def decoder_arguments(model: Any) -> dict[str, Any]:
    """Returns the arguments of a `TransducerDecoder` that computes what the model's own modules do."""
    if not is_transducer(model):
        known = "such as ParakeetForTDT, with the forward methods that it came with"
        raise TypeError(f"model must be one of transformers' transducers, {known}, not {type(model).__name__}")
    config = model.config
    if config.hidden_act not in ACTIVATIONS:
        raise ValueError(f"the model's joint has the activation {config.hidden_act!r}, which the search lacks")
    return {
        "embedding": model.decoder.embedding,
        "predictor": model.decoder.lstm,
        "projection": model.decoder.decoder_projector,
        "joint": model.joint.head,
        "activation": ACTIVATIONS[config.hidden_act],
        "durations": getattr(config, "durations", None),
        "max_symbols": model.max_symbols_per_step,
        "start": model.generation_config.decoder_start_token_id,
    }
