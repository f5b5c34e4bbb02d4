"""Hugging Face's CTC speech models. No code that comes with a model is run, and no weights are unpickled."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctckit.recognizer.features.inputs import Waveform
from ctckit.runtime.extras import needs_extra
from ctckit.text.vocabulary import Vocabulary

_SHORTEST_SECONDS = 0.1  # shorter sound is padded, as the first convolutions would not fit in it


def names_one(model: str) -> bool:
    """A folder with a `config.json`, or `owner/name` where that is no path here."""
    if Path(model).exists():
        return Path(model, "config.json").is_file()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not Path(model).parent.exists()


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


class Pretrained:
    def __init__(self, name: str, device: torch.device) -> None:
        with needs_extra("speech", "A Hugging Face model"):
            import transformers
        try:
            with _quiet(transformers.utils.logging):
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
        self.device, self._network = device, network.to(device).eval()
        rate = self._extractor.sampling_rate
        short, long = (self._logits(np.zeros(size, np.float32), rate) for size in (rate * 16 // 25, rate * 32 // 25))
        self.input = Waveform(rate, round(rate * 16 / 25 / (len(long) - len(short))))
        names = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [names.get(index, f"<{index}>") for index in range(short.shape[1])]
        separator = getattr(tokenizer, "word_delimiter_token", None)
        separator = str(separator) if separator and str(separator) in tokens else None
        self.vocabulary = Vocabulary(tokens, blank=network.config.pad_token_id, separator=separator)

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
