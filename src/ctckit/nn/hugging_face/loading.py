"""Loads a speech model with transformers. No code that comes with a model is run, and no weights are unpickled."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from ctckit.runtime.extras import needs_extra
from ctckit.text.token_files import chosen_language

_OLDEST_TRANSFORMERS = "5.23"  # as pyproject.toml asks, which says why


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Silences transformers.

    transformers would list the weights that only pre-training uses, and draw progress bars into log files.
    """
    verbosity = logging.get_verbosity()
    hides_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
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
    """Switches a model such as MMS to one language's tokens and adapter."""
    if getattr(tokenizer, "target_lang", None) is None:
        raise ValueError(f"{name} has no languages to choose from")
    try:
        tokenizer.set_target_lang(chosen_language(list(tokenizer.vocab), language))
        network.load_adapter(language, use_safetensors=True)
    except (ValueError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"{name}: {cause}") from None


def _loader(transformers: Any, config: Any) -> Any:
    """Returns the class of transformers that loads a model with this configuration."""
    for kind in ("TDT", "RNNT"):
        if type(config) in getattr(transformers, f"MODEL_FOR_{kind}_MAPPING"):
            return getattr(transformers, f"AutoModelFor{kind}")
    return transformers.AutoModelForCTC


class Parts(NamedTuple):
    """The three objects that transformers makes of a model's files."""

    extractor: Any
    tokenizer: Any
    network: Any


def load(name: str, language: str | None, advice: str) -> Parts:
    """Opens a model's folder, or fetches it from the Hub. `advice` ends the message if it does not open."""
    with needs_extra("speech", "A Hugging Face model"):
        import transformers
        from packaging.version import Version  # transformers brings it
    version = transformers.__version__
    if Version(version) < Version(_OLDEST_TRANSFORMERS):  # it opens some models, so it is blamed only on a failure
        advice = f'transformers {version} may be too old: run pip install "transformers>={_OLDEST_TRANSFORMERS}"'
    try:
        # Lacking safetensors weights, transformers would ask the Hub to convert them, and load the result.
        with _quiet(transformers.utils.logging), mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
            extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            network, loading = _loader(transformers, config).from_pretrained(
                name, trust_remote_code=False, use_safetensors=True, output_loading_info=True, dtype=torch.float32
            )
    except Exception as error:  # transformers and its download client raise a dozen kinds
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name} is no model folder, and no Hugging Face model that opens: {cause.rstrip('.')}. {advice}"
        ) from None
    missing = sorted(key for key in loading["missing_keys"] if "masked_spec_embed" not in key)
    if missing:
        raise ValueError(f"{name} has no weights for {missing[0]}, so it is not trained to write text")
    if language is not None:
        _choose_language(name, tokenizer, network, language)
    return Parts(extractor, tokenizer, network)
