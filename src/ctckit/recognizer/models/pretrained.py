"""Hugging Face's CTC speech models. No code that comes with a model is run, and no weights are unpickled."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from ctckit.beam.carried import is_hub_name
from ctckit.recognizer.features.inputs import Waveform
from ctckit.runtime.extras import needs_extra
from ctckit.text.token_files import chosen_language
from ctckit.text.vocabulary import Vocabulary

_SHORTEST_SECONDS = 0.1  # shorter sound is padded, as the first convolutions would not fit in it


def names_one(model: str) -> bool:
    """A folder with a `config.json`, or `owner/name` where that is no path here."""
    if Path(model).exists():
        return Path(model, "config.json").is_file()
    return is_hub_name(model)


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """transformers would list the weights that only pre-training uses, and draw progress bars into log files."""
    verbosity, hides_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()


def _choose_language(name: str, tokenizer: Any, network: Any, language: str) -> None:
    """A model such as MMS has tokens and an adapter for each."""
    if getattr(tokenizer, "target_lang", None) is None:
        raise ValueError(f"{name} has no languages to choose from")
    try:
        tokenizer.set_target_lang(chosen_language(list(tokenizer.vocab), language))
        network.load_adapter(language, use_safetensors=True)
    except (ValueError, OSError) as error:
        raise ValueError(f"{name}: {str(error).strip().splitlines()[0]}") from None


def _vocabulary(tokenizer: Any, config: Any, classes: int) -> Vocabulary:
    """One that writes what the tokeniser does."""
    names = {index: token for token, index in tokenizer.get_vocab().items()}
    names |= getattr(tokenizer, "decoder", {}) if getattr(tokenizer, "target_lang", None) else {}
    tokens = [names.get(index, f"<{index}>") for index in range(classes)]
    separator = getattr(tokenizer, "word_delimiter_token", None)
    separator = str(separator) if separator and str(separator) in tokens else None
    blank = config.pad_token_id if getattr(config, "blank_token_id", None) is None else config.blank_token_id
    return Vocabulary(tokens, blank=blank, separator=separator)._styled(
        _lower_case=bool(getattr(tokenizer, "do_lower_case", False)),
        _each_a_word=hasattr(tokenizer, "phone_delimiter_token"),
    )


class Pretrained:
    def __init__(self, name: str, device: torch.device, language: str | None = None) -> None:
        with needs_extra("speech", "A Hugging Face model"):
            import transformers
        try:
            # Lacking safetensors weights, transformers would ask the Hub to convert them, and load the result.
            with _quiet(transformers.utils.logging), mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
                self._extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
                tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                network, loading = transformers.AutoModelForCTC.from_pretrained(
                    name, trust_remote_code=False, use_safetensors=True, output_loading_info=True, dtype=torch.float32
                )
        except Exception as error:  # transformers and its download client raise a dozen kinds
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{name} is no model folder, and no CTC speech model with safetensors weights: {cause}"
            ) from None
        if missing := sorted(key for key in loading["missing_keys"] if "masked_spec_embed" not in key):
            raise ValueError(f"{name} has no weights for {missing[0]}, so it is not trained for CTC")
        if language is not None:
            _choose_language(name, tokenizer, network, language)
        self.device, self._network = device, network.to(device).eval()
        rate = self._extractor.sampling_rate
        short, long = (self._logits(np.zeros(size, np.float32), rate) for size in (rate * 16 // 25, rate * 32 // 25))
        self.input = Waveform(rate, round(rate * 16 / 25 / (len(long) - len(short))))
        self.vocabulary = _vocabulary(tokenizer, network.config, short.shape[1])

    def batches(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """One at a time: these models' results change when they are padded."""
        for index, samples in enumerate(rows):
            logits = self._logits(samples[:, 0], self.input.rate)
            yield [index], logits[:, None], torch.tensor([len(logits)])

    @torch.no_grad()
    def _logits(self, samples: np.ndarray, rate: int) -> Tensor:
        samples = np.pad(samples, (0, max(round(_SHORTEST_SECONDS * rate) - len(samples), 0)))
        return self._network(
            **self._extractor(samples, sampling_rate=rate, return_tensors="pt").to(self.device)
        ).logits[0]
